"""The application under test: a shop with a ledger and three kinds of saga, and a courier that it calls."""

import json
import time

from outbox import Reject, Retry
from relay import Relay
from saga import Call, Choreography, Command, On, Parallel, Saga, Sleep, Step, WaitFor
from tests.faults.records import WATCHED, effects, note, steps
from tests.faults.tripwires import reach

RETRY = Retry(initial=0.05, maximum=0.5)
REPLY_SECONDS = 2.0


def _record(session, id, step, point):
    reach(point)
    session.execute(steps.insert().inline(), {"id": id, "step": step})


def _step(name, point="step"):
    def step(ctx):
        _record(ctx.session, ctx.id, name, point)
        if ctx.data["fate"] == "flaky" and ctx.attempt == 1:
            raise RuntimeError("failing on purpose")
        if ctx.data["fate"] == "refused" and name == "credit":
            raise Reject("refused on purpose")

    step.__name__ = step.__qualname__ = name
    return step


def _ends():
    return {"on_completed": _step("completed"), "on_compensated": _step("compensated", "undo")}


transfer = Saga(
    "local",
    steps=[
        Step(_step("debit"), undo=_step("refund", "undo")),
        Sleep(1, when=lambda ctx: ctx.data["fate"] == "slow"),
        Step(_step("hold"), undo=_step("unhold", "undo")),
        WaitFor("approved", when=lambda ctx: ctx.data["fate"] == "waits"),
        Step(_step("credit")),
    ],
    **_ends(),
)


def booking(folder):
    """The bank is a journal. Like a real one, it is taken to act once for each idempotency key."""

    def bank(name):
        def call(ctx):
            if name == "capture" and ctx.data["fate"] == "declined":
                raise Reject("declined on purpose")
            note(folder, "bank", ctx.id, name, ctx.idempotency_key)
            reach("call")
            if ctx.data["fate"] == "flaky" and ctx.attempt == 1:
                raise ConnectionError("the answer was lost on purpose")

        call.__name__ = call.__qualname__ = name
        return call

    return Saga(
        "remote",
        steps=[
            Step(_step("reserve"), undo=_step("release", "undo")),
            Parallel(
                Call(bank("authorize"), undo=bank("void"), settle=2),
                Command(
                    "courier.book", undo="courier.cancel", timeout=REPLY_SECONDS, retry=Retry(attempts=3)
                ),
            ),
            Call(bank("capture"), pivot=True, reconcile=bank("capture"), settle=2),
            Step(_step("receipt")),
        ],
        **_ends(),
    )


def _reaction(name, refuses=None):
    def react(session, message):
        _record(session, message.key, name, "choreography")
        if message.payload["fate"] == refuses:
            raise Reject("refused on purpose")
        if message.payload["fate"] == "flaky" and message.attempt == 1:
            raise RuntimeError("failing on purpose")
        return message.payload

    react.__name__ = react.__qualname__ = name
    return react


def _relay(setup, name, database, broker, sagas):
    return Relay(
        database,
        name=name if broker else "shop",  # with no broker they share one database, which has one name
        broker=broker,
        sagas=sagas,
        retry=RETRY,
        lease=setup.lease,
        send_timeout=10,
        keep_history=2,
        dedupe_for=setup.horizon,
        keep_sagas=setup.horizon,
    )


def shop(setup, database, broker):
    pay = On(
        "order.placed",
        _reaction("pay", refuses="declined"),
        emits="payment.taken",
        rejects="payment.failed",
        undo=_reaction("repay"),
        undo_on="parcel.failed",
    )
    flow = Choreography("order", service="shop", steps=[pay], completed_by="parcel.shipped")
    app = _relay(setup, "shop", database, broker, [transfer, booking(setup.folder), flow])

    def row(handler, messages):
        entries = json.dumps([message.payload["entry"] for message in messages], separators=",:")
        return effects.insert().inline(), {"handler": handler, "size": len(messages), "entries": entries}

    def fail_some(messages):
        """After the write, so that a failure has something to roll back."""
        for message in messages:
            fate = message.payload.get("fate")
            if fate == "flaky" and message.attempt == 1:
                raise RuntimeError("failing on purpose")
            if fate == "junk" or (fate == "poison" and not (setup.folder / "mended" / message.id).exists()):
                raise Reject(fate)

    @app.handler("bulk.posted", group="bulk", batch=500)
    def bulk(session, messages):
        reach("batch handler")
        session.execute(*row("bulk", messages))
        fail_some(messages)

    @app.handler("ledger.single", group="single")
    def single(session, message):
        reach("handler")
        session.execute(*row("single", [message]))
        fail_some([message])

    @app.handler("ledger.single", group="mirror", batch=20)
    async def mirror(session, messages):
        await session.execute(*row("mirror", messages))
        fail_some(messages)

    @app.handler(WATCHED, group="watch", batch=20)
    async def watch(messages):
        note(setup.folder, "watched", *(message.payload["entry"] for message in messages))

    @app.handler("ledger.later", group="later")
    def later(session, message):
        if (early := message.payload["due"] - time.monotonic()) > 0.1:
            note(setup.folder, "alarms", "early", f"{message.payload['entry']} came {early:.1f} s early")
        session.execute(*row("later", [message]))

    return app


def courier(setup, database, broker):
    ship = On(
        "payment.taken", _reaction("ship", refuses="refused"), emits="parcel.shipped", rejects="parcel.failed"
    )
    flow = Choreography("order", service="courier", steps=[ship], completed_by="parcel.shipped")
    app = _relay(setup, "courier", database, broker, [flow])

    @app.command("courier.book", concurrency=16)
    def book(session, message):
        # A slow one meets its own resend, and a silent one is overtaken by its undo.
        time.sleep({"slow": 1.2, "silent": 3.5}.get(message.payload["fate"], 0) * REPLY_SECONDS)
        _record(session, message.key, "book", "command")
        if message.payload["fate"] == "refused":
            raise Reject("refused on purpose")

    @book.undo("courier.cancel")
    def unbook(session, message):
        _record(session, message.key, "unbook", "command")

    return app

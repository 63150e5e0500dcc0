"""Each kind of step, on the real engine."""

import asyncio
import dataclasses
import threading
import time
from decimal import Decimal

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Session

from outbox import InvalidMessage, Reject, Retry, RetryLater, UsageError, publish
from outbox.resilience import Bulkhead, Fallback, Policy, RateLimit, remaining
from saga import Call, Context, ForEach, Parallel, Saga, Sleep, Status, Step, WaitFor
from saga.tables import instances, pages
from tests.sagas.conftest import effects, one_database, raises, running, story, two_databases, write, writes
from tests.support.databases import ASYNC_DRIVERS, with_driver

ONCE = Retry(attempts=1)


@dataclasses.dataclass
class Gift:
    name: str
    price: Decimal


@dataclasses.dataclass
class Order:
    total: Decimal
    gifts: list[Gift]


def test_every_kind_of_step_with_typed_data_and_results(world):
    def reserve(ctx: Context[Order]) -> Decimal:
        write(ctx.session, ctx.id, "reserve")
        return ctx.data.total

    async def authorize(ctx) -> Gift:
        return Gift(ctx.id, ctx.results["reserve"] * 2)

    async def wrap(ctx) -> Decimal:
        await write(ctx.session, ctx.id, f"wrap {ctx.item.name}")
        return ctx.item.price

    def label(ctx):
        return f"{ctx.index}: {ctx.results['wrap'] + 1}"

    checkout = Saga(
        "checkout",
        Order,
        deadline="3d",
        steps=[
            Step(reserve),
            Parallel(Call(authorize), [Sleep(0.01), Sleep(lambda ctx: -5)]),
            ForEach(lambda ctx: ctx.data.gifts, [Step(wrap), Call(label)], limit=1, name="gifts"),
            ForEach(lambda ctx: [], Step(writes("never"))),
            WaitFor("approved", returns=Gift, when=lambda ctx: ctx.data.total > 5),
            WaitFor("audited", when=lambda ctx: False),
            Call(lambda ctx: ctx.results["wrap"], name="capture", pivot=True),
            Step(writes("receipt")),
        ],
        on_completed=writes("confirm"),
    )
    order = Order(Decimal("9.90"), [Gift("mug", Decimal("1.50")), Gift("hat", Decimal("2"))])
    with Session(world.engine) as session, session.begin():
        checkout.start(session, order, id="1")
        checkout.signal(session, "1", "approved", Gift("ann", Decimal(0)))
    assert (checkout.get(world.engine, "1").status, checkout.get(world.engine, "2")) == ("running", None)
    with running(world.relay(checkout)):
        found = checkout.wait(world.engine, "1")
    assert (found.status, found.data, found.error) == (Status.COMPLETED, order, None)
    assert found.results == {
        "reserve": Decimal("9.90"),
        "authorize": Gift("1", Decimal("19.80")),
        "gifts": ["0: 2.50", "1: 3"],
        "wrap": [Decimal("1.50"), Decimal("2")],
        "label": ["0: 2.50", "1: 3"],
        "never": [],
        "approved": Gift("ann", Decimal(0)),
        "capture": ["1.50", "2"],
        "receipt": None,
    }
    assert world.effects() == ["reserve", "wrap mug", "wrap hat", "receipt", "confirm"]
    assert "skipped audited" in story(found)


def test_a_rejection_rolls_its_step_back_and_undoes_the_others_in_reverse(world):
    def pay(ctx):
        write(ctx.session, ctx.id, "pay")
        publish(ctx.session, "payment.taken", {})
        ctx.session.commit()
        raise Reject("card declined")

    def release(ctx):
        write(ctx.session, ctx.id, f"release {ctx.result} as {ctx.error}")

    steps = [
        Step(writes("a", 7), undo=release),
        Step(writes("b"), undo=writes("unb")),
        Step(pay, undo=writes("no")),
    ]
    found = world.finish(Saga("checkout", steps=steps, on_compensated=writes("sorry")))
    assert (found.status, found.error) == ("compensated", "pay: card declined")
    assert world.effects() == ["a", "b", "unb", "release 7 as pay: card declined", "sorry"]
    assert story(found) == [
        *["started", "done a", "done b", "rejected pay"],
        *["compensating", "undone b", "undone a", "compensated"],
    ]
    assert world.dead() == []  # the event would have been unrouted


@two_databases
def test_a_rolled_back_start_never_runs(world):
    saga = Saga("s", steps=[Step(writes("a"))])
    with Session(world.engine) as session:
        saga.start(session, {}, id="1")
        saga.cancel(session, "2")
        session.rollback()
    world.start(saga, id="2")
    world.relay(saga).run(until_idle=True)
    assert (saga.get(world.engine, "1"), saga.get(world.engine, "2").status) == (None, "completed")


def test_async_callers_need_no_await_to_start_and_can_wait_for_the_end(world):
    async def step(ctx):
        assert isinstance(ctx.session, AsyncSession)
        await write(ctx.session, ctx.id, "a")

    saga = Saga("s", steps=[Step(step), WaitFor("go")])

    async def main():
        engine = create_async_engine(with_driver(world.url, ASYNC_DRIVERS))
        async with world.relay(saga).running():
            async with AsyncSession(engine) as session, session.begin():
                saga.start(session, {}, id=1)
                saga.start(session, {}, id=2)
                saga.cancel(session, 2)
            with pytest.raises(TimeoutError, match="has not ended"):
                await saga.wait_async(engine, 1, timeout=0.05)
            async with engine.begin() as connection:
                saga.signal(connection, 1, "go")
            assert (await saga.wait_async(engine, 1)).status == "completed"
            assert (await saga.wait_async(engine, 2)).status == "compensated"
        async with AsyncSession(engine) as session:
            assert (await saga.aget(session, 1)).ended
            with pytest.raises(UsageError, match="aget"):
                saga.get(session, 1)
        await engine.dispose()

    asyncio.run(main())
    assert world.effects() == ["a"]


@one_database
def test_bad_input_raises_at_the_call(world):
    saga = Saga("s", Order, steps=[WaitFor("go", returns=Gift)])
    for words, call in {
        "data of s does not fit Order": lambda db: saga.start(db, {"total": 1}),
        "data of s cannot be encoded": lambda db: saga.start(db, object()),
        "limit is 1,000,000": lambda db: saga.start(db, "x" * 1_000_001),
        "holds NUL": lambda db: saga.cancel(db, "a\0"),
        "does not fit Gift": lambda db: saga.signal(db, "1", "go", {"name": 1}),
    }.items():
        with pytest.raises(InvalidMessage, match=words):
            world.do(call)


@one_database
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda ctx: object(), "The result of bad cannot be encoded"),
        (lambda ctx: asyncio.sleep(0), "returned a coroutine"),
        (lambda ctx: (write(ctx.session, "1", "lost"), ctx.session.rollback())[1], "rolled back or ended"),
        (lambda ctx: ctx.item, "not inside a ForEach"),
        (lambda ctx: exit(1), "SystemExit"),
    ],
)
def test_a_misbehaving_step_keeps_nothing_and_compensates(world, function, words):
    found = world.finish(Saga("s", steps=[Step(writes("a"), undo=writes("una")), Step(function, name="bad")]))
    assert (found.status, world.effects()) == ("compensated", ["a", "una"])
    assert words in found.error


@one_database
def test_a_failure_at_the_commit_belongs_to_the_step(world):
    world.do(lambda db: db.exec_driver_sql("CREATE TABLE late (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)"))
    twice = Step(
        lambda ctx: ctx.session.execute(sa.text("INSERT INTO late VALUES (1), (1)")).close(), name="twice"
    )
    found = world.finish(Saga("s", steps=[Step(writes("a")), twice, Step(writes("z"))]))
    assert world.effects() == ["a"]
    assert (found.status, story(found).count("failed twice")) == ("compensated", 3)


@one_database
def test_retry_later_spends_no_attempt_and_the_key_stays(world):
    seen = []

    def flaky(ctx):
        seen.append((ctx.step, ctx.attempt, ctx.idempotency_key))
        if len(seen) % 4:
            raise RetryLater(0.001) if len(seen) % 4 < 3 else ValueError("boom")

    retry = Retry(attempts=2, initial=0.001)
    found = world.finish(Saga("s", steps=[Step(flaky), Call(flaky, name="call")], retry=retry))
    assert found.status == "completed"
    assert [attempt for _, attempt, _ in seen] == [1, 1, 1, 2] * 2
    assert len({(step, key) for step, _, key in seen}) == len({key for *_, key in seen}) == 2


@two_databases
def test_branches_overlap_with_each_other_and_with_a_local_step(world):
    meeting = threading.Barrier(3, timeout=20)
    steps = [Call(lambda ctx: meeting.wait(), name=name) for name in "ab"]
    saga = Saga("s", steps=[Parallel(Step(lambda ctx: meeting.wait()), *steps)], retry=ONCE)
    assert world.finish(saga).status == "completed"


@one_database
def test_for_each_keeps_its_limit_and_undoes_only_what_ran(world):
    lock, active, most, undone = threading.Lock(), set(), [], []

    def hold(ctx):
        with lock:
            active.add(ctx.item)
            most.append(len(active))
        time.sleep(0.02)
        active.remove(ctx.item)
        return ctx.item * 10

    each = ForEach(lambda ctx: range(9), Call(hold, undo=lambda ctx: undone.append(ctx.result)), limit=3)
    found = world.finish(Saga("s", steps=[each, Step(raises(Reject("no")))]))
    assert (found.status, max(most) <= 3) == ("compensated", True)
    assert sorted(undone) == found.results["hold"] == list(range(0, 90, 10))


def test_a_long_saga_writes_its_history_once(world):
    inner = ForEach(lambda ctx: range(ctx.item, ctx.item + 30), Step(lambda ctx: ctx.item, name="item"))
    found = world.finish(Saga("s", steps=[ForEach(lambda ctx: range(0, 300, 30), inner)]))
    assert [n for row in found.results["item"] for n in row] == list(range(300))
    assert story(found, steps=False).count("done") == 300
    tail, paged = (
        world.do(lambda db, t=t: b"".join(db.scalars(sa.select(t.c.journal)))) for t in (instances, pages)
    )
    assert len(tail) <= 4096 < len(paged) < 300 * 600


@one_database
@pytest.mark.parametrize(
    ("on_timeout", "status", "results"),
    [
        ("reject", "compensated", {}),
        ("continue", "completed", {"go": None}),
        (lambda ctx: 5, "completed", {"go": 5}),
    ],
)
def test_a_wait_that_times_out(world, on_timeout, status, results):
    found = world.finish(Saga("s", steps=[WaitFor("go", timeout=0.01, on_timeout=on_timeout)]))
    assert (found.status, found.results) == (status, results)


@two_databases
def test_the_deadline_ends_a_wait(world):
    saga = Saga("s", deadline="1d", steps=[Step(writes("a"), undo=writes("una")), WaitFor("go")])
    world.start(saga)
    app = world.relay(saga)
    app.run(until_idle=True)
    world.fire_timers()
    app.run(until_idle=True)
    assert (saga.get(world.engine, "1").error, world.effects()) == ("the deadline passed", ["a", "una"])


@one_database
@pytest.mark.parametrize("step", [Step, Call])
def test_the_deadline_bounds_a_step_but_not_an_undo(world, step):
    left = []

    async def hang(ctx):
        left.append(remaining())
        await asyncio.sleep(60)

    first = Step(writes("a"), undo=lambda ctx: left.append(remaining()))
    saga = Saga("s", deadline=2, steps=[first, step(hang)])
    with running(world.relay(saga)):
        world.start(saga)
        assert saga.wait(world.engine, "1").status == "compensated"
    assert left[0] <= 2 and left[-1] > 30


@one_database
def test_a_local_step_that_times_out_cannot_commit_later(world):
    go, ended = threading.Event(), threading.Event()

    def slow(ctx):
        write(ctx.session, ctx.id, "slow")
        go.wait(30)
        ended.set()

    found = world.finish(Saga("s", steps=[Step(writes("a")), Step(slow, timeout=0.3, retry=ONCE)]))
    go.set()
    assert found.status == "compensated" and "Timed out" in found.error
    ended.wait(30)
    time.sleep(0.2)
    assert world.effects() == ["a"]


@one_database
@pytest.mark.parametrize("step", [Step, Call])
def test_policies_guard_steps_without_spending_attempts(world, step):
    inside, most = [], []

    def guarded(ctx):
        inside.append(1)
        most.append(len(inside))
        time.sleep(0.01)
        inside.pop()

    saga = Saga(
        "s",
        retry=ONCE,
        steps=[
            step(guarded, policy=Policy(Bulkhead(1, wait=0.001), RateLimit(200, burst=1))),
            step(raises(OSError("down")), policy=Fallback(lambda ctx: f"spare for {ctx.id}")),
        ],
    )
    for id in range(6):
        world.start(saga, id=id)
    with running(world.relay(saga)):
        for id in range(6):
            assert saga.wait(world.engine, id).results == {"guarded": None, "fail": f"spare for {id}"}
    assert most == [1] * 6


@two_databases
def test_each_step_has_a_transaction_and_a_clean_session_of_its_own(world):
    class Base(DeclarativeBase):
        pass

    class Effect(Base):
        __table__ = effects

    kept = []

    def first(ctx):
        kept.append(Effect(id=ctx.id, what="first"))
        ctx.session.add(kept[0])
        publish(ctx.session, "first.done", {})

    def second(ctx):
        assert world.effects() == ["first"] and kept[0] not in ctx.session
        ctx.session.add(Effect(id=ctx.id, what="second"))
        publish(ctx.session, "second.done", {})
        ctx.session.flush()
        raise Reject("no")

    saga = Saga("s", steps=[Step(first), Step(second)])
    world.start(saga)
    world.relay(saga).run(until_idle=True)
    assert (saga.get(world.engine, "1").error, world.effects()) == ("second: no", ["first"])
    assert ["first.done" in cause for cause in world.dead()] == [True]  # nobody subscribes

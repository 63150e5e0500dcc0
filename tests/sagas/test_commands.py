"""Commands, their participants and the barrier."""

import dataclasses
import threading
import time

import pytest
from sqlalchemy.ext.asyncio import AsyncSession

from outbox import Message, Reject, Retry, publish
from saga import Command, ForEach, Saga, Step, operations
from tests.sagas.conftest import one_database, raises, running, servers, story, two_databases, write, writes
from tests.support.servers import wait_until

REFUSE = Step(raises(Reject("no")))


@dataclasses.dataclass
class Booking:
    seats: int


def booking(**options):
    return Command("seat.book", **{"undo": "seat.cancel", "payload": lambda ctx: Booking(2)} | options)


def serve(app, before=lambda: None, before_undo=lambda: None):
    @app.command("seat.book")
    def book(session, message: Message[Booking]) -> Booking:
        write(session, "seats", f"book {message.payload.seats}")
        before()
        return Booking(message.payload.seats + 1)

    @book.undo("seat.cancel")
    def cancel(session, message: Message[Booking], result):
        write(session, "seats", f"cancel {message.payload.seats} {result.seats}")
        before_undo()

    return app


def refuse():
    raise Reject("sold out")


def unserved(world, *sagas):
    """The orchestrator, once a participant has subscribed and gone away."""
    serve(world.relay()).run(until_idle=True)
    return world.relay(*sagas)


def test_a_command_is_answered_and_undone_with_its_payload_and_result(world):
    saga = Saga("s", steps=[booking(returns=Booking), REFUSE])
    found = world.finish(saga, app=serve(world.relay(saga)))
    assert (found.status, found.results) == ("compensated", {"seat.book": Booking(3)})
    assert world.effects("seats") == ["book 2", "cancel 2 3"]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_rejected_command_keeps_no_writes_and_makes_no_dead_letter(world, asynchronous):
    saga = Saga("s", steps=[Step(writes("a"), undo=writes("una")), booking()])
    app = world.relay(saga)

    def book(session, message):
        write(session, "seats", "book")
        publish(session, "seat.booked", {})
        session.commit()
        refuse()

    async def book_async(session: AsyncSession, message):
        await session.run_sync(book, message)

    app.command("seat.book")(book_async if asynchronous else book)
    found = world.finish(saga, app=app)
    assert (found.status, found.error) == ("compensated", "seat.book: sold out")
    assert (world.effects(), world.effects("seats"), world.dead()) == (["a", "una"], [], [])


@two_databases
def test_two_hundred_replies_at_once_join_once(world):
    saga = Saga("s", steps=[ForEach(lambda ctx: range(200), Command("n.double")), Step(writes("joined"))])
    participant = world.relay()
    participant.command("n.double")(lambda session, message: message.payload * 2)
    world.start(saga)
    for app in (participant, world.relay(saga), participant, world.relay(saga)):
        app.run(until_idle=True)
    assert saga.get(world.engine, "1").results["n.double"] == list(range(0, 400, 2))
    assert (world.effects(), world.dead()) == (["joined"], [])


@two_databases
def test_a_backlog_of_commands_has_each_refusal_answered(world):
    saga = Saga("s", steps=[booking()])
    for id in range(40):
        world.start(saga, id=id)
    unserved(world, saga).run(until_idle=True)
    serve(world.relay(saga), before=refuse).run(until_idle=True)
    assert {saga.get(world.engine, id).error for id in range(40)} == {"seat.book: sold out"}
    assert (world.effects("seats"), world.dead()) == ([], [])


@two_databases
def test_a_participant_that_answers_after_the_timeout_has_no_net_effect(world):
    saga = Saga("s", steps=[booking()])
    orchestrator = unserved(world, saga)
    world.start(saga)
    orchestrator.run(until_idle=True)
    world.fire_timers()
    for app in (orchestrator, serve(world.relay()), orchestrator):
        app.run(until_idle=True)
    found = saga.get(world.engine, "1")
    assert found.status == "compensated" and world.effects("seats") in ([], ["book 2", "cancel 2 3"])
    assert (story(found).count("timed out seat.book"), story(found).count("late reply seat.book")) == (1, 1)


@one_database
def test_a_command_past_its_deadline_does_not_run(world):
    saga = Saga("s", steps=[booking(timeout=0.01, undo=None)])
    assert world.finish(saga, app=unserved(world, saga)).status == "compensated"
    serve(world.relay(saga)).run(until_idle=True)
    assert world.effects("seats") == []
    assert "deadline had passed" in saga.get(world.engine, "1").history[-1].detail


class Stranger:
    """An orchestrator that knows only the documented wire format."""

    def __init__(self, world, **hooks):
        self.world, self.replies, self.app = world, [], serve(world.relay(), **hooks)

        @self.app.handler("answers", group="stranger")
        def listen(message):
            assert (message.key, message.headers["saga-step"]) == ("order-1", "book")
            self.replies.append((message.headers["saga-outcome"], message.payload))

    def send(self, topic, command="c1", **more):
        headers = {
            "saga-id": "order-1",
            "saga-step": "book",
            "saga-command": command,
            "saga-reply-to": "answers",
        }
        self.world.do(publish, topic, {"seats": 2}, key=command, headers=headers | more)

    def ask(self, topic, command="c1", **more):
        self.send(topic, command, **more)
        self.app.run(until_idle=True)
        return self.replies[-1]


def test_the_barrier_answers_duplicates_and_an_undo_that_comes_first(world):
    stranger = Stranger(world)
    assert stranger.ask("seat.book") == stranger.ask("seat.book") == ("done", {"seats": 3})
    assert stranger.ask("seat.cancel") == stranger.ask("seat.cancel") == ("undone", None)
    assert stranger.ask("seat.cancel", "c2") == ("undone", None)
    assert stranger.ask("seat.book", "c2")[0] == "rejected"
    assert world.effects("seats") == ["book 2", "cancel 2 3"]


@two_databases
def test_an_undo_does_nothing_after_a_rejection(world):
    stranger = Stranger(world, before=refuse)
    assert stranger.ask("seat.book") == ("rejected", {"reason": "sold out"})
    assert (stranger.ask("seat.cancel"), world.effects("seats")) == (("undone", None), [])


@servers  # SQLite has one writer, so they cannot run at once
def test_an_undo_that_races_its_command_wins_and_the_command_rolls_back(world):
    inside, go = threading.Event(), threading.Event()
    stranger = Stranger(world, before=lambda: (inside.set(), go.wait(30)))
    with running(stranger.app):
        stranger.send("seat.book")
        assert inside.wait(30)
        stranger.send("seat.cancel")
        wait_until(lambda: stranger.replies)
        go.set()
        wait_until(lambda: len(stranger.replies) == 2)
    assert ([outcome for outcome, _ in stranger.replies], world.effects("seats")) == (
        ["undone", "rejected"],
        [],
    )


@two_databases
def test_an_undo_passes_a_command_that_is_dead(world):
    saga = Saga("s", steps=[booking()])
    world.start(saga)
    with running(serve(world.relay(saga), before=lambda: 1 / 0)):
        wait_until(world.dead)
        world.fire_timers()
        world.until(saga, "compensated")
    assert world.effects("seats") == []


@two_databases
def test_the_undo_of_a_pruned_command_is_refused(world):
    stranger, sent = Stranger(world), {"saga-sent-at": str(time.time() - 1)}
    stranger.ask("seat.book", **sent)
    assert wait_until(lambda: world.do(operations.prune, older_than=0.001)) == 1
    assert stranger.ask("seat.cancel", **sent)[0] == "undo-rejected"
    assert stranger.ask("seat.book", **sent)[0] == "expired"
    assert world.effects("seats") == ["book 2"]


@one_database
@pytest.mark.parametrize("steps", [[booking(), REFUSE], [Step(writes("p"), pivot=True), booking(undo=None)]])
def test_a_refused_undo_or_late_command_is_stuck_and_a_retry_asks_afresh(world, steps):
    saga, refusals = Saga("s", steps=steps), [refuse]
    once = {"before_undo" if steps[1] is REFUSE else "before": lambda: refusals and refusals.pop()()}
    app = serve(world.relay(saga), **once)
    assert world.finish(saga, app=app).status == "stuck"
    world.do(operations.retry, "s", "1", by="ann")
    app.run(until_idle=True)
    assert saga.get(world.engine, "1").ended
    assert world.effects("seats") == (["book 2", "cancel 2 3"] if steps[1] is REFUSE else ["book 2"])


@one_database
def test_a_late_reply_frees_a_stuck_pivot_and_a_resend_runs_once(world):
    saga = Saga("s", steps=[booking(undo=None, pivot=True, timeout=0.01, retry=Retry(attempts=2))])
    found = world.finish(saga, app=unserved(world, saga))
    assert (found.status, story(found).count("sent seat.book")) == ("stuck", 2)
    serve(world.relay(saga)).run(until_idle=True)
    assert (saga.get(world.engine, "1").status, world.effects("seats")) == ("completed", ["book 2"])


@one_database
def test_malformed_commands_and_replies_harm_nothing_else(world):
    saga = Saga("s", steps=[booking()])
    unserved(world)
    app = world.relay(saga, name="shop")
    world.start(saga)
    app.run(until_idle=True)
    for key, body in [("1", b"\xff"), ("1", {}), ("unknown", {}), (None, {})]:
        world.do(publish, "reply-shop.s", body, key=key, headers={"saga-step": "x[", "saga-outcome": "Done"})
    world.do(publish, "seat.book", {"seats": 9})
    for each in (app, serve(app)):
        each.run(until_idle=True)
    found = saga.get(world.engine, "1")
    assert (found.status, story(found).count("reply ignored")) == ("completed", 2)
    assert [summary.id for summary in world.do(operations.find)] == ["1"]
    assert ["needs the headers" in cause for cause in world.dead()] == [True]

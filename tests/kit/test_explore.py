import itertools

import pytest

from outbox import Retry, UsageError, publish
from relay import Relay
from relay.testing import ExplorationFailed, Harness, explore
from saga import Call, Choreography, Command, Expect, On, Saga, Step, WaitFor
from tests.kit.shop import PRODUCTION, metadata, note, noted, noting

TWICE = Retry(attempts=2)


class Shop:
    """A sound checkout. Each test plants one bug in it."""

    def __init__(self):
        self.charges = {}

    def charge(self, ctx):
        self.charges[ctx.idempotency_key] = 30
        return {"charge": ctx.idempotency_key}

    def refund(self, ctx):
        self.charges.pop(ctx.idempotency_key, None)

    def reserving(self):
        return Step(noting("reserve"), undo=noting("release"))

    def explore(self, **options):
        checkout = Saga(
            "checkout", retry=TWICE, steps=[self.reserving(), Call(self.charge, undo=self.refund)]
        )

        def start(session):
            self.charges.clear()
            checkout.start(session, {}, id="o1")

        def invariant(run):
            written = noted(harness)
            reserved, charged = (
                written.count("reserve") - written.count("release"),
                sum(self.charges.values()),
            )
            expected = (1, 30) if run.completed else (0, 0)
            assert (reserved, charged) == expected, f"{reserved} reserved and {charged} charged"

        with Harness(Relay(PRODUCTION, sagas=[checkout]), metadata=metadata, **options) as harness:
            with harness.session() as session:
                note(session, "from before")
            try:
                return explore(harness, start=start, invariant=invariant)
            finally:
                assert (noted(harness), checkout.get(harness.engine(), "o1")) == (["from before"], None)

    def failure(self):
        with pytest.raises(ExplorationFailed) as raised:
            self.explore()
        return raised.value


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_sound_saga_passes_under_every_kind_of_fault(empty_url):
    runs = {run.title: run for run in Shop().explore(database=empty_url)}

    completes = {
        "nothing goes wrong": True,
        "reserve is rejected": False,
        "reserve runs, then fails and is rolled back": True,
        "reserve keeps failing": False,
        "charge fails once": True,
        "charge has its effect, but times out once": True,
        "charge keeps timing out, with no effect": False,
        "charge has its effect, but keeps timing out": False,
        "a cancel comes after the start of checkout": False,
        "a cancel comes after the outcome of charge is recorded": False,
        "the worker crashes just before the commit of reserve": True,
        "the worker crashes just before the outcome of charge is recorded": True,
        "the worker crashes just after an attempt of charge is recorded": True,
    }
    assert {title: runs[title].completed for title in completes} == completes
    assert any(title.endswith("the undo of charge has its effect, but times out once") for title in runs)


def test_it_catches_a_missing_undo():
    class NoUndo(Shop):
        def reserving(self):
            return Step(noting("reserve"))

    failure = NoUndo().failure()

    assert str(failure.failures[0]).splitlines()[:5] == [
        "When charge is rejected:",
        "  1. reserve runs",
        "  2. FAULT: charge is rejected",
        "  3. checkout 'o1' is compensated: charge: injected by explore",
        "The invariant fails: 1 reserved and 0 charged",
    ]
    assert str(failure.failures[0]) in str(failure)


def test_it_catches_an_undo_that_needs_its_steps_result():
    class NeedsResult(Shop):
        def refund(self, ctx):
            del self.charges[ctx.results["charge"]["charge"]]

    shortest = NeedsResult().failure().failures[0]

    assert "keeps timing out" in shortest.title
    assert "the undo of charge raises KeyError: 'charge'" in str(shortest)
    assert shortest.problem == "The saga stays stuck."


def test_it_catches_a_call_that_ignores_its_idempotency_key():
    class IgnoresKey(Shop):
        numbers = itertools.count()

        def charge(self, ctx):
            self.charges[next(self.numbers)] = 30

        def refund(self, ctx):
            self.charges.clear()

    failures = IgnoresKey().failure().failures

    assert [run.title for run in failures] == [
        "charge has its effect, but times out once",
        "the worker crashes just before the outcome of charge is recorded",
    ]
    assert "1 reserved and 60 charged" in failures[0].problem


def test_it_catches_a_command_with_no_undo_that_answers_too_late():
    order = Saga("order", steps=[Command("stock.reserve", timeout=5)])
    orders, stock = Relay(PRODUCTION, name="orders", sagas=[order]), Relay(PRODUCTION, name="stock")

    @stock.command("stock.reserve")
    def reserve(session, message):
        note(session, "reserved")

    with Harness(orders, stock, metadata=metadata) as harness, pytest.raises(ExplorationFailed) as raised:
        explore(
            harness,
            start=lambda session: order.start(session, {}),
            invariant=lambda run: len(noted(harness, stock)) == run.completed,
        )

    late = "the reply 'done' to stock.reserve on its way to orders is held up until after the timeouts"
    assert late in [run.title for run in raised.value.failures]


def test_it_finds_two_endings_of_a_choreography_that_race():
    async def ship(session, message):
        await note(session, "shipped")

    async def start(session):
        publish(session, "order.placed", {}, key="o1")

    async def invariant(run):
        return run.instance.status in ("completed", "compensated")

    steps = [
        On("order.placed", ship, emits="parcel.sent", rejects="parcel.failed", retry=TWICE),
        Expect("parcel.arrived", after="parcel.sent", within="1h", otherwise="order.expired"),
    ]
    app = Relay(
        PRODUCTION, sagas=[Choreography("order", service="shop", steps=steps, completed_by="parcel.arrived")]
    )

    @app.handler("parcel.sent", group="courier")
    def deliver(session, message):
        publish(session, "parcel.arrived", {}, key=message.key)

    with Harness(app, metadata=metadata) as harness, pytest.raises(ExplorationFailed) as raised:
        explore(harness, start=start, invariant=invariant)

    assert "parcel.arrived contradicts order.expired" in str(raised.value)
    assert all(run.title.endswith("until after the timeouts") for run in raised.value.failures)


def test_stuck_sagas_can_be_allowed():
    def broken(ctx):
        raise OSError

    sticks = Saga("sticks", retry=Retry(attempts=1), steps=[Call(broken, pivot=True)])
    with Harness(Relay(PRODUCTION, sagas=[sticks])) as harness:
        runs = explore(
            harness,
            start=lambda session: sticks.start(session, {}),
            invariant=lambda run: run.instance.ended,
            allow_stuck=True,
        )
    assert {run.instance.status for run in runs} == {"stuck", "compensated"}


def test_it_catches_a_handler_that_cannot_run_twice():
    mails = []
    signup = Saga(
        "signup", retry=TWICE, steps=[Step(lambda ctx: publish(ctx.session, "joined", {}), name="join")]
    )
    app = Relay(PRODUCTION, sagas=[signup])
    app.handler("joined", group="mail")(lambda message: mails.append(message.id))

    def start(session):
        mails.clear()
        signup.start(session, {})

    with Harness(app) as harness, pytest.raises(ExplorationFailed) as raised:
        explore(harness, start=start, invariant=lambda run: len(mails) <= 1)

    assert [run.title for run in raised.value.failures] == [
        "the worker crashes just before the mail handler of joined is recorded as done"
    ]


def test_a_saga_that_never_ends_fails():
    waits = Saga("waits", steps=[WaitFor("approved")])
    with Harness(Relay(PRODUCTION, sagas=[waits])) as harness, pytest.raises(ExplorationFailed) as raised:
        explore(harness, start=lambda session: waits.start(session, {}), invariant=lambda run: True)
    assert "running at approved\nThe saga never ends" in str(raised.value)


def test_an_exploration_that_would_test_nothing_is_refused():
    with Harness(Relay(PRODUCTION)) as harness, pytest.raises(UsageError, match="started no saga"):
        explore(harness, start=lambda session: None, invariant=lambda run: True)
    order = Saga("order", steps=[Command("stock.reserve")])
    with Harness(Relay(PRODUCTION, sagas=[order])) as harness, pytest.raises(UsageError, match="no app"):
        explore(harness, start=lambda session: order.start(session, {}), invariant=lambda run: True)

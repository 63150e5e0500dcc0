import dataclasses

import pytest

from outbox import Message, Reject, publish
from saga import Choreography, Expect, On, operations
from tests.sagas.conftest import one_database, running, story, two_databases, write


@dataclasses.dataclass
class Order:
    total: int


def take_payment(session, message: Message[Order]) -> Order:
    write(session, message.key, f"pay {message.payload.total}")
    if message.payload.total > 100:
        raise Reject("over the limit")
    return Order(100 // message.payload.total)


async def refund(session, message: Message[Order], result, cause):
    await write(session, message.key, f"refund {message.payload.total} {result.total} on {cause.topic}")


def billing(otherwise="order.expired", rejects="payment.failed", **options):
    options = {"undo": refund, "undo_on": ["stock.failed", "order.expired"]} | options
    steps = [
        On("order.placed", take_payment, emits="payment.taken", rejects=rejects, **options),
        Expect("order.shipped", after="order.placed", within="1h", otherwise=otherwise),
    ]
    return Choreography("checkout", service="billing", steps=steps, completed_by="order.shipped")


class Play:
    def __init__(self, world, flow):
        self.world, self.flow, self.app, self.emitted = world, flow, world.relay(flow), []
        self.app.handler(["payment.*", "order.expired"], group="watch")(self.watch)

    def watch(self, message):
        self.emitted.append((message.topic, message.key, message.payload))

    def __call__(self, *topics, total=10):
        for topic in topics:
            self.world.do(publish, topic, {"total": total}, key="1")
        self.app.run(until_idle=True)
        return self.flow.get(self.world.engine, "1")


def test_a_flow_acts_once_emits_under_its_key_and_completes(world):
    play = Play(world, billing())
    assert [step.path for step in play("order.placed", "order.placed").current] == ["order.shipped"]
    found = play("order.shipped")
    assert (found.status, found.results) == ("completed", {"take_payment": Order(10)})
    world.fire_timers()
    assert play().status == "completed"
    assert (world.effects(), play.emitted) == (["pay 10"], [("payment.taken", "1", {"total": 10})])


@two_databases
def test_a_failure_event_undoes_once(world):
    found = Play(world, billing())("order.placed", "stock.failed", "order.expired")
    assert (found.status, world.effects()) == ("compensated", ["pay 10", "refund 10 10 on stock.failed"])


@two_databases
def test_a_failure_that_overtakes_the_start_suppresses_the_action(world):
    play = Play(world, billing())
    found = play("stock.failed", "order.placed")
    assert (found.status, world.effects(), play.emitted) == ("compensated", [], [])
    assert "suppressed take_payment" in story(found)


@one_database
@pytest.mark.parametrize(
    ("total", "reason"), [(500, "over the limit"), (0, "ZeroDivision"), ("x", "does not fit")]
)
def test_an_action_that_cannot_succeed_rolls_back_and_says_so(world, total, reason):
    play = Play(world, billing())
    world.do(publish, "order.placed", {"total": total}, key="1")
    with running(play.app):
        world.until(play.flow, "compensated")
    play()
    [(topic, _, payload)] = play.emitted
    assert (topic, world.effects(), world.dead()) == ("payment.failed", [], [])
    assert reason in payload["reason"]


@two_databases
def test_a_missed_deadline_compensates_and_a_late_success_is_stuck(world):
    play = Play(world, billing())
    play("order.placed")
    world.fire_timers()
    assert play().status == "compensated"
    assert [topic for topic, *_ in play.emitted] == ["payment.taken", "order.expired"]
    found = play("order.shipped")
    assert (found.status, world.effects()) == ("stuck", ["pay 10", "refund 10 10 on order.expired"])
    assert "order.shipped contradicts order.expired" in found.error
    world.do(operations.skip, "checkout", "1", by="ann")
    assert play().status == "compensated"


@one_database
def test_an_expected_event_that_comes_early_is_remembered(world):
    play = Play(world, billing())
    play("order.shipped", "order.placed")
    world.fire_timers()
    assert (play().status, world.effects()) == ("completed", ["pay 10"])


@one_database
def test_with_nobody_to_tell_a_flow_is_stuck_until_things_mend(world):
    play = Play(world, billing(otherwise=None, rejects=None))
    assert play("order.placed", total=500).error == "take_payment: over the limit"
    world.do(operations.skip, "checkout/billing", "1", by="ann", result={"total": 1})
    play()
    world.fire_timers()
    assert "no order.shipped within 3600 seconds" in play().error
    assert (play("order.shipped").status, play.emitted) == (
        "completed",
        [("payment.taken", "1", {"total": 1})],
    )


@one_database
def test_an_event_without_a_key_is_a_dead_letter(world):
    world.do(publish, "order.placed", {"total": 1})
    world.relay(billing()).run(until_idle=True)
    assert ["needs a key" in cause for cause in world.dead()] == [True]


@one_database
def test_code_that_renamed_a_step_leaves_live_flows_alone(world):
    Play(world, billing())("order.placed")
    renamed = billing(name="charge")
    assert "steps or undos that the code lacks" in world.do(operations.check, [renamed])[0]
    assert Play(world, renamed)("stock.failed").status == "running"
    with running(Play(world, billing()).app):
        world.until(renamed, "compensated")
    assert len(world.effects()) == 2

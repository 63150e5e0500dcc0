import time

import pytest
from sqlalchemy.orm import Session

from outbox import ConfigurationError
from outbox.resilience import Cache, Fallback, Policy, RateLimit, Retry, Timeout, remaining
from relay import Relay
from saga import Call, Saga, Step
from tests.resilience.support import assert_never_ahead
from tests.support.servers import wait_until

pytestmark = pytest.mark.parametrize("kind", ["sqlite"])


def charge(ctx):
    raise ConnectionError


def completed(engine, saga, count=1):
    with Session(engine) as session, session.begin():
        for number in range(count):
            saga.start(session, {}, id=str(number))
    app = Relay(engine, sagas=[saga])

    def all_completed():
        app.run(until_idle=True)
        with Session(engine) as session:
            instances = [saga.get(session, str(number)) for number in range(count)]
        return all(instance.status == "completed" for instance in instances) and instances

    return wait_until(all_completed)


@pytest.mark.parametrize(
    ("step", "says"),
    [
        (lambda: Call(charge, pivot=True, policy=Fallback(None)), "nothing happened"),
        (lambda: Call(charge, pivot=True, policy=Cache(key=str)), "nothing happened"),
        (lambda: Call(charge, undo=Fallback(None)(charge)), "nothing happened"),
        (lambda: Call(charge, policy=Timeout(120)), "deadline"),
    ],
)
def test_nonsense_raises_when_the_saga_is_declared(kind, step, says):
    with pytest.raises(ConfigurationError, match=says):
        Saga("pay", dict, deadline=60, steps=[step()])


@pytest.mark.parametrize("step", [Step, Call])
def test_steps_keep_to_a_shared_limit_and_to_the_sagas_deadline(engine, step):
    calls = []

    def notify(ctx):
        calls.append((time.monotonic(), ctx.attempt, remaining()))

    saga = Saga("pay", dict, deadline=25, steps=[step(notify, policy=RateLimit(20, shared="api"))])
    started = time.monotonic()
    completed(engine, saga, 10)
    times, attempts, left = zip(*calls, strict=True)
    assert_never_ahead(times, started, rate=20, burst=1)
    assert attempts == (1,) * 10
    assert max(left) <= 25


@pytest.mark.parametrize("step", [Step, Call])
def test_a_fallback_gives_the_result_once_attempts_are_spent(engine, step, events):
    policy = Policy(Fallback("invoice"), Retry(attempts=2, initial=0))
    [instance] = completed(engine, Saga("pay", dict, steps=[step(charge, policy=policy)]))
    assert (instance.results["charge"], events) == ("invoice", ["fallback"])

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from outbox.outcomes import Reject, RetryLater
from outbox.resilience import Breaker, BreakerOpen, Policy, Retry
from tests.resilience.support import Flaky
from tests.support.servers import wait_until


def half_open():
    breaker = Breaker(failures=1, reset_after=0.01)
    breaker.failed()
    wait_until(lambda: breaker.state == "half-open")
    return breaker


def test_only_failures_in_a_row_open_it(events):
    breaker = Breaker(failures=2, reset_after=100)
    breaker.failed(), breaker.succeeded(), breaker.failed()
    assert (breaker.state, breaker.wait()) == ("closed", 0)
    breaker.failed()
    breaker.succeeded()  # From a call that began earlier.
    assert breaker.state == "open"
    assert 50 < breaker.wait() <= 100
    assert events == ["breaker_opened"]


def test_one_of_many_threads_gets_the_probe():
    breaker, start = half_open(), threading.Barrier(16)

    def ask(_):
        start.wait()
        return breaker.wait()

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(16))).count(0) == 1


def test_the_probes_verdict_decides():
    breaker = half_open()
    assert breaker.wait() == 0
    breaker.abandoned()
    assert breaker.wait() == 0
    breaker.succeeded()
    assert breaker.state == "closed"

    breaker = half_open()
    breaker.reset_after = 100
    assert breaker.wait() == 0
    breaker.failed()
    assert breaker.state == "open"


def test_an_open_breaker_refuses_without_calling(style):
    dependency = Flaky()
    function = Breaker(failures=2, reset_after=100, name="bank")(style.function(dependency))
    for error in (ConnectionError, ConnectionError, BreakerOpen):
        with pytest.raises(error) as raised:
            style.call(function)
    assert dependency.calls == 2
    assert "bank" in str(raised.value)
    assert 50 < raised.value.delay <= 100


@pytest.mark.parametrize("error", [Reject("declined"), RetryLater(1), KeyError()])
def test_an_answer_is_no_failure(error):
    breaker = Breaker(failures=1, on=OSError | Reject | RetryLater)
    with pytest.raises(type(error)):
        breaker(Flaky(error=error))()
    assert breaker.state == "closed"


def test_exhausted_retries_are_one_failure(style):
    breaker, dependency = Breaker(failures=2, reset_after=100), Flaky()
    function = Policy(Retry(attempts=3, initial=0), breaker)(style.function(dependency))
    for state in ("closed", "open"):
        with pytest.raises(ConnectionError):
            style.call(function)
        assert breaker.state == state
    assert dependency.calls == 6


@pytest.mark.anyio
async def test_a_slow_call_cannot_pass_for_the_probe_and_a_cancelled_probe_frees_its_place():
    breaker, answer = Breaker(failures=1, reset_after=0.01), asyncio.Event()
    slow = asyncio.create_task(breaker(answer.wait)())
    await asyncio.sleep(0)
    breaker.failed()
    await asyncio.sleep(0.02)
    probe = asyncio.create_task(breaker(asyncio.sleep)(100))
    await asyncio.sleep(0)
    answer.set()
    await slow
    assert breaker.state == "half-open"
    assert breaker.wait() > 0
    probe.cancel()
    await asyncio.wait([probe])
    assert breaker.wait() == 0

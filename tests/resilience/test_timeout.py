import asyncio
import subprocess
import sys
import threading

import pytest

from outbox.resilience import Policy, Retry, TimedOut, Timeout, deadline, remaining
from tests.resilience.support import Flaky


def test_a_slow_call_times_out(style, events):
    with pytest.raises(TimedOut, match=r"0\.02 s"):
        style.call(Timeout("20ms")(style.function(Flaky(0), pause=5)))
    assert events == ["timeout"]


def test_the_functions_own_timeout_error_is_not_taken_for_ours(style):
    error = TimeoutError("the socket's")
    with pytest.raises(TimeoutError) as raised:
        style.call(Timeout(30)(style.function(Flaky(error=error))))
    assert raised.value is error


def test_a_coroutine_is_cancelled_and_a_thread_runs_on():
    ends, release, ended = [], threading.Event(), threading.Event()

    @Timeout(0.01)
    async def awaiting():
        try:
            await asyncio.sleep(30)
        except asyncio.CancelledError:
            ends.append("cancelled")
            raise

    with pytest.raises(TimedOut):
        asyncio.run(awaiting())
    with pytest.raises(TimedOut, match="may still be running"):
        Timeout(0.01)(lambda: release.wait(30) and ended.set())()
    release.set()
    assert ended.wait(30)
    assert ends == ["cancelled"]


def test_a_hung_thread_does_not_keep_the_process_alive():
    script = "import time, outbox.resilience as r; r.Fallback(0)(r.Timeout(0.01)(time.sleep))(600)"
    assert subprocess.run([sys.executable, "-c", script], timeout=60, capture_output=True).returncode == 0


def test_deadlines_only_shrink(style):
    inner = Timeout(1000)(style.function(remaining))
    assert 10 < style.call(Timeout(50)(inner)) <= 50
    assert 50 < style.call(inner) <= 1000
    with deadline("1m"), deadline(3600):
        assert remaining() <= 60
    assert remaining() is None


def test_nothing_starts_after_the_deadline(style):
    dependency = Flaky(0)
    with deadline(0), pytest.raises(TimedOut, match="not started"):
        style.call(Timeout(30)(style.function(dependency)))
    assert dependency.calls == 0


def test_a_policys_deadline_covers_all_attempts(style, events):
    policy = Policy(Retry(attempts=10_000, initial=0), timeout=0.02, deadline=0.3)
    with pytest.raises(TimedOut):
        style.call(policy(style.function(Flaky(0), pause=5)))
    assert 1 <= events.count("timeout") <= 17

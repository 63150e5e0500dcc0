import asyncio
import random
import time
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outbox.outcomes import Reject, RetryLater
from outbox.resilience import Policy, Retry, deadline
from tests.resilience.support import Flaky


def quick(attempts, **options):
    return Retry(attempts=attempts, initial=0, **options)


def test_retries_until_the_call_succeeds(style, events):
    dependency = Flaky(2)
    assert style.call(quick(3)(style.function(dependency))) == "ok"
    assert events == ["retry", "retry"]


@pytest.mark.parametrize(
    ("on", "error", "calls"),
    [
        (Exception, OSError(), 3),
        (Exception, Reject("no"), 1),
        (Reject, Reject("no"), 1),
        (OSError, KeyError(), 1),
        ([OSError, KeyError], KeyError(), 3),
        (OSError | KeyError, KeyError(), 3),
        (lambda error: error.args == (503,), OSError(503), 3),
        (lambda error: error.args == (503,), OSError(404), 1),
    ],
)
def test_only_errors_worth_it_are_retried_and_the_last_is_raised(style, on, error, calls):
    dependency = Flaky(error=error)
    with pytest.raises(type(error)):
        style.call(quick(3, on=on)(style.function(dependency)))
    assert dependency.calls == calls


@pytest.mark.parametrize("error", [asyncio.CancelledError, KeyboardInterrupt, StopIteration])
def test_interruptions_pass_unchanged(error):
    dependency = Flaky(error=error())
    with pytest.raises(error):
        quick(3, on=OSError)(dependency)()
    assert dependency.calls == 1


@given(st.integers(1, 10**30), st.floats(0.001, 1000))
def test_a_delay_stays_under_its_ceiling(attempt, initial):
    retry = Retry(initial=initial, maximum=1000)
    assert 0 <= retry.delay(attempt) <= min(1000, initial * 2 ** min(attempt - 1, 50))


def test_the_defaults_start_within_a_second_and_last_about_an_hour():
    retry = Retry()
    assert max(retry.delay(1) for _ in range(100)) <= 1
    mean = sum(retry.delay(n) for n in range(1, retry.attempts) for _ in range(200)) / 200
    assert 50 * 60 < mean < 70 * 60


def test_failures_at_one_moment_spread_evenly_even_if_workers_seed_alike():
    def delay():
        random.seed(1)
        return Retry(initial=10).delay(1)

    state = random.getstate()
    per_second = Counter(int(delay()) for _ in range(1000))
    random.setstate(state)
    assert len(per_second) == 10
    assert max(per_second.values()) < 180


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_nested_retries_make_as_many_calls_as_the_most_generous(levels):
    function = dependency = Flaky()
    for attempts in levels:
        function = quick(attempts)(function)
    with pytest.raises(ConnectionError):
        function()
    assert dependency.calls == max(levels)


def test_the_budget_crosses_threads_and_tasks(style):
    dependency = Flaky()
    function = style.function(dependency)
    for _ in range(3):
        function = Policy(quick(3), timeout=30)(function)
    with pytest.raises(ConnectionError):
        style.call(function)
    assert dependency.calls == 3


def test_inner_calls_that_recover_leave_the_budget_to_the_others():
    job = quick(3)(lambda: [quick(3)(Flaky(2))() for _ in range(10)])
    assert job() == ["ok"] * 10


def test_retry_later_is_waited_out_unless_it_is_above_the_maximum(style):
    started = time.monotonic()
    assert style.call(quick(2)(style.function(Flaky(1, RetryLater(0.05))))) == "ok"
    assert time.monotonic() - started >= 0.049
    with pytest.raises(RetryLater):
        style.call(quick(2)(style.function(Flaky(1, RetryLater("1h")))))


def test_no_wait_starts_that_would_end_after_the_deadline(style):
    dependency = Flaky(error=RetryLater(100))
    with deadline(50), pytest.raises(RetryLater):
        style.call(quick(5)(style.function(dependency)))
    assert dependency.calls == 1

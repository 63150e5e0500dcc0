"""Retries with full jitter, and the budget that nested retries share."""

import random
import sys
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import tenacity

from outbox.durations import Duration, seconds
from outbox.errors import ConfigurationError, UsageError
from outbox.outcomes import Reject, RetryLater
from outbox.resilience.calls import Call, Guard, Proceed
from outbox.resilience.events import record
from outbox.resilience.options import Errors, error_filter, whole_number
from outbox.resilience.timeout import remaining

LONGEST_WAIT_IN_A_HANDLER = 1.0

# Workers that seed the global generator alike, or are forked from one parent, would retry in step.
_jitter = random.SystemRandom()


@dataclass(slots=True)
class _Budget:
    """Retries spent on one failing call, by every level. Each level stops at its own `attempts`."""

    spent: int
    durable: bool
    spent_inside: int = 0


BUDGET: ContextVar[_Budget | None] = ContextVar("sagabox_retry_budget", default=None)


def durable_budget(attempt: int) -> _Budget:
    """For an attempt of a handler or step. Only in the first may the functions it calls retry in place."""
    return _Budget(0 if attempt <= 1 else sys.maxsize, durable=True)


def queueing_time(wait: float) -> float:
    """How long a decorated call may queue. In a handler or step it leaves half the time for the work,
    since a refusal spends no attempt and a timeout does."""
    budget, left = BUDGET.get(), remaining()
    return wait if left is None else min(wait, left / 2 if budget and budget.durable else left)


class Retry(Guard):
    """Try up to `attempts` times. The wait is random, up to `initial` doubled each time, up to `maximum`.

    By default `initial` is a second and `maximum` ten minutes, which makes about an hour in all.
    `on` names the errors to retry, as classes or a predicate. `Reject` is never retried.
    """

    def __init__(
        self,
        *,
        attempts: int = 21,
        initial: Duration | None = None,
        maximum: Duration | None = None,
        on: Errors = Exception,
    ) -> None:
        self.attempts = whole_number(attempts, "Retry's attempts")
        cap = None if maximum is None else seconds(maximum, "Retry's maximum", zero=True)
        if initial is None:
            initial = 1.0 if cap is None else min(1.0, cap)
        self.initial = seconds(initial, "Retry's initial", zero=True)
        self.maximum = max(600.0, self.initial) if cap is None else cap
        if self.initial > self.maximum:
            raise ConfigurationError(
                f"Retry's initial ({self.initial:g} s) is above its maximum ({self.maximum:g} s). "
                "Lower the one or raise the other."
            )
        self._matches = error_filter(on, "Retry's on")

    def __repr__(self) -> str:
        return f"Retry(attempts={self.attempts}, initial={self.initial:g}, maximum={self.maximum:g})"

    def delay(self, attempt: int) -> float:
        """The seconds to wait after attempt number `attempt`, counted from 1, has failed."""
        return _jitter.uniform(0, self.longest_delay(attempt))

    def longest_delay(self, attempt: int) -> float:
        return min(self.maximum, self.initial * 2.0 ** min(attempt - 1, 100))

    def worth_retrying(self, error: BaseException) -> bool:
        return isinstance(error, Exception) and not isinstance(error, Reject) and bool(self._matches(error))

    async def _run(self, call: Call, proceed: Proceed) -> Any:
        outer = BUDGET.get()
        budget = _Budget(outer.spent, outer.durable) if outer else _Budget(0, durable=False)

        def wanted(error: BaseException) -> bool:
            if isinstance(error, RetryLater):
                return not budget.durable and error.delay <= self.maximum
            return self.worth_retrying(error) and not isinstance(error, ConfigurationError | UsageError)

        def wait(state: tenacity.RetryCallState) -> float:
            error = state.outcome and state.outcome.exception()
            return (error.delay if isinstance(error, RetryLater) else 0) + self.delay(state.attempt_number)

        def stop(state: tenacity.RetryCallState) -> bool:
            budget.spent = max(budget.spent, budget.spent_inside)
            left = remaining()
            return (
                budget.spent + 1 >= self.attempts
                or (left is not None and state.upcoming_sleep >= left)
                # The handler's own retry waits for free, where this one would hold its transaction.
                or (budget.durable and state.upcoming_sleep > LONGEST_WAIT_IN_A_HANDLER)
            )

        def spend(_: tenacity.RetryCallState) -> None:
            budget.spent += 1
            record("retry", call.name)

        async def attempt() -> Any:
            return await proceed()

        retrying = tenacity.AsyncRetrying(
            sleep=call.sleep,
            retry=tenacity.retry_if_exception(wanted),
            wait=wait,
            stop=stop,
            before_sleep=spend,
            reraise=True,
        )
        token = BUDGET.set(budget)
        try:
            return await retrying(attempt)
        except Exception:
            if outer:
                outer.spent_inside = max(outer.spent_inside, budget.spent, budget.spent_inside)
            raise
        finally:
            BUDGET.reset(token)

"""The circuit breaker.

Closed, it counts failures in a row. Open, it lets nothing through for `reset_after`. Half open, it lets one
probe through, whose success closes it and whose failure opens it again.
"""

import threading
import time
from typing import Any, Literal

from outbox.durations import Duration, seconds
from outbox.outcomes import Reject, RetryLater
from outbox.resilience.calls import Call, Guard, Proceed
from outbox.resilience.errors import BreakerOpen
from outbox.resilience.events import Event, log, record
from outbox.resilience.options import Errors, error_filter, whole_number

_PROBE_POLL = 0.1


class Breaker(Guard):
    """Stop calling a dependency after `failures` failures in a row. As a decorator, raises `BreakerOpen`.

    `Reject`, and any error that `on` does not name, is an answer: the dependency is up. `RetryLater` and
    cancellation say nothing either way. `name` labels log lines and metrics.
    """

    def __init__(
        self,
        *,
        failures: int = 5,
        reset_after: Duration = 5,
        on: Errors = Exception,
        name: str | None = None,
    ) -> None:
        self.failures = whole_number(failures, "Breaker's failures")
        self.reset_after = seconds(reset_after, "Breaker's reset_after")
        self.name = name
        self._matches = error_filter(on, "Breaker's on")
        self._lock = threading.Lock()
        self._in_a_row = 0
        self._open_until: float | None = None
        self._probing = False
        self._era = 0  # Changes with the state, so that a slow call cannot pass for the probe.

    def __repr__(self) -> str:
        return f"Breaker(failures={self.failures}, reset_after={self.reset_after:g})"

    @property
    def state(self) -> Literal["closed", "open", "half-open"]:
        until = self._open_until
        return "closed" if until is None else "open" if time.monotonic() < until else "half-open"

    def wait(self) -> float:
        """0 to go ahead, else the seconds to wait before asking again. Never blocks.

        After a 0, call one of `succeeded`, `failed` and `abandoned`: the caller may hold the only probe.
        """
        return self._enter()[0]

    def succeeded(self) -> None:
        self._settle(True, None)

    def failed(self) -> None:
        self._settle(False, None)

    def abandoned(self) -> None:
        """The call ended with no verdict. If it was the probe, another may be made."""
        self._settle(None, None)

    def _enter(self) -> tuple[float, int]:
        with self._lock:
            if self._open_until is None:
                return 0, self._era
            if self._probing:
                return min(self.reset_after, _PROBE_POLL), self._era
            left = self._open_until - time.monotonic()
            if left > 0:
                return left, self._era
            self._probing = True
            self._era += 1
            return 0, self._era

    def _verdict(self, error: BaseException | None) -> bool | None:
        if error is None or isinstance(error, Reject):
            return True
        if isinstance(error, RetryLater) or not isinstance(error, Exception):
            return None
        return not self._matches(error)

    def _leave(self, era: int, error: BaseException | None, name: str) -> None:
        healthy = None
        try:
            healthy = self._verdict(error)
        finally:  # A predicate that raises must not keep the probe.
            self._settle(healthy, era, name)

    def _settle(self, healthy: bool | None, era: int | None, name: str = "a dependency") -> None:
        event: Event
        with self._lock:
            closed = self._open_until is None
            if era not in (None, self._era) or not (closed or self._probing):
                return
            self._probing = False
            if healthy is None:
                return
            self._in_a_row = 0 if healthy else self._in_a_row + 1
            if healthy and not closed:
                self._open_until, event = None, "breaker_closed"
            elif self._in_a_row >= self.failures:
                self._open_until, event = time.monotonic() + self.reset_after, "breaker_opened"
            else:
                return
            self._era += 1
        name = self.name or name
        if healthy:
            log.info("The breaker of %s closed", name)
        elif closed:
            log.warning("The breaker of %s opened, and probes every %g s", name, self.reset_after)
        else:
            return
        record(event, name)

    def _refusal(self, wait: float, name: str) -> BreakerOpen:
        record("breaker_refused", self.name or name)
        return BreakerOpen(wait, f"The breaker of {self.name or name} is open; ask again in {wait:.3g} s.")

    async def _run(self, call: Call, proceed: Proceed) -> Any:
        wait, era = self._enter()
        if wait:
            raise self._refusal(wait, call.name)
        try:
            result = await proceed()
        except BaseException as error:
            self._leave(era, error, call.name)
            raise
        self._leave(era, None, call.name)
        return result

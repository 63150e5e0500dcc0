"""Timeouts, and the deadline that shrinks down a chain of calls."""

import asyncio
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

from outbox.durations import Duration, seconds
from outbox.resilience.calls import Call, Guard, Proceed, finish
from outbox.resilience.errors import TimedOut
from outbox.resilience.events import record

DEADLINE: ContextVar[float | None] = ContextVar("sagabox_deadline", default=None)
"""When the current work must end, by `time.monotonic`. Set it through `deadline`."""

ABANDONED: ContextVar[tuple[list[Future[Any]], ...]] = ContextVar("sagabox_abandoned", default=())
"""For each enclosing bulkhead, the threads that timed out inside it. They keep its slot until they end."""


@contextmanager
def deadline(within: Duration | None) -> Iterator[None]:
    """Bring the deadline forward to `within` from now. It never moves back, and stops nothing itself."""
    if within is not None:
        overdue = isinstance(within, int | float) and within < 0
        within = 0.0 if overdue else seconds(within, "A deadline", zero=True)
    token = DEADLINE.set(nearer_deadline(within))
    try:
        yield
    finally:
        DEADLINE.reset(token)


def nearer_deadline(within: float | None) -> float | None:
    return DEADLINE.get() if within is None else time.monotonic() + bounded(within)


def remaining() -> float | None:
    """The seconds left until the nearest deadline, or None without one. Pass it to a client's `timeout=`."""
    end = DEADLINE.get()
    return None if end is None else max(0.0, end - time.monotonic())


def bounded(duration: float) -> float:
    """`duration`, or what is left until the deadline if that is less."""
    left = remaining()
    return duration if left is None else min(duration, left)


class Timeout(Guard):
    """Raise `TimedOut` after `duration`, or at an enclosing deadline if that comes first.

    An `async def` is cancelled. A `def` runs on a thread of its own, which cannot be killed: the caller
    stops waiting, and the function runs on.
    """

    def __init__(self, duration: Duration) -> None:
        self.seconds = seconds(duration, "Timeout's duration")

    def __repr__(self) -> str:
        return f"Timeout({self.seconds:g})"

    async def _run(self, call: Call, proceed: Proceed) -> Any:
        allowed = bounded(self.seconds)
        if allowed <= 0:
            raise _timed_out(call, "was not started: its deadline had passed")
        with deadline(allowed):
            if call.blocking:
                return await _on_thread(call, proceed, allowed)
            try:
                async with asyncio.timeout(allowed) as timer:
                    return await proceed()
            except TimeoutError as error:
                if not timer.expired():
                    raise
                raise _timed_out(call, f"was cancelled after {allowed:.3g} s") from error


async def _on_thread(call: Call, proceed: Proceed, allowed: float) -> Any:
    outcome: Future[Any] = Future()

    def work() -> None:
        try:
            outcome.set_result(finish(proceed()))
        except BaseException as error:
            outcome.set_exception(error)

    # An executor would join a hung thread at exit, and the process could never stop.
    threading.Thread(target=copy_context().run, args=[work], name=f"timeout-{call.name}", daemon=True).start()
    if await call.wait(outcome, allowed):
        return outcome.result()
    for threads in ABANDONED.get():
        threads.append(outcome)
    raise _timed_out(call, f"did not return within {allowed:.3g} s, and its thread may still be running")


def _timed_out(call: Call, what: str) -> TimedOut:
    record("timeout", call.name)
    return TimedOut(f"{call.name} {what}.")

"""Several deliveries on one visit to a thread, since the visit costs more than a quick handler does.

Each keeps its own transaction, timeout and outcome. A slow one holds up no other: after a moment the event
loop takes back those that have not begun.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import closing, suppress
from contextvars import copy_context
from typing import TypeVar

from outbox.resilience.calls import finish
from relay.delivery.target import Deliver, Delivery, Outcome, within
from relay.delivery.threads import as_failure
from relay.delivery.transactions import Chain

T = TypeVar("T")

MOST_DELIVERIES = 16
_PATIENCE_SECONDS = 0.05


class Trip:
    def __init__(self, deliveries: Sequence[Delivery], deliver: Deliver) -> None:
        self._deliver, self._threads, self._target = deliver, deliveries[0].threads, deliveries[0].target
        self._waiting, self._ended = deque(deliveries), deque[Outcome]()
        self._chain = Chain(deliveries[0].store)
        self._open = dict.fromkeys(deliveries)

    async def outcomes(self) -> AsyncGenerator[Outcome, None]:
        """One for each delivery. Those that never began come last first, to go back in their order."""
        thread, timeout = self._threads.run(self._work), self._target.timeout
        try:
            await asyncio.wait([thread], timeout=min(_PATIENCE_SECONDS, timeout))
            taken_back = [Outcome(delivery, began=False) for delivery in _drain(self._waiting)]
            for outcome in [*reversed(taken_back), *_drain(self._ended)]:
                del self._open[outcome.delivery]
                yield outcome
            for slow in self._open:  # at most one
                try:
                    await within(timeout, thread, since=slow.started)
                except Exception as error:
                    self._ended.append(Outcome(slow, error=error))
                yield self._ended[0]
        finally:
            self._waiting.clear()
            thread.cancel()

    def _work(self) -> None:
        with closing(self._chain) as chain:
            for delivery in _drain(self._waiting):
                delivery.started, delivery.chain, delivery.on_its_thread = time.monotonic(), chain, True
                chain.goes_on = bool(self._waiting)
                self._ended.append(outcome := self._attempt(delivery))
                if outcome.error is not None:
                    return  # it may be an outage, which the lane must pace

    def _attempt(self, delivery: Delivery) -> Outcome:
        if not delivery.wanted():
            return Outcome(delivery, began=False)
        try:
            return Outcome(delivery, copy_context().run(finish, self._deliver(delivery)))
        except BaseException as error:
            return Outcome(delivery, error=as_failure(error))


def _drain(shared: deque[T]) -> Iterator[T]:
    """Each item goes to just one of the threads that do this."""
    with suppress(IndexError):
        while True:
            yield shared.popleft()

"""A bound on the calls that one dependency may have in flight."""

import random
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from outbox.durations import Duration, seconds
from outbox.resilience.calls import Call, Guard, Proceed
from outbox.resilience.errors import BulkheadFull
from outbox.resilience.events import record
from outbox.resilience.options import whole_number
from outbox.resilience.retry import queueing_time
from outbox.resilience.slots import Slots
from outbox.resilience.timeout import ABANDONED


class Bulkhead(Guard):
    """At most `limit` calls at once in this process. Others queue for `wait`, then get `BulkheadFull`.

    Past `queue` waiting callers, the next is refused at once. A thread that timed out keeps its slot
    until it ends, so a hung dependency cannot gather threads.
    """

    def __init__(
        self, limit: int, *, wait: Duration = 10, queue: int = 10_000, name: str | None = None
    ) -> None:
        self.limit = whole_number(limit, "Bulkhead's limit")
        self.wait = seconds(wait, "Bulkhead's wait", zero=True)
        self.queue = whole_number(queue, "Bulkhead's queue")
        self.name = name
        self._slots = Slots(limit)

    def __repr__(self) -> str:
        return f"Bulkhead({self.limit}, wait={self.wait:g})"

    @property
    def in_use(self) -> int:
        return self.limit - self._slots.free

    async def _enter(self, call: Call, patience: float) -> None:
        if self._slots.waiting >= self.queue or not await self._slots.acquire(call, patience):
            name = self.name or call.name
            record("bulkhead_refused", name)
            raise BulkheadFull(
                random.uniform(0.5, 1.5), f"All {self.limit} slots of the bulkhead of {name} are taken."
            )

    def _leave(self, threads: Sequence[Future[Any]]) -> None:
        running = [thread for thread in threads if not thread.done()]
        if running:
            running[0].add_done_callback(lambda _: self._leave(threads))
        else:
            self._slots.release()

    async def _run(self, call: Call, proceed: Proceed) -> Any:
        await self._enter(call, queueing_time(self.wait))
        threads: list[Future[Any]] = []
        token = ABANDONED.set((*ABANDONED.get(), threads))
        try:
            return await proceed()
        finally:
            self._leave(threads)
            ABANDONED.reset(token)

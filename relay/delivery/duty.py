"""Work that relays share out by lease."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence, Set

from outbox.store.settling import Claim
from relay.delivery.waiting import end


class Duty(ABC):
    parts = 1

    def __init__(self, name: str, capabilities: Sequence[str] = ()) -> None:
        self.name = name
        self.capabilities = capabilities
        self.claim = Claim(name, {})
        self.serving: Set[int] = frozenset()
        """The claimed partitions in which new work may start. The others are on their way out."""
        self.trouble: str | None = None
        """Why the target cannot be reached, if it cannot."""

    def assign(self, claim: Claim, serving: Set[int]) -> None:
        """Called when either has changed."""
        self.claim, self.serving = claim, serving

    def inherit(self) -> None:  # noqa: B027
        """Partitions have come from a relay that died."""

    def resume(self) -> None:  # noqa: B027
        """The leases are known to hold again, after a time when they were not."""

    @abstractmethod
    def busy(self) -> Set[int]:
        """The partitions that cannot be released yet."""

    def lingering(self) -> Set[int]:
        """The partitions with a long task, which are better served on than left idle until it ends."""
        return frozenset()

    @abstractmethod
    async def run(self) -> None: ...


class SoleDuty(Duty):
    """A duty that one relay does at a time."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._task: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()

    @abstractmethod
    async def perform(self) -> None:
        """Runs until it is cancelled, which it is when the lease goes."""

    def assign(self, claim: Claim, serving: Set[int]) -> None:
        super().assign(claim, serving)
        self._changed.set()

    def busy(self) -> Set[int]:
        return {0} if self._task and not self._task.done() else set()

    async def run(self) -> None:
        while True:
            async with asyncio.TaskGroup() as group:
                self._task = group.create_task(self.perform()) if self.serving else None
                try:
                    await self._changed.wait()
                    self._changed.clear()
                    await end([self._task] if self._task else [])
                except asyncio.CancelledError:  # also while the task was ending
                    await end([self._task] if self._task else [])
                    raise
            self.trouble = None

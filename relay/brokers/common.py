"""What several adapters need."""

import asyncio
import logging
import time
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from outbox.broker import Consumer
from outbox.message import Message
from outbox.outcomes import Reject, RetryLater

T = TypeVar("T")

log = logging.getLogger("relay.brokers")


def too_large(size: int, limit: int, remedy: str) -> Reject:
    return Reject(
        f"The message is too large: {size:,} bytes, where the broker's limit is {limit:,}. "
        f"Send a reference to the data, or {remedy}."
    )


def with_outages(
    failures: dict[str, Exception], outages: dict[str, Exception], total: int
) -> dict[str, Exception] | None:
    """The result of `publish`, where `outages` are failures that are not their message's fault.

    If nothing was stored the broker is down. Otherwise only a part of it is, and the rest must flow.
    """
    if outages and len(outages) == total:
        raise next(iter(outages.values()))
    for message_id, error in outages.items():
        failures[message_id] = RetryLater(2, str(error) or type(error).__name__)
    return failures or None


class Every:
    """`due()` is true at first, and then once per interval."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._next = 0.0

    def due(self) -> bool:
        now = time.monotonic()
        if now < self._next:
            return False
        self._next = now + self._interval
        return True


class CheckingConsumer(Consumer):
    """Asks the broker before it reports an empty stream, since `until_idle` takes that report as final.

    Silence alone proves nothing: a client may still be connecting, or the messages on their way.
    """

    async def receive(self, limit: int, wait: float) -> Sequence[Message[Any]]:
        deadline = time.monotonic() + wait
        while not (messages := await self._take(limit, min(1, max(0.01, deadline - time.monotonic())))):
            if (late := time.monotonic() - deadline) >= 0 and await self._is_drained():
                break
            if late > 15:
                raise ConnectionError("The broker holds messages for this group, but does not send them.")
        return messages

    @abstractmethod
    async def _take(self, limit: int, wait: float) -> Sequence[Message[Any]]:
        """What comes within `wait` seconds. It may return none sooner."""

    @abstractmethod
    async def _is_drained(self) -> bool: ...


class Arrivals(Generic[T]):
    """What a client's callback has delivered and `receive` has not yet taken."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._error: BaseException | None = None
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._items)

    def add(self, item: T) -> None:
        self._items.append(item)
        self._changed.set()

    def fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._changed.set()

    def wake(self) -> None:
        self._changed.set()

    async def take(self, limit: int, wait: float) -> list[T]:
        if not self._items and not self._error:
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._changed.wait()
        if self._error:
            raise self._error
        taken, self._items = self._items[:limit], self._items[limit:]
        return taken

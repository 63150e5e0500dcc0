"""The broker between the services of one harness."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from outbox.broker import Broker, Consumer
from outbox.message import Message
from outbox.topics import matches_any
from relay.delivery.waiting import nudged


class _Queue(Consumer):
    def __init__(self) -> None:
        self.patterns: list[str] = []
        self.messages: list[Message[Any]] = []
        self.arrived = asyncio.Event()
        self.reader = asyncio.Lock()
        self._received = 0

    async def receive(self, limit: int, wait: float) -> Sequence[Message[Any]]:
        if not self.messages:
            await nudged(self.arrived, wait)
        batch = self.messages[:limit]
        self._received = len(batch)
        return batch

    async def acknowledge(self) -> None:
        del self.messages[: self._received]


class MemoryBroker(Broker):
    """It takes what nobody subscribes to, since that may be meant for a service outside the test."""

    stops_key_on_failure = True

    def __init__(self) -> None:
        self._queues: defaultdict[str, _Queue] = defaultdict(_Queue)

    @property
    def is_empty(self) -> bool:
        return not any(queue.messages for queue in self._queues.values())

    async def publish(self, messages: Sequence[Message[Any]]) -> None:
        for queue in self._queues.values():
            if wanted := [message for message in messages if matches_any(queue.patterns, message.topic)]:
                queue.messages += wanted
                queue.arrived.set()

    async def subscribe(self, group: str, patterns: Sequence[str]) -> None:
        self._queues[group].patterns = sorted({*self._queues[group].patterns, *patterns})

    @asynccontextmanager
    async def consume(self, group: str, patterns: Sequence[str]) -> AsyncIterator[Consumer]:
        async with self._queues[group].reader:
            yield self._queues[group]

"""A running relay's connection to one broker."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from outbox.broker import Broker
from relay.delivery.target import within


class Link:
    def __init__(
        self,
        name: str,
        broker: Broker,
        *,
        carries: Callable[[Sequence[str]], list[str]],
        groups: Mapping[str, Sequence[str]],
        timeout: float,
    ) -> None:
        self.name, self.broker, self.timeout = name, broker, timeout
        self.carries = carries
        """Those of the given patterns whose topics can come through this broker."""
        self.is_ready = False
        self._groups = groups if broker.can_consume else {}
        self._opened = False
        self._opening = asyncio.Lock()

    async def ready(self) -> None:
        """Connect, and subscribe this application's groups: nothing may be published before that."""
        async with self._opening:
            if not self._opened:
                await within(self.timeout, self.broker.open())
                self._opened = True
            if not self.is_ready:
                for group, patterns in self._groups.items():
                    if carried := self.carries(patterns):
                        await within(self.timeout, self.broker.subscribe(group, carried))
                self.is_ready = True

    async def close(self) -> None:
        await within(self.timeout, self.broker.close())

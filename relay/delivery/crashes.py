"""Finding the message that kills the process, without a write for every message.

After a relay has died, its successor counts a crash against each of the first messages before running it.
The count is taken back when the run ends, however it ends. A message that is read with a count is a
suspect. Suspects run a batch at a time, and for their last chance a message at a time, so that only the
guilty one is counted out.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress

import sqlalchemy as sa

from outbox.store import settling
from outbox.store.rows import BEFORE_ALL, Stored
from relay.delivery.errors import Conflict, Outage, Split
from relay.delivery.target import Deliver, Delivery, Failures
from relay.delivery.verdicts import Crashed

MOST_CRASHES = 3


class CrashWatch:
    def __init__(self, one_suspect: asyncio.Lock, window_size: int) -> None:
        self._one_suspect = one_suspect
        self._window_size = window_size
        self._left = 0
        self._up_to = BEFORE_ALL
        self._survived: dict[int, int] = {}
        """By sequence number, the true counts that the database could not be told."""

    def start(self) -> None:
        self._left = self._window_size

    def note(self, page: Sequence[Stored], *, more: bool) -> None:
        for message in page if self._survived else ():
            message.crashes = min(message.crashes, self._survived.pop(message.seq, message.crashes))
        if self._left > 0:
            self._up_to = max(self._up_to, page[-1].seq)
            self._left = self._left - len(page) if more else 0

    def covers(self, batch: Sequence[Stored]) -> bool:
        return any(message.crashes or message.seq <= self._up_to for message in batch)

    async def deliver(self, delivery: Delivery, deliver: Deliver) -> Failures | None:
        crashes = max(message.crashes for message in delivery.messages)
        if not crashes:
            return await self._counted(delivery, deliver)
        if len(delivery.messages) > 1 and crashes >= MOST_CRASHES - 1:
            raise Split
        if crashes >= MOST_CRASHES:
            raise Crashed(
                f"The relay died {crashes} times while running this message. "
                "Look for a crash or a lack of memory in its handler, then redrive it."
            )
        async with self._one_suspect:
            return await self._counted(delivery, deliver)

    async def _counted(self, delivery: Delivery, deliver: Deliver) -> Failures | None:
        before = {message.seq: message.crashes for message in delivery.messages}
        try:
            await _count(delivery, {seq: crashes + 1 for seq, crashes in before.items()})
            failures = await deliver(delivery)
        except Exception:
            await self._take_back(delivery, before)  # it may not have come as far as its crash
            raise
        await self._take_back(delivery, dict.fromkeys(before, 0))
        return failures

    async def _take_back(self, delivery: Delivery, crashes: Mapping[int, int]) -> None:
        """At once, since the next suspect may kill the process before these are settled."""
        if delivery.settled:
            return
        with suppress(Outage, Conflict, settling.Fenced):
            await _count(delivery, crashes)
            return
        if len(self._survived) > self._window_size:
            self._survived.clear()  # most have gone to other relays
        self._survived.update(crashes)


async def _count(delivery: Delivery, crashes: Mapping[int, int]) -> None:
    def write(connection: sa.Connection) -> None:
        for count in set(crashes.values()):
            alike = [message for message in delivery.messages if crashes[message.seq] == count]
            settling.count_crashes(connection, delivery.claim, alike, count)

    await delivery.transact(write)

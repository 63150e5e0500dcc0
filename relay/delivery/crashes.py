"""Finding the message that kills the process, without a write for every message.

After a relay has died, its successor counts a crash against each of the first messages before running it.
Finishing wipes the count. A message that is read with a count is a suspect, and suspects run one at a
time, so that only the guilty one is counted again.
"""

import asyncio
from collections.abc import Sequence

from outbox.store import settling
from outbox.store.rows import BEFORE_ALL, Stored
from relay.delivery.errors import Split
from relay.delivery.target import Deliver, Delivery, Failures
from relay.delivery.verdicts import Crashed

MOST_CRASHES = 3


class CrashWatch:
    def __init__(self, one_suspect: asyncio.Lock, window_size: int) -> None:
        self._one_suspect = one_suspect
        self._window_size = window_size
        self._left = 0
        self._up_to = BEFORE_ALL

    def start(self) -> None:
        self._left = self._window_size

    def note(self, page: Sequence[Stored], *, more: bool) -> None:
        if self._left > 0:
            self._up_to = max(self._up_to, page[-1].seq)
            self._left = self._left - len(page) if more else 0

    def covers(self, batch: Sequence[Stored]) -> bool:
        return any(message.crashes or message.seq <= self._up_to for message in batch)

    async def deliver(self, delivery: Delivery, deliver: Deliver) -> Failures | None:
        async def counted() -> Failures | None:
            await delivery.transact(lambda db: settling.expect_crash(db, delivery.claim, delivery.messages))
            return await deliver(delivery)

        crashes = max(message.crashes for message in delivery.messages)
        if not crashes:
            return await counted()
        if len(delivery.messages) > 1:
            raise Split
        if crashes >= MOST_CRASHES:
            raise Crashed(
                f"The relay died {crashes} times while running this message. "
                "Look for a crash or a lack of memory in its handler, then redrive it."
            )
        async with self._one_suspect:
            return await counted()

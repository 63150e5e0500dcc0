"""Retention. It never touches a message that is pending, held or dead."""

import asyncio
import logging
from collections.abc import Callable, Sequence

import sqlalchemy as sa

from outbox import tables
from outbox.store import appending, history
from relay.delivery.duty import SoleDuty
from relay.delivery.errors import summary
from relay.delivery.store import Store

log = logging.getLogger("relay")

Chore = Callable[[sa.Connection], int]
"""Deletes one bounded batch in its own transaction, and returns how many rows that was."""

_TALLY_SECONDS = 86400


def retention(*, keep_history: float, dedupe_for: float) -> list[Chore]:
    since = 0.0

    def forget_ids(connection: sa.Connection) -> int:
        nonlocal since
        count, since = appending.forget_sightings(connection, dedupe_for, 2000, since)
        return count

    return [
        lambda connection: history.trim(connection, tables.history, keep_history, 200),
        forget_ids,
        lambda connection: history.trim(connection, tables.tallies, _TALLY_SECONDS, 2000),
    ]


class Housekeeping(SoleDuty):
    def __init__(self, store: Store, chores: Sequence[Chore], interval: float) -> None:
        super().__init__("duty:housekeeping")
        self._store, self._chores, self._interval = store, chores, interval

    async def perform(self) -> None:
        while True:
            chores = self._chores
            try:
                # In turns, so that a large arrear in one table does not let the others grow.
                while chores := [chore for chore in chores if await self._store.transact(chore) > 1]:
                    await asyncio.sleep(0.01)
            except Exception as error:
                log.warning("Retention failed, and will run again: %s", summary(error))
            await asyncio.sleep(self._interval)

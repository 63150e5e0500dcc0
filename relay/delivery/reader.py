"""Moves messages between the database and a lane's window: reading, parking and unparking.

One task does all three in turn. A read that overlapped a park could miss the new hold on its key.
"""

import asyncio
import logging
import math
import time
from typing import TYPE_CHECKING

from outbox.store import parking, reading, settling, wake
from outbox.store.rows import BEFORE_ALL, Stored
from outbox.store.settling import Fenced
from relay.delivery.errors import summary
from relay.delivery.verdicts import UNROUTED
from relay.delivery.waiting import nudged

if TYPE_CHECKING:
    from relay.delivery.lane import Lane

log = logging.getLogger("relay")

_FLOOR_SECONDS = 0.25
_GATHER_SECONDS = 0.05
_CROWDED_SECONDS = 1.0
"""How long slow keys may fill the window before their followers are parked to let other keys in."""


class Reader:
    def __init__(self, lane: "Lane", *, page: int, poll: float, source: str) -> None:
        self._lane, self._window, self._store = lane, lane.window, lane.store
        self._page, self._poll, self._source = page, poll, source
        self._limit = page
        self._returned: list[int] = []
        """Messages that came back below the floor, and so must be read by number."""
        self._waiting_for: set[str] = set()
        self._generation = self._disconnects = 0
        self._read_at = self._floor_at = self._found_at = self._next_read = self._gather_until = 0.0
        self._next_due = math.inf
        self._must_sync = False

    @property
    def is_stale(self) -> bool:
        """After a failover the database may have gone back in time, and the floor with it."""
        return self._disconnects != self._store.disconnects

    def expect_due(self, within: float) -> None:
        self._next_due = min(self._next_due, time.monotonic() + within)
        self._window.to_read.set()

    async def run(self) -> None:
        window = self._window
        while True:
            soonest = min(self._next_due, self._next_read or math.inf) - time.monotonic()
            await nudged(window.to_read, None if soonest == math.inf else soonest)
            try:
                await self._take_turn()
            except Exception as error:
                window.failed.clear()
                window.forget_queued()
                if isinstance(error, Fenced):
                    self._lane.membership.doubt()
                else:
                    log.warning("%s: the database failed: %s", self._lane.name, summary(error))
                    self._must_sync = True
                await asyncio.sleep(0.05 if isinstance(error, Fenced) else 0.5)

    async def _take_turn(self) -> None:
        lane, window, now = self._lane, self._window, time.monotonic()
        if now >= self._next_due:
            window.may_have_due, self._next_due = True, math.inf
        if 0 < self._next_read <= now:
            window.may_have_ready, self._next_read = True, 0
        if self.is_stale:
            self._disconnects = self._store.disconnects
            window.forget_queued()
        if self._must_sync and lane.claim.epochs:
            # A transaction whose answer we lost may still be committing. It holds these locks until then.
            await self._store.transact(settling.fence, lane.claim, list(lane.claim.epochs))
            self._must_sync = False
        if window.failed:
            await self._park_failed()
        if self._generation != window.generation:
            self._generation, self._returned = window.generation, []
        if not lane.serving or lane.paused:
            return
        if not self._returned and (window.may_have_due or not self._waiting_for <= window.queue.lines.keys()):
            await self._unpark()
        window.wakes_reader_at = math.inf if self._waiting_for else -1
        if not (window.may_have_ready or self._returned) or self._generation != window.generation:
            return
        if not self._has_room():
            window.wakes_reader_at = max(window.wakes_reader_at, 2 * self._page)
            window.wants_room.set()
            await self._make_room()
        elif window.queue and now < self._gather_until and not self._returned:
            self._next_read = self._gather_until  # the workers have enough: let a trickle gather
        else:
            await self._read()

    def _has_room(self) -> bool:
        held = self._window.messages
        if len(held) > 2 * self._page:
            return False
        return sum([len(message.body) for message in held.values()]) <= reading.PAGE_BYTES * 2

    async def _read(self) -> None:
        lane, window, floor = self._lane, self._window, self._window.floor
        only, started = self._returned, time.monotonic()
        if not only:
            window.may_have_ready = False
        level = floor.level
        page = await self._store.run(
            reading.read,
            lane.name,
            sorted(lane.serving),
            above=only[0] - 1 if only else level,
            skip=[] if only else [seq for seq in window.messages if seq > level],
            only=only,
            limit=self._limit,
            source=self._source,
        )
        if self._generation != window.generation:
            return
        if page.ready:
            lane.watch(page.ready, more=page.last is not None)
            window.add(page.ready)
        if page.held:
            await self._store.transact(parking.park, lane.claim, [], page.held)
        self._read_at = now = time.monotonic()
        if only:
            self._returned = [] if page.last is None else [seq for seq in only if seq > page.last]
        else:
            floor.has_read(page.last)
        if only or page.last is not None:
            window.may_have_ready = True
            window.to_read.set()
        if page.last is not None:  # large bodies cut a page short, and the rest of it was read for nothing
            self._limit = min(self._page, 2 * (len(page.ready) + len(page.held)) + 10)
        self._gather_until = now + _GATHER_SECONDS if page.last is None else 0
        if page.ready or page.held:
            self._found_at = now
        # Traffic comes in runs: look again soon, then ever later, until the shared poll is as good.
        pause = max(wake.QUIET * 3, now - self._found_at)
        self._next_read = now + pause if pause < self._poll else 0
        if not only and started - self._floor_at > _FLOOR_SECONDS and self._wants_floor():
            self._floor_at = started  # for the next read: before this one it would have delayed a message
            if frontier := await self._store.run(reading.frontier, lane.name, floor.level):
                floor.observe(*frontier)

    def _wants_floor(self) -> bool:
        """Only a floor that has caught up, after reads that found something, can gain from a look."""
        floor = self._window.floor
        return floor.level >= floor.safe and (
            floor.level == BEFORE_ALL or self._found_at > self._floor_at - 1
        )

    async def _park_failed(self) -> None:
        window = self._window
        verdicts = window.failed[:]
        held = [m for verdict in verdicts if verdict.holds for m in window.queue.evict(verdict.message.key)]
        await self._store.transact(parking.park, self._lane.claim, verdicts, held)
        del window.failed[: len(verdicts)]
        window.drop([*(verdict.message for verdict in verdicts), *held])
        window.queue.release(verdict.message.key for verdict in verdicts if verdict.reason != UNROUTED)
        window.to_run.set()
        if delays := [verdict.delay for verdict in verdicts if verdict.delay is not None]:
            self.expect_due(min(delays) + 0.001)

    async def _unpark(self) -> None:
        lane, window = self._lane, self._window
        window.may_have_due = False
        returned = await self._store.transact(
            parking.unpark, lane.claim, sorted(lane.serving), set(window.queue.lines), self._source
        )
        self._returned = [seq for seq in returned.seqs if seq <= window.floor.level]
        self._waiting_for = returned.waiting_for
        window.may_have_ready = True
        if returned.more:
            window.may_have_due = True
        elif returned.next_in is not None:
            self.expect_due(returned.next_in + 0.001)
        window.to_read.set()

    async def _make_room(self) -> None:
        """A few slow keys can fill the window. Their followers step aside if workers stand idle."""
        lane, window = self._lane, self._window
        crowded_in = self._read_at + _CROWDED_SECONDS - time.monotonic()
        if crowded_in > 0 or window.queue or not lane.has_idle_workers or lane.trouble:
            self._next_read = time.monotonic() + max(crowded_in, _CROWDED_SECONDS / 4)
            return
        lines: list[list[Stored]] = [
            line for key in list(window.queue.lines) if (line := window.queue.evict(key))
        ]
        if lines:
            await self._store.transact(parking.make_wait, lane.claim, lines)
            window.drop(message for line in lines for message in line)
            window.may_have_due = True

"""Waking lanes: by one shared poll, which is enough, and by writers' signals, which are faster."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from outbox.database import detach
from outbox.store import reading, wake
from relay.delivery.errors import summary
from relay.delivery.lane import Lane
from relay.delivery.store import Store
from relay.delivery.waiting import nudged

log = logging.getLogger("relay")

_RELISTEN_SECONDS = 1.0


class Poller:
    def __init__(self, store: Store, lanes: Mapping[str, Lane], interval: float) -> None:
        self._store, self._lanes, self._interval = store, lanes, interval

    async def run(self) -> None:
        loop = asyncio.get_running_loop()

        def from_any_thread(names: Iterable[str]) -> None:
            with suppress(RuntimeError):  # the loop has just closed
                loop.call_soon_threadsafe(self._wake, names)

        wake.listeners.add(from_any_thread)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._listen())
                while True:
                    await asyncio.sleep(self._interval)
                    try:
                        await self.poll()
                    except Exception as error:
                        log.debug("Polling failed: %s", summary(error))
        finally:
            wake.listeners.discard(from_any_thread)

    async def poll(self) -> None:
        floors = {name: lane.window.floor.level for name, lane in self._lanes.items()}
        for pulse in await self._store.run(reading.pulse, floors):
            self.act_on(pulse)

    def act_on(self, pulse: reading.Pulse) -> None:
        lane = self._lanes[pulse.lane]
        lane.set_paused(pulse.paused)
        if pulse.ready or lane.reader.is_stale:
            lane.wake()
        if pulse.due_in is not None:
            lane.reader.expect_due(pulse.due_in)

    def _wake(self, names: Iterable[str]) -> None:
        for name in names:
            if lane := self._lanes.get(name):
                lane.wake()

    async def _listen(self) -> None:
        while True:
            try:
                driver_connection = await self._store.run(self._open_listener)
                if driver_connection is None:
                    return
                try:
                    await self._relay_signals(driver_connection)
                finally:
                    driver_connection.close()
            except Exception as error:
                log.debug("Listening for writers failed: %s", summary(error))
            await asyncio.sleep(_RELISTEN_SECONDS)

    def _open_listener(self, connection: sa.Connection) -> Any:
        if not self._store.database.dialect.listen(connection):
            return None
        connection.commit()
        return detach(connection.connection)

    async def _relay_signals(self, driver_connection: Any) -> None:
        loop, readable, socket = asyncio.get_running_loop(), asyncio.Event(), driver_connection.fileno()
        loop.add_reader(socket, readable.set)
        try:
            while True:
                await nudged(readable)
                for signal in self._store.database.dialect.signals(driver_connection):
                    self._wake(wake.lanes_of(signal))
        finally:
            loop.remove_reader(socket)

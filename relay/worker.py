"""One run of a relay: its start, its tasks, and its orderly end."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

import sqlalchemy as sa
import tenacity

from outbox import tables
from outbox.errors import ConfigurationError
from outbox.store import reading
from outbox.store.rows import BEFORE_ALL
from outbox.store.statements import insert
from relay.delivery.errors import summary
from relay.delivery.housekeeping import Housekeeping
from relay.delivery.ingest import Ingest
from relay.delivery.lane import Lane
from relay.delivery.membership import Membership
from relay.delivery.poller import Poller
from relay.delivery.store import Store
from relay.planning import Plan, prepare

if TYPE_CHECKING:
    from relay.app import Relay

log = logging.getLogger("relay")

_TALLY_SECONDS = 5.0
_BRIEFLY_SECONDS = 5.0


class Worker:
    def __init__(self, app: "Relay", *, until_idle: bool, store_type: type[Store] = Store) -> None:
        self.store = store_type(app.database, owner=secrets.token_hex(8), lease=app.settings.lease)
        self.membership = Membership(self.store)
        self.lanes: dict[str, Lane] = {}
        self.ingests: list[Ingest] = []
        self._app = app
        self._until_idle = until_idle
        self._loop = asyncio.get_running_loop()
        self.stopping = asyncio.Event()
        self._stop_requests = 0
        self._tallied: dict[str, tuple[int, int]] = {}
        self._tallying = asyncio.Lock()

    def stop(self) -> None:
        self._stop_requests += 1
        with suppress(RuntimeError):  # it has ended already
            self._loop.call_soon_threadsafe(self.stopping.set)

    async def ended(self) -> None:
        await asyncio.wait([self.main])

    @asynccontextmanager
    async def running(self, *, reroute: bool) -> AsyncIterator[None]:
        try:
            plan = await self.start(reroute)
            self.main = asyncio.create_task(self._run(plan), name="relay")
            try:
                await self._subscribe(plan)
                yield
            finally:
                self.stopping.set()
                await self.main
        finally:
            self.store.close()
            await self._app.database.aclose()

    async def start(self, reroute: bool) -> Plan:
        settings, store = self._app.settings, self.store
        racing = tenacity.AsyncRetrying(**store.database.after_lost_races)  # with relays that start now
        try:
            plan: Plan = await racing(store.transact, prepare, self._app, reroute=reroute)
        except (sa.exc.DBAPIError, TimeoutError) as error:
            raise ConfigurationError(
                f"The database {store.database} cannot be used: {summary(error)}. "
                "Check the URL, and that the server is running."
            ) from None
        one_suspect = asyncio.Lock()
        for lane in plan.lanes:
            self.lanes[lane.name] = Lane(
                lane,
                store,
                self.membership,
                source=plan.service,
                poll=settings.poll,
                one_suspect=one_suspect,
                middleware=self._app.middleware,
            )
        self.ingests = [
            Ingest(group, link, store, self.membership, room=settings.ingest_limit, hurried=self._until_idle)
            for group, link in plan.ingests()
        ]
        housekeeping = Housekeeping(store, self._app.chores, min(max(settings.keep_history / 4, 1), 60))
        self.membership.duties = [*self.lanes.values(), *self.ingests, housekeeping]
        self.poller = Poller(store, self.lanes, settings.poll)
        await self.poller.poll()
        await racing(self.membership.join)
        log.info("Relay %s serves %s on %s.", store.owner, ", ".join(self.lanes), store.database)
        return plan

    async def _subscribe(self, plan: Plan) -> None:
        """Starting includes subscribing, if the brokers answer. Lanes and ingests keep trying if not."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_BRIEFLY_SECONDS):
                await asyncio.gather(*(link.ready() for link in plan.links), return_exceptions=True)

    async def _run(self, plan: Plan) -> None:
        membership = self.membership
        try:
            async with asyncio.TaskGroup() as group:
                jobs = [
                    membership.keep_alive(),
                    membership.keep_balance(),
                    self.poller.run(),
                    self._keep_tally(),
                ]
                jobs += [duty.run() for duty in membership.duties]
                jobs += [sidecar(self) for sidecar in self._app.sidecars]
                if self._until_idle:
                    jobs.append(self._stop_when_idle())
                tasks = [group.create_task(job) for job in jobs]
                await self.stopping.wait()
                await self._wind_down()
                for task in tasks:
                    task.cancel()
        except Exception:
            log.exception("The relay has failed.")
            raise
        finally:
            for last in (self._tally, membership.leave, *(link.close for link in plan.links)):
                try:
                    await asyncio.wait_for(last(), _BRIEFLY_SECONDS)
                except Exception as error:
                    log.warning("While stopping: %s", summary(error))

    async def _wind_down(self) -> None:
        self.membership.withdraw()
        deadline = time.monotonic() + self._app.settings.grace
        while busy := [duty.name for duty in self.membership.duties if duty.busy()]:
            if self._stop_requests > 1 or time.monotonic() >= deadline:
                log.warning("Stopping with work in flight in %s. It will run again.", ", ".join(busy))
                return
            await asyncio.sleep(0.005)

    async def _keep_tally(self) -> None:
        while True:
            await asyncio.sleep(_TALLY_SECONDS)
            with suppress(Exception):  # the counts go with the next one
                await asyncio.shield(self._tally())  # a cancelled write could land, and be counted again

    async def _tally(self) -> None:
        async with self._tallying:
            totals = {name: (lane.delivered, lane.failed) for name, lane in self.lanes.items()}
            rows = [
                {"lane": name, "delivered": delivered - before[0], "failed": failed - before[1]}
                for name, (delivered, failed) in totals.items()
                if (before := self._tallied.get(name, (0, 0))) != (delivered, failed)
            ]
            if rows:
                await self.store.run(insert, tables.tallies, rows)
            self._tallied = totals

    async def _stop_when_idle(self) -> None:
        first_seen = {peer.id: peer.expires_at for peer in self.membership.peers}

        def drained(ingest: Ingest, since: float) -> bool:
            if ingest.serving:
                return ingest.found_none_at >= since
            # Another relay's business, once it has shown that it is alive.
            owner = self.membership.owners.get((ingest.name, 0))
            renewed = (p.id == owner and p.expires_at != first_seen.get(p.id) for p in self.membership.peers)
            return owner != self.store.owner and any(renewed)

        while True:
            await asyncio.sleep(0.005)
            if await self._has_work():
                continue
            since, progress = time.monotonic(), self._progress()
            while progress == self._progress() and not all(drained(each, since) for each in self.ingests):
                await asyncio.sleep(0.005)
            if not self.ingests or (not await self._has_work() and progress == self._progress()):
                self.stopping.set()
                return

    def _progress(self) -> int:
        lanes = sum(lane.delivered + lane.failed for lane in self.lanes.values())
        return lanes + sum(ingest.ingested for ingest in self.ingests)

    async def _has_work(self) -> bool:
        if any(lane.window.messages for lane in self.lanes.values()):
            return True
        try:
            # One snapshot over all lanes, so a message cannot slip between two of them.
            pulses = await self.store.run(reading.pulse, dict.fromkeys(self.lanes, BEFORE_ALL))
        except Exception:
            await asyncio.sleep(self._app.settings.poll)
            return True
        waiting = [
            p for p in pulses if not p.paused and (p.ready or (p.due_in is not None and p.due_in <= 0))
        ]
        for pulse in waiting:
            self.poller.act_on(pulse)
        if waiting:
            await asyncio.sleep(0.02)
        return bool(waiting)

"""The real workers of a harness's services, which work only while a test waits for them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Any, cast

import sqlalchemy as sa

from outbox.message import Message
from outbox.resilience.errors import Withdrawn
from outbox.store import parking, reading
from outbox.store.rows import BEFORE_ALL, OUTBOX
from relay.delivery.poller import Poller
from relay.delivery.store import Store
from relay.delivery.target import Deliver, Delivery, Failures
from relay.planning import Plan
from relay.testing.broker import MemoryBroker
from relay.testing.clock import Clock
from relay.testing.service import Service
from relay.worker import Worker

Interceptor = Callable[[Service, Delivery, Deliver], Awaitable[Failures | None]]

_GLANCE_SECONDS = 0.002
_NO_POLLING = 1e9


class _ClockedStore(Store):
    clock: Clock

    async def transact(self, work: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        def pinned_first(connection: sa.Connection) -> Any:
            self.clock.pin(connection)
            return work(connection, *args, **kw)

        if work is parking.unpark:
            return await super().transact(pinned_first)
        return await super().transact(work, *args, **kw)


class _Worker(Worker):
    def __init__(self, service: Service, clock: Clock) -> None:
        super().__init__(service.app, until_idle=False, store_type=_ClockedStore)
        cast(_ClockedStore, self.store).clock = clock

    async def start(self, reroute: bool) -> Plan:
        plan = await super().start(reroute)
        self.poller = Poller(self.store, self.lanes, _NO_POLLING)
        for lane in self.lanes.values():
            lane.page = 0  # so that its settler never lingers for more messages
        for link in plan.links:
            await link.ready()
        self.rest()
        return plan

    def rest(self) -> None:
        for lane in self.lanes.values():
            lane.paused = True

    async def find_work(self) -> bool:
        """Wake each lane that has something to do, and say if there is any."""
        found = False
        for pulse in await self.store.run(reading.pulse, dict.fromkeys(self.lanes, BEFORE_ALL)):
            self.lanes[pulse.lane].paused = pulse.paused
            if not pulse.paused and (pulse.ready or (pulse.due_in is not None and pulse.due_in <= 0)):
                self.poller.act_on(pulse)
                found = True
        return found

    def is_busy(self) -> bool:
        if self.main.done():
            self.main.result()
        return any(lane.window.messages for lane in self.lanes.values())


class Crew:
    def __init__(self, services: Sequence[Service], broker: MemoryBroker, clock: Clock) -> None:
        self.sent: dict[object, Message[Any]] = {}
        """What has left the outboxes, in order, by `identity`."""
        self.interceptor: Interceptor | None = None
        self._services, self._broker, self._clock = services, broker, clock
        self._workers: list[_Worker] = []
        self._running = AsyncExitStack()
        self._deliveries = 0
        for service in services:
            service.patch(service.app, "middleware", [*service.app.middleware, self._middleware(service)])

    async def drain(self, timeout: float) -> bool:
        """Work until nothing is due or in flight in any service. False if that took too long."""
        if not self._workers:
            await self._start()
        give_up = time.monotonic() + timeout
        try:
            await self._find_work()
            while time.monotonic() < give_up:
                before = self._deliveries
                await asyncio.sleep(_GLANCE_SECONDS)
                if self._busy() or before != self._deliveries:
                    continue
                # The databases are asked one by one, so a message could slip between two of them.
                if not (await self._find_work() or self._busy() or before != self._deliveries):
                    return True
            return False
        finally:
            for worker in self._workers:
                worker.rest()

    async def stop(self) -> None:
        for worker in self._workers:
            worker.stopping.set()  # all at once, since each takes a moment
        await self._running.aclose()
        for service in self._services:
            await service.database.aclose(loop_ends=True)

    async def _start(self) -> None:
        workers = [_Worker(service, self._clock) for service in self._services]
        async with AsyncExitStack() as starting:
            for worker in workers:
                await starting.enter_async_context(worker.running(reroute=False))
            self._workers, self._running = workers, starting.pop_all()
        for service, worker in zip(self._services, workers, strict=True):
            service.steady()
            service.patch(service.app, "worker", worker)

    async def _find_work(self) -> bool:
        return any([await worker.find_work() for worker in self._workers])

    def _busy(self) -> bool:
        return any(worker.is_busy() for worker in self._workers) or not self._broker.is_empty

    def _middleware(self, service: Service) -> Callable[[Deliver], Deliver]:
        def wrap(deliver: Deliver) -> Deliver:
            async def watched(delivery: Delivery) -> Failures | None:
                if not delivery.wanted():
                    raise Withdrawn(0, "The harness is not draining.")
                self._deliveries += 1
                if delivery.claim.duty == OUTBOX:
                    for message in delivery.messages:
                        self.sent.setdefault(identity(service, message), message)
                if self.interceptor:
                    return await self.interceptor(service, delivery, deliver)
                return await deliver(delivery)

            return watched

        return wrap


def identity(service: Service, message: Message[Any]) -> object:
    return service.name, message.id, message.topic, message.timestamp

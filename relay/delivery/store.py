"""The event loop's way into the database."""

import asyncio
import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from outbox.database import Database
from outbox.store.dialects.base import Fault
from outbox.store.statements import fault_of
from relay.delivery.threads import Threads, abandoned

P = ParamSpec("P")
T = TypeVar("T")

_AT_ONCE = 8
_SHORTEST_PATIENCE = 30.0


class Store:
    def __init__(self, database: Database, *, owner: str, lease: float) -> None:
        self.database = database
        self.owner = owner
        self.lease = lease
        self.disconnects = 0
        self._clock_offset = time.time() - time.monotonic()
        self._threads = Threads("store")
        self._turns = asyncio.Semaphore(_AT_ONCE)

    def now(self) -> float:
        """The database's clock, without asking it."""
        return time.monotonic() + self._clock_offset

    def set_clock(self, now: float) -> None:
        self._clock_offset = now - time.monotonic()

    async def run(
        self, work: Callable[Concatenate[sa.Connection, P], T], /, *args: P.args, **kw: P.kwargs
    ) -> T:
        """Each of `work`'s statements commits by itself."""
        async with self._turns:
            return await self.run_now(work, *args, **kw)

    async def run_now(
        self, work: Callable[Concatenate[sa.Connection, P], T], /, *args: P.args, **kw: P.kwargs
    ) -> T:
        """The same, without queueing behind the lanes: for leases."""

        def connected() -> T:
            with self.database.store.connect() as connection:
                return work(connection, *args, **kw)

        return await self._wait(connected)

    async def transact(
        self, work: Callable[Concatenate[sa.Connection, P], T], /, *args: P.args, **kw: P.kwargs
    ) -> T:
        """`work` is one transaction, which the server ends if this process freezes for a lease."""
        async with self._turns:
            return await self._wait(lambda: self.transact_here(work, *args, **kw))

    def transact_here(
        self, work: Callable[Concatenate[sa.Connection, P], T], /, *args: P.args, **kw: P.kwargs
    ) -> T:
        """The same for a caller that is on a thread already."""
        with self.database.transaction(timeout=self.lease, owner=self.owner) as connection:
            result = work(connection, *args, **kw)
            if abandoned():
                raise TimeoutError
            return result

    async def _wait(self, work: Callable[[], T]) -> T:
        try:
            async with asyncio.timeout(max(self.lease, _SHORTEST_PATIENCE)):
                return await self._threads.run(work)
        except TimeoutError:
            # A link that swallows packets has taken the idle connections too.
            self.disconnects += 1
            self.database.store.dispose()
            raise TimeoutError("The database did not answer in time.") from None
        except sa.exc.DBAPIError as error:
            self.disconnects += self.fault(error) is Fault.UNAVAILABLE
            raise

    def fault(self, error: BaseException) -> Fault:
        return fault_of(error, self.database.dialect)

    def close(self) -> None:
        self._threads.close()

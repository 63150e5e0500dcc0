"""The rate limit. Callers queue in order, and only the head of the line draws on the bucket."""

import math
import time
from contextvars import ContextVar
from typing import Any, NamedTuple

import sqlalchemy as sa

from outbox.database import Database, DatabaseLike
from outbox.durations import LONGEST, Duration, seconds
from outbox.errors import ConfigurationError, UsageError
from outbox.resilience.buckets import Bucket, LocalBucket, Reservation, reserve_shared
from outbox.resilience.calls import Call, Guard, Proceed
from outbox.resilience.errors import RateLimited
from outbox.resilience.events import record
from outbox.resilience.options import whole_number
from outbox.resilience.retry import queueing_time
from outbox.resilience.slots import Slots

_TICK = 0.05
"""Sleeps and round trips are not exact, so a fast limit deals in this many seconds' worth of tokens."""


class Host(NamedTuple):
    database: sa.Engine | None
    in_transaction: bool


HOST: ContextVar[Host | None] = ContextVar("sagabox_host", default=None)
"""The relay whose handler or step is running. A shared limit with no database of its own uses this one."""


class RateLimit(Guard):
    """At most `rate` calls each `per`, evenly spaced, with up to `burst` at once after a quiet time.

    With `shared="name"`, all workers on one database draw on one bucket: the relay's database, or
    `database` outside a handler or step. A decorated call waits up to `wait`, or gets `RateLimited`.
    """

    def __init__(
        self,
        rate: float,
        *,
        per: Duration = 1,
        burst: int | None = None,
        shared: str | None = None,
        database: DatabaseLike | None = None,
        wait: Duration = 60,
        name: str | None = None,
    ) -> None:
        if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 < rate <= 1e12:
            raise ConfigurationError(
                f"RateLimit's rate must be a number above zero, as in RateLimit(30) or "
                f"RateLimit(20, per='1m'); got {rate!r:.60}."
            )
        self.per_second = rate / seconds(per, "RateLimit's per")
        self._per_tick = max(1, int(self.per_second * _TICK))
        self.burst = self._per_tick if burst is None else whole_number(burst, "RateLimit's burst")
        self.wait = seconds(wait, "RateLimit's wait", zero=True)
        if shared is not None and not (
            isinstance(shared, str) and 0 < len(shared) <= 255 and shared.isprintable()
        ):
            raise ConfigurationError(
                f"RateLimit's shared is the name under which workers share it: 1 to 255 printable "
                f"characters, as in shared='telegram'; got {shared!r:.60}."
            )
        if database is not None and shared is None:
            raise ConfigurationError("RateLimit's database is for a shared limit. Add shared='a-name'.")
        self.shared = shared
        self.name = name or shared
        self._database = None if database is None else Database(database)
        self._bucket = Bucket(self.per_second, self.burst)
        self._local = LocalBucket(self._bucket)
        self._line = Slots(1)
        self._spare = 0
        self._spare_until = -math.inf

    def __repr__(self) -> str:
        return f"RateLimit({self.per_second:g}, burst={self.burst}, shared={self.shared!r})"

    async def _run(self, call: Call, proceed: Proceed) -> Any:
        await self._take(call, 1, queueing_time(self.wait), HOST.get())
        return await proceed()

    async def _take(
        self, call: Call, count: int, patience: float, host: Host | None, behind: int = 0
    ) -> None:
        """Wait for `count` tokens, if they come within `patience`. `behind` more callers will follow."""
        give_up = time.monotonic() + patience
        backlog = (self._line.waiting + count - self.burst) / self.per_second
        hopeless = self._line.waiting and backlog > patience
        # Whoever is ahead may only be making a round trip, which even the impatient wait for.
        if hopeless or not await self._line.acquire(call, min(max(patience, _TICK), LONGEST)):
            raise self._refusal(call, max(backlog, 1 / self.per_second))
        try:
            if self._spare >= count and time.monotonic() < self._spare_until:
                self._spare -= count
                return
            patience = max(0.0, give_up - time.monotonic())
            extra = 0
            if self.shared is None:
                granted, at = self._local.reserve(count, patience)
            else:
                if patience > _TICK:  # One round trip serves those in line too.
                    room = min(self.burst, self._per_tick) - count
                    extra = max(0, min(room, behind + self._line.waiting))
                granted, at = await self._reserve_shared(call, self.shared, count + extra, patience, host)
            wait = at - time.monotonic()
            if not granted:
                raise self._refusal(call, wait)
            if wait > 0:
                await call.sleep(wait)
            self._spare, self._spare_until = extra, time.monotonic() + 2 * _TICK
        finally:
            self._line.release()

    async def _reserve_shared(
        self, call: Call, name: str, count: int, patience: float, host: Host | None
    ) -> Reservation:
        database = self._database.store if self._database else host and host.database
        if not database:
            raise ConfigurationError(
                f"The shared rate limit {name!r} has no database outside a handler or step. "
                "Pass database=engine to RateLimit."
            )
        if host and host.in_transaction and host.database and _one_sqlite_file(database, host.database):
            raise UsageError(
                f"SQLite has one writer, so the shared rate limit {name!r} would wait for the very "
                "transaction that called it. Pass the limit as policy= on the handler or step."
            )
        return await call.offload(lambda: reserve_shared(database, name, self._bucket, count, patience))

    def _refusal(self, call: Call, wait: float) -> RateLimited:
        name, wait = self.name or call.name, min(max(0.0, wait), LONGEST)
        record("rate_limit_refused", name)
        return RateLimited(wait, f"The rate limit of {name} has no token for another {wait:.3g} s.")


def _one_sqlite_file(one: sa.Engine, other: sa.Engine) -> bool:
    return one.dialect.name == other.dialect.name == "sqlite" and one.url.database == other.url.database

"""A cache for hot reads: bounded, with a time to live, single-flight, and stale on error."""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple

import cachetools
import sqlalchemy as sa
from cachetools.keys import typedkey
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession
from sqlalchemy.orm import Session

from outbox.durations import Duration, seconds
from outbox.errors import ConfigurationError
from outbox.outcomes import Reject
from outbox.resilience.calls import Call, Guard, Proceed, is_async
from outbox.resilience.errors import TimedOut
from outbox.resilience.events import log, record
from outbox.resilience.fallback import can_be_masked
from outbox.resilience.options import whole_number
from outbox.resilience.timeout import bounded, remaining

_SESSIONS = (Session, AsyncSession, sa.Connection, AsyncConnection)


class _Entry(NamedTuple):
    value: Any
    fresh_until: float


class _Flight(NamedTuple):
    outcome: Future[_Entry | Exception | None]
    """None if the caller was cancelled, which says nothing to those who wait."""
    overdue_at: float


class Cache(Guard):
    """Remember up to `size` results for `ttl`, by function and arguments, or by `key(*arguments)`.

    Callers who miss together share one call; if it takes longer than `wait`, one of them tries afresh.
    When a call fails, a result that expired less than `stale` ago is returned, with a log line and a count.
    """

    def __init__(
        self,
        ttl: Duration = 60,
        *,
        size: int = 1024,
        stale: Duration = 300,
        key: Callable[..., Hashable] | None = None,
        wait: Duration = 30,
        name: str | None = None,
    ) -> None:
        self.ttl = seconds(ttl, "Cache's ttl")
        self.size = whole_number(size, "Cache's size")
        self.stale = seconds(stale, "Cache's stale", zero=True)
        self.wait = seconds(wait, "Cache's wait")
        if key is not None and (not callable(key) or is_async(key)):
            raise ConfigurationError(
                f"Cache's key must be a `def` or lambda that takes the function's arguments; got {key!r:.60}."
            )
        self.key = key
        self.name = name
        self._lock = threading.RLock()
        self._entries: cachetools.TTLCache[Hashable, _Entry] = cachetools.TTLCache(
            size, self.ttl + self.stale
        )
        self._flights: dict[Hashable, _Flight] = {}

    def __repr__(self) -> str:
        return f"Cache({self.ttl:g}, size={self.size}, stale={self.stale:g})"

    def clear(self) -> None:
        """Forget every result, and those of calls now in flight too."""
        with self._lock:
            self._entries.clear()
            self._flights.clear()

    async def _run(self, call: Call, proceed: Proceed) -> Any:
        key = self._key_of(call)
        try:
            return await self._fresh(call, key, proceed)
        except Exception as error:
            with self._lock:
                if isinstance(error, Reject):
                    self._entries.pop(key, None)
                entry = self._entries.get(key)
            if entry is None or not can_be_masked(error):
                raise
            name = self.name or call.name
            log.warning(
                "%s failed with %s, so its cache answers with a stale result", name, type(error).__name__
            )
            record("cache_stale", name)
            return entry.value

    async def _fresh(self, call: Call, key: Hashable, proceed: Proceed) -> Any:
        while True:
            with self._lock:
                now = time.monotonic()
                entry, flight = self._entries.get(key), self._flights.get(key)
                if entry and now < entry.fresh_until:
                    return entry.value
                if flight is None or now >= flight.overdue_at:
                    flight = self._flights[key] = _Flight(Future(), now + self.wait)
                    break
            if await call.wait(flight.outcome, bounded(flight.overdue_at - now)):
                shared = flight.outcome.result()
                if isinstance(shared, Exception):
                    raise shared
                if shared:
                    return shared.value
            if remaining() == 0:
                raise TimedOut(f"The deadline passed while {call.name} waited for another caller's result.")

        outcome: _Entry | Exception | None = None
        try:
            value = await proceed()
            outcome = _Entry(value, time.monotonic() + self.ttl)
            return value
        except Exception as error:
            # A caller in a hurry must not fail those who have time left.
            outcome = None if remaining() == 0 else error
            raise
        finally:
            with self._lock:
                if self._flights.get(key) is flight:
                    del self._flights[key]
                    if isinstance(outcome, _Entry):
                        self._entries[key] = outcome
            flight.outcome.set_result(outcome)

    def _key_of(self, call: Call) -> Hashable:
        key: Hashable
        if self.key:
            key = call.function, self.key(*call.args, **call.kwargs)
        elif any(isinstance(argument, _SESSIONS) for argument in (*call.args, *call.kwargs.values())):
            raise ConfigurationError(
                f"{call.name} takes a session or connection, which as part of a cache key would never "
                "match again. Say what identifies the result, as in Cache(key=lambda session, sku: sku)."
            )
        else:
            key = call.function, typedkey(*call.args, **call.kwargs)
        try:
            hash(key)
        except TypeError as error:
            raise ConfigurationError(
                f"{call.name} cannot be cached by these arguments ({error}). "
                "Give Cache a key= that returns a string, a number or a tuple."
            ) from None
        return key

"""Letting a writer shed load when the relay falls behind."""

import time
from collections.abc import Awaitable
from typing import Any, overload
from weakref import WeakKeyDictionary

import sqlalchemy as sa
from sqlalchemy.orm import Session
from sqlalchemy.util import greenlet_spawn

from outbox.errors import Backlogged, ConfigurationError
from outbox.store import reading, registry
from outbox.store.rows import OUTBOX
from outbox.store.statements import schema_of
from outbox.writing.publish import AsyncWriter, SyncWriter, Writer, unwrap

_FRESH_SECONDS = 0.25
_EXACT_UP_TO = 1000
_counts: WeakKeyDictionary[sa.Pool, dict[Any, tuple[float, int]]] = WeakKeyDictionary()


@overload
def require_capacity(session: SyncWriter, *, max_pending: int) -> None: ...
@overload
def require_capacity(session: AsyncWriter, *, max_pending: int) -> Awaitable[None]: ...
def require_capacity(session: Writer, *, max_pending: int) -> Awaitable[None] | None:
    """Raise `Backlogged` if `max_pending` messages or more wait to be sent. Await it on an async session.

    It never counts past the limit. With a limit above 1,000, a count is reused for a quarter of a second.
    """
    if not isinstance(max_pending, int) or max_pending < 1:
        raise ConfigurationError(f"max_pending must be a whole number above zero; got {max_pending!r}.")
    target = unwrap(session)
    if (target.get_bind() if isinstance(target, Session) else target).dialect.is_async:
        return greenlet_spawn(_check, target, max_pending)
    _check(target, max_pending)
    return None


def _check(target: Session | sa.Connection, limit: int) -> None:
    connection = target.connection() if isinstance(target, Session) else target
    counts = _counts.setdefault(connection.engine.pool, {})
    question = (schema_of(connection), limit)
    counted_at, count = counts.get(question, (-_FRESH_SECONDS, 0))
    if limit <= _EXACT_UP_TO or time.monotonic() - counted_at >= _FRESH_SECONDS:
        lanes = [OUTBOX, *registry.route_lanes(connection)]
        count = sum(reading.count_ready(connection, lane, limit)[0] for lane in lanes)
        counts[question] = time.monotonic(), count
    if count >= limit:
        raise Backlogged(f"{limit:,} or more messages wait to be sent. Try again later, or add relays.")

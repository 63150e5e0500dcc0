"""Reading the history in order, for replay."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from outbox.chunks import chunks
from outbox.message import Message
from outbox.store import searching
from outbox.store.history import Outcome, unpack
from outbox.store.registry import ROUTE_PREFIX
from outbox.store.rows import OUTBOX
from outbox.store.statements import execute
from outbox.tables import history

_STRETCH = 500
_BYTES_AT_ONCE = 400_000


def load(connection: sa.Connection, ref: int) -> list[Message[Any]]:
    """One batch, or nothing if retention has just taken it."""
    packed = execute(connection, sa.select(history.c.messages).where(history.c.ref == ref)).scalar()
    return unpack(packed) if packed else []


def batches(
    connection: sa.Connection, terms: searching.Terms, *, outcome: Outcome, since: float | None
) -> Iterator[list[tuple[int, list[Message[Any]]]]]:
    """The batches that may have fitting messages, oldest first, each with its `ref`, a few at a time.

    Without a lane in `terms`, those that left the outbox. What is recorded after the call is left out.
    """
    from_outbox = (history.c.lane == OUTBOX) | history.c.lane.startswith(ROUTE_PREFIX)
    query = sa.select(history.c.ref, sa.func.length(history.c.messages).label("bytes")).order_by(
        history.c.ref
    )
    query = query.where(history.c.outcome == outcome, *searching.in_history(connection, terms))
    query = query.where(from_outbox if terms.lane is None else history.c.lane == terms.lane)
    if since is not None:
        query = query.where(history.c.at >= since)
    last = execute(connection, sa.select(sa.func.max(history.c.ref))).scalar() or 0
    low = _next_ref(connection, 0)
    while low is not None and low <= last:
        high = min(low + _STRETCH, last)
        rows = execute(connection, query.where(history.c.ref.between(low, high))).all()
        for some in chunks(rows, lambda row: row.bytes, size=_BYTES_AT_ONCE, count=_STRETCH):
            wanted = history.c.ref.in_([row.ref for row in some])
            found = execute(
                connection, sa.select(*history.c["ref", "messages"]).where(wanted).order_by("ref")
            )
            yield [(ref, unpack(packed)) for ref, packed in found]
        low = _next_ref(connection, high)


def _next_ref(connection: sa.Connection, above: int) -> int | None:
    query = sa.select(sa.func.min(history.c.ref)).where(history.c.ref > above)
    found: int | None = execute(connection, query).scalar()
    return found

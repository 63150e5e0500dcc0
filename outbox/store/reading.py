"""Reading what is ready in a lane."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from outbox.message import NO_HEADERS
from outbox.store.dialects import Dialect
from outbox.store.rows import BEFORE_ALL, PARTITIONS, Stored, load_headers
from outbox.store.settling import choose, chosen
from outbox.store.statements import Statement, dialect_of, full_name
from outbox.tables import lanes, messages, parked

PAGE_BYTES = 8_000_000
_INLINE_BYTES = 2500
"""Larger bodies come in a second query, which stops at `PAGE_BYTES`."""

_LANE = sa.bindparam("lane", type_=sa.Text())
_ABOVE = sa.bindparam("above", type_=sa.BigInteger())
_LIMIT = sa.bindparam("limit", type_=sa.Integer())
_ONE = sa.literal_column("1", sa.Integer())


class Page(NamedTuple):
    ready: list[Stored]
    held: list[Stored]
    """Those that must wait behind a parked message of their key."""
    last: int | None
    """The last sequence number read, if there may be more after it."""


def read(
    connection: sa.Connection,
    lane: str,
    parts: list[int],
    *,
    above: int,
    skip: list[int],
    only: list[int],
    limit: int,
    source: str,
) -> Page:
    """The first messages above a sequence number, less those to `skip`; with `only`, just those."""
    shape = (len(parts) < PARTITIONS, bool(skip), bool(only))
    rows = _read.tuples(
        connection, *shape, lane=lane, parts=parts, above=above, skip=skip, only=only, limit=limit
    )
    batch = [
        Stored(
            id_, topic, key, body, load_headers(headers) if headers else NO_HEADERS, content_type,
            source if origin is None else origin, created_at, lifetime, attempt, seq, part, crashes,
        )
        for (
            id_, topic, key, body, headers, content_type,
            origin, created_at, lifetime, attempt, seq, part, crashes, _size, _holder,
        ) in rows
    ]  # fmt: skip
    sizes = {row[10]: row[13] for row in rows if row[13] is not None}
    held = {row[10] for row in rows if row[14] is not None}
    if sizes:
        batch = _with_large_bodies(connection, lane, batch, {s: sizes[s] for s in sizes.keys() - held})
    if connection.dialect.driver == "psycopg2":
        for message in batch:
            message.body = bytes(message.body or b"")
    last = None
    if len(rows) == limit or len(batch) < len(rows):
        last = batch[-1].seq if batch else above
    if not held:
        return Page(batch, [], last)
    return Page([m for m in batch if m.seq not in held], [m for m in batch if m.seq in held], last)


@Statement
def _read(sql: Dialect, some_parts: bool, skipping: bool, only: bool) -> sa.Executable:
    query = sa.select(messages).where(messages.c.lane == _LANE, messages.c.seq > _ABOVE)
    if some_parts:
        query = query.where(sql.among(messages.c.part, "parts"))
    if skipping:
        query = query.where(~sql.among(messages.c.seq, "skip"))
    if only:
        query = query.where(sql.among(messages.c.seq, "only"))
    page = sql.first(query.order_by(messages.c.seq), _LIMIT).c

    size = sa.func.length(page.body)
    small = size <= sa.literal_column(str(_INLINE_BYTES))
    columns: list[sa.ColumnElement[Any]] = [
        *page["id", "topic", "key"],
        sa.case((small, page.body)),
        *page["headers", "content_type", "source", "created_at", "lifetime", "attempt"],
        *page["seq", "part", "crashes"],
        sa.case((~small, size)),
        # In the same snapshot as the rows. The first test runs once, and spares the second for most lanes.
        sa.case((any_hold(_LANE).is_not(None), holder_of(_LANE, page.key, page.seq))),
    ]
    return sa.select(*columns).order_by(page.seq).limit(_LIMIT)


def any_hold(lane: Any) -> sa.ScalarSelect[Any]:
    """A key that is held in the lane, or NULL."""
    holds = sa.select(parked.c.holds).where(parked.c.lane == lane, parked.c.holds.is_not(None))
    return _top(holds.order_by(parked.c.holds))


def holder_of(lane: Any, key: Any, seq: Any) -> sa.ScalarSelect[Any]:
    """The place of a parked message behind which a ready one must wait, or NULL."""
    earlier = sa.select(parked.c.seq).where(parked.c.lane == lane, parked.c.holds == key, parked.c.seq < seq)
    return _top(earlier.order_by(parked.c.seq))


def _top(query: sa.Select[Any]) -> sa.ScalarSelect[Any]:
    return query.limit(_ONE).scalar_subquery()


def _with_large_bodies(
    connection: sa.Connection, lane: str, batch: list[Stored], sizes: Mapping[int, int]
) -> list[Stored]:
    """Cut the batch where its bodies fill a page, and load them."""
    total = 0
    for count, message in enumerate(batch, 1):
        total += sizes.get(message.seq, 0)
        if total >= PAGE_BYTES:
            batch = batch[:count]
            break
    large = [message for message in batch if message.seq in sizes]
    bodies = dict(_bodies.tuples(connection, **choose(lane, large))) if large else {}
    for message in large:
        if message.seq not in bodies:
            return batch[: batch.index(message)]  # settled or parked by another relay meanwhile
        message.body = bodies[message.seq]
    return batch


@Statement
def _bodies(sql: Dialect) -> sa.Executable:
    return sa.select(messages.c.seq, messages.c.body).where(chosen(sql))


def frontier(connection: sa.Connection, lane: str, above: int) -> tuple[int, frozenset[str]] | None:
    """The lane's highest visible number, and the open transactions that may yet commit lower ones.

    None if the database cannot tell.
    """
    if not dialect_of(connection).knows_writers:
        return None
    table = full_name(connection, messages)
    highest, writers = _frontier(connection, lane=lane, above=above, table=table).one()
    return above if highest is None else highest, frozenset(writers.split())


@Statement
def _frontier(sql: Dialect) -> sa.Executable:
    highest = _top(_above(_LANE, _ABOVE).order_by(messages.c.seq.desc()))
    return sa.select(highest, sql.open_writers(sa.bindparam("table", type_=sa.Text())))


def _above(lane: sa.ColumnElement[str], floor: sa.ColumnElement[int]) -> sa.Select[Any]:
    return sa.select(messages.c.seq).where(messages.c.lane == lane, messages.c.seq > floor)


class Pulse(NamedTuple):
    lane: str
    paused: bool
    ready: bool
    due_in: float | None


def pulse(connection: sa.Connection, floors: Mapping[str, int]) -> list[Pulse]:
    """Which of these lanes have work, in one query however many there are."""
    values: dict[str, Any] = {}
    for number, (lane, floor) in enumerate(floors.items()):
        values |= {f"lane{number}": lane, f"floor{number}": floor}
    rows = _pulse(connection, len(floors), names=list(floors), **values)
    return [Pulse(lane, paused, first is not None, due_in) for lane, paused, first, due_in in rows]


@Statement
def _pulse(sql: Dialect, count: int) -> sa.Executable:
    floors: dict[Any, Any] = {
        sa.bindparam(f"lane{n}"): sa.bindparam(f"floor{n}", type_=sa.BigInteger()) for n in range(count)
    }
    due = sa.select(parked.c.due_at).where(parked.c.lane == lanes.c.name, parked.c.due_at.is_not(None))
    return sa.select(
        lanes.c.name,
        lanes.c.paused,
        _top(_above(lanes.c.name, sa.case(floors, value=lanes.c.name)).order_by(messages.c.seq)),
        _top(due.order_by(parked.c.due_at)) - sql.now,
    ).where(sql.among(lanes.c.name, "names"))


def count_ready(connection: sa.Connection, lane: str, limit: int, above: int = BEFORE_ALL) -> tuple[int, int]:
    """How many messages are ready, counting no further than `limit`, and a number just below the first."""
    count, first = _count_ready(connection, lane=lane, above=above, limit=limit).one()
    return count, above if first is None else first - 1


@Statement
def _count_ready(sql: Dialect) -> sa.Executable:
    page = sql.first(_above(_LANE, _ABOVE).order_by(messages.c.seq), _LIMIT)
    return sa.select(sa.func.count(), sa.func.min(page.c.seq))

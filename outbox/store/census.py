"""Counting what waits in the lanes, for operators. Nothing here takes a lock."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import sqlalchemy as sa

from outbox.store.dialects import Dialect
from outbox.store.parking import State
from outbox.store.reading import any_hold, holder_of
from outbox.store.statements import Statement, dialect_of
from outbox.tables import lanes, leases, messages, parked, tallies

HEAD = 20_000
"""How many ready messages of a lane are compared with the held keys. They have no index by key."""

_LANE = sa.bindparam("lane", type_=sa.Text())
_BEGIN_SNAPSHOT = {
    # A backlog outruns the statistics, and a bitmap that was meant for a few rows is slow on a million.
    "postgresql": [
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL jit = off; "
        "SET LOCAL enable_bitmapscan = off"
    ],
    "mysql": ["SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", "START TRANSACTION READ ONLY"],
    "sqlite": ["BEGIN"],
}


@contextmanager
def snapshot(engine: sa.Engine) -> Iterator[sa.Connection]:
    """Reads of one moment, so that a message that moves between tables counts once."""
    with engine.connect() as connection:
        for statement in _BEGIN_SNAPSHOT[dialect_of(connection).name]:
            connection.exec_driver_sql(statement)
        try:
            yield connection
        finally:
            with suppress(sa.exc.SQLAlchemyError):  # the connection is gone, and the snapshot with it
                connection.exec_driver_sql("ROLLBACK")


def paused_by_lane(connection: sa.Connection) -> dict[str, bool]:
    return {row.name: row.paused for row in _lanes(connection)}


@Statement
def _lanes(sql: Dialect) -> sa.Executable:
    return sa.select(lanes)


def lanes_in_use(connection: sa.Connection) -> list[str]:
    """The lanes that have ready messages, with one step along the index for each."""
    names = [""]
    while (name := _next_lane(connection, lane=names[-1]).scalar()) is not None:
        names.append(name)
    return names[1:]


@Statement
def _next_lane(sql: Dialect) -> sa.Executable:
    return sa.select(sa.func.min(messages.c.lane)).where(messages.c.lane > _LANE)


def count_ready(connection: sa.Connection, lane: str) -> tuple[int, float | None]:
    """How many messages the ready table has for a lane, and when the first of them was written."""
    count, oldest = _count_ready(connection, lane=lane, limit=100).one()
    return count, oldest


@Statement
def _count_ready(sql: Dialect) -> sa.Executable:
    count = sa.select(sa.func.count()).where(messages.c.lane == _LANE)
    oldest = sa.select(sa.func.min(head(sql).c.created_at))
    return sa.select(count.scalar_subquery(), oldest.scalar_subquery())


def head(sql: Dialect) -> sa.Subquery:
    """The first `limit` ready messages of `lane`."""
    query = sa.select(*messages.c["seq", "key", "created_at"]).where(messages.c.lane == _LANE)
    return sql.first(query.order_by(messages.c.seq), sa.bindparam("limit", type_=sa.Integer()))


def has_holds(connection: sa.Connection, lane: str) -> bool:
    return _first_hold(connection, lane=lane).scalar() is not None


@Statement
def _first_hold(sql: Dialect) -> sa.Executable:
    return sa.select(any_hold(_LANE))


def count_unmoved(connection: sa.Connection, lane: str, limit: int) -> int:
    """How many of a lane's first ready messages are held, though no relay has parked them yet."""
    return int(_count_unmoved(connection, lane=lane, limit=limit).scalar_one())


@Statement
def _count_unmoved(sql: Dialect) -> sa.Executable:
    page = head(sql)
    return sa.select(sa.func.count(holder_of(_LANE, page.c.key, page.c.seq))).select_from(page)


def count_parked(connection: sa.Connection) -> Sequence[sa.Row[Any]]:
    """For each `lane` and `state`: `total`, how many are `due`, and times."""
    return _count_parked(connection).all()


@Statement
def _count_parked(sql: Dialect) -> sa.Executable:
    now = sa.select(sql.now).scalar_subquery()  # read once, not for each row
    return sa.select(
        parked.c.lane,
        parked.c.state,
        sa.func.count().label("total"),
        sa.func.count(sa.case((parked.c.due_at <= now, 1))).label("due"),
        sa.func.min(parked.c.due_at).label("first_due"),
        sa.func.min(parked.c.created_at).label("oldest"),
    ).group_by(parked.c.state, parked.c.lane)


def count_waiting(connection: sa.Connection, lane: str) -> int:
    """All that a lane has not delivered or discarded."""
    return count_ready(connection, lane)[0] + int(_count_unresolved(connection, lane=lane).scalar_one())


@Statement
def _count_unresolved(sql: Dialect) -> sa.Executable:
    return sa.select(sa.func.count()).where(parked.c.lane == _LANE, parked.c.state != State.DISCARDED.value)


def count_leases(connection: sa.Connection) -> list[tuple[str, str, int]]:
    """Rows of owner, duty and number of partitions."""
    return [(owner, duty, count) for owner, duty, count in _count_leases(connection)]


@Statement
def _count_leases(sql: Dialect) -> sa.Executable:
    query = sa.select(leases.c.owner, leases.c.duty, sa.func.count()).where(leases.c.owner.is_not(None))
    return query.group_by(leases.c.owner, leases.c.duty).order_by(leases.c.duty)


def sum_tallies(connection: sa.Connection, start: float, step: float) -> list[tuple[str, int, int, int]]:
    """Lane, number of the step since `start`, delivered and failed."""
    rows = _sum_tallies(connection, start=start, step=step)
    return [(lane, int(slot), int(delivered), int(failed)) for lane, slot, delivered, failed in rows]


@Statement
def _sum_tallies(sql: Dialect) -> sa.Executable:
    start, step = (sa.bindparam(name, type_=sa.Double[float]()) for name in ("start", "step"))
    slot = sa.func.floor((tallies.c.at - start) / step).label("slot")
    rows = (
        sa.select(slot, *tallies.c["lane", "delivered", "failed"]).where(tallies.c.at >= start).subquery().c
    )
    sums = sa.func.sum(rows.delivered), sa.func.sum(rows.failed)
    return sa.select(rows.lane, rows.slot, *sums).group_by(rows.lane, rows.slot)

"""An operator's changes to whole lanes: pausing them, ending their subscriptions, and emptying them."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from outbox.errors import UsageError
from outbox.store import history, registry
from outbox.store.rows import Stored, message_of
from outbox.store.settling import choose, chosen
from outbox.store.statements import dialect_of, execute
from outbox.tables import lanes, messages, parked, subscriptions

Place = tuple[int | None, int | None]
"""A sequence number, and the `ref` if the message is parked."""

_OWN_SOURCE: Any = None  # stays NULL, "this service", if the message is put back


def set_paused(connection: sa.Connection, lane: str, paused: bool) -> None:
    registry.add_lanes(connection, [lane])
    execute(connection, sa.update(lanes).where(lanes.c.name == lane).values(paused=paused))


def unsubscribe(connection: sa.Connection, group: str, patterns: Sequence[str]) -> None:
    named = (subscriptions.c.lane == group) & subscriptions.c.pattern.in_(patterns)
    execute(connection, sa.delete(subscriptions).where(named))


def forget_lane(connection: sa.Connection, lane: str) -> None:
    """Its lease rows stay, because their epochs must never start again."""
    subscribed = sa.exists().where(subscriptions.c.lane == lane)
    execute(connection, sa.delete(lanes).where(lanes.c.name == lane, ~subscribed))


def places(connection: sa.Connection, lane: str) -> list[Place]:
    """Every message of a lane, in order."""
    both = sa.union_all(
        sa.select(parked.c.seq, parked.c.ref).where(parked.c.lane == lane),
        sa.select(messages.c.seq, sa.null()).where(messages.c.lane == lane),
    ).subquery()
    query = sa.select(both).order_by(both.c.seq.is_(None), both.c.seq, both.c.ref)
    return [(seq, ref) for seq, ref in execute(connection, query)]


def sweep(connection: sa.Connection, lane: str, batch: Sequence[Place]) -> None:
    """Move messages of a lane that no relay serves to the history, as discarded."""
    sql = dialect_of(connection)
    rows: dict[Place, sa.Row[Any]] = {}
    removed = 0
    if ready := [Stored("", "", seq=seq or 0) for seq, ref in batch if ref is None]:
        values = choose(lane, ready)
        found = execute(connection, sa.select(messages).where(chosen(sql)), values)
        rows |= {(row.seq, None): row for row in found}
        removed += execute(connection, sql.delete_by_key(messages).where(chosen(sql)), values).rowcount
    if refs := [ref for _, ref in batch if ref is not None]:
        named = sql.among(parked.c.ref, "refs")
        found = execute(connection, sa.select(parked).where(named), {"refs": refs})
        rows |= {(row.seq, row.ref): row for row in found}
        removed += execute(connection, sql.delete_by_key(parked).where(named), {"refs": refs}).rowcount
    if removed != len(batch) or lane in registry.subscribers(connection):
        raise UsageError(
            f"A relay has begun to serve {lane!r} again, so its other messages stay. Stop it first."
        )
    history.record(connection, lane, "discarded", [message_of(rows[place], _OWN_SOURCE) for place in batch])

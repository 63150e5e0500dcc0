"""Putting messages into lanes."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeVar

import sqlalchemy as sa

from outbox.message import Message
from outbox.store import wake
from outbox.store.dialects import Dialect
from outbox.store.dialects.base import Rows
from outbox.store.rows import Stored, row_of
from outbox.store.settling import choose, chosen
from outbox.store.statements import Statement, dialect_of, insert
from outbox.tables import MESSAGE_COLUMNS, messages, parked, seen

M = TypeVar("M", bound=Message[Any])

_LATE_COMMIT_SECONDS = 60
"""A row's time is that of its INSERT, which others may see this much later."""


def append(connection: sa.Connection, rows: Rows) -> None:
    if rows:
        insert(connection, messages, rows)
        wake.after_transaction(connection, {row["lane"] for row in rows})


def schedule(
    connection: sa.Connection, row: dict[str, Any], *, delay: float | None, at: float | None
) -> None:
    """Park a message until it is due. It joins its key's order then."""
    _schedule.count(connection, at is None, **row, state="delayed", when=delay if at is None else at)
    wake.after_transaction(connection, [row["lane"]])


@Statement
def _schedule(sql: Dialect, relative: bool) -> sa.Executable:
    when: sa.BindParameter[float] = sa.bindparam("when", type_=sa.Double())
    return sa.insert(parked).inline().values(due_at=sql.now + when if relative else when)


def copy(connection: sa.Connection, lane: str, batch: Sequence[Stored], to: str) -> None:
    """Append a lane's messages to another lane, in order."""
    if not dialect_of(connection).copies_in_order:
        append(connection, [row_of(to, message) for message in batch])
    elif batch:
        _copy.count(connection, to=to, **choose(lane, batch))
        wake.after_transaction(connection, [to])


@Statement
def _copy(sql: Dialect) -> sa.Executable:
    names = [name for name in MESSAGE_COLUMNS if name != "attempt"]
    rows = sa.select(sa.bindparam("to", type_=sa.Text()), *(messages.c[name] for name in names))
    return sa.insert(messages).from_select(["lane", *names], rows.where(chosen(sql)).order_by(messages.c.seq))


def first_sightings(connection: sa.Connection, lane: str, batch: Sequence[M]) -> list[M]:
    """Remember these messages, and return those that the lane has never been given.

    Two transactions with the same new message collide on the primary key, and the loser tries again.
    """
    known = set(_known.tuples(connection, ids=[message.id for message in batch]))
    fresh, rows = [], []
    for message in batch:
        scope = _scope(lane, message.source, message.topic)
        if (identity := (message.id, scope)) not in known:
            known.add(identity)
            fresh.append(message)
            rows.append({"id": message.id, "scope": scope})
    insert(connection, seen, rows)
    return fresh


@Statement
def _known(sql: Dialect) -> sa.Executable:
    return sa.select(seen.c.id, seen.c.scope).where(sql.among(seen.c.id, "ids"))


@lru_cache(maxsize=8192)
def _scope(lane: str, source: str, topic: str) -> int:
    digest = hashlib.blake2b(f"{lane}\0{source}\0{topic}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def forget_sightings(
    connection: sa.Connection, older_than: float, limit: int, since: float
) -> tuple[int, float]:
    """Trim a bounded number of remembered ids. Returns how many, and the `since` for the next call.

    That spares it the rows trimmed before, which an open snapshot keeps in the index.
    """
    rows = _oldest_sightings(connection, age=older_than, limit=limit, since=since).all()
    if not rows:
        return 0, since
    forgotten = _forget(connection, ids=list({row.id for row in rows}), age=older_than).rowcount
    return forgotten, rows[0].at - _LATE_COMMIT_SECONDS


@Statement
def _oldest_sightings(sql: Dialect) -> sa.Executable:
    old = seen.c.at.between(sa.bindparam("since"), sql.now - sa.bindparam("age"))
    return sa.select(seen.c.id, seen.c.at).where(old).order_by(seen.c.at).limit(sa.bindparam("limit"))


@Statement
def _forget(sql: Dialect) -> sa.Executable:
    # The sum hides the time from the planner, which must go by the ids.
    old = seen.c.at + sa.bindparam("age") < sql.now
    return sql.delete_by_key(seen).where(sql.among(seen.c.id, "ids"), old)

"""What has left the lanes. A row holds a whole batch, which is several times cheaper to write and trim.

`messages` is a MessagePack array with one array for each message: id, topic, key, body, headers, content
type, source, creation time, lifetime. `terms` is every id, key and topic between NUL bytes, for search.
"""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import sqlalchemy as sa

from outbox.message import NO_HEADERS, Message
from outbox.store.dialects import Dialect
from outbox.store.statements import Statement, insert
from outbox.tables import history

Outcome = Literal["sent", "expired", "discarded"]

_ROW_MESSAGES = 2000
_ROW_BYTES = 2_000_000
"""Keeps a row inside MySQL's packet limit, and cheap to load for one message."""


def record(connection: sa.Connection, lane: str, outcome: Outcome, batch: Sequence[Message[Any]]) -> None:
    for start in range(0, len(batch), _ROW_MESSAGES):
        _record(connection, lane, outcome, batch[start : start + _ROW_MESSAGES])


def _record(connection: sa.Connection, lane: str, outcome: Outcome, batch: Sequence[Message[Any]]) -> None:
    packed = msgspec.msgpack.encode(
        [
            (
                m.id,
                m.topic,
                m.key,
                m.body,
                m.headers or None,
                m.content_type,
                m.source,
                m.timestamp,
                m.lifetime,
            )
            for m in batch
        ]
    )
    if len(packed) > _ROW_BYTES and len(batch) > 1:
        step = max(len(batch) * _ROW_BYTES // len(packed) * 3 // 4, 1)
        for start in range(0, len(batch), step):
            _record(connection, lane, outcome, batch[start : start + step])
        return
    terms = [m.id for m in batch] + [*{m.key or "" for m in batch}, *{m.topic for m in batch}]
    row = {"lane": lane, "outcome": outcome, "size": len(batch), "terms": term("\0".join(terms))}
    insert(connection, history, [row | {"messages": packed}])


def term(text: str) -> bytes:
    return f"\0{text}\0".encode()


def unpack(packed: bytes) -> list[Message[Any]]:
    return [
        Message(id_, topic, key, body, headers or NO_HEADERS, *rest)
        for id_, topic, key, body, headers, *rest in msgspec.msgpack.decode(packed)
    ]


def trim(connection: sa.Connection, table: sa.Table, older_than: float, limit: int) -> int:
    """Delete a bounded number of the oldest rows of a table with `ref` and `at`, and return how many."""
    refs = _oldest(connection, table, age=older_than, limit=limit).scalars().all()
    return _delete(connection, table, refs=refs).rowcount if refs else 0


@Statement
def _oldest(sql: Dialect, table: sa.Table) -> sa.Executable:
    old = table.c.at < sql.now - sa.bindparam("age")
    return sa.select(table.c.ref).where(old).order_by(table.c.at).limit(sa.bindparam("limit"))


@Statement
def _delete(sql: Dialect, table: sa.Table) -> sa.Executable:
    return sql.delete_by_key(table).where(sql.among(table.c.ref, "refs"))

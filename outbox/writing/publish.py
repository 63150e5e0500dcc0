"""Adding a message to the caller's transaction."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, class_mapper, scoped_session

from outbox import codec
from outbox.durations import Duration
from outbox.errors import UsageError
from outbox.message import Key
from outbox.writing import connections, sessions
from outbox.writing.draft import Draft, write

SyncWriter = Session | scoped_session[Any] | sa.Connection
AsyncWriter = AsyncSession | async_scoped_session[Any] | AsyncConnection
Writer = SyncWriter | AsyncWriter


def publish(
    session: Writer,
    topic: str,
    payload: object,
    *,
    key: Key | None = None,
    headers: Mapping[str, str] | None = None,
    id: Key | None = None,
    delay: Duration | None = None,
    at: datetime | None = None,
    expires: Duration | datetime | None = None,
    max_size: int = codec.MAX_SIZE,
    model: type | None = None,
) -> str:
    """Send a message if, and only if, the session's transaction commits. Returns its id.

    Messages of one `key` are delivered in order. `delay` or `at` holds the message back, and after
    `expires` it is no longer delivered. `model` picks the database in a session that has several.
    """
    draft = Draft(
        topic, key=key, headers=headers, id=id, delay=delay, at=at, expires=expires, max_size=max_size
    )
    draft.fill(payload)
    enlist(session, draft, model=model)
    return draft.id


def enlist(writer: Writer, draft: Draft, *, model: type | None = None) -> None:
    target = unwrap(writer)
    if isinstance(target, Session):
        sessions.add(target, sessions.Entry(draft, class_mapper(model) if model else None))
    elif target.dialect.is_async:
        connections.write_later(target, draft)
    else:
        write(target, [draft])


def unwrap(writer: Writer) -> Session | sa.Connection:
    """The sync object that does a writer's work."""
    if isinstance(writer, Session | sa.Connection):
        return writer
    if isinstance(writer, AsyncSession):
        return writer.sync_session
    if isinstance(writer, scoped_session | async_scoped_session):
        return unwrap(writer())
    if isinstance(writer, AsyncConnection) and writer.sync_connection is not None:
        return writer.sync_connection
    raise UsageError(
        "A message needs the transaction that it should commit with: pass a Session, an AsyncSession or an "
        f"open Connection, not {type(writer).__name__}."
    )

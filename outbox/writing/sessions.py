"""Messages that wait in a session, and the events that insert them.

They are inserted as late as possible, after the flush that locks the business rows: that is what puts one
key's messages in commit order, and it takes one statement for all. A savepoint is a boundary on both
sides, so the buffer only ever belongs to the innermost transaction.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapper, Session, SessionTransaction

from outbox.errors import UsageError
from outbox.writing import connections
from outbox.writing.draft import Draft, write

COMMITS_ITSELF = "sagabox.commits_itself"
"""Marks a session that is bound to a connection, and yet is sure to be committed before it."""

_BUFFER = "sagabox.buffer"
_COMMITTING = "sagabox.committing"


@dataclass(slots=True, eq=False)
class Entry:
    draft: Draft
    mapper: Mapper[Any] | None = None
    instance: object = None
    complete: Callable[[], bool] | None = None
    """Fills in what is known only after the flush. False means that the instance was never written."""
    leads: bool = False
    """A row's change, which goes before whatever its instance emitted in the same flush."""


def buffer_of(session: Session) -> list[Entry]:
    if not session.in_transaction():
        session.begin()  # or a rollback would have nothing to end, and the messages would outlive it
    entries: list[Entry] = session.info.setdefault(_BUFFER, [])
    return entries


def add(session: Session, entry: Entry) -> None:
    bind = _bind(session, entry)
    entries = buffer_of(session)
    entries.append(entry)
    outer = isinstance(bind, sa.Connection) and COMMITS_ITSELF not in session.info
    if not (outer or _COMMITTING in session.info) or session._flushing or not session._is_clean():
        return
    # No flush is coming, and no commit of the session's that we could still hear of.
    if not bind.dialect.is_async or _COMMITTING in session.info:
        _write(session)
    elif isinstance(bind, sa.Connection) and _joins_directly(session, bind):
        _complete(entries)
        for waiting in entries:
            connections.write_later(bind, waiting.draft)
        entries.clear()


def _joins_directly(session: Session, connection: sa.Connection) -> bool:
    """Whether the session's transaction is the connection's own, with no savepoint between."""
    nested = session.in_nested_transaction() or connection.in_nested_transaction()
    return connection.in_transaction() and not nested and session.join_transaction_mode != "create_savepoint"


def _bind(session: Session, entry: Entry) -> sa.Engine | sa.Connection:
    try:
        return session.get_bind(entry.mapper)
    except sa.exc.UnboundExecutionError:
        raise UsageError(
            "The session has no default database. Pass model= to publish() to name a model whose database "
            "should hold the message, or use emit() on an instance."
        ) from None


def _complete(entries: list[Entry]) -> None:
    unfinished = [entry for entry in entries if entry.complete]
    if leaders := {id(entry.instance): entry for entry in unfinished if entry.leads}:
        ordered: dict[Entry, None] = {}
        for entry in entries:
            if entry.complete and (leader := leaders.get(id(entry.instance))):
                ordered[leader] = None
            ordered[entry] = None
        entries[:] = ordered
    while unfinished:  # a payload's function may emit more
        for entry in unfinished:
            if entry.complete and not entry.complete():
                entries.remove(entry)
            entry.complete = entry.instance = None
        unfinished = [entry for entry in entries if entry.complete]


def _write(session: Session, transaction: SessionTransaction | None = None) -> None:
    entries: list[Entry] = session.info[_BUFFER]
    _complete(entries)
    transaction = transaction or session.get_nested_transaction() or session.get_transaction()
    assert transaction is not None
    drafts: dict[Mapper[Any] | None, list[Draft]] = {}
    by_connection: dict[sa.Connection, list[Draft]] = {}
    for entry in entries:
        if entry.mapper not in drafts:
            connection = transaction.connection(entry.mapper)
            drafts[entry.mapper] = by_connection.setdefault(connection, [])
        drafts[entry.mapper].append(entry.draft)
    for connection, batch in by_connection.items():
        connections.write_waiting(connection)
        write(connection, batch)
        # Only now, so that after a failed INSERT the business rows cannot commit alone.
        written = set(batch)
        entries[:] = [entry for entry in entries if entry.draft not in written]


@sa.event.listens_for(Session, "before_commit")
def _before_commit(session: Session) -> None:
    session.info[_COMMITTING] = True  # for messages from the commit's own flush, and from later listeners
    if session.info.get(_BUFFER):
        try:
            session.flush()
            if session.info.get(_BUFFER):
                _write(session)
        except BaseException:
            session.info.pop(_COMMITTING, None)
            raise


@sa.event.listens_for(Session, "after_flush_postexec")
def _after_flush(session: Session, _: Any) -> None:
    entries = session.info.get(_BUFFER)
    if not entries:
        return
    outer = COMMITS_ITSELF not in session.info and isinstance(_bind(session, entries[-1]), sa.Connection)
    if outer or _COMMITTING in session.info:
        _write(session)
    else:
        _complete(entries)


@sa.event.listens_for(Session, "after_transaction_create")
def _before_savepoint(session: Session, transaction: SessionTransaction) -> None:
    # The session has flushed, and sends SAVEPOINT only when the new transaction is first used.
    if transaction.nested and session.info.get(_BUFFER):
        earlier = list(session.info[_BUFFER])
        try:
            _write(session, transaction.parent)
        except BaseException:
            transaction.close()
            session.info[_BUFFER] = earlier
            raise


@sa.event.listens_for(Session, "after_transaction_end")
def _discard(session: Session, transaction: SessionTransaction) -> None:
    if transaction.nested or transaction.parent is None:
        session.info.pop(_BUFFER, None)
        session.info.pop(_COMMITTING, None)

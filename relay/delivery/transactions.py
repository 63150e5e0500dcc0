"""The transaction that the application's code runs in, and cannot end.

The session joins a connection's transaction, so its `commit()` only flushes. It takes no lock and no
snapshot until the session is first used.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, cast

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.orm.exc import StaleDataError

from outbox.errors import UsageError
from outbox.store.dialects.base import Fault
from outbox.writing.sessions import COMMITS_ITSELF
from relay.delivery.errors import Conflict, Outage
from relay.delivery.store import Store
from relay.delivery.threads import abandoned


class _GuardedSession(Session):
    guard: "_Guard | None"
    async_face: AsyncSession | None = None

    def get_bind(self, *args: Any, **kwargs: Any) -> sa.Engine | sa.Connection:
        if self.guard is None:  # its connection may be in another message's transaction by now
            raise UsageError("This session ended with its handler or step. Open your own for later work.")
        return super().get_bind(*args, **kwargs)

    def close(self) -> None:
        """`with session:` must not drop pending objects and messages while flushed rows go on to commit."""


class _Guard:
    def __init__(self, connection: sa.Connection, store: Store, timeout: float) -> None:
        self.connection, self.store, self.timeout = connection, store, timeout
        self.transaction = connection.begin()
        self.begun = False
        for name in ("begin", "commit", "rollback"):
            setattr(connection, name, _refuse)

    def begin(self) -> None:
        if not self.transaction.is_active:
            _refuse()
        if not self.begun:
            self.begun = True
            self.store.database.dialect.begin_handler(self.connection, self.timeout, self.store.owner)

    def commit(self, session: Session, *, goes_on: bool) -> None:
        connection, dialect = self.connection, self.store.database.dialect
        if not self.transaction.is_active:
            _refuse()
        if session.in_transaction():
            session.commit()
        if abandoned():
            raise TimeoutError
        if goes_on and dialect.chain(connection, self.timeout, self.store.owner):
            return
        dialect.commit_handler(connection)
        self.transaction.commit()
        if goes_on:
            self.transaction = sa.Connection.begin(connection)
            self.begun &= dialect.limits_outlast_commit

    def dismiss(self, session: _GuardedSession) -> None:
        session.guard = None
        try:
            Session.close(session)
        except sa.exc.SQLAlchemyError:
            self.connection.invalidate()

    def end(self) -> None:
        with self.connection:
            try:
                self.transaction.close()
            except sa.exc.SQLAlchemyError:
                self.connection.invalidate()
            if self.begun:
                self.store.database.end_transaction(self.connection)

    def explain(self, error: Exception) -> None:
        if isinstance(error, StaleDataError) or self.store.fault(error) is Fault.CONFLICT:
            raise Conflict from error
        if self.connection.invalidated and isinstance(error, sa.exc.SQLAlchemyError):
            raise Outage from error


def _refuse(*_: Any) -> NoReturn:
    raise UsageError(
        "The transaction was rolled back or ended by the handler, so nothing of it was kept. It belongs to "
        "the relay: raise to undo all of it, or use session.begin_nested() to undo a part."
    )


@sa.event.listens_for(_GuardedSession, "after_begin")
def _begin(session: _GuardedSession, transaction: SessionTransaction, connection: sa.Connection) -> None:
    assert session.guard
    session.guard.begin()


def flushed(session: Session) -> sa.Connection:
    """Write what a guarded session holds, and return its connection for our own last statements."""
    assert isinstance(session, _GuardedSession) and session.guard
    if session.in_transaction():
        session.commit()
    session.guard.begin()
    return session.guard.connection


class Chain:
    """Transactions that follow each other at once, and may share a connection. Each has its own session."""

    def __init__(self, store: Store) -> None:
        self.goes_on = False
        """Set it before a commit if a transaction of the same kind and timeout follows."""
        self._store = store
        self._guard: _Guard | None = None

    @contextmanager
    def transaction(self, timeout: float, *, is_async: bool) -> Iterator[Session]:
        """With `is_async`, on the async engine, and so only in SQLAlchemy's greenlet."""
        database, kept = self._store.database, False
        if self._guard is None:
            try:
                connection = (database.async_engine.sync_engine if is_async else database.engine).connect()
            except (sa.exc.SQLAlchemyError, OSError) as error:
                raise Outage from error
            self._guard = _Guard(connection, self._store, timeout)
        guard = self._guard
        session = _open_session(guard.connection, database.async_engine if is_async else None)
        session.guard, options = guard, guard.connection.get_execution_options()
        try:
            yield session
            # An application's pool may reset a connection between users, and a handler may have set options.
            as_new = (
                database.made_engine(is_async=is_async)
                and guard.connection.get_execution_options() is options
            )
            guard.commit(session, goes_on=self.goes_on and as_new)
            kept = self.goes_on and as_new
        except Exception as error:
            guard.explain(error)
            raise
        finally:
            try:
                guard.dismiss(session)
            finally:
                if not kept:
                    self.close()

    def close(self) -> None:
        guard, self._guard = self._guard, None
        if guard:
            guard.end()


def _open_session(connection: sa.Connection, async_engine: AsyncEngine | None) -> _GuardedSession:
    options: dict[str, Any] = {
        "join_transaction_mode": "rollback_only",
        "expire_on_commit": False,
        "info": {COMMITS_ITSELF: True},
    }
    if async_engine is None:
        return _GuardedSession(connection, **options)
    face = AsyncSession(
        AsyncConnection(async_engine, connection), sync_session_class=_GuardedSession, **options
    )
    session = cast(_GuardedSession, face.sync_session)
    session.async_face = face
    return session


def as_given(session: Session) -> Session | AsyncSession:
    """What the application's function gets for a guarded session."""
    assert isinstance(session, _GuardedSession)
    return session.async_face or session


def blameless(store: Store, error: Exception) -> Exception:
    """What the failure of our own transaction means for a delivery."""
    return Conflict() if store.database.lost_race(error) else Outage()

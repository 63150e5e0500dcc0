"""Ending one step's transaction and beginning the next one's in a single round trip."""

from sqlalchemy import Connection
from sqlalchemy.orm import Session

from outbox.store.dialects.postgresql import _set_local
from relay.delivery.store import Store
from relay.delivery.threads import abandoned


def can_chain(connection: Connection) -> bool:
    """Only on the relay's own PostgreSQL connections, whose driver leaves BEGIN to us.

    An application's engine may have listeners that must hear of each transaction.
    """
    if connection.dialect.name != "postgresql" or connection.in_nested_transaction():
        return False
    return connection.connection.dbapi_connection.autocommit is True  # type: ignore[union-attr]


def commit_and_begin(session: Session, connection: Connection, store: Store, timeout: float) -> None:
    """The session must have been flushed. It goes on as if new, so no step sees another's stale objects."""
    Session.close(session)
    if abandoned():
        raise TimeoutError
    connection.exec_driver_sql(f"COMMIT AND CHAIN; {_set_local(timeout, store.owner)}")

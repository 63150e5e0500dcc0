"""The contract of a dialect, with the portable way of doing each thing."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.pool import ConnectionPoolEntry

Rows = Sequence[Mapping[str, Any]]


class Fault(Enum):
    """What a database error means for the work that met it."""

    CONFLICT = auto()
    """A deadlock, serialization failure or lock timeout: try again."""
    UNAVAILABLE = auto()
    NO_SCHEMA = auto()
    OTHER = auto()


class NotPortable(Exception):
    """Says which of a driver's options ours cannot follow, and what to use in its place."""


class Dialect(ABC):
    name: ClassVar[str]
    package: ClassVar[str] = "sagabox"
    """What to install for the drivers."""
    driver: ClassVar[str]
    async_driver: ClassVar[str]
    now: ClassVar[sa.ColumnElement[float]]
    """The database's clock, in seconds since the epoch."""
    copies_in_order: ClassVar[bool] = True
    """Whether INSERT ... SELECT within one table numbers the rows as ORDER BY says."""
    knows_writers: ClassVar[bool] = True
    """Whether `open_writers` can be trusted."""

    # Connections

    def adapt_url(self, url: sa.URL) -> sa.URL:
        """Turn a URL that was written for any driver into one for ours."""
        return url

    @abstractmethod
    def adapt_options(self, options: dict[str, Any], driver: str) -> dict[str, Any]:
        """The same for the `connect_args` of `driver`. Those that only tune it are left out."""

    @abstractmethod
    def connect_args(self, url: sa.URL) -> dict[str, Any]:
        """Defaults for the drivers that we pick. The URL's own options win."""

    def prepare_own_connection(self, entry: ConnectionPoolEntry, dialect: sa.Dialect) -> None:  # noqa: B027
        """Tune a connection of an engine that we made."""

    def prepare_store_connection(self, driver_connection: Any) -> None:  # noqa: B027
        """Tune a connection that runs only our statements."""

    def is_pooled(self, pooled: Any) -> bool:
        """Whether a pooler stands before the server of a connection that has no transaction."""
        return False

    @abstractmethod
    def fault(self, driver_error: BaseException) -> Fault: ...

    # Transactions

    limits_outlast_commit: ClassVar[bool] = False
    """Whether one `begin_handler` serves all transactions until `end`."""

    @abstractmethod
    def begin_store(self, connection: sa.Connection, timeout: float, owner: str) -> None:
        """Open a transaction on an autocommit connection. The server ends it if `owner` freezes."""

    @abstractmethod
    def begin_handler(self, connection: sa.Connection, timeout: float, owner: str) -> None:
        """The same for a transaction that runs the application's code."""

    def commit_store(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("COMMIT")

    def commit_handler(self, connection: sa.Connection) -> None:  # noqa: B027
        """Commit ahead of SQLAlchemy, where there is a faster way."""

    def chain(self, connection: sa.Connection, timeout: float, owner: str) -> bool:
        """Commit a handler's transaction and begin the next in one round trip. False if it did neither."""
        return False

    def end(self, driver_connection: Any) -> None:  # noqa: B027
        """Undo what beginning a transaction left on the connection."""

    def evict(self, connection: sa.Connection, owner: str) -> None:  # noqa: B027
        """End the open transactions of a relay that has lost its leases, to free their row locks."""

    @abstractmethod
    @contextmanager
    def migration_lock(self, connection: sa.Connection, *, owned: bool) -> Iterator[None]:
        """Keep other processes from migrating. `owned` says that we may commit."""

    # Statements

    @abstractmethod
    def among(self, column: sa.ColumnElement[Any], parameter: str) -> sa.ColumnElement[bool]:
        """`column IN` the list of ints or texts that is passed as `parameter`."""

    def first(self, query: sa.Select[Any], limit: sa.ColumnElement[int]) -> sa.Subquery:
        """The first rows of an ordered query, read along its index."""
        return query.limit(limit).subquery()

    def delete_by_key(self, table: sa.Table) -> sa.Delete:
        """A DELETE that locks only the rows whose primary keys it names."""
        return sa.delete(table)

    def largest_body(self, connection: sa.Connection) -> int:
        """The most bytes that we try to store for one message."""
        return 64_000_000

    def insert_many(self, table: sa.Table, columns: Sequence[str]) -> sa.Insert:
        """An INSERT that takes `bind_many(rows)`, in order."""
        return sa.insert(table).inline()

    def bind_many(self, rows: Rows) -> Any:
        return rows

    @abstractmethod
    def insert_missing(self, table: sa.Table) -> sa.Insert:
        """An INSERT that skips rows whose key exists, without failing the transaction."""

    @abstractmethod
    def contains(
        self, blob: sa.ColumnElement[bytes], part: sa.ColumnElement[bytes]
    ) -> sa.ColumnElement[bool]: ...

    def open_writers(self, table_name: sa.ColumnElement[str]) -> sa.ColumnElement[Any]:
        """Names, joined by spaces, of open transactions that may have drawn from the table's sequence."""
        return sa.literal_column("''")

    # Wake-ups

    can_signal: ClassVar[bool] = False

    def signal(self, driver_connection: Any, lanes: str) -> None:  # noqa: B027
        """Tell relays in other processes that these lanes have work. The connection has no transaction."""

    def listen(self, connection: sa.Connection) -> bool:
        """Ask for signals on this connection. False if none will come."""
        return False

    def signals(self, driver_connection: Any) -> list[str]:
        """Read the signals that have arrived on a listening connection."""
        return []

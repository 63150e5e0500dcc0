"""SQLite. It has one writer at a time, so sequence order is commit order."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import sqlalchemy as sa
import tenacity
from sqlalchemy.dialects import sqlite

from outbox.errors import ConfigurationError
from outbox.store.dialects.base import Dialect, Fault

_BUSY_SECONDS = 20


class _JsonList(sa.TypeDecorator[Sequence[Any]]):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Sequence[Any] | None, dialect: sa.Dialect) -> str:
        return msgspec.json.encode(value).decode()


class SQLite(Dialect):
    name = "sqlite"
    driver = "pysqlite"
    async_driver = "aiosqlite"
    now = sa.literal_column("((julianday('now') - 2440587.5) * 86400.0)", sa.Double())

    def adapt_url(self, url: sa.URL) -> sa.URL:
        if url.host:
            raise ConfigurationError(
                "A SQLite URL has three slashes before a relative path and four before an absolute one: "
                "sqlite:///app.db or sqlite:////srv/app.db."
            )
        if not url.database or ":memory:" in url.database or url.query.get("mode") == "memory":
            raise ConfigurationError(
                "An in-memory SQLite database cannot be shared between connections. "
                "Use a file, such as sqlite:///app.db."
            )
        return url

    def adapt_options(self, options: dict[str, Any], driver: str) -> dict[str, Any]:
        return {name: options[name] for name in options.keys() & {"uri", "detect_types"}}

    def connect_args(self, url: sa.URL) -> dict[str, Any]:
        return {} if "timeout" in url.query else {"timeout": _BUSY_SECONDS}

    def prepare_store_connection(self, driver_connection: Any) -> None:
        driver_connection.execute(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000}")

    def fault(self, driver_error: BaseException) -> Fault:
        code = getattr(driver_error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            return Fault.CONFLICT
        if code in (
            sqlite3.SQLITE_CANTOPEN,
            sqlite3.SQLITE_FULL,
            sqlite3.SQLITE_IOERR,
            sqlite3.SQLITE_NOTADB,
        ):
            return Fault.UNAVAILABLE
        missing = any(text in str(driver_error) for text in ("no such table", "no such column", "no column"))
        return Fault.NO_SCHEMA if missing else Fault.OTHER

    def begin_store(self, connection: sa.Connection, timeout: float, owner: str) -> None:
        # A transaction that reads first and writes later would fail at once, ignoring the busy timeout.
        if not connection.connection.driver_connection.in_transaction:  # type: ignore[union-attr]
            connection.exec_driver_sql("BEGIN IMMEDIATE")

    begin_handler = begin_store

    @contextmanager
    def migration_lock(self, connection: sa.Connection, *, owned: bool) -> Iterator[None]:
        if owned:
            # With a write-ahead log the relay's reads never block the application. Switching to it does
            # not wait for other connections.
            tenacity.Retrying(
                retry=tenacity.retry_if_exception_message(match=".*is locked"),
                wait=tenacity.wait_random(0, 0.1),
                stop=tenacity.stop_after_delay(_BUSY_SECONDS),
                reraise=True,
            )(connection.exec_driver_sql, "PRAGMA journal_mode = WAL").close()
        self.begin_store(connection, _BUSY_SECONDS, "")
        yield

    def among(self, column: sa.ColumnElement[Any], parameter: str) -> sa.ColumnElement[bool]:
        values = sa.func.json_each(sa.bindparam(parameter, type_=_JsonList())).table_valued("value")
        return column.in_(sa.select(values.c.value))

    def insert_missing(self, table: sa.Table) -> sa.Insert:
        return sqlite.insert(table).on_conflict_do_nothing()

    def contains(
        self, blob: sa.ColumnElement[bytes], part: sa.ColumnElement[bytes]
    ) -> sa.ColumnElement[bool]:
        return sa.func.instr(blob, part) > 0

"""PostgreSQL. Behind a pooler nothing here outlives a transaction, so its transaction mode works."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql
from sqlalchemy.pool import ConnectionPoolEntry

from outbox.store.dialects import libpq, libpq_options
from outbox.store.dialects.base import Dialect, Fault, Rows

_MIGRATION_LOCK = 0x73616761626F78  # "sagabox"
_LONGEST_TIMEOUT_MS = 2**31 - 1
_OTHER_DRIVERS_OPTIONS = ["ssl", "async_fallback", "prepared_statement_cache_size", "pgbouncer"]
_FAULTS = {
    **dict.fromkeys(["40001", "40P01", "55P03", *libpq.MISPREPARED], Fault.CONFLICT),
    **dict.fromkeys(["25P03", "25006", "53300", "53100", "57P01", "57P02", "57P03"], Fault.UNAVAILABLE),
    **dict.fromkeys(["42P01", "42703", "3F000"], Fault.NO_SCHEMA),
}


class _Array(sa.types.UserDefinedType[Sequence[Any]]):
    cache_ok = True

    def __init__(self, of: str) -> None:
        self.of = of

    def get_col_spec(self, **_: Any) -> str:
        return f"{self.of}[]"

    def bind_processor(self, dialect: sa.Dialect) -> Any:
        return list if dialect.driver == "asyncpg" else libpq.array_literal


class PostgreSQL(Dialect):
    name = "postgresql"
    package = "sagabox[postgres]"
    can_signal = True
    driver = async_driver = "psycopg"
    now = sa.literal_column("date_part('epoch', statement_timestamp())", sa.Double())

    def adapt_url(self, url: sa.URL) -> sa.URL:
        if ssl := url.query.get("ssl"):
            mode = str(ssl).lower()
            url = url.update_query_dict({"sslmode": {"true": "require", "false": "disable"}.get(mode, mode)})
        return url.difference_update_query(_OTHER_DRIVERS_OPTIONS)

    def adapt_options(self, options: dict[str, Any], driver: str) -> dict[str, Any]:
        return libpq_options.translate(options, driver)

    def connect_args(self, url: sa.URL) -> dict[str, Any]:
        fixed = {"prepare_threshold": None}
        defaults = {"connect_timeout": 10, "keepalives_idle": 30, "tcp_user_timeout": 60_000}
        return fixed | {name: value for name, value in defaults.items() if name not in url.query}

    def prepare_own_connection(self, entry: ConnectionPoolEntry, dialect: sa.Dialect) -> None:
        if dialect.driver == "psycopg":
            wire = libpq.Wire(
                entry.driver_connection, is_async=dialect.is_async, prepares=not self.is_pooled(entry)
            )
            wire.attach(entry.info)

    def prepare_store_connection(self, driver_connection: Any) -> None:
        if hasattr(driver_connection, "prepare_threshold"):
            driver_connection.prepare_threshold = None
            driver_connection.cursor_factory = _binary_cursor()

    def is_pooled(self, pooled: Any) -> bool:
        cursor = pooled.dbapi_connection.cursor()
        cursor.execute("SELECT pg_backend_pid()")
        (backend,) = cursor.fetchone()
        cursor.close()
        pooled.dbapi_connection.rollback()
        return bool(backend != pooled.driver_connection.info.backend_pid)  # a pooler reports an id of its own

    def fault(self, driver_error: BaseException) -> Fault:
        code = getattr(driver_error, "sqlstate", None) or getattr(driver_error, "pgcode", None)
        if code is None:
            return Fault.UNAVAILABLE if type(driver_error).__name__ == "OperationalError" else Fault.OTHER
        return Fault.UNAVAILABLE if code.startswith("08") else _FAULTS.get(code, Fault.OTHER)

    def begin_store(self, connection: sa.Connection, timeout: float, owner: str) -> None:
        # Statistics lag behind a queue, and a scan chosen for an empty table is ruinous on a full one.
        planner = "SET LOCAL enable_seqscan = off; SET LOCAL jit = off"
        libpq.send(
            connection, f"BEGIN ISOLATION LEVEL READ COMMITTED; {planner}; {_set_local(timeout, owner)}"
        )

    def begin_handler(self, connection: sa.Connection, timeout: float, owner: str) -> None:
        if wire := libpq.wire_of(connection, to_begin=True):
            wire.send(connection, f"BEGIN; {_set_local(timeout, owner)}")  # and the driver then sends none
        else:
            calls = (f"set_config('{name}', '{value}', true)" for name, value in _limits(timeout, owner))
            connection.exec_driver_sql(f"SELECT {', '.join(calls)}")

    def commit_store(self, connection: sa.Connection) -> None:
        libpq.send(connection, "COMMIT")

    def commit_handler(self, connection: sa.Connection) -> None:
        if wire := libpq.wire_of(connection):
            wire.send(connection, "COMMIT")

    def chain(self, connection: sa.Connection, timeout: float, owner: str) -> bool:
        if connection.in_nested_transaction() or not (wire := libpq.wire_of(connection)):
            return False
        # Not AND CHAIN, which would pass one handler's isolation level on to the next.
        wire.send(connection, f"COMMIT; BEGIN; {_set_local(timeout, owner)}")
        return True

    def evict(self, connection: sa.Connection, owner: str) -> None:
        connection.execute(
            sa.text(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = :name "
                "AND usename = current_user AND datname = current_database() AND xact_start IS NOT NULL"
            ),
            {"name": f"sagabox {owner}"},
        )

    @contextmanager
    def migration_lock(self, connection: sa.Connection, *, owned: bool) -> Iterator[None]:
        if owned:
            connection.exec_driver_sql("BEGIN ISOLATION LEVEL READ COMMITTED")
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
        yield

    def among(self, column: sa.ColumnElement[Any], parameter: str) -> sa.ColumnElement[bool]:
        array = _Array("bigint" if isinstance(column.type, sa.Integer) else "text")
        values = sa.cast(sa.bindparam(parameter, type_=array), array)
        return column.op("=", is_comparison=True)(sa.func.any(values))

    def first(self, query: sa.Select[Any], limit: sa.ColumnElement[int]) -> sa.Subquery:
        # Stale statistics can promise fewer rows than the limit, and then the planner sorts the whole
        # backlog. A limit that it cannot see makes it prefer the plan that starts fastest.
        return query.limit(sa.select(limit).scalar_subquery()).subquery()

    def insert_many(self, table: sa.Table, columns: Sequence[str]) -> sa.Insert:
        blobs = {name for name in columns if isinstance(table.c[name].type, sa.LargeBinary)}
        fields = [sa.column(name, sa.Text() if name in blobs else table.c[name].type) for name in columns]
        document = sa.cast(sa.bindparam("rows", type_=sa.Text()), postgresql.JSON)
        rows = sa.func.json_to_recordset(document).table_valued(*fields).render_derived(with_types=True)
        base64: sa.ColumnElement[str] = sa.literal_column("'base64'")
        values = [sa.func.decode(rows.c[name], base64) if name in blobs else rows.c[name] for name in columns]
        return sa.insert(table).from_select(columns, sa.select(*values))

    def bind_many(self, rows: Rows) -> Any:
        return {"rows": msgspec.json.encode(rows).decode()}

    def insert_missing(self, table: sa.Table) -> sa.Insert:
        return postgresql.insert(table).on_conflict_do_nothing()

    def contains(
        self, blob: sa.ColumnElement[bytes], part: sa.ColumnElement[bytes]
    ) -> sa.ColumnElement[bool]:
        return sa.func.pg_catalog.position(blob, part) > 0

    def open_writers(self, table_name: sa.ColumnElement[str]) -> sa.ColumnElement[Any]:
        # An INSERT takes this lock before it draws a number and keeps it until its commit is visible.
        # Unlike the oldest transaction id, it ignores transactions that never touched the table.
        # Two-phase commit renames a transaction, so all prepared ones count as one that is always known.
        name: sa.ColumnElement[str] = sa.literal_column(
            "coalesce(string_agg(CASE WHEN pid IS NULL THEN 'prepared' ELSE virtualtransaction END, ' '), '')"
        )
        return (
            sa.select(name)
            .select_from(sa.text("pg_locks"))
            .where(sa.column("relation") == sa.cast(table_name, postgresql.REGCLASS))
            .where(sa.text("mode = 'RowExclusiveLock'"))
            .scalar_subquery()
        )

    def signal(self, driver_connection: Any, lanes: str) -> None:
        # One round trip, not three. If this raises, the pool discards the connection.
        notify = f"NOTIFY sagabox, '{lanes}'"
        if type(driver_connection).__module__ == "psycopg":
            if driver_connection.pgconn.exec_(notify.encode()).error_message:
                raise ConnectionError("NOTIFY failed.")
            return
        was, driver_connection.autocommit = driver_connection.autocommit, True
        cursor = driver_connection.cursor()
        cursor.execute(notify)
        cursor.close()
        driver_connection.autocommit = was

    def listen(self, connection: sa.Connection) -> bool:
        if self.is_pooled(connection.connection):
            return False  # a pooler would deliver our signals to other clients
        connection.exec_driver_sql("LISTEN sagabox")
        return True

    def signals(self, driver_connection: Any) -> list[str]:
        if callable(driver_connection.notifies):
            return [notice.payload for notice in driver_connection.notifies(timeout=0)]
        driver_connection.poll()  # psycopg2
        notices, driver_connection.notifies = driver_connection.notifies, []
        return [notice.payload for notice in notices]


def _limits(timeout: float, owner: str) -> list[tuple[str, object]]:
    milliseconds = min(int(timeout * 1000) + 2, _LONGEST_TIMEOUT_MS - 1000)
    return [
        # Later than the caller's own timeout, so that slow code is not mistaken for an outage.
        ("idle_in_transaction_session_timeout", milliseconds + 1000),
        ("statement_timeout", milliseconds + 1000),
        ("lock_timeout", milliseconds // 2),
        ("application_name", f"sagabox {owner}"),
    ]


@lru_cache(maxsize=256)
def _set_local(timeout: float, owner: str) -> str:
    return "; ".join(f"SET LOCAL {name} = '{value}'" for name, value in _limits(timeout, owner))


@cache
def _binary_cursor() -> type:
    import psycopg

    class BinaryCursor(psycopg.Cursor[Any]):
        """Binary results spare both sides the hex encoding of every body."""

        def execute(self, query: Any, params: Any = None, **_: Any) -> Any:
            # Text without parameters may hold several statements, which binary mode refuses.
            return super().execute(query, params, binary=bool(params))

    return BinaryCursor

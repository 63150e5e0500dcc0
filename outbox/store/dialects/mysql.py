"""MySQL and MariaDB. Our own connections read committed, since gap locks would block writers."""

import math
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.ext.compiler import compiles

from outbox.errors import SchemaError
from outbox.store.dialects.base import Dialect, Fault, NotPortable

_FAULTS = {
    **dict.fromkeys([1020, 1205, 1213], Fault.CONFLICT),
    **dict.fromkeys([1040, 1045, 1049, 1053, 1290, 1927, 2002, 2003, 2006, 2013, 4031], Fault.UNAVAILABLE),
    **dict.fromkeys([1054, 1146], Fault.NO_SCHEMA),
}
_LONGEST_TIMEOUT = 2_000_000
_IN_BOTH_DRIVERS = {
    *("host", "port", "unix_socket", "user", "password", "database", "ssl", "server_public_key"),
    *("read_default_file", "read_default_group", "init_command", "sql_mode", "program_name"),
    "connect_timeout",
}
_TUNING = {
    *("charset", "collation", "use_unicode", "binary_prefix", "client_flag", "local_infile", "echo"),
    *("read_timeout", "write_timeout", "max_allowed_packet", "stmt_cache_size", "autocommit"),
}


class _DeleteByKey(sa.Delete):
    inherit_cache = True


@compiles(_DeleteByKey)
def _force_primary_key(delete: _DeleteByKey, compiler: Any, **options: Any) -> str:
    # On a small table the optimizer prefers a scan, which waits for every uncommitted insert.
    table = compiler.preparer.format_table(delete.table)
    statement: str = compiler.visit_delete(delete, **options)
    return statement.replace(f"FROM {table}", f"{table} FROM {table} FORCE INDEX (PRIMARY)", 1)


class MySQL(Dialect):
    name = "mysql"
    package = "sagabox[mysql]"
    driver = "pymysql"
    async_driver = "asyncmy"
    knows_writers = False
    limits_outlast_commit = True
    copies_in_order = False  # MariaDB buffers the rows in a table that packs them by size
    now = sa.literal_column("(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6)", sa.Double())

    def adapt_url(self, url: sa.URL) -> sa.URL:
        return url.update_query_dict({"charset": "utf8mb4"})

    def adapt_options(self, options: dict[str, Any], driver: str) -> dict[str, Any]:
        options = {"database" if name == "db" else name: value for name, value in options.items()}
        tls = options.get("ssl")
        if tls is True:
            options["ssl"] = ssl.create_default_context()
        # Without an authority, one driver verifies the server and the other does not.
        vague = isinstance(tls, dict) and not tls.keys() & {"ca", "capath", "verify_mode"}
        if vague or any(name.startswith("ssl_") for name in options):
            raise NotPortable("The drivers read its TLS options differently. Give `ssl` an SSLContext.")
        if unknown := options.keys() - _IN_BOTH_DRIVERS - _TUNING:
            raise NotPortable(f"Only {driver} has the option {min(unknown)!r}. Take it out.")
        return {name: options[name] for name in options.keys() & _IN_BOTH_DRIVERS}

    def connect_args(self, url: sa.URL) -> dict[str, Any]:
        return {} if "connect_timeout" in url.query else {"connect_timeout": 10}

    def prepare_store_connection(self, driver_connection: Any) -> None:
        _run(driver_connection, "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")

    def fault(self, driver_error: BaseException) -> Fault:
        return _FAULTS.get(next(iter(driver_error.args), 0), Fault.OTHER)

    def begin_store(self, connection: sa.Connection, timeout: float, owner: str) -> None:
        self.begin_handler(connection, timeout, owner)
        connection.exec_driver_sql("BEGIN")

    def begin_handler(self, connection: sa.Connection, timeout: float, owner: str) -> None:
        whole = min(math.ceil(timeout), _LONGEST_TIMEOUT)
        connection.exec_driver_sql(
            f"SET SESSION wait_timeout = {whole + 1}, innodb_lock_wait_timeout = {max(whole // 2, 1)}"
        )

    def end(self, driver_connection: Any) -> None:
        _run(driver_connection, "SET SESSION wait_timeout = DEFAULT, innodb_lock_wait_timeout = DEFAULT")

    @contextmanager
    def migration_lock(self, connection: sa.Connection, *, owned: bool) -> Iterator[None]:
        if not connection.exec_driver_sql("SELECT GET_LOCK('sagabox.migrate', 600)").scalar():
            raise SchemaError("Another process has been migrating for ten minutes. Let it finish, or end it.")
        try:
            yield
            connection.exec_driver_sql("COMMIT")  # as each DDL statement did; the next in line must see it
        finally:
            connection.exec_driver_sql("DO RELEASE_LOCK('sagabox.migrate')")

    def among(self, column: sa.ColumnElement[Any], parameter: str) -> sa.ColumnElement[bool]:
        return column.in_(sa.bindparam(parameter, expanding=True))

    def delete_by_key(self, table: sa.Table) -> sa.Delete:
        return _DeleteByKey(table)

    def largest_body(self, connection: sa.Connection) -> int:
        # The server hangs up on a longer statement, and escaping can double a body.
        packet: int = connection.exec_driver_sql("SELECT @@max_allowed_packet").scalar_one()
        return min(packet // 2 - 300_000, super().largest_body(connection))

    def insert_missing(self, table: sa.Table) -> sa.Insert:
        first = table.columns[0]  # INSERT IGNORE would hide other errors too
        return mysql.insert(table).on_duplicate_key_update({first.name: first})

    def contains(
        self, blob: sa.ColumnElement[bytes], part: sa.ColumnElement[bytes]
    ) -> sa.ColumnElement[bool]:
        return sa.func.instr(blob, part) > 0


def _run(driver_connection: Any, sql: str) -> None:
    cursor = driver_connection.cursor()
    cursor.execute(sql)
    cursor.close()

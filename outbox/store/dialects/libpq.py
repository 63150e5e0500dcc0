"""Statements that run for each message, sent straight through libpq.

It takes a fifth of the CPU time that SQLAlchemy and the driver's cursor take, and gives up the GIL once.
Only on the relay's own connections: on an application's, listeners and logging must see every statement.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

_SUCCEEDED = (1, 2)  # a command, or a query
_NUMBERED: sa.Dialect = PGDialect_psycopg(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]


def driver_of(connection: sa.Connection) -> Any:
    """The driver's connection, if it may be used directly."""
    if connection.dialect.driver != "psycopg" or connection.dialect.is_async:
        return None
    driver: Any = connection.connection.dbapi_connection
    return (
        driver
        if driver.autocommit and driver.pgconn.parameter_status(b"client_encoding") == b"UTF8"
        else None
    )


def send(connection: sa.Connection, script: str) -> None:
    """Run statements that have no parameters and return no rows."""
    if driver := driver_of(connection):
        _run(connection, driver, driver.pgconn.exec_, script.encode())
    else:
        connection.exec_driver_sql(script)


def count(
    connection: sa.Connection, statement: sa.ClauseElement, schema: str | None, values: Mapping[str, Any]
) -> int | None:
    if not (driver := driver_of(connection)):
        return None
    sql, defaults = _compile(statement, tuple(values), schema)
    parameters, formats = [], []
    for name, default in defaults:
        value = values.get(name, default)
        # In binary, text with a NUL is refused. As a C string it would be cut short.
        formats.append(int(isinstance(value, str | bytes)))
        parameters.append(value if value is None or isinstance(value, bytes) else str(value).encode())
    return _run(connection, driver, driver.pgconn.exec_params, sql, parameters, None, formats)


@lru_cache(maxsize=256)
def _compile(
    statement: sa.ClauseElement, names: tuple[str, ...], schema: str | None
) -> tuple[bytes, list[tuple[str, Any]]]:
    options: dict[str, Any] = {"schema_translate_map": {None: schema}, "render_schema_translate": True}
    compiled: Any = statement.compile(dialect=_NUMBERED, column_keys=list(names), **options if schema else {})
    defaults = compiled.params
    return str(compiled).encode(), [(name, defaults[name]) for name in compiled.positiontup]


def _run(connection: sa.Connection, driver: Any, method: Any, sql: bytes, *arguments: Any) -> int:
    psycopg: Any = connection.dialect.loaded_dbapi
    try:
        result = method(sql, *arguments)
        if result.status not in _SUCCEEDED:
            raise psycopg.errors.error_from_result(result)
    except psycopg.Error as error:
        if driver.closed:
            connection.exec_driver_sql("SELECT 1")  # so that SQLAlchemy sees the loss, and renews its pool
        raise sa.exc.DBAPIError.instance(sql.decode(), None, error, psycopg.Error) from error
    return result.command_tuples or 0

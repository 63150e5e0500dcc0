"""Running our statements: each is built once for each dialect, and finds the tables' schema."""

from collections import namedtuple
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from outbox.errors import SchemaError
from outbox.store.dialects import Dialect, dialect_named
from outbox.store.dialects.base import Fault, Rows
from outbox.store.dialects.libpq import Wire, wire_of
from outbox.store.rendering import render

if TYPE_CHECKING:
    Result = sa.CursorResult[*tuple[Any, ...]]

SCHEMA_OPTION = "sagabox_schema"
"""The execution option that puts our tables, and only ours, in another schema."""


def dialect_of(connection: sa.Connection) -> Dialect:
    return dialect_named(connection.dialect.name)


def schema_of(connection: sa.Connection | sa.Engine) -> str | None:
    options = connection.get_execution_options()
    return options.get(SCHEMA_OPTION) or (options.get("schema_translate_map") or {}).get(None)


def full_name(connection: sa.Connection, table: sa.Table) -> str:
    """For the server's functions that take a table's name as text."""
    schema = schema_of(connection)
    return f"{connection.dialect.identifier_preparer.quote(schema)}.{table.name}" if schema else table.name


def execute(connection: sa.Connection, statement: sa.Executable, values: Any = None) -> "Result":
    """Run a statement on our tables through SQLAlchemy, in their schema."""
    schema = connection.get_execution_options().get(SCHEMA_OPTION)
    options = {"schema_translate_map": {None: schema}} if schema else None
    try:
        return connection.execute(statement, values, execution_options=options)
    except sa.exc.StatementError as error:
        _explain(connection, error)
        raise


def fault_of(error: BaseException, dialect: Dialect) -> Fault:
    if not isinstance(error, sa.exc.DBAPIError) or error.orig is None:
        return Fault.OTHER
    return Fault.UNAVAILABLE if error.connection_invalidated else dialect.fault(error.orig)


class Statement:
    """Decorates `build(dialect, *shape)`. Call it with a connection, the shape, and values by name."""

    def __init__(self, build: Callable[..., Any]) -> None:
        self._build = cache(build)

    def __call__(self, connection: sa.Connection, /, *shape: Hashable, **values: Any) -> "Result":
        return execute(connection, self._build(dialect_of(connection), *shape), values)

    # For the statements that run for each message. Their values are those that `Wire.run` takes.

    def count(self, connection: sa.Connection, /, *shape: Hashable, **values: Any) -> int:
        """How many rows it changed."""
        return _write(connection, self._build(dialect_of(connection), *shape), values)

    def tuples(self, connection: sa.Connection, /, *shape: Hashable, **values: Any) -> Sequence[Any]:
        """Its rows as the driver gives them."""
        statement = self._build(dialect_of(connection), *shape)
        if wire := wire_of(connection):
            return wire.rows(_directly(wire, connection, statement, values))
        with execute(connection, statement, values) as result:
            return result.cursor.fetchall()

    def first(self, connection: sa.Connection, /, **values: Any) -> Any:
        """Its first row, with columns by name, or None."""
        statement = self._build(dialect_of(connection))
        if wire := wire_of(connection):
            rows = wire.rows(_directly(wire, connection, statement, values))
            return _row_type(statement)(*rows[0]) if rows else None
        return execute(connection, statement, values).first()


@cache
def _row_type(query: sa.Select[Any]) -> Any:
    return namedtuple("Row", query.selected_columns.keys())


def _write(connection: sa.Connection, statement: Any, values: Any) -> int:
    if wire := wire_of(connection):
        return _directly(wire, connection, statement, values).command_tuples or 0
    return execute(connection, statement, values).rowcount


def _directly(wire: Wire, connection: sa.Connection, statement: Any, values: Mapping[str, Any]) -> Any:
    try:
        return wire.run(connection, statement, schema_of(connection), values)
    except sa.exc.StatementError as error:
        _explain(connection, error)
        raise


def _explain(connection: sa.Connection, error: sa.exc.StatementError) -> None:
    error.hide_parameters = True
    if fault_of(error, dialect_of(connection)) is Fault.NO_SCHEMA:
        raise SchemaError(
            "The sagabox tables are missing or too old in this database. "
            "Run `relay migrate --database URL`, or call outbox.migrate(engine)."
        ) from error


def insert(connection: sa.Connection, table: sa.Table, rows: Rows) -> None:
    """Insert rows that all have the same columns, in order."""
    if not rows:
        return
    values: Any = rows[0]
    statement = _insert_one(table)
    if len(rows) > 1:
        dialect = dialect_of(connection)
        statement, values = _insert_many(dialect, table, tuple(values)), dialect.bind_many(rows)
    if values is rows or wire_of(connection):
        _write(connection, statement, values)
        return
    # What every business transaction pays for. Listeners and logging still see it.
    sql, _, order = render(statement, connection.dialect, tuple(values), schema_of(connection))
    try:
        connection.exec_driver_sql(sql, values if order is None else tuple([values[name] for name in order]))
    except sa.exc.StatementError as error:
        _explain(connection, error)
        raise


def insert_missing(connection: sa.Connection, table: sa.Table, rows: Rows) -> None:
    if rows:
        execute(connection, dialect_of(connection).insert_missing(table), rows)


@cache
def _insert_one(table: sa.Table) -> sa.Insert:
    return sa.insert(table).inline()


@cache
def _insert_many(dialect: Dialect, table: sa.Table, columns: tuple[str, ...]) -> sa.Insert:
    return dialect.insert_many(table, columns)

"""Creating and upgrading the tables, and keeping them out of the application's own migrations."""

import io
from importlib import import_module
from typing import Any

import sqlalchemy as sa
from alembic.autogenerate import comparators
from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.util import DispatchPriority
from sqlalchemy.ext.asyncio import AsyncConnection

from outbox.database import Database, DatabaseLike, parse_url
from outbox.errors import ConfigurationError, SchemaError
from outbox.store.dialects import dialect_named
from outbox.store.statements import dialect_of, execute, schema_of
from outbox.tables import PREFIX, version

_REVISIONS = import_module("outbox.migrations").REVISIONS
LATEST: int = max(_REVISIONS)


def migrate(database: DatabaseLike | sa.Connection, *, schema: str | None = None) -> int:
    """Create or upgrade the tables, and return the version found. Safe to run from many processes.

    On a `Connection` that is in a transaction, committing is left to the caller.
    """
    if isinstance(database, AsyncConnection):
        raise ConfigurationError("On an AsyncConnection, call `await connection.run_sync(migrate)`.")
    if isinstance(database, sa.Connection):
        if database.in_transaction():
            return _migrate(database, schema, LATEST, owned=False)
        with database.begin():
            return _migrate(database, schema, LATEST, owned=False)
    if (
        isinstance(database, sa.Engine)
        and database.name == "sqlite"
        and database.url.database in (None, "", ":memory:")
    ):
        with database.begin() as connection:  # only this engine can reach it
            return _migrate(connection, schema, LATEST, owned=False)
    opened = Database(database, schema=schema)
    try:
        with opened.store.connect() as connection:
            found = _migrate(connection, schema, LATEST, owned=True)
            connection.exec_driver_sql("COMMIT")
            return found
    finally:
        opened.close()


def upgrade(op: Any, *, to: int, schema: str | None = None) -> None:
    """Bring the tables to version `to` from the application's own Alembic revision.

    With `alembic upgrade --sql` there is no database to ask, so it writes the one step to that version.
    """
    if to not in _REVISIONS:
        raise ConfigurationError(f"This sagabox has schema versions 1 to {LATEST}; got to={to!r}.")
    if op.get_context().as_sql:
        _apply(op, schema, to - 1, to)
    else:
        _migrate(op.get_bind(), schema, to, owned=False)


def migration_sql(url: str | sa.URL, *, schema: str | None = None, start: int = 0) -> str:
    """The SQL that takes a database of this URL's kind from version `start` to the latest."""
    backend = parse_url(url).get_backend_name()
    name = backend if backend == "mariadb" else dialect_named(backend).name
    output = io.StringIO()
    options = {"as_sql": True, "output_buffer": output, "literal_binds": True}
    context = MigrationContext.configure(
        dialect_name=name, opts=options, dialect_opts={"paramstyle": "named"}
    )
    with context.begin_transaction():
        _apply(Operations(context), schema, start, LATEST)
    return output.getvalue()


def check_schema(connection: sa.Connection) -> None:
    found = execute(connection, sa.select(version.c.version)).scalar() or 0
    if found < LATEST:
        raise SchemaError(
            f"The sagabox tables are at version {found} and this code needs {LATEST}. "
            "Run `relay migrate --database URL`, or call outbox.migrate(engine)."
        )
    if found > LATEST:
        raise SchemaError(
            f"The sagabox tables are at version {found} and this code knows only {LATEST}. Upgrade sagabox."
        )


def _migrate(connection: sa.Connection, schema: str | None, to: int, *, owned: bool) -> int:
    schema = schema or schema_of(connection)
    with dialect_of(connection).migration_lock(connection, owned=owned):
        found = 0
        if sa.inspect(connection).has_table(version.name, schema=schema):
            found = connection.scalar(sa.select(_version_table(schema))) or 0
        missing = schema is not None and not sa.inspect(connection).has_schema(schema)
        _apply(Operations(MigrationContext.configure(connection)), schema, found, to, new_schema=missing)
    return found


def _apply(op: Operations, schema: str | None, start: int, to: int, *, new_schema: bool = True) -> None:
    if start >= to:
        return
    table = _version_table(schema)
    if start == 0:
        if schema and new_schema:
            if op.get_context().dialect.name == "sqlite":
                raise ConfigurationError("SQLite has no schemas. Leave out the schema option.")
            op.execute(sa.schema.CreateSchema(schema, if_not_exists=True))
        op.execute(sa.schema.CreateTable(table, if_not_exists=True))
    for number in range(start + 1, to + 1):
        _REVISIONS[number](op, schema)
        op.execute((table.insert() if number == 1 else table.update()).values(version=number))


def _version_table(schema: str | None) -> sa.Table:
    column = sa.Column("version", sa.Integer(), primary_key=True, autoincrement=False)
    return sa.Table(version.name, sa.MetaData(), column, schema=schema)


@comparators.dispatch_for("schema", priority=DispatchPriority.LAST)
def _hide_from_autogenerate(context: Any, upgrade_ops: Any, schemas: Any) -> None:
    """The application's metadata lacks our tables, so Alembic would propose to drop them."""
    upgrade_ops.ops[:] = [
        op for op in upgrade_ops.ops if not getattr(op, "table_name", "").startswith(PREFIX)
    ]

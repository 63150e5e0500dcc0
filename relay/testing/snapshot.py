"""A database's rows at one moment, to begin each run of an exploration from."""

from typing import Any

import sqlalchemy as sa

from outbox import tables
from outbox.database import Database
from outbox.store.statements import execute
from saga import tables as saga_tables

# The others hold the running worker's own state, or are empty after a drain.
_OURS = (
    tables.parked,
    tables.seen,
    saga_tables.instances,
    saga_tables.pages,
    saga_tables.cancels,
    saga_tables.barriers,
)


class Snapshot:
    def __init__(self, database: Database) -> None:
        self._database = database
        metadata = sa.MetaData()
        if database.dialect.name == "sqlite":
            sa.event.listen(metadata, "column_reflect", _leave_untyped)
        with database.engine.connect() as connection:
            metadata.reflect(connection, only=lambda name, _: not name.startswith(tables.PREFIX))
            self._theirs = {
                table: connection.execute(_stored_columns(table)).mappings().all()
                for table in metadata.sorted_tables
            }
            self._ours = {table: execute(connection, sa.select(table)).mappings().all() for table in _OURS}

    def restore(self) -> None:
        with self._database.engine.begin() as connection:
            for table in reversed(self._theirs):
                connection.execute(sa.delete(table))
            for table, rows in self._theirs.items():
                if rows:
                    connection.execute(sa.insert(table), [dict(row) for row in rows])
            for table, rows in self._ours.items():
                execute(connection, sa.delete(table))
                if rows:
                    execute(connection, sa.insert(table), rows)


def _stored_columns(table: sa.Table) -> sa.Select[Any]:
    return sa.select(*(column for column in table.columns if column.computed is None))


def _leave_untyped(inspector: object, table: object, column: dict[str, Any]) -> None:
    """SQLite stores any value in any column, and a reflected type could refuse or change it."""
    column["type"] = sa.types.NullType()

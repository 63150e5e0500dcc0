"""Statements that run for each message, sent straight through libpq.

That takes a fifth of the CPU time of SQLAlchemy and the driver's cursor, and gives up the GIL once. Only on
the relay's own connections: on an application's, listeners and logging must see every statement.
"""

import hashlib
import time
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.util import await_only

from outbox.store.rendering import render

_WIRE = "sagabox.wire"
_SUCCEEDED = (1, 2)  # a command, or a query
_IDLE = 0
_BINARY = 1
_NUMBERED: sa.Dialect = PGDialect_psycopg(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
MISPREPARED = ("26000", "42P05")
"""A prepared statement is missing or exists already: a handler deallocates, or a pooler went unnoticed."""

_SLOW_SECONDS = 0.003
_REPLAN_SECONDS = 1.0
"""A queue can go from empty to huge at once, and a scan that suited the one is ruinous on the other. So a
slow statement has the server plan afresh, though no more often than this."""

_LONGEST_PREPARED_LIST = 32
"""A prepared plan searches a list from end to end for each row. A fresh one hashes it."""


class _Compiled(NamedTuple):
    name: bytes
    sql: bytes
    defaults: list[tuple[str, Any]]


class Wire:
    """One psycopg connection of our own. An async one must be used from SQLAlchemy's greenlet."""

    def __init__(self, driver: Any, *, is_async: bool, prepares: bool) -> None:
        import psycopg

        self._psycopg: Any = psycopg
        self._driver, self._pgconn, self._is_async = driver, driver.pgconn, is_async
        self._prepared: set[bytes] | None = set() if prepares else None
        self._may_replan_at = 0.0

    def attach(self, info: dict[Any, Any]) -> None:
        info[_WIRE] = self

    def send(self, connection: sa.Connection, script: str) -> None:
        """Run statements that have no parameters and return no rows."""
        self._call(connection, script.encode(), "exec_", "send_query", script.encode())

    def run(
        self, connection: sa.Connection, statement: Any, schema: str | None, values: Mapping[str, Any]
    ) -> Any:
        """Values are text, bytes, numbers, lists of text or of ints, or None. Returns libpq's result."""
        name, sql, defaults = _compile(statement, tuple(values), schema)
        prepared, parameters, formats = self._prepared, [], []
        for key, default in defaults:
            value = values.get(key, default)
            # In binary, text with a NUL is refused. As a C string it would be cut short.
            formats.append(int(isinstance(value, str | bytes)))
            if isinstance(value, list):
                prepared = prepared if len(value) <= _LONGEST_PREPARED_LIST else None
                value = array_literal(value)
            parameters.append(value if value is None or isinstance(value, bytes) else str(value).encode())
        arguments: tuple[Any, ...]
        if prepared is None:
            arguments = (sql, parameters, None, formats, _BINARY)
            return self._call(connection, sql, "exec_params", "send_query_params", *arguments)
        if name not in prepared:
            self._call(connection, sql, "prepare", "send_prepare", name, sql)
            prepared.add(name)
        started = time.monotonic()
        arguments = (name, parameters, formats, _BINARY)
        result = self._call(connection, sql, "exec_prepared", "send_query_prepared", *arguments)
        if (now := time.monotonic()) - started > _SLOW_SECONDS and now >= self._may_replan_at:
            self._may_replan_at = now + _REPLAN_SECONDS
            self.send(connection, "DISCARD PLANS")
        return result

    def rows(self, result: Any) -> list[tuple[Any, ...]]:
        if not result.ntuples:
            return []
        loader = self._psycopg.adapt.Transformer(self._driver)
        loader.set_pgresult(result)
        return loader.load_rows(0, result.ntuples, tuple)  # type: ignore[no-any-return]

    def _call(
        self, connection: sa.Connection, sql: bytes, blocking: str, sending: str, *arguments: Any
    ) -> Any:
        psycopg, pgconn = self._psycopg, self._pgconn
        try:
            if self._is_async:
                getattr(pgconn, sending)(*arguments)
                result = await_only(self._driver.wait(psycopg.generators.execute(pgconn)))[-1]
            else:
                result = getattr(pgconn, blocking)(*arguments)
            if result.status not in _SUCCEEDED:
                raise psycopg.errors.error_from_result(result)
        except psycopg.Error as error:
            if error.sqlstate in MISPREPARED:
                self._prepared = None
            if self._driver.closed:  # SQLAlchemy must see the loss, to renew its pool
                connection.exec_driver_sql("SELECT 1")
            raise sa.exc.DBAPIError.instance(sql.decode(), None, error, psycopg.Error) from error
        return result


def wire_of(connection: sa.Connection, *, to_begin: bool = False) -> Wire | None:
    """None too while the driver has yet to begin its transaction, which a direct statement would escape."""
    wire: Wire | None = connection.info.get(_WIRE)
    if wire is None or wire._pgconn.parameter_status(b"client_encoding") != b"UTF8":
        return None
    return wire if to_begin or wire._pgconn.transaction_status != _IDLE or wire._driver.autocommit else None


def send(connection: sa.Connection, script: str) -> None:
    if wire := wire_of(connection):
        wire.send(connection, script)
    else:
        connection.exec_driver_sql(script)


def array_literal(values: Sequence[Any]) -> str:
    """Of ints or of text. Drivers adapt a list one element at a time, in Python."""
    if not values or isinstance(values[0], int):
        return f"{{{msgspec.json.encode(values).decode()[1:-1]}}}"
    escaped = "\0".join(values).replace("\\", "\\\\").replace('"', '\\"')
    return '{"' + escaped.replace("\0", '","') + '"}'


@cache
def _compile(statement: sa.ClauseElement, names: tuple[str, ...], schema: str | None) -> _Compiled:
    sql, defaults, order = render(statement, _NUMBERED, names, schema)
    name = f"sagabox_{hashlib.sha256(sql.encode()).hexdigest()[:32]}"  # means the same in every process
    return _Compiled(name.encode(), sql.encode(), [(key, defaults[key]) for key in order or ()])

"""Keeps the application's own engines away from its real database while a harness is open."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from outbox.errors import UsageError

Address = tuple[str, str, str]


@contextmanager
def fenced_off(declared: Mapping[sa.URL, str], allowed: Sequence[sa.URL]) -> Iterator[None]:
    """`declared` has the name of each database's service. Any engine in the process is refused."""
    names = {_address_of(url): name for url, name in declared.items()}
    for url in allowed:
        names.pop(_address_of(url), None)

    def check(address: Address) -> None:
        if address in names:
            raise UsageError(
                f"The test reached for the real database of {names[address]}. Bind the application's "
                "sessions to harness.engine(). If that is a test database, pass it as database=."
            )

    def before_connecting(
        dialect: sa.Dialect, _: object, args: Sequence[Any], options: dict[str, Any]
    ) -> None:
        if dialect.name == "sqlite":
            check(_address_of(sa.URL.create("sqlite", database=str(args[0]))))
        else:
            database = options.get("dbname") or options.get("database") or options.get("db")
            check(_address(options.get("host"), options.get("port"), database))

    def on_leaving_the_pool(connection: sa.Connection) -> None:
        try:
            check(_address_of(connection.engine.url))
        except UsageError:
            connection.close()
            raise

    listeners: dict[str, Any] = {"do_connect": before_connecting, "engine_connect": on_leaving_the_pool}
    for event, listener in listeners.items():
        sa.event.listen(sa.Engine, event, listener)
    try:
        yield
    finally:
        for event, listener in listeners.items():
            sa.event.remove(sa.Engine, event, listener)


def _address_of(url: sa.URL) -> Address:
    if url.get_backend_name().startswith("sqlite"):
        return "", "", str(Path(url.database or ":memory:").resolve())
    return _address(url.host or url.query.get("host"), url.port or url.query.get("port"), url.database)


def _address(host: object, port: object, database: object) -> Address:
    return (
        str(host or "").lower(),
        "" if str(port) in ("None", "5432", "3306") else str(port),
        str(database or ""),
    )

"""An application that is cut off from its own database and brokers while a harness has it."""

import dataclasses
import secrets
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import sqlalchemy as sa

from outbox.broker import Broker
from outbox.database import Database, DatabaseLike
from outbox.errors import UsageError
from outbox.resilience import Retry
from outbox.schema import migrate
from outbox.store import registry
from relay.app import Relay
from relay.routing import Route, Routing
from relay.targets.handler import HandlerTarget

_LONG_LEASE = 86400.0
"""A pause in a debugger must not cost the worker its leases."""

_ABSENT: Any = object()


class Service:
    """Changes the application in place, so that its own code finds the test's database in `app.database`."""

    def __init__(self, app: Relay, name: str, undo: ExitStack) -> None:
        self.app, self.name, self._undo = app, name, undo
        self.is_temporary = True

    @property
    def database(self) -> Database:
        return self.app.database

    def patch(self, owner: object, attribute: str, value: object) -> None:
        """Set an attribute until the harness closes."""
        before = vars(owner).get(attribute, _ABSENT)
        setattr(owner, attribute, value)
        if before is _ABSENT:
            self._undo.callback(delattr, owner, attribute)
        else:
            self._undo.callback(setattr, owner, attribute, before)

    def use_database(self, given: DatabaseLike | None, metadata: sa.MetaData | None) -> None:
        declared = self.database
        self.is_temporary = given is None
        if given is None:
            folder = self._undo.enter_context(tempfile.TemporaryDirectory(prefix="sagabox-"))
            database = _temporary(Path(folder), foreign_keys=declared.dialect.name != "sqlite")
            self._undo.callback(database.close)
        else:
            database = Database(given, schema=declared.schema)
            database.refuse_autocommit()
            self._undo.callback(database.close)
            migrate(database.engine, schema=database.schema)
        if metadata is not None:
            metadata.create_all(database.engine)
        self.patch(self.app, "database", database)

    def use_broker(self, broker: Broker, *, by_default: bool) -> None:
        """In place of every broker. `by_default` also gives it the topics that have no route."""
        routes = {
            pattern: broker if to.broker or (by_default and pattern == "#") else None
            for pattern, to in self.app.routing.table.items()
        }
        self.patch(self.app, "routing", Routing(Route(None), routes))

    def hand_over(self) -> None:
        """From now on only the harness runs the application, even if a web framework's lifespan tries to."""
        app = self.app

        @asynccontextmanager
        async def running() -> AsyncIterator[Relay]:
            yield app

        def refuse(**_: object) -> NoReturn:
            raise UsageError("This relay is in a Harness. Call harness.drain() to let it work.")

        lease = _LONG_LEASE if self.is_temporary else app.settings.lease
        # The harness says when to look for work, so the lanes need not look again by themselves.
        self.patch(app, "settings", dataclasses.replace(app.settings, lease=lease, poll=0.001, grace=1))
        self.patch(app, "running", running)
        self.patch(app, "_started", refuse)

    def steady(self) -> None:
        """Take out what would make two runs of one test differ. Call it once all handlers are declared."""
        app = self.app
        targets = [target for group in app.groups.values() for target in group.values()]
        gates = [target.gate for target in targets if isinstance(target, HandlerTarget)]
        gates += [action.gate for program in app.sagas.programs for action in program.actions()]
        for gate in gates:
            # Limits and breakers wait in real time, and would carry one test's failures into the next.
            self.patch(gate, "waits", False)
        for target in targets:
            self.patch(target, "shares_trips", False)
        for owner in (*targets, *gates):
            if retry := vars(owner).get("retry"):
                self.patch(owner, "retry", _without_jitter(retry))
        for program in app.sagas.programs:
            self.patch(program, "retry", _without_jitter(program.retry or app.settings.retry))


class _LongestWait(Retry):
    def delay(self, attempt: int) -> float:
        return self.longest_delay(attempt)


def _without_jitter(retry: Retry) -> Retry:
    if type(retry) is not Retry:  # a subclass has its own idea of waiting
        return retry
    return _LongestWait(
        attempts=retry.attempts, initial=retry.initial, maximum=retry.maximum, on=retry.worth_retrying
    )


def _temporary(folder: Path, *, foreign_keys: bool) -> Database:
    path = folder / "test.db"
    path.write_bytes(_migrated_file())
    database = Database(sa.URL.create("sqlite", database=str(path)))

    def tune(driver_connection: Any, _: object) -> None:
        cursor = driver_connection.cursor()
        cursor.execute("PRAGMA synchronous = OFF")
        cursor.execute(f"PRAGMA foreign_keys = {int(foreign_keys)}")
        cursor.close()

    for engine in (database.store, database.engine, database.async_engine.sync_engine):
        sa.event.listen(engine, "connect", tune)
    with database.transaction() as connection:
        # It names a service that has no name, so the copies must not share it.
        registry.change_setting(connection, "database_id", secrets.token_hex(8))
    return database


@cache
def _migrated_file() -> bytes:
    with tempfile.TemporaryDirectory(prefix="sagabox-") as folder:
        path = Path(folder) / "empty.db"
        migrate(sa.URL.create("sqlite", database=str(path)))
        return path.read_bytes()

"""`Harness`: applications on temporary databases, which work when a test says so."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TypeVar

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine
from sqlalchemy.orm import Session

from outbox.database import DatabaseLike
from outbox.durations import Duration, seconds
from outbox.errors import ConfigurationError, UsageError
from outbox.message import Key, Message
from outbox.store.rows import OUTBOX
from outbox.topics import check_pattern, matches
from relay.app import Relay
from relay.testing import contents
from relay.testing.broker import MemoryBroker
from relay.testing.clock import TICK, Clock
from relay.testing.contents import Published, Waiting
from relay.testing.crew import Crew, identity
from relay.testing.fence import fenced_off
from relay.testing.service import Service

T = TypeVar("T")

_ANY: Any = object()


class Harness:
    """Runs the real relay of each app, but only inside `drain` and `advance`.

    Until it is closed, each app has a temporary SQLite file in place of its database, and all share a broker
    in memory in place of theirs. `metadata` is the application's tables, to be created, and `database` a test
    database to use instead. Either may be a dict by app. `timeout` bounds one call, in real time.
    """

    def __init__(
        self,
        *apps: Relay,
        metadata: sa.MetaData | Mapping[Relay, sa.MetaData] | None = None,
        database: DatabaseLike | Mapping[Relay, DatabaseLike] | None = None,
        timeout: Duration = 30,
    ) -> None:
        _check(apps, metadata, database)
        self._timeout = seconds(timeout, "timeout")
        self._clock, broker = Clock(), MemoryBroker()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._closed = False
        self._undo = ExitStack()
        self._services = [Service(app, _name(app, apps), self._undo) for app in apps]
        declared = {service.database.url: service.name for service in self._services}
        try:
            for service in self._services:
                service.use_database(_for(service.app, database), _for(service.app, metadata))
                service.use_broker(broker, by_default=len(apps) > 1)
                service.hand_over()
            self._undo.enter_context(fenced_off(declared, [each.database.url for each in self._services]))
        except BaseException:
            self._undo.close()
            raise
        self._crew = Crew(self._services, broker, self._clock)

    # The databases

    def engine(self, app: Relay | None = None) -> sa.Engine:
        """The test database of an app, by default the first."""
        return self._service(app).database.engine

    def async_engine(self, app: Relay | None = None) -> AsyncEngine:
        """The same for async code. It keeps no connections, so it works on any event loop."""
        engine = self._service(app).database.async_engine
        options = {"execution_options": engine.get_execution_options(), "creator": engine.pool._creator}
        return create_async_engine(engine.url, poolclass=sa.NullPool, **options)

    @contextmanager
    def session(self, app: Relay | None = None) -> Iterator[Session]:
        """A session that commits when the block ends."""
        with Session(self.engine(app), expire_on_commit=False) as session:
            yield session
            session.commit()

    # Work and time

    def drain(self) -> None:
        """Deliver all that is ready, and all that follows from it. Retries and timers wait for `advance`."""
        __tracebackhide__ = True
        if not self._call(self._crew.drain(self._timeout)):
            raise AssertionError(
                f"There was still work after {self._timeout:g} s. Look for a handler that hangs, messages "
                "that cause each other for ever, or a transaction that the test has left open; or raise "
                f"Harness(timeout=...).\n{self.describe()}"
            )

    def advance(self, duration: Duration) -> None:
        """Let time pass: stop at each timer and retry in the order that they are due, and drain."""
        __tracebackhide__ = True
        end = self._clock.now + seconds(duration, "The duration", zero=True)
        self.drain()
        while (due := self._next_due()) is not None and due <= end + TICK:
            self._move_to(due)
        self._move_to(end)

    async def drain_async(self) -> None:
        await asyncio.to_thread(self.drain)

    async def advance_async(self, duration: Duration) -> None:
        await asyncio.to_thread(self.advance, duration)

    # What has happened

    def published(self, topic: str = "#", *, key: Key | None = None) -> list[Message[Any]]:
        """The committed messages that fit a pattern, in order. A delayed one counts once it is due."""
        pattern, found = check_pattern(topic), dict(self._crew.sent)
        for service in self._open_services():
            for each in contents.waiting_in(service, self._clock):
                if (each.group, each.state) == (OUTBOX, "ready"):
                    found.setdefault(identity(service, each.message), each.message)
        everything = list(found.values())
        fitting = (m for m in everything if matches(pattern, m.topic) and (key is None or m.key == str(key)))
        return Published((message.typed(Any) for message in fitting), everything)

    def assert_published(self, topic: str, payload: object = _ANY, *, key: Key | None = None) -> Message[Any]:
        """The one message that fits. `payload` may be anything that `publish` takes."""
        __tracebackhide__ = True
        found = self.published(topic, key=key)
        if payload is not _ANY:
            found = [message for message in found if contents.carries(message, payload)]
        if len(found) != 1:
            wanted = topic + ("" if key is None else f" with key {str(key)!r}")
            wanted += "" if payload is _ANY else f" carrying {payload!r:.300}"
            there = [
                f"{contents.name_of(m)}: {m.body.decode(errors='replace')!r:.200}" for m in self.published()
            ]
            raise AssertionError(
                f"Expected one {wanted}, and found {len(found)}.\n{contents.section('Published', there)}"
            )
        return found[0]

    def dead(self) -> list[Waiting]:
        """The dead letters of every service."""
        return [each for each in self._waiting() if each.state == "dead"]

    def pending(self) -> list[Waiting]:
        """Messages and timers that are ready, delayed, retrying or held behind another."""
        return [each for each in self._waiting() if each.state not in ("dead", "discarded")]

    def describe(self) -> str:
        """All of the above and the sagas, in words."""
        sagas = [
            contents.state_of(contents.instance_in(service, *name))
            for service in self._open_services()
            for name in contents.statuses_in(service)
        ]
        parts = {
            "Published": [contents.name_of(message) for message in self.published()],
            "Pending": [str(each) for each in self.pending()],
            "Dead": [str(each) for each in self.dead()],
            "Sagas": sagas,
        }
        return "\n".join(contents.section(title, lines) for title, lines in parts.items())

    # Its life

    def close(self) -> None:
        """Stop the workers, delete the temporary files, and give the apps their own settings back."""
        if self._closed:
            return
        if self._loop is not None:
            self._refuse_own_loop("close()", "leave the `async with` block")
        with self._undo:
            try:
                if self._loop is not None:
                    self._call(self._crew.stop())
                for service in self._services:
                    if not service.is_temporary:
                        with service.database.transaction() as connection:
                            self._clock.unpin(connection)
            finally:
                self._closed = True
                if self._thread and self._loop:
                    self._loop.call_soon_threadsafe(self._loop.stop)
                    self._thread.join()
                    self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        """Run async handlers on the test's own event loop, where the test's clients and fakes live."""
        if self._loop is not None:
            raise UsageError("This harness has begun to work. Write `async with Harness(app) as harness`.")
        self._loop = asyncio.get_running_loop()
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run on the workers' event loop, and wait."""
        try:
            self._open_services()
            self._refuse_own_loop("drain() or advance()", "await drain_async() or advance_async()")
        except UsageError:
            work.close()
            raise
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._thread = threading.Thread(target=self._loop.run_forever, name="relay harness", daemon=True)
            self._thread.start()
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def _refuse_own_loop(self, what: str, remedy: str) -> None:
        if self._loop is not None and asyncio._get_running_loop() is self._loop:
            raise UsageError(f"{what} would block the event loop that the workers run on. Instead, {remedy}.")

    def _next_due(self) -> float | None:
        dues = []
        for service in self._services:
            with service.database.transaction() as connection:
                dues.append(self._clock.next_due(connection))
        return min((due for due in dues if due is not None), default=None)

    def _move_to(self, moment: float) -> None:
        moment = max(moment, self._clock.now)
        for database in {service.database.url: service.database for service in self._services}.values():
            with database.transaction() as connection:
                self._clock.move(connection, moment)
        self._clock.now = moment
        self.drain()

    def _waiting(self) -> list[Waiting]:
        services = {service.database.url: service for service in self._open_services()}.values()
        return [each for service in services for each in contents.waiting_in(service, self._clock)]

    def _open_services(self) -> list[Service]:
        if self._closed:  # the apps lead to their real databases again
            raise UsageError("This harness is closed. Use it inside its `with` block, or make another.")
        return self._services

    def _service(self, app: Relay | None) -> Service:
        for service in self._open_services():
            if app is None or service.app is app:
                return service
        raise UsageError("That app is not in this harness. Pass it to Harness(...) too.")


def _check(apps: tuple[Relay, ...], metadata: object, database: object) -> None:
    if not apps or not all(isinstance(app, Relay) for app in apps):
        raise ConfigurationError("Harness takes one or more Relay objects: Harness(orders, billing).")
    if len(set(apps)) < len(apps) or any(app.is_running or "running" in vars(app) for app in apps):
        raise UsageError("An app is running, or is in a harness already. Stop it, or close that one first.")
    for name, option in (("metadata", metadata), ("database", database)):
        if isinstance(option, Mapping) and not all(app in apps for app in option):
            raise ConfigurationError(f"The keys of {name}= must be the apps themselves: {{orders: ...}}.")
    if not all(isinstance(_for(app, metadata), sa.MetaData | None) for app in apps):
        raise ConfigurationError("metadata= takes SQLAlchemy's MetaData, such as Base.metadata.")


def _for(app: Relay, option: object) -> Any:
    return option.get(app) if isinstance(option, Mapping) else option


def _name(app: Relay, apps: tuple[Relay, ...]) -> str:
    return app.settings.name or ("the app" if len(apps) == 1 else f"app {apps.index(app) + 1}")

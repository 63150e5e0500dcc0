"""What a worker needs of a saga or a choreography, and what callers can do with either."""

import asyncio
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session

from outbox.durations import Duration, moment, seconds
from outbox.errors import ConfigurationError, UsageError
from outbox.message import Key, check_name
from outbox.resilience import Retry, TimedOut
from outbox.writing.publish import AsyncWriter, SyncWriter, unwrap
from saga import diagram, endings, instance, queue, store
from saga.actions import Action
from saga.events import Done, Effect, Event
from saga.instance import Entry, Instance
from saga.shape import Shape
from saga.state import AT_REST, UNSTARTED, Job, State, Status
from saga.store import Record

T = TypeVar("T")

_NAME = re.compile(r"[A-Za-z0-9_-]+(?:\.[A-Za-z0-9_-]+)*")


class Program(ABC, Generic[T]):
    shape: Shape
    retry: Retry | None
    concurrency: int | None

    @abstractmethod
    def advance(self, state: State, event: Event, now: float) -> tuple[State, list[Effect]]: ...

    @abstractmethod
    def actions(self) -> list[Action]: ...

    @abstractmethod
    def action(self, state: State, job: Job) -> Action: ...

    @abstractmethod
    def arguments(self, record: Record, job: Job, session: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What to call the job's function with."""

    @abstractmethod
    def done(self, job: Job, value: Any) -> Done:
        """The event for what the job's function returned. Raises `InvalidMessage` if it cannot be stored."""

    @abstractmethod
    def load_result(self, step: str, text: str) -> Any:
        """Decode a step's result, or the data if `step` is ""."""

    def check_types(self) -> None:
        """Resolve annotations when the relay starts, so that a bad one never surfaces inside an undo."""
        for action in self.actions():
            action.returns  # noqa: B018
            if self.shape.choreographed:
                action.payload_type  # noqa: B018

    def diagram(self) -> str:
        """The definition as a Mermaid flowchart."""
        return diagram.mermaid(self.shape)

    def get(self, session: SyncWriter | sa.Engine, id: Key) -> Instance[T] | None:
        """The instance, or None if none with this id has been started."""
        if isinstance(session, sa.Engine):
            with session.connect() as connection:
                return self.get(connection, id)
        if isinstance(session, AsyncSession | async_scoped_session | AsyncConnection | AsyncEngine):
            raise UsageError("get() takes a sync session. With an async one, use `await aget(...)`.")
        target = unwrap(session)
        return self._read(
            target.connection() if isinstance(target, Session) else target, check_name(id, "id")
        )

    async def aget(self, session: AsyncWriter | AsyncEngine, id: Key) -> Instance[T] | None:
        if isinstance(session, AsyncEngine):
            async with session.connect() as connection:
                return await self.aget(connection, id)
        if isinstance(session, async_scoped_session):
            session = session()
        if not isinstance(session, AsyncSession | AsyncConnection):
            raise UsageError("aget() takes an async session. With a sync one, use get(...).")
        return await session.run_sync(self.get, id)

    def wait(self, engine: sa.Engine, id: Key, *, timeout: Duration = 30) -> Instance[T]:
        """Poll until the instance has ended or is stuck. Raises `TimeoutError`, and the saga goes on."""
        id, ended = check_name(id, "id"), threading.Event()
        with endings.awaited(self.shape.name, id, ended.set):
            for pause in self._pauses(engine, sa.Engine, timeout):
                if ended.wait(pause):
                    ended.clear()
                with engine.connect() as connection:
                    if found := self._read_if_at_rest(connection, id):
                        return found
        raise self._timed_out(id)

    async def wait_async(self, engine: AsyncEngine, id: Key, *, timeout: Duration = 30) -> Instance[T]:
        id, ended, loop = check_name(id, "id"), asyncio.Event(), asyncio.get_running_loop()
        with endings.awaited(self.shape.name, id, partial(loop.call_soon_threadsafe, ended.set)):
            for pause in self._pauses(engine, AsyncEngine, timeout):
                with suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), pause)
                    ended.clear()
                async with engine.connect() as connection:
                    if found := await connection.run_sync(self._read_if_at_rest, id):
                        return found
        raise self._timed_out(id)

    def _pauses(self, engine: object, kind: type, timeout: Duration) -> Iterator[float]:
        if not isinstance(engine, kind):
            raise UsageError(
                f"Waiting takes an {kind.__name__}, not a {type(engine).__name__}: each look needs a new "
                "transaction. Commit the start, then use wait(engine, id) or wait_async(async_engine, id)."
            )
        end, pause = time.monotonic() + seconds(timeout, "timeout", zero=True), 0.002
        yield 0
        while (left := end - time.monotonic()) > 0:
            yield min(pause, left)
            pause = min(pause * 1.25, 0.25)

    def _timed_out(self, id: Key) -> TimedOut:
        return TimedOut(
            f"{self.shape.name} {id!r} has not ended yet. Wait longer, or check that its start was "
            "committed and that a relay with this saga is running."
        )

    def _read_if_at_rest(self, connection: sa.Connection, id: str) -> Instance[T] | None:
        row = store.row_of(connection, self.shape.name, id)
        if row is None or row.status not in AT_REST:
            return None
        return instance.read(connection, row, self.shape, self._load_leniently)

    def _read(self, connection: sa.Connection, id: str) -> Instance[T] | None:
        name = self.shape.name
        row = store.row_of(connection, name, id)
        if row is None or row.status == UNSTARTED:
            if queued := queue.queued_start(connection, name, id):
                start, at = queued[0], moment(queued[1])
                data, history = self._load_leniently("", start.data), [Entry(at, "queued")]
                return Instance(
                    name, id, start.version, Status.RUNNING, data, {}, None, history, [], at, at, self.shape
                )
            row = store.row_of(connection, name, id)  # a worker may have taken the start meanwhile
            if row is None or row.status == UNSTARTED:
                return None
        return instance.read(connection, row, self.shape, self._load_leniently)

    def _load_leniently(self, step: str, text: str) -> Any:
        """An instance of another version may not fit this one's types, and must still be readable."""
        try:
            return self.load_result(step, text)
        except (UsageError, KeyError):
            return instance.plain(step, text)


def check_retry(retry: Retry | None) -> Retry | None:
    if retry is not None and not isinstance(retry, Retry):
        raise ConfigurationError(f"retry= takes a Retry(...); got {retry!r:.60}.")
    return retry


def check_program_name(name: str, what: str) -> str:
    if not (isinstance(name, str) and len(name) <= 80 and _NAME.fullmatch(name)):
        raise ConfigurationError(
            f"{what} {name!r:.100} is not legal. Use up to 80 letters, digits, '_', '-' and '.', "
            "such as 'checkout'."
        )
    return str.__str__(name)

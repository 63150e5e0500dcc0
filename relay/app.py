"""The application's declaration of what its relay does."""

import asyncio
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import Any, ParamSpec, TypeVar

import sqlalchemy as sa

from outbox.database import Database, DatabaseLike
from outbox.durations import Duration, seconds
from outbox.errors import ConfigurationError, UsageError
from outbox.resilience import Guard, Retry
from outbox.resilience.gate import Gate
from outbox.resilience.options import whole_number
from outbox.topics import check_pattern, overlap
from relay.delivery.housekeeping import Chore, retention
from relay.delivery.target import DEFAULT_RETRY, LanePlan, Middleware, Target
from relay.routing import BrokerLike, Route, Routing
from relay.sagas import Participant, command, install
from relay.settings import OnDead, Settings, check_group, check_label, dead_holds_key
from relay.targets.handler import HandlerTarget
from relay.targets.signatures import read_signature
from relay.worker import Worker
from saga.program import Program

if sys.platform == "win32":
    new_event_loop = asyncio.SelectorEventLoop  # which psycopg needs
else:
    from uvloop import new_event_loop

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
R = TypeVar("R")

Planner = Callable[[sa.Connection, str], Iterable[LanePlan]]
"""Called at each start, in a transaction, with the service's name."""


class Relay:
    """Sends an outbox to its brokers, and runs handlers and sagas. Making one opens no connection."""

    def __init__(
        self,
        database: DatabaseLike,
        *,
        name: str | None = None,
        broker: BrokerLike = None,
        routes: Mapping[str, BrokerLike | Route] | None = None,
        policy: Guard | None = None,
        sagas: Iterable[Program[Any]] = (),
        retry: Retry | None = None,
        concurrency: int = 4,
        timeout: Duration = 60,
        on_dead: OnDead = "hold",
        fire_and_forget: Sequence[str] = (),
        lease: Duration = 10,
        poll: Duration = 0.25,
        send_timeout: Duration = 30,
        grace: Duration = 20,
        keep_history: Duration = "7d",
        dedupe_for: Duration = "30d",
        keep_sagas: Duration | None = None,
        ingest_limit: int = 10_000,
        schema: str | None = None,
    ) -> None:
        self.database = Database(database, schema=schema)
        self.database.refuse_autocommit()
        self.routing = Routing(Route(broker, policy=policy), routes or {})
        self.settings = Settings(
            name=None if name is None else check_label(name, "The relay's name"),
            retry=retry or DEFAULT_RETRY,
            concurrency=whole_number(concurrency, "concurrency"),
            timeout=seconds(timeout, "timeout"),
            dead_holds_key=dead_holds_key(on_dead),
            fire_and_forget=_patterns(fire_and_forget),
            lease=seconds(lease, "lease"),
            poll=seconds(poll, "poll"),
            send_timeout=seconds(send_timeout, "send_timeout"),
            grace=seconds(grace, "grace", zero=True),
            keep_history=seconds(keep_history, "keep_history", zero=True),
            dedupe_for=seconds(dedupe_for, "dedupe_for"),
            ingest_limit=whole_number(ingest_limit, "ingest_limit"),
        )
        self.groups: dict[str, dict[str, Target]] = {}
        self.planners: list[Planner] = [self._plan_groups]
        self.chores: list[Chore] = retention(
            keep_history=self.settings.keep_history, dedupe_for=self.settings.dedupe_for
        )
        self.middleware: list[Middleware] = []
        self.sidecars: list[Callable[[Worker], Coroutine[Any, Any, None]]] = []
        """Each runs beside the lanes until the relay stops."""
        self.worker: Worker | None = None
        self.sagas = install(self, sagas, keep_sagas)

    def handler(
        self,
        topics: str | Sequence[str],
        *,
        group: str,
        retry: Retry | None = None,
        batch: int | None = None,
        timeout: Duration | None = None,
        concurrency: int | None = None,
        on_dead: OnDead | None = None,
        policy: Guard | None = None,
    ) -> Callable[[F], F]:
        """Run the decorated function for each message that fits a pattern, once for each `group`.

        With a `session` parameter, its writes commit together with "this message is done".
        """
        patterns = _patterns(topics)
        check_group(group)
        if not patterns:
            raise ConfigurationError("A handler needs at least one topic pattern, such as 'order.*'.")

        def register(function: F) -> F:
            signature = read_signature(function)
            if signature.wants_list and batch is None:
                raise ConfigurationError(f"The handler {signature.name} takes a list, so it needs batch=.")
            gate = Gate(
                policy,
                name=group,
                role="handler",
                function=function,
                transactional=signature.session_at is not None,
                retry=retry,
                timeout=timeout,
            )
            size = None if batch is None else whole_number(batch, "batch")
            target = HandlerTarget(signature, gate, batch=size, timeout=gate.timeout or self.settings.timeout)
            self.settings.apply(target, retry=gate.retry, concurrency=concurrency, on_dead=on_dead)
            self.add_target(group, patterns, target)
            return function

        return register

    def command(
        self,
        topic: str,
        *,
        group: str | None = None,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        concurrency: int | None = None,
        policy: Guard | None = None,
    ) -> Callable[[Callable[P, R]], Participant[P, R]]:
        """Answer a saga's `Command` with what the decorated function returns. `Reject` refuses it.

        Its writes, the reply and the record that the command has run commit together.
        """
        return command(
            self, topic, group, concurrency, {"retry": retry, "timeout": timeout, "policy": policy}
        )

    def add_target(self, group: str, patterns: Sequence[str], target: Target) -> None:
        if self.worker is not None:
            raise UsageError("The relay is already running. Declare every handler before starting it.")
        targets = self.groups.setdefault(group, {})
        for pattern in patterns:
            if other := next((known for known in targets if overlap(known, pattern)), None):
                raise ConfigurationError(
                    f"The group {group!r} already has a handler for {other!r}, which overlaps {pattern!r}. "
                    "A group handles a message once: give one of them another group."
                )
        targets.update(dict.fromkeys(patterns, target))

    def run(self, *, until_idle: bool = False, reroute: bool = False) -> None:
        """Work until SIGINT, SIGTERM or `stop()`. A second signal does not wait for running handlers."""

        async def serve() -> None:
            try:
                await self.serve(until_idle=until_idle, reroute=reroute)
            finally:
                await self.database.aclose(loop_ends=True)

        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    restore.callback(signal.signal, number, signal.signal(number, self._on_signal))
            restore.enter_context(asyncio.Runner(loop_factory=new_event_loop)).run(serve())

    def _on_signal(self, number: int, frame: object) -> None:
        if not self.is_running:
            raise SystemExit(128 + number)
        self.stop()

    async def serve(self, *, until_idle: bool = False, reroute: bool = False) -> None:
        """Work until cancelled or stopped. With `until_idle`, only until nothing is due or in flight."""
        async with self._started(until_idle=until_idle, reroute=reroute) as worker:
            await worker.ended()

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Relay"]:
        """Work in the background of the current event loop, as in a web application's lifespan."""
        async with self._started(until_idle=False, reroute=False):
            yield self

    @property
    def is_running(self) -> bool:
        return self.worker is not None

    def stop(self) -> None:
        """Ask the relay to finish what it is running and return. Safe from any thread."""
        if worker := self.worker:
            worker.stop()

    @asynccontextmanager
    async def _started(self, *, until_idle: bool, reroute: bool) -> AsyncIterator[Worker]:
        if self.worker is not None:
            raise UsageError("This relay is already running. For another worker, make another Relay.")
        self.worker = Worker(self, until_idle=until_idle)
        try:
            async with self.worker.running(reroute=reroute):
                yield self.worker
        finally:
            self.worker = None

    def _plan_groups(self, connection: sa.Connection, service: str) -> list[LanePlan]:
        return [LanePlan(group, targets, subscribes=list(targets)) for group, targets in self.groups.items()]


def _patterns(topics: str | Sequence[str]) -> list[str]:
    if callable(topics):
        raise ConfigurationError(
            "Name the topics and the group: @app.handler('order.paid', group='billing')."
        )
    return [check_pattern(pattern) for pattern in ([topics] if isinstance(topics, str) else topics)]

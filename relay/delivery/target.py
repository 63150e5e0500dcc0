"""What a lane delivers to, and what a target is handed."""

import asyncio
import inspect
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only, greenlet_spawn
from sqlalchemy.util.concurrency import in_greenlet

from outbox.errors import UsageError
from outbox.resilience import Breaker, Retry, TimedOut
from outbox.resilience.events import record
from outbox.store import settling
from outbox.store.rows import Stored
from outbox.store.settling import Claim
from relay.delivery import transactions
from relay.delivery.errors import Outage
from relay.delivery.store import Store
from relay.delivery.threads import Threads
from relay.delivery.transactions import Chain

T = TypeVar("T")

Failures = Mapping[int, Exception]
"""By sequence number."""

DEFAULT_RETRY = Retry()
_MOST_HUNG_THREADS = 32


class Target(ABC):
    batch_size = 1
    concurrency = 1
    takes_runs = False
    """Whether a batch may hold several messages of one key. A failure must then stop the rest of its key."""
    retry = DEFAULT_RETRY
    dead_holds_key = True
    runs_user_code = False
    """Whether a message that keeps killing the process should become a dead letter."""
    keeps_history = False
    needs_async_engine = False
    shares_trips = False
    """Whether `deliver` takes one message, and awaits only `Delivery.transact` and one `run` of a `def`."""
    timeout = math.inf
    """That run's timeout."""
    breaker: Breaker | None = None
    """Paces the lane during an outage, in place of the default."""

    @abstractmethod
    async def deliver(self, delivery: "Delivery") -> Failures | None:
        """Deliver the messages. Those that neither fail nor were settled here are then settled in bulk.

        An exception fails a single message, and splits a larger batch until the culprit is alone.
        `Outage`, `Conflict`, `Fenced`, `Unserved` and `RetryLater` spend no attempt.
        """


@dataclass(frozen=True, slots=True)
class LanePlan:
    name: str
    targets: Mapping[str, Target]
    """By topic pattern. No two may overlap."""
    subscribes: Sequence[str] = ()
    """The patterns that the lane gets from brokers, as a consumer group of its name."""
    capabilities: Sequence[str] = ()
    """What `Unserved.need` is matched against in other relays. By default, the targets' patterns."""


@dataclass(slots=True, eq=False)
class Delivery:
    """A batch on its way to a target. No other message of its keys moves until this ends."""

    messages: list[Stored]
    target: Target
    claim: Claim
    store: Store
    threads: Threads
    may_start: Callable[["Delivery"], bool]
    started: float = field(default_factory=time.monotonic)
    settled: Sequence[Stored] = ()
    """The messages whose removal the target has committed."""
    chain: Chain | None = None
    on_its_thread: bool = False
    """Set by a `Trip`, which then also keeps the time."""
    _settling: Sequence[Stored] = ()

    def wanted(self) -> bool:
        """Whether a delivery that had to wait at a gate should still start."""
        return self.may_start(self)

    async def run(
        self, work: Callable[[], T], *, is_async: bool, timeout: float, ended: "Future[Any] | None" = None
    ) -> T:
        """Run code that `call`s the application's: for a `def` on a thread, and otherwise in a greenlet.

        After a timeout a thread runs on, but cannot commit a `transaction`. `ended` is set when it is done.
        """
        if is_async:
            return await within(timeout, greenlet_spawn(work))
        if self.on_its_thread:
            return work()
        if self.threads.busy >= self.target.concurrency + _MOST_HUNG_THREADS:
            if ended is not None:
                ended.set_result(None)
            raise Outage(f"{_MOST_HUNG_THREADS} threads that timed out are still running.")
        return await within(timeout, self.threads.run(work, ended))

    def settle(self, connection: sa.Connection, messages: Sequence[Stored] | None = None) -> None:
        """Remove messages (all, by default) in this transaction, if the lease still holds. Do it last."""
        self._settling = self.messages if messages is None else messages
        if self._settling:
            settling.remove(connection, self.claim, self._settling)

    @contextmanager
    def transaction(self, *, timeout: float, is_async: bool) -> Iterator[Session]:
        """A session for the application's code, which commits when the block ends and not before."""
        self._settling = ()
        with (self.chain or Chain(self.store)).transaction(timeout, is_async=is_async) as session:
            yield session
        self.settled = [*self.settled, *self._settling]

    def finish(self, session: Session) -> None:
        """Write what the session holds, and settle the batch."""
        self.settle(transactions.flushed(session))

    async def transact(self, work: Callable[[sa.Connection], T]) -> T:
        """A transaction of our own statements. Its failure is never the messages' fault."""
        self._settling = ()
        try:
            store = self.store
            result = store.transact_here(work) if self.on_its_thread else await store.transact(work)
        except (sa.exc.SQLAlchemyError, TimeoutError) as error:
            raise transactions.blameless(self.store, error) from error
        self.settled = [*self.settled, *self._settling]
        return result


class Outcome(NamedTuple):
    delivery: Delivery
    failures: Failures | None = None
    error: Exception | None = None
    began: bool = True


Deliver = Callable[[Delivery], Coroutine[Any, Any, Failures | None]]
Middleware = Callable[[Deliver], Deliver]
"""Wraps every delivery of every lane. In a `Trip` it runs on a thread, so it may await nothing else."""


def call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], name: str) -> Any:
    """The result of the application's `def` or `async def`, inside `Delivery.run`."""
    value = function(*args, **kwargs)
    if in_greenlet():
        return await_only(value)
    if inspect.iscoroutine(value):
        value.close()
        raise UsageError(
            f"{name} is a `def` or lambda that returned a coroutine, so its work never ran. "
            "Make it, or the decorator around it, an `async def`."
        )
    return value


async def within(timeout: float | None, work: Awaitable[T], *, since: float | None = None) -> T:
    left = timeout if since is None or timeout is None else since + timeout - time.monotonic()
    try:
        async with asyncio.timeout(left) as timer:
            return await work
    except TimeoutError:
        if timer.expired():
            record("timeout", "delivery")
            raise TimedOut(f"Timed out after {timeout:g} s. Raise the timeout if it needs longer.") from None
        raise

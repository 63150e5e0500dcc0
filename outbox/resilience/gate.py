"""`policy=` on a handler, a saga step or a broker, where the caller owns retry and the timeout.

Make one `Gate` when the handler, step or broker is declared; nonsense raises there:

    gate = Gate(policy, name="billing", role="handler", function=invoice, transactional=True,
                retry=retry, timeout=timeout)             # policy: None, a Policy, or any one part
    gate.retry, gate.timeout                              # a Retry and seconds, or None: use your default
    gate.batch_limit                                      # None, or the most messages in one admission
    gate.function                                         # call this one: it has the Cache, if any

For each attempt, on the event loop, before taking a thread or a transaction and before the timeout starts:

    async with gate.admit(len(batch), attempt=n, timeout=seconds, database=database.store) as admission:
        ...   # Run it. A thread needs `contextvars.copy_context()`.

Entering waits in order of arrival and is safe to cancel. If the wait would be long it raises `Refused`, a
`RetryLater`: nothing ran, and no attempt is spent. With `wanted=`, a check that is made during and after the
wait, it raises the refusal `Withdrawn` once that is false. Inside, the deadline and the nested retry budget
are set. What the block raises is the breaker's verdict; see `Admission` to say otherwise.
A plain `with` admits without waiting, for a thread that has no transaction open.

When an attempt fails and no retry follows, `gate.fallback(error)` gives None, or a function to run as you
would `gate.function`, in a new transaction and with no admission. Its result stands for the original's.

On a broker the breaker is the lane's own: take `gate.breaker`, which `admit` then leaves alone.
"""

import asyncio
import inspect
import math
import random
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

import sqlalchemy as sa

from outbox.durations import Duration
from outbox.errors import SchemaError
from outbox.resilience.calls import Call, Guard, finish, is_async
from outbox.resilience.errors import RateLimited, Refused, Withdrawn
from outbox.resilience.events import log
from outbox.resilience.placement import Role, check_placement, refuse_fake_success
from outbox.resilience.policy import Policy, as_timeout
from outbox.resilience.rate_limit import HOST, Host, RateLimit
from outbox.resilience.retry import BUDGET, Retry, durable_budget
from outbox.resilience.slots import Slots
from outbox.resilience.timeout import ABANDONED, DEADLINE, Timeout, nearer_deadline

__all__ = ["Admission", "Gate", "Role", "refuse_fake_success"]

_HANDLER_PATIENCE = 5.0
"""How long the head of a handler's line waits in memory. The rest wait for as long as the line moves."""

_STEP_PATIENCE = 1.0
"""How long a step waits in all: unrelated sagas need its place in the lane."""

_REFUSAL_PACE = 0.01
_WANTED_POLL = 0.25
_FURTHEST_TURN = 3600.0
_UNWANTED = "It was no longer wanted when its turn came."


class Gate:
    def __init__(
        self,
        policy: Guard | None,
        *,
        name: str,
        role: Role,
        function: Callable[..., Any] | None = None,
        transactional: bool = False,
        retry: Retry | None = None,
        timeout: Timeout | Duration | None = None,
    ) -> None:
        self.policy = policy = Policy.of(policy)
        self.name, self.role, self.transactional = name, role, transactional
        what = f"The {role} {name!r}"
        own = Policy(retry=retry, timeout=as_timeout(timeout, f"The timeout of the {role} {name!r}"))
        check_placement(policy, own, what, role, function, transactional)
        self.retry = own.retry or policy.retry
        limit = own.timeout or policy.timeout
        self.timeout = limit.seconds if limit else None
        self.breaker = policy.breaker
        self.batch_limit = policy.rate_limit.burst if policy.rate_limit else None
        self.function: Any = policy.cache(function) if policy.cache and function else function
        self._breaker = None if role == "broker" else policy.breaker
        self.waits = bool(self._breaker or policy.bulkhead or policy.rate_limit)
        """False if `admit` always lets the caller straight in."""
        self._line = Slots(1)
        self._moved_at = self._next_turn = -math.inf

    def admit(
        self,
        count: int = 1,
        *,
        attempt: int = 1,
        timeout: float | None = None,
        database: sa.Engine | None = None,
        wanted: Callable[[], bool] | None = None,
    ) -> "Admission":
        return Admission(self, count, attempt, timeout or self.timeout, database, wanted)

    def fallback(self, error: Exception) -> Callable[..., Any] | None:
        """What to run now that attempts are spent, `def` or `async def` as `function` is. It is logged."""
        fallback = self.policy.fallback
        if fallback is None or not fallback._covers(error):
            return None
        stand_in = fallback._stand_in(error, self.name)

        async def awaitable(*args: Any, **kwargs: Any) -> Any:
            result = stand_in(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        return awaitable if is_async(self.function) else stand_in

    async def _pass(
        self, count: int, database: sa.Engine | None, wanted: Callable[[], bool], *, blocking: bool
    ) -> int:
        """Take a slot, the breaker's leave and the tokens. Returns the breaker's era."""
        call, arrived = Call(self.name, blocking, None, (), {}), time.monotonic()
        bulkhead, breaker, limit = self.policy.bulkhead, self._breaker, self.policy.rate_limit
        # One line for all three: whoever waited for one would otherwise pass another on stale news.
        # A thread has no time to stand in it, and needs no order.
        if not blocking:
            await self._line.acquire(call, None)
        has_slot, era = False, None
        try:
            _require(wanted)
            if bulkhead:
                await bulkhead._enter(call, self._patience(call, arrived, bulkhead.wait))
                has_slot = True
            while breaker and era is None:
                wait, entered = breaker._enter()
                if not wait:
                    era = entered
                elif wait <= self._patience(call, arrived):
                    await call.sleep(wait)
                else:
                    if self.role == "handler" and not blocking:
                        await call.sleep(_REFUSAL_PACE)  # A backlog must not race through the database.
                    raise breaker._refusal(wait + random.uniform(0, breaker.reset_after / 5), self.name)
            if limit:
                await self._take(limit, call, count, self._patience(call, arrived), database)
            _require(wanted)
            self._moved_at = time.monotonic()
            return era or 0
        except BaseException:
            if breaker and era is not None:
                breaker._settle(None, era)
            if bulkhead and has_slot:
                bulkhead._leave(())
            raise
        finally:
            if not blocking:
                self._line.release()

    def _patience(self, call: Call, arrived: float, for_slot: float | None = None) -> float:
        now = time.monotonic()
        if call.blocking:
            return 0.0
        if self.role not in ("handler", "broker"):
            return max(0.0, arrived + min(_STEP_PATIENCE, math.inf if for_slot is None else for_slot) - now)
        if for_slot is not None:
            return max(0.0, max(arrived, self._moved_at) + for_slot - now)
        return _HANDLER_PATIENCE if self.role == "handler" else math.inf

    async def _take(
        self, limit: RateLimit, call: Call, count: int, patience: float, database: sa.Engine | None
    ) -> None:
        try:
            await limit._take(call, count, patience, Host(database, False), self._line.waiting)
        except RateLimited as refusal:
            # Each gets a turn of its own, or the whole backlog would come back for every token.
            now = time.monotonic()
            delay = max(refusal.delay, min(self._next_turn - now, _FURTHEST_TURN))
            self._next_turn = now + delay + count / limit.per_second
            raise RateLimited(delay, refusal.reason) from None
        except (sa.exc.SQLAlchemyError, SchemaError) as error:
            reason = f"The shared rate limit {limit.shared!r} cannot be read ({type(error).__name__})."
            log.warning("%s", reason)
            raise Refused(1, reason) from error


class Admission:
    """One attempt's way through a gate."""

    def __init__(
        self,
        gate: Gate,
        count: int,
        attempt: int,
        timeout: float | None,
        database: sa.Engine | None,
        wanted: Callable[[], bool] | None,
    ) -> None:
        self._gate, self._count, self._attempt = gate, count, attempt
        self._timeout, self._database, self._wanted = timeout, database, wanted or (lambda: True)
        self._era: int | None = None
        self._threads: list[Future[Any]] = []

    def report(self, error: BaseException | None) -> None:
        """Give the breaker its verdict now, for a block that catches errors itself. The first one counts."""
        if self._gate._breaker and self._era is not None:
            era, self._era = self._era, None
            self._gate._breaker._leave(era, error, self._gate.name)

    def no_verdict(self) -> None:
        """What went wrong was not the dependency's doing: a deadlock, say, or a lost lease."""
        self.report(BaseException())

    def hold_until(self, thread: Future[Any]) -> None:
        """Keep the bulkhead's slot until this thread ends, even if the block gives up on it."""
        self._threads.append(thread)

    async def __aenter__(self) -> Self:
        if self._gate.waits:
            await self._wait()
        return self._begin()

    async def _wait(self) -> None:
        loop = asyncio.get_running_loop()
        next_check: asyncio.TimerHandle

        def check() -> None:
            nonlocal next_check
            if self._wanted():
                next_check = loop.call_later(_WANTED_POLL, check)
            else:
                interrupt.reschedule(loop.time())

        next_check = loop.call_later(_WANTED_POLL, check)
        try:
            async with asyncio.timeout(None) as interrupt:
                self._era = await self._gate._pass(self._count, self._database, self._wanted, blocking=False)
        except TimeoutError:
            if interrupt.expired():
                raise Withdrawn(0, _UNWANTED) from None
            raise
        finally:
            next_check.cancel()

    def __enter__(self) -> Self:
        if self._gate.waits:
            self._era = finish(self._gate._pass(self._count, self._database, self._wanted, blocking=True))
        return self._begin()

    def _begin(self) -> Self:
        self._tokens = (
            BUDGET.set(durable_budget(self._attempt)),
            DEADLINE.set(nearer_deadline(self._timeout)),
            HOST.set(Host(self._database, self._gate.transactional)),
            ABANDONED.set((*ABANDONED.get(), self._threads)),
        )
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.report(error)
        finally:
            if bulkhead := self._gate.policy.bulkhead:
                bulkhead._leave(self._threads)
            token: Any
            for token in self._tokens:
                token.var.reset(token)


def _require(wanted: Callable[[], bool]) -> None:
    if not wanted():
        raise Withdrawn(0, _UNWANTED)

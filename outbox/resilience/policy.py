"""Policies composed in the one order that makes sense."""

from functools import partial
from typing import Any, TypeVar

from outbox.durations import Duration, seconds
from outbox.errors import ConfigurationError
from outbox.resilience.breaker import Breaker
from outbox.resilience.bulkhead import Bulkhead
from outbox.resilience.cache import Cache
from outbox.resilience.calls import Call, Guard, Proceed
from outbox.resilience.fallback import Fallback
from outbox.resilience.rate_limit import RateLimit
from outbox.resilience.retry import Retry
from outbox.resilience.timeout import Timeout, deadline

G = TypeVar("G", bound=Guard)

_PARTS = (Fallback, Cache, Bulkhead, Breaker, Retry, RateLimit, Timeout)


class Policy(Guard):
    """From the outside in: fallback, cache, bulkhead, breaker, deadline, retry, rate limit, timeout.

    Give the parts by keyword, or in any order by position. `deadline` bounds all attempts and their
    waits together, `timeout` each attempt. The breaker sees exhausted retries as one failure.
    """

    def __init__(
        self,
        *parts: Fallback | Cache | Bulkhead | Breaker | Retry | RateLimit | Timeout,
        fallback: Fallback | None = None,
        cache: Cache | None = None,
        bulkhead: Bulkhead | None = None,
        breaker: Breaker | None = None,
        deadline: Timeout | Duration | None = None,
        retry: Retry | None = None,
        rate_limit: RateLimit | None = None,
        timeout: Timeout | Duration | None = None,
    ) -> None:
        for part in parts:
            if not isinstance(part, _PARTS):
                kinds = ", ".join(kind.__name__ for kind in _PARTS)
                raise ConfigurationError(f"A policy is made of instances of {kinds}; got {part!r:.60}.")
        self.fallback = _only(Fallback, "fallback", fallback, parts)
        self.cache = _only(Cache, "cache", cache, parts)
        self.bulkhead = _only(Bulkhead, "bulkhead", bulkhead, parts)
        self.breaker = _only(Breaker, "breaker", breaker, parts)
        self.deadline = as_timeout(deadline, "Policy's deadline")
        self.retry = _only(Retry, "retry", retry, parts)
        self.rate_limit = _only(RateLimit, "rate_limit", rate_limit, parts)
        self.timeout = _only(Timeout, "timeout", as_timeout(timeout, "Policy's timeout"), parts)
        if self.timeout and self.deadline and self.timeout.seconds > self.deadline.seconds:
            raise ConfigurationError(
                f"Policy's timeout ({self.timeout.seconds:g} s) is above its deadline "
                f"({self.deadline.seconds:g} s), which covers all attempts. Lower the one or raise the other."
            )
        layers = (
            self.fallback,
            self.cache,
            self.bulkhead,
            self.breaker,
            self.deadline and _Deadline(self.deadline.seconds),
            self.retry,
            self.rate_limit,
            self.timeout or self.deadline,
        )
        self._layers = tuple(layer for layer in layers if layer)

    @property
    def _parts(self) -> tuple[Guard, ...]:
        return self._layers

    @classmethod
    def of(cls, policy: Guard | None) -> "Policy":
        """What a `policy=` option was given, as a Policy."""
        if isinstance(policy, Policy):
            return policy
        return cls() if policy is None else cls(policy)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        parts = (f"{name}={part!r}" for name, part in vars(self).items() if isinstance(part, Guard))
        return f"Policy({', '.join(parts)})"

    def _check(self, name: str, blocking: bool) -> None:
        for layer in self._layers:
            layer._check(name, blocking)

    async def _run(self, call: Call, proceed: Proceed) -> Any:
        for layer in reversed(self._layers):
            proceed = partial(layer._run, call, proceed)
        return await proceed()


class _Deadline(Guard):
    """Only sets the deadline. The layers inside all heed it, so a `def` needs no second thread."""

    def __init__(self, within: float) -> None:
        self._within = within

    async def _run(self, call: Call, proceed: Proceed) -> Any:
        with deadline(self._within):
            return await proceed()


def as_timeout(value: Timeout | Duration | None, name: str) -> Timeout | None:
    return value if value is None or isinstance(value, Timeout) else Timeout(seconds(value, name))


def _only(kind: type[G], option: str, named: G | None, parts: tuple[Guard, ...]) -> G | None:
    if named is not None and not isinstance(named, kind):
        raise ConfigurationError(f"{option}= takes a {kind.__name__}(...); got {named!r:.60}.")
    found = [part for part in (named, *parts) if isinstance(part, kind)]
    if len(found) > 1:
        raise ConfigurationError(f"A Policy takes one {kind.__name__}, and got {len(found)}. Keep one.")
    return found[0] if found else None

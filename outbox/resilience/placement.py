"""Where a policy would break a guarantee, and is refused when it is declared."""

from typing import Literal

from outbox.errors import ConfigurationError
from outbox.resilience.cache import Cache
from outbox.resilience.calls import Guard, guards_of, is_async
from outbox.resilience.fallback import Fallback
from outbox.resilience.policy import Policy
from outbox.resilience.retry import Retry
from outbox.resilience.timeout import Timeout

Role = Literal["handler", "broker", "step", "pivot", "undo"]


def refuse_fake_success(policy: Guard | None, what: str, function: object = None) -> None:
    """Raise if `policy`, or a decorator on `function`, could report work as done that was not."""
    if any(isinstance(part, Fallback | Cache) for part in Policy.of(policy)._parts + guards_of(function)):
        raise ConfigurationError(
            f"{what} cannot have a Fallback or a Cache: it would count as done when nothing happened. "
            "Remove it, and let the failure be retried."
        )


def check_placement(
    policy: Policy, own: Policy, what: str, role: Role, function: object, transactional: bool
) -> None:
    if role in ("broker", "pivot", "undo"):
        refuse_fake_success(policy, what, function)
    for option in ("retry", "timeout"):
        if getattr(own, option) and getattr(policy, option):
            raise ConfigurationError(f"{what} has both {option}= and a {option} in its policy=. Keep one.")
    if policy.deadline:
        raise ConfigurationError(
            f"{what} retries durably, so a Policy's deadline cannot bound it. Use timeout= for each attempt, "
            "and for the total a Retry's attempts, a message's expires= or a saga's deadline=."
        )
    for guard in guards_of(function) if transactional else ():
        if isinstance(guard, Fallback | Cache | Retry | Timeout):
            remedy = "Put it on the read inside" if isinstance(guard, Cache) else "Pass it as policy= instead"
            raise ConfigurationError(
                f"{what} is decorated with a {type(guard).__name__}, which works inside its transaction "
                f"and could commit the writes of a failed attempt. {remedy}."
            )
    if policy.cache and (transactional or function is None or policy.cache.key is None):
        raise ConfigurationError(
            f"{what} would be skipped on a cache hit. Put the Cache on the read inside it; or, if it has no "
            "session and only reads, give the Cache a key=."
        )
    if policy.fallback and function:
        policy.fallback._check(what, not is_async(function))
        alternative = policy.fallback.alternative
        if transactional and is_async(function) and callable(alternative) and not is_async(alternative):
            raise ConfigurationError(f"{what} gets an AsyncSession, so its fallback must be an `async def`.")

import asyncio
import inspect

import pytest

from outbox.errors import ConfigurationError
from outbox.resilience import Breaker, Bulkhead, Cache, Fallback, Policy, RateLimit, Retry, Timeout
from outbox.resilience.gate import Gate


def blocking(order: int, *, note: str = "") -> str:
    """Docs."""


async def awaiting(order: int, *, note: str = "") -> str:
    """Docs."""


def generator():
    yield


def gate(policy, role="handler", function=blocking, **options):
    return Gate(policy, name="pay", role=role, function=function, **options)


@pytest.mark.parametrize(
    ("declare", "says"),
    [
        (lambda: RateLimit(-1), "above zero"),
        (lambda: RateLimit(float("nan")), "above zero"),
        (lambda: RateLimit("30/s"), r"RateLimit\(30\)"),
        (lambda: RateLimit(30, burst=0), "burst"),
        (lambda: RateLimit(30, per="often"), "per"),
        (lambda: RateLimit(30, shared=True), "name"),
        (lambda: RateLimit(30, shared="a\0"), "printable"),
        (lambda: RateLimit(30, database="sqlite://"), "shared="),
        (lambda: Retry(attempts=0), "attempts"),
        (lambda: Retry(attempts=True), "attempts"),
        (lambda: Retry(initial=10, maximum=1), "above its maximum"),
        (lambda: Retry(on="OSError"), "exception class"),
        (lambda: Retry(on=()), "exception class"),
        (lambda: Retry(on=KeyboardInterrupt), "exception class"),
        (lambda: Retry(on=awaiting), "exception class"),
        (lambda: Breaker(failures=0), "failures"),
        (lambda: Breaker(reset_after=0), "reset_after"),
        (lambda: Bulkhead(1.5), "whole number"),
        (lambda: Timeout(float("inf")), "100 years"),
        (lambda: Cache(size=0), "size"),
        (lambda: Cache(key="sku"), "key"),
        (lambda: Policy(timeout=10, deadline=5), "above its deadline"),
        (lambda: Policy(Retry(), retry=Retry()), "one Retry"),
        (lambda: Policy(retry=3), r"Retry\(\.\.\.\)"),
        (lambda: Policy(Retry), "instances"),
        (lambda: Retry()(Timeout(1)), "Policy"),
        (lambda: Retry()(generator), "generator"),
        (lambda: Retry(initial=0)(lambda: asyncio.sleep(0))(), "async def"),
        (lambda: Fallback(awaiting)(blocking), "must be a `def`"),
        (lambda: gate([Retry()]), "instances"),
        (lambda: gate(Retry(), retry=Retry()), "Keep one"),
        (lambda: gate(Timeout(1), timeout=2), "Keep one"),
        (lambda: gate(Policy(deadline=5)), "expires="),
        (lambda: gate(Cache()), "read inside"),
        (lambda: gate(Cache(key=str), transactional=True), "read inside"),
        (lambda: gate(None, function=Fallback(0)(blocking), transactional=True), "failed attempt"),
        (lambda: gate(None, function=Policy(Retry())(blocking), transactional=True), "policy="),
        (lambda: gate(Fallback(blocking), function=awaiting, transactional=True), "AsyncSession"),
    ],
)
def test_nonsense_raises_with_its_remedy(declare, says):
    with pytest.raises(ConfigurationError, match=says):
        declare()


@pytest.mark.parametrize("role", ["broker", "pivot", "undo"])
@pytest.mark.parametrize("fake", [Fallback(None), Cache(key=str), Policy(Retry(), Fallback(None))])
def test_success_cannot_be_faked(role, fake):
    with pytest.raises(ConfigurationError, match="nothing happened"):
        gate(fake, role)
    with pytest.raises(ConfigurationError, match="nothing happened"):
        gate(None, role, Retry()(fake(blocking)))


@pytest.mark.parametrize("function", [blocking, awaiting])
@pytest.mark.parametrize(
    "guard",
    [Policy(), Retry(), Timeout(1), Breaker(), Bulkhead(1), RateLimit(1), Fallback(0), Cache()],
    ids=repr,
)
def test_a_decorated_function_keeps_its_signature(guard, function):
    guarded = guard(function)
    assert inspect.signature(guarded) == inspect.signature(function)
    assert inspect.iscoroutinefunction(guarded) == inspect.iscoroutinefunction(function)
    assert (guarded.__name__, guarded.__doc__) == (function.__name__, "Docs.")


def test_methods_can_be_decorated():
    class Client:
        @Policy(Cache(), timeout=30)
        def me(self):
            return self

    one, other = Client(), Client()
    assert (one.me(), other.me()) == (one, other)

import asyncio
import contextlib
import time
from concurrent.futures import Future

import pytest
import sqlalchemy as sa

from outbox.outcomes import Reject, RetryLater
from outbox.resilience import (
    Breaker,
    BreakerOpen,
    Bulkhead,
    BulkheadFull,
    Cache,
    Fallback,
    Policy,
    RateLimit,
    RateLimited,
    Refused,
    Retry,
    remaining,
)
from outbox.resilience.errors import Withdrawn
from outbox.resilience.gate import Gate
from tests.resilience.support import Flaky

pytestmark = pytest.mark.anyio


def gate_of(*parts, role="handler", **options):
    return Gate(Policy(*parts), name="test", role=role, **options)


async def through(gate, work=lambda: None, count=1, **options):
    async with gate.admit(count, **options):
        await asyncio.sleep(0)
        return work()


async def test_a_long_line_flows_in_order_at_the_rate_with_no_refusal(monkeypatch):
    monkeypatch.setattr("outbox.resilience.gate._HANDLER_PATIENCE", 0.1)
    gate, order, started = gate_of(RateLimit(500, burst=10), Bulkhead(4), Breaker()), [], time.monotonic()
    await asyncio.gather(*(through(gate, lambda n=n: order.append(n)) for n in range(210)))
    assert order == list(range(210))
    assert time.monotonic() - started >= 0.399


async def test_a_batch_takes_a_token_for_each_message():
    gate = gate_of(RateLimit(10, per="1h", burst=10))
    assert gate.batch_limit == 10
    await through(gate, count=9)
    with pytest.raises(RateLimited):
        await through(gate, count=2)
    await through(gate, count=1)


async def test_those_sent_away_by_a_slow_limit_each_get_a_turn_of_their_own():
    gate = gate_of(RateLimit(1, per="1m"))
    first, *later = await asyncio.gather(*(through(gate) for _ in range(5)), return_exceptions=True)
    assert first is None
    assert [round(refusal.delay / 60) for refusal in later] == [1, 2, 3, 4]


async def test_an_open_breaker_is_waited_out_with_one_probe_at_a_time():
    breaker, dependency, states = Breaker(failures=1, reset_after=0.02), Flaky(3), []
    gate = gate_of(breaker)
    breaker.failed()

    def work():
        states.append(breaker.state)
        return dependency()

    results = await asyncio.gather(*(through(gate, work) for _ in range(20)), return_exceptions=True)
    assert results == [dependency.error] * 3 + ["ok"] * 17
    assert states == ["half-open"] * 4 + ["closed"] * 16


@pytest.mark.parametrize("role", ["handler", "step"])
async def test_a_long_outage_sends_messages_away_and_frees_their_slots(role):
    breaker, bulkhead = Breaker(failures=1, reset_after=100), Bulkhead(1)
    breaker.failed()
    with pytest.raises(BreakerOpen) as raised:
        await through(gate_of(breaker, bulkhead, role=role))
    assert isinstance(raised.value, RetryLater)
    assert raised.value.delay > 50
    assert bulkhead.in_use == 0


async def test_a_cancelled_wait_gives_back_the_slot_and_the_probe():
    breaker, bulkhead = Breaker(failures=1, reset_after=0.001), Bulkhead(1)
    gate = gate_of(breaker, bulkhead, RateLimit(1, per=4))
    with pytest.raises(ConnectionError):
        await through(gate, Flaky())
    await asyncio.sleep(0.002)
    waiter = asyncio.create_task(through(gate))
    await asyncio.sleep(0)
    assert bulkhead.in_use == 1
    assert breaker.wait() > 0
    waiter.cancel()
    await asyncio.wait([waiter])
    assert (bulkhead.in_use, breaker.wait()) == (0, 0)


async def test_an_abandoned_thread_holds_its_slot_and_all_waiters_give_up_together():
    gate, thread = gate_of(Bulkhead(1, wait=0.2)), Future()
    async with gate.admit() as admission:
        admission.hold_until(thread)
    started = time.monotonic()
    results = await asyncio.gather(*(through(gate) for _ in range(100)), return_exceptions=True)
    assert {type(result) for result in results} == {BulkheadFull}
    assert time.monotonic() - started < 10
    thread.set_result(None)
    await through(gate)


@pytest.mark.parametrize("pause", [0.01, 4])
async def test_a_waiter_that_is_no_longer_wanted_is_withdrawn(pause):
    bulkhead, wanted, dependency = Bulkhead(5), [True], Flaky(0)
    gate = gate_of(bulkhead, RateLimit(1, per=pause, burst=1))
    await through(gate)
    waiters = asyncio.gather(
        *(through(gate, dependency, wanted=lambda: wanted) for _ in range(3)), return_exceptions=True
    )
    wanted.clear()
    assert {type(result) for result in await waiters} == {Withdrawn}
    assert (dependency.calls, bulkhead.in_use) == (0, 0)


async def test_the_caller_can_overrule_the_verdict():
    breaker = Breaker(failures=1, reset_after=100)
    gate = gate_of(breaker)
    with contextlib.suppress(OSError):
        async with gate.admit() as admission:
            admission.no_verdict()
            raise OSError
    assert breaker.state == "closed"
    async with gate.admit() as admission:
        admission.report(OSError())
    assert breaker.state == "open"


async def test_a_brokers_breaker_is_left_to_its_lane():
    gate = gate_of(Breaker(failures=1), role="broker")
    with pytest.raises(ConnectionError):
        await through(gate, Flaky())
    assert gate.breaker.state == "closed"


def test_a_thread_is_admitted_at_once_or_not_at_all():
    gate = gate_of(RateLimit(1, per=4), role="step", timeout=50)
    with gate.admit():
        assert 10 < remaining() <= 50
    assert remaining() is None
    with pytest.raises(RateLimited), gate.admit():
        pytest.fail("admitted")


@pytest.mark.parametrize(
    ("inner", "error", "attempt", "calls"),
    [
        (Retry(attempts=3, initial=0), OSError(), 1, 3),
        (Retry(attempts=3, initial=0), OSError(), 2, 1),
        (Retry(attempts=3, initial="3650d"), OSError(), 1, 1),
        (Retry(attempts=3, initial=0), RetryLater(0), 1, 1),
    ],
)
async def test_a_retry_inside_a_handler_leaves_waiting_to_the_handler(inner, error, attempt, calls):
    dependency = Flaky(error=error)
    with pytest.raises(type(error)):
        await through(gate_of(), inner(dependency), attempt=attempt)
    assert dependency.calls == calls


async def test_a_limit_inside_a_handler_refuses_before_it_can_cost_an_attempt():
    send = RateLimit(1, per=40)(Flaky(0))
    send()
    with pytest.raises(RateLimited):
        await through(gate_of(timeout=41), send)


async def test_an_unreachable_shared_limit_spends_no_attempt(tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/missing/folder.db")
    with pytest.raises(Refused, match="cannot be read"):
        await through(gate_of(RateLimit(1, shared="api")), database=engine)


async def test_the_fallback_is_called_like_the_function(events):
    gate = gate_of(Fallback(lambda x, error: (x, type(error))), function=asyncio.sleep)
    assert gate.fallback(Reject("no")) is None
    assert await gate.fallback(OSError())(7) == (7, OSError)
    assert events == ["fallback"]


def test_a_step_that_only_reads_can_be_cached():
    dependency = Flaky(0)
    gate = gate_of(Cache(key=len), role="step", function=dependency)
    assert [gate.function("a"), gate.function("b"), dependency.calls] == ["ok", "ok", 1]

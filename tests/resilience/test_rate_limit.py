import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy.ext.asyncio import create_async_engine

from outbox.errors import ConfigurationError, UsageError
from outbox.resilience import Policy, RateLimit, RateLimited, Retry, deadline
from outbox.resilience.buckets import Bucket
from outbox.resilience.gate import Gate
from tests.resilience.support import Flaky, assert_never_ahead, busiest
from tests.support.databases import ASYNC_DRIVERS, with_driver


@given(st.floats(0.5, 100), st.integers(1, 20), st.lists(st.floats(0, 3), min_size=1, max_size=200))
def test_no_window_holds_more_than_the_rate_and_the_burst(rate, burst, gaps):
    bucket, tokens, now, starts = Bucket(rate, burst), burst, 0, []
    for gap in gaps:
        now += gap
        tokens, wait = bucket.draw(tokens, gap, 1)
        starts.append(now + wait)
    assert busiest(starts, 1) <= rate + burst + 1e-6


def test_a_clock_that_steps_back_costs_nothing():
    assert Bucket(1, 1).draw(1, -3600, 1) == (0, 0)


def test_concurrent_calls_are_spaced_out(style):
    started = time.monotonic()
    times = style.together(RateLimit(200, burst=5)(style.function(lambda _: time.monotonic())), range(45))
    assert_never_ahead(times, started, rate=200, burst=5)


def test_a_wait_that_would_be_too_long_is_refused_at_once_and_takes_no_token(style):
    function = RateLimit(2, per="1h", burst=2, wait="20m")(style.function(Flaky(0)))
    assert [style.call(function), style.call(function)] == ["ok", "ok"]
    for _ in range(2):
        with pytest.raises(RateLimited) as raised:
            style.call(function)
        assert 1700 < raised.value.delay <= 1800


def test_the_deadline_bounds_the_wait(style):
    function = RateLimit(1, per=50)(style.function(Flaky(0)))
    style.call(function)
    with deadline(10), pytest.raises(RateLimited):
        style.call(function)


def test_each_attempt_takes_a_token():
    dependency = Flaky()
    with pytest.raises(RateLimited):
        Policy(Retry(attempts=9, initial=0), RateLimit(1, per="1h", burst=3))(dependency)()
    assert dependency.calls == 3


def test_racing_workers_get_exactly_the_tokens_there_are(engine):
    def worker(_):
        take = RateLimit(1, per="1d", burst=20, shared="api", database=engine)(Flaky(0))
        taken = 0
        try:
            while take():
                taken += 1
        except RateLimited:
            return taken

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(worker, range(4))) == 20


def test_the_shared_bucket_refills_on_the_databases_clock(engine, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 0)
    workers = [RateLimit(100, burst=2, shared="api", database=engine)(time.monotonic) for _ in range(3)]
    started = time.monotonic()
    with ThreadPoolExecutor(3) as pool:
        times = list(pool.map(lambda worker: worker(), workers * 10))
    assert_never_ahead(times, started, rate=100, burst=2)


def test_names_are_exact(url):
    for name in ("api", "API", "api ", "'; --🙂"):
        take = RateLimit(1, per="1d", shared=name, database=url)(Flaky(0))
        assert take() == "ok"
        with pytest.raises(RateLimited):
            take()


@pytest.mark.anyio
async def test_one_round_trip_serves_many_waiters(url):
    engine = create_async_engine(with_driver(url, ASYNC_DRIVERS))

    @RateLimit(1000, shared="api", database=engine)
    async def call():
        return time.monotonic()

    started = time.monotonic()
    assert_never_ahead(await asyncio.gather(*(call() for _ in range(200))), started, rate=1000, burst=50)
    async with engine.connect() as connection:
        assert await connection.scalar(sa.text("SELECT version FROM sagabox_limits")) < 30
    await engine.dispose()


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_shared_limit_borrows_the_database_of_the_handler_that_calls_it(engine):
    send = RateLimit(100, shared="api")(Flaky(0))
    with pytest.raises(ConfigurationError, match="database=engine"):
        send()
    with Gate(None, name="mail", role="handler").admit(database=engine):
        assert send() == "ok"
    writing = Gate(None, name="mail", role="handler", transactional=True)
    with writing.admit(database=engine), pytest.raises(UsageError, match="policy="):
        send()

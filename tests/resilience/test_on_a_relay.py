import asyncio
import threading
import time

import pytest
import sqlalchemy as sa

from benchmarks.resilience import count, run_until, until, write
from outbox import Broker, ConfigurationError, Reject, publish, tables
from outbox.resilience import Breaker, Bulkhead, Cache, Fallback, Policy, RateLimit, Retry, Timeout, remaining
from relay import Relay, Route
from tests.resilience.support import assert_never_ahead

on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])
on_postgres = pytest.mark.parametrize("kind", ["postgres"])


class Recorder(Broker):
    def __init__(self):
        self.batches = []

    async def publish(self, messages):
        self.batches.append((time.monotonic(), messages))


def test_a_shared_limit_paces_a_handler_with_a_session(url):
    app, calls = Relay(url), []

    @app.handler("job", group="jobs", policy=RateLimit(100, shared="api"), retry=Retry(attempts=1))
    def job(session, message):
        calls.append((time.monotonic(), message.payload))

    write(url, "job", range(40), keys=1)
    started = time.monotonic()
    app.run(until_idle=True)
    assert [number for _, number in calls] == list(range(40))
    assert_never_ahead([at for at, _ in calls], started, rate=100, burst=5)


@on_postgres
def test_a_backlog_flows_in_order_and_waiting_is_outside_the_timeout(url):
    app, order = Relay(url), []

    @app.handler("job", group="jobs", policy=Policy(RateLimit(40), timeout=0.5), concurrency=50)
    async def job(message):
        order.append((message.payload, message.attempt))

    write(url, "job", range(50))
    app.run(until_idle=True)
    assert order == [(number, 1) for number in range(50)]


@on_postgres
def test_waiting_holds_no_transaction_and_does_not_delay_shutdown(url, engine):
    app, calls = Relay(url), []
    open_transactions = sa.text(
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
        "AND state = 'idle in transaction' AND xact_start < now() - interval '0.5 s'"
    )

    @app.handler("job", group="jobs", policy=RateLimit(1, per=4), concurrency=20)
    def job(session, message):
        calls.append(message.payload)

    async def run():
        async with app.running():
            await until(lambda: calls)
            await asyncio.sleep(0.8)
            with engine.connect() as connection:
                assert connection.scalar(open_transactions) == 0
            stopping = time.monotonic()
        return time.monotonic() - stopping

    write(url, "job", range(20))
    assert asyncio.run(run()) < 8
    assert count(url, tables.messages) == 20 - len(calls) > 15


@on_sqlite
def test_a_message_that_expires_while_it_waits_is_not_handled(url, engine):
    app, calls = Relay(url), []
    app.handler("job", group="jobs", policy=RateLimit(1, per=4))(lambda message: calls.append(message.id))
    with engine.begin() as connection:
        publish(connection, "job", {}, id="lasting")
        publish(connection, "job", {}, id="brief", expires=1)
    app.run(until_idle=True)
    assert (calls, count(url, tables.messages), count(url, tables.parked)) == (["lasting"], 0, 0)


@on_sqlite
def test_a_batch_and_a_broker_take_a_token_for_each_message(url):
    broker, batches = Recorder(), []
    app = Relay(url, routes={"out": Route(broker, policy=RateLimit(200, burst=10))})

    @app.handler("job", group="jobs", batch=500, policy=RateLimit(200, burst=10))
    def job(session, messages):
        batches.append((time.monotonic(), messages))

    write(url, "job", range(60))
    write(url, "out", range(60))
    started = time.monotonic()
    app.run(until_idle=True)
    for sent in (batches, broker.batches):
        times = [at for at, messages in sent for _ in messages]
        assert len(times) == 60
        assert max(len(messages) for _, messages in sent) <= 10
        assert_never_ahead(times, started, rate=200, burst=10)


@on_sqlite
def test_an_open_breaker_spares_the_backlog_its_attempts(url):
    app, calls = Relay(url), []
    policy = Policy(Breaker(failures=2, reset_after=0.2), Retry(attempts=9, initial=0))

    @app.handler("job", group="jobs", policy=policy, concurrency=1)
    async def job(message):
        calls.append((time.monotonic(), message.attempt))
        if len(calls) <= 4:
            raise ConnectionError

    write(url, "job", range(50))
    asyncio.run(run_until(app, lambda: len(calls) == 54))
    assert calls[4][0] - calls[1][0] >= 0.59
    assert sum(attempt > 1 for _, attempt in calls) == 4


@on_sqlite
def test_a_hung_dependency_gathers_no_threads_behind_a_bulkhead(url):
    app, release, calls = Relay(url), threading.Event(), []
    bulkhead = Bulkhead(2)

    @app.handler("job", group="jobs", policy=Policy(bulkhead, timeout=0.2), concurrency=10)
    def job(message):
        calls.append(remaining())
        release.wait(60)

    async def run():
        async with app.running():
            await until(lambda: len(calls) >= 2)
            await asyncio.sleep(0.7)
            hung = len(calls)
            release.set()
            await until(lambda: len(calls) >= 10)
        return hung

    write(url, "job", range(10))
    assert asyncio.run(run()) == 2
    assert max(calls) <= 0.2


@pytest.mark.parametrize("awaiting", [False, True])
def test_the_fallback_commits_in_place_of_the_failed_attempts(url, engine, awaiting, events):
    app, attempts = Relay(url), []
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE notes (note VARCHAR(50))")
    note = sa.text("INSERT INTO notes VALUES (:note)")

    def job(session, message):
        attempts.append(message.payload)
        session.execute(note, {"note": "half done"})
        raise Reject("never") if message.payload else ConnectionError

    def by_post(session, message, error):
        session.execute(note, {"note": type(error).__name__})

    async def async_job(session, message):
        await session.run_sync(job, message)

    async def async_by_post(session, message, error):
        await session.run_sync(by_post, message, error)

    policy = Policy(Fallback(async_by_post if awaiting else by_post), Retry(attempts=2, initial=0))
    app.handler("job", group="jobs", policy=policy)(async_job if awaiting else job)
    write(url, "job", [0, 1])
    asyncio.run(run_until(app, lambda: "fallback" in events))
    app.run(until_idle=True)
    with engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT note FROM notes").all() == [("ConnectionError",)]
    assert (sorted(attempts), events.count("fallback"), count(url, tables.parked)) == ([0, 0, 1], 1, 1)


@pytest.mark.parametrize("fake", [Fallback(None), Cache()])
def test_a_broker_cannot_fake_success(fake):
    with pytest.raises(ConfigurationError, match="nothing happened"):
        Relay("sqlite:///unused.db", broker=Recorder(), policy=fake)


def test_a_handler_cannot_retry_inside_its_transaction():
    with pytest.raises(ConfigurationError, match="policy="):
        Relay("sqlite:///unused.db").handler("job", group="jobs")(Timeout(1)(lambda session, message: None))

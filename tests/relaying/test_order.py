"""Nothing is lost or reordered, whatever the writers' transactions and the broker's answers do."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from outbox import Reject, Retry, RetryLater, publish, tables
from relay import Operations, Relay
from tests.support.relays import Recorder, in_background, make_due, parked, ready, recorded, send, send_keyed
from tests.support.servers import wait_until

CONCURRENT_WRITERS = pytest.mark.parametrize("kind", ["postgres", "mysql"])
AT_ONCE = Retry(attempts=3, initial=0)


def test_a_backlog_arrives_once_in_key_order_and_moves_to_history(url, engine):
    send_keyed(engine, [(f"k{n % 7}" if n % 5 else None, n) for n in range(3000)])
    Relay(url, name="shop", broker=(broker := Recorder())).run(until_idle=True)
    assert sorted(broker.payloads()) == list(range(3000))
    for key in (f"k{n}" for n in range(7)):
        assert broker.payloads(key) == sorted(broker.payloads(key))
    for batch in broker.batches:
        keys = [message.key for message in batch if message.key]
        assert len(keys) == len(set(keys))
    assert ready(engine) == []
    assert sorted((m.payload, m.source) for m in recorded(engine, "sent")) == [
        (n, "shop") for n in range(3000)
    ]


def test_a_batch_never_holds_one_id_twice(url, engine):
    send(engine, 1, 2, 3, id="same")
    Relay(url, broker=(broker := Recorder())).run(until_idle=True)
    assert [len(batch) for batch in broker.batches] == [1, 1, 1]


@CONCURRENT_WRITERS
def test_a_lower_number_that_commits_late_still_arrives(url, engine):
    with in_background(Relay(url, broker=(broker := Recorder()))), engine.connect() as slow:
        publish(slow, "order.placed", "late")
        for number in range(8):  # long enough for the floor to want to rise
            send(engine, number)
            wait_until(lambda number=number: number in broker.payloads())
            time.sleep(0.1)
        wait_until(lambda: len(recorded(engine, "sent")) == 8)
        slow.commit()
        wait_until(lambda: "late" in broker.payloads())
    assert len(broker.stored) == 9


@pytest.mark.parametrize("kind", ["postgres"])
def test_an_unrelated_open_transaction_stops_neither_delivery_nor_the_floor(url, engine):
    with in_background(Relay(url, broker=(broker := Recorder()))) as app, engine.connect() as unrelated:
        unrelated.exec_driver_sql("CREATE TABLE unrelated (n int)")

        def floor_rises():
            send(engine, 1)
            return broker.stored and app.worker.lanes["outbox"].window.floor.level > 0

        wait_until(floor_rises)


def test_a_refused_message_holds_its_key_until_it_is_redriven(url, engine):
    send_keyed(engine, [("a", 1), ("a", 2), ("b", 3), ("a", 4)])
    broker = Recorder(lambda message: Reject("no") if message.payload == 1 else None)
    app = Relay(url, broker=broker)
    app.run(until_idle=True)
    send_keyed(engine, [("a", 5), ("b", 6)])
    app.run(until_idle=True)
    assert broker.payloads() == [3, 6]
    assert [(row.state, row.reason) for row in parked(engine)] == [("dead", "rejected")] + [
        ("held", None)
    ] * 3

    broker.refuse = lambda message: None
    Operations(url).redrive(all=True)
    send_keyed(engine, [("a", 7)])
    app.run(until_idle=True)
    assert broker.payloads("a") == [1, 2, 4, 5, 7]
    assert parked(engine) == []


def test_discarding_a_dead_letter_releases_a_long_line_in_order(url, engine):
    send(engine, *range(1500), key="a")
    app = Relay(url, broker=(broker := Recorder(lambda m: Reject("no") if m.payload in (0, 700) else None)))
    for _ in range(2):
        app.run(until_idle=True)
        assert len(parked(engine, "dead")) == 1
        Operations(url).discard(all=True)
    app.run(until_idle=True)
    assert broker.payloads() == [n for n in range(1500) if n not in (0, 700)]
    assert [message.payload for message in recorded(engine, "discarded")] == [0, 700]


def test_on_dead_continue_lets_later_messages_pass(url, engine):
    send(engine, 1, 2, key="a")
    broker = Recorder(lambda message: OSError("no") if message.payload == 1 else None)
    Relay(url, broker=broker, on_dead="Continue", retry=AT_ONCE).run(until_idle=True)
    assert [(m.payload, m.attempt) for batch in broker.batches for m in batch] == [
        (1, 1),
        (1, 2),
        (1, 3),
        (2, 1),
    ]
    assert [(row.state, row.cause) for row in parked(engine)] == [("dead", "OSError: no")]


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(plan=st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 2)), max_size=30), runs=st.booleans())
def test_any_mix_of_failures_keeps_each_keys_order(url, engine, plan, runs):
    class Stopping(Recorder):
        stops_key_on_failure = runs

        async def publish(self, messages):
            failures, stopped = {}, set()
            for message in messages:
                if message.key in stopped or message.attempt <= plan[message.payload][1]:
                    stopped.add(message.key)
                    failures[message.id] = OSError()
                else:
                    self.stored.append(message)
            return failures

    send_keyed(engine, [(key, number) for number, (key, _) in enumerate(plan)])
    Relay(url, broker=(broker := Stopping()), retry=AT_ONCE).run(until_idle=True)
    for key in "abc":
        assert broker.payloads(key) == [number for number, (of, _) in enumerate(plan) if of == key]


def test_retry_later_spends_no_attempt(url, engine):
    send(engine, 1, 2, key="a")
    app = Relay(url, broker=(broker := Recorder(lambda message: RetryLater(3600))), retry=Retry(attempts=1))
    app.run(until_idle=True)
    broker.refuse = lambda message: None
    make_due(engine)
    app.run(until_idle=True)
    assert [(message.payload, message.attempt) for message in broker.stored] == [(1, 1), (2, 1)]


def test_a_delayed_message_joins_its_keys_order_when_due(url, engine):
    send(engine, "delayed", key="a", delay="1h")
    send(engine, "timed", key="a", at=datetime.now(UTC) + timedelta(hours=2))
    send(engine, "first", key="a")
    app = Relay(url, broker=(broker := Recorder()))
    app.run(until_idle=True)
    assert [round((row.due_at - row.created_at) / 3600) for row in parked(engine)] == [1, 2]
    send(engine, "second", key="a")
    make_due(engine)
    app.run(until_idle=True)
    assert broker.payloads() == ["first", "second", "delayed", "timed"]


def test_a_running_relay_sends_a_delayed_message_when_due(url, engine):
    with in_background(Relay(url, broker=(broker := Recorder()))):
        written = time.monotonic()
        send(engine, 1, delay=0.6)
        wait_until(broker.payloads)
    assert time.monotonic() - written >= 0.6


def test_an_expired_message_is_recorded_and_holds_nothing(url, engine):
    send(engine, "stale", key="a", expires=datetime.now(UTC) - timedelta(seconds=1))
    send(engine, "refused", key="a", expires=2)
    send(engine, "fresh", key="a", expires=3600)
    broker = Recorder(lambda message: Reject("no") if message.payload == "refused" else None)
    with in_background(Relay(url, broker=broker)):
        wait_until(broker.payloads)
    assert broker.payloads() == ["fresh"]
    assert [message.payload for message in recorded(engine, "expired")] == ["stale", "refused"]


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_slow_key_that_fills_the_window_steps_aside_in_order(url, engine):
    class Slow(Recorder):
        async def publish(self, messages):
            while messages[0].payload == 0 and "other" not in self.payloads():
                await asyncio.sleep(0.01)
            await super().publish(messages)

    send(engine, *range(10_000), key="slow")
    send(engine, "other", key="other")
    Relay(url, broker=(broker := Slow())).run(until_idle=True)
    assert broker.payloads() == ["other", *range(10_000)]


def test_a_hosts_wrong_clock_changes_nothing(url, engine, monkeypatch):
    real, real_ns = time.time, time.time_ns
    for skew, payload in ((600, 1), (-600, 2)):
        monkeypatch.setattr(time, "time", lambda skew=skew: real() + skew)
        monkeypatch.setattr(time, "time_ns", lambda skew=skew: real_ns() + skew * 10**9)
        send(engine, payload, key="a", expires=300)
        send(engine, "delayed", delay=300)
    monkeypatch.setattr(time, "time", lambda: real() + 600)
    with in_background(Relay(url, broker=(broker := Recorder()))), engine.connect() as connection:
        wait_until(lambda: len(recorded(engine, "sent")) == 2)
        assert 0 < connection.scalar(sa.select(tables.relays.c.expires_at)) - real() <= 10
    assert broker.payloads() == [1, 2]

"""Relays that come, go and share the work."""

import asyncio
import threading
import time
from collections import Counter
from contextlib import ExitStack

import pytest
import sqlalchemy as sa

from outbox import tables
from outbox.store import leases
from relay import Relay, worker
from tests.support.relays import Recorder, in_background, parked, ready, recorded, rows, send, send_keyed
from tests.support.servers import wait_until


def shares(engine, lane="outbox"):
    return sorted(
        Counter(row.owner for row in rows(engine, tables.leases) if row.duty == lane and row.owner).values()
    )


def test_relays_that_start_together_and_leave_mid_batch_send_nothing_twice(url, engine):
    class Slow(Recorder):
        async def publish(self, messages):
            await asyncio.sleep(0.01)
            await super().publish(messages)

    broker = Slow()
    send_keyed(engine, [(f"k{n % 20}", n) for n in range(4000)])
    with ExitStack() as stack:
        apps = [stack.enter_context(in_background(Relay(url, broker=broker, lease=60))) for _ in range(4)]
        wait_until(lambda: len(shares(engine)) > 1 and len(broker.stored) > 200)
        apps[0].stop()
        wait_until(lambda: shares(engine) == [21, 21, 22])
        wait_until(lambda: len(recorded(engine, "sent")) >= 4000)
    assert all(broker.payloads(f"k{n}") == list(range(n, 4000, 20)) for n in range(20))
    assert shares(engine) == rows(engine, tables.relays) == []


def test_a_long_task_keeps_its_claim_through_rebalancing(url, engine):
    runs, release = [], threading.Event()

    def make():
        app = Relay(url, lease=2)

        @app.handler("order.placed", group="slow", timeout="30m")
        def slow(message):
            runs.append(message.payload)
            if message.payload.startswith("long"):
                release.wait(60)

        return app

    send_keyed(engine, [("a", "long a"), ("d", "long d")])  # an odd and an even partition
    with in_background(make()):
        wait_until(lambda: len(runs) == 2)
        with in_background(make()):
            wait_until(lambda: shares(engine, "slow") == [31, 33])
            time.sleep(2.5)
            send_keyed(engine, [(f"k{n}", "short") for n in range(200)])
            wait_until(lambda: runs.count("short") == 200)
            release.set()
            wait_until(lambda: shares(engine, "slow") == [32, 32])
    assert sorted(set(runs)) == ["long a", "long d", "short"]
    assert len(runs) == 202


def test_a_relay_that_lost_its_lease_settles_nothing(url, engine):
    attempts = []
    app = Relay(url)

    @app.handler("order.placed", group="orders")
    def handle(session, message):
        attempts.append(message.payload)
        if len(attempts) == 1:
            with engine.begin() as connection:
                connection.execute(tables.leases.update().values(epoch=tables.leases.c.epoch + 1))
        session.execute(sa.text("INSERT INTO handled VALUES (:n)"), {"n": len(attempts)})

    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE handled (n INTEGER)")
    send(engine, 1)
    app.run(until_idle=True)
    assert rows(engine, sa.table("handled", sa.column("n"))) == [(2,)]


def test_only_the_new_code_handles_a_new_topic(url, engine):
    got = []
    old, new = Relay(url), Relay(url)
    old.handler("order.placed", group="orders")(lambda message: got.append(("old", message.topic)))
    new.handler("order.*", group="orders")(lambda message: got.append(("new", message.topic)))
    with in_background(old), in_background(new):
        wait_until(lambda: shares(engine, "orders") == [32, 32])
        send_keyed(engine, [(f"k{n}", n) for n in range(20)], topic="order.paid")
        wait_until(lambda: len(got) == 20)
    assert set(got) == {("new", "order.paid")}
    assert parked(engine) == []


def test_stopping_waits_for_a_handler_only_as_long_as_its_grace(url, engine):
    started, release = threading.Event(), threading.Event()
    app = Relay(url, grace=0.2)

    @app.handler("order.placed", group="orders")
    def hang(session, message):
        started.set()
        release.wait(60)

    send(engine, 1)
    with in_background(app):
        started.wait(30)
    release.set()
    time.sleep(0.2)
    assert [(message.payload, message.attempt) for message in ready(engine)] == [(1, 1)]
    assert shares(engine, "orders") == []


def test_a_renewal_that_arrives_after_the_relay_left_does_not_bring_it_back(url, engine, monkeypatch):
    renew, on_its_way, left, arrived = leases.renew, threading.Event(), threading.Event(), threading.Event()

    def late(*arguments):
        on_its_way.set()
        left.wait(30)
        try:
            return renew(*arguments)
        finally:
            arrived.set()

    with in_background(Relay(url, lease=2)):
        wait_until(lambda: shares(engine) == [64])
        monkeypatch.setattr(leases, "renew", late)
        assert on_its_way.wait(30)
    left.set()
    assert arrived.wait(30)
    assert rows(engine, tables.relays) == []


def test_a_relay_that_the_others_forgot_joins_again(url, engine):
    with in_background(Relay(url, broker=(broker := Recorder()))):
        wait_until(lambda: shares(engine) == [64])
        with engine.begin() as connection:
            connection.execute(tables.relays.delete())
        wait_until(lambda: rows(engine, tables.relays))
        send(engine, 1)
        wait_until(lambda: broker.stored)


def test_a_tally_that_is_being_written_at_the_stop_counts_once(url, engine, monkeypatch):
    insert, written = worker.insert, threading.Event()

    def slow_to_answer(*arguments):
        insert(*arguments)
        written.set()
        time.sleep(0.3)

    monkeypatch.setattr(worker, "_TALLY_SECONDS", 0.05)
    monkeypatch.setattr(worker, "insert", slow_to_answer)
    send(engine, 1)
    with in_background(Relay(url, broker=Recorder())):
        assert written.wait(30)
    assert [row.delivered for row in rows(engine, tables.tallies)] == [1]


def test_retention_trims_history_and_nothing_that_waits(url, engine):
    def make():
        app = Relay(url, keep_history=0.1, dedupe_for=0.2)
        app.handler("order.placed", group="orders", batch=100)(lambda messages: None)
        return app

    send(engine, "unrouted", topic="nobody.listens")
    send(engine, "delayed", delay=3600)
    with in_background(make()), in_background(make()):
        for _ in range(10):
            send(engine, *range(300))
        wait_until(lambda: not (ready(engine) or rows(engine, tables.history) or rows(engine, tables.seen)))
    assert sorted(row.state for row in parked(engine)) == ["dead", "delayed"]


@pytest.mark.parametrize("kind", ["mysql"])
def test_the_relay_never_blocks_the_applications_inserts(url, engine):
    started, release = threading.Event(), threading.Event()
    app = Relay(url)

    @app.handler("order.placed", group="orders")
    def hold_open(session, message):
        session.execute(sa.select(1))
        started.set()
        release.wait(60)

    sa.event.listen(engine, "begin", lambda c: c.exec_driver_sql("SET innodb_lock_wait_timeout = 1"))
    with in_background(app):
        send(engine, 0)
        started.wait(30)
        for number in range(200):
            send(engine, number)
        release.set()
        wait_until(lambda: len(recorded(engine, "sent")) == 201)


@pytest.mark.anyio
async def test_it_runs_inside_another_event_loop_and_wakes_without_polling(url, engine):
    got = asyncio.Queue()
    app = Relay(url, poll=3600)
    app.handler("order.placed", group="orders")(got.put)
    for turn in range(2):
        async with app.running():
            await asyncio.sleep(0.1)
            send(engine, turn)
            assert (await asyncio.wait_for(got.get(), 20)).payload == turn

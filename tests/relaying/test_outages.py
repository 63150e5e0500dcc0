"""An outage is not the message's fault."""

import asyncio
import contextlib
import logging
import time

import pytest
import sqlalchemy as sa

from outbox import Retry, Unrouted
from relay import Relay
from tests.support.relays import Recorder, in_background, parked, recorded, send, send_keyed
from tests.support.servers import wait_until


class Flaky(Recorder):
    def __init__(self, fails):
        super().__init__()
        self.fails = fails
        self.calls = 0

    async def publish(self, messages):
        self.calls += 1
        if self.fails(messages):
            raise ConnectionError("amqp://guest:hunter2@broker is down")
        return await super().publish(messages)


def test_a_broker_down_for_longer_than_every_budget_costs_nothing(url, engine, caplog):
    send_keyed(engine, [(f"k{n % 5}", n) for n in range(100)])
    broker = Flaky(lambda messages: True)
    with (
        caplog.at_level(logging.DEBUG, "relay"),
        in_background(Relay(url, broker=broker, retry=Retry(attempts=1))),
    ):
        started = time.monotonic()
        wait_until(lambda: broker.calls >= 12)
        assert broker.calls <= 8 + 4 * (time.monotonic() - started)
        broker.fails = lambda messages: False
        wait_until(lambda: len(broker.stored) == 100)
    assert parked(engine) == []
    assert {message.attempt for message in broker.stored} == {1}
    assert all(broker.payloads(f"k{n}") == list(range(n, 100, 5)) for n in range(5))
    assert "is down" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_message_that_fails_its_whole_batch_is_found_by_splitting(url, engine):
    send(engine, *range(200))
    broker = Flaky(lambda messages: any(message.payload == 77 for message in messages))
    with in_background(Relay(url, broker=broker, retry=Retry(attempts=1))):

        def dead_once_another_gets_through():
            send(engine, "traffic")
            return parked(engine, "dead")

        (dead,) = wait_until(dead_once_another_gets_through)
        wait_until(lambda: set(broker.payloads()) >= set(range(200)) - {77})
    assert (dead.body, dead.cause) == (b"77", "ConnectionError: amqp://guest:***@broker is down")


def test_a_hung_send_times_out_while_other_keys_flow(url, engine):
    class Hanging(Recorder):
        hung = 0

        async def publish(self, messages):
            if messages[0].key == "stuck" and not self.hung:
                self.hung += 1
                await asyncio.Event().wait()
            await super().publish(messages)

    with in_background(Relay(url, broker=(broker := Hanging()), send_timeout=2)):
        send(engine, "hangs", key="stuck")
        wait_until(lambda: broker.hung)
        send(engine, "flows", key="other")
        wait_until(lambda: len(broker.stored) == 2)
    assert broker.payloads() == ["flows", "hangs"]


def test_an_unrouted_message_is_not_sent_and_holds_nothing(url, engine):
    for topic in ("order.lost", "audit.seen", "order.placed"):
        send(engine, topic, topic=topic, key="a")
    broker = Recorder(lambda message: None if message.topic == "order.placed" else Unrouted("nobody"))
    Relay(url, broker=broker, fire_and_forget=["audit.#"]).run(until_idle=True)
    assert [(row.topic, row.reason) for row in parked(engine)] == [("order.lost", "unrouted")]
    assert [message.topic for message in recorded(engine, "sent")] == ["audit.seen", "order.placed"]


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_killed_connections_lose_nothing_and_spend_no_attempt(url, engine, kind):
    handled = []
    app = Relay(url, retry=Retry(attempts=1))

    @app.handler("order.placed", group="orders")
    def handle(session, message):
        session.execute(sa.text("INSERT INTO handled VALUES (:n)"), {"n": message.payload})
        handled.append(message.payload)

    def numbers():
        with engine.connect() as connection:
            return sorted(connection.exec_driver_sql("SELECT n FROM handled").scalars())

    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE handled (n INTEGER)")
    with in_background(app):
        for start in range(0, 300, 100):
            send(engine, *range(start, start + 100), key="a")
            wait_until(lambda start=start: start in handled)
            with engine.connect() as connection:
                _kill_other_connections(connection, kind)
        wait_until(lambda: len(numbers()) >= 300)
    assert numbers() == list(range(300))
    assert parked(engine) == []


def _kill_other_connections(connection, kind):
    if kind == "postgres":
        connection.exec_driver_sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
        return
    others = "SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND id <> CONNECTION_ID()"
    for other in connection.exec_driver_sql(others).scalars().all():
        with contextlib.suppress(sa.exc.OperationalError):  # it has just closed
            connection.exec_driver_sql(f"KILL {other}")


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
@pytest.mark.parametrize(("count", "size"), [(16_000, 1), (80, 1_000_000)])
def test_memory_holds_only_a_window_of_the_backlog(url, engine, count, size):
    for _ in range(20):
        send(engine, *[b"x" * size] * (count // 20))
    broker = Flaky(lambda messages: True)
    with in_background(Relay(url, broker=broker)) as app:
        wait_until(lambda: broker.calls >= 8)
        held = list(app.worker.lanes["outbox"].window.messages.values())
    assert 0 < len(held) <= 9000
    assert sum(len(message.body) for message in held) <= 25_000_000

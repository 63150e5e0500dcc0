"""What the relay makes of a broker's deliveries, with a list for a broker."""

import asyncio
import threading
import time
from contextlib import asynccontextmanager

from outbox import Broker, Consumer, Message
from relay import Relay
from tests.support.relays import in_background, parked, ready, send
from tests.support.servers import wait_until


class ListBroker(Broker, Consumer):
    def __init__(self, *log):
        self.log = list(log)
        self.received = self.acknowledged = self.lost_acknowledgements = 0

    async def publish(self, messages):
        self.log += messages

    @asynccontextmanager
    async def consume(self, group, patterns):
        self.received = self.acknowledged
        yield self

    async def receive(self, limit, wait):
        batch = self.log[self.received : self.received + limit]
        self.received += len(batch)
        await asyncio.sleep(0 if batch else 0.01)
        return batch

    async def acknowledge(self):
        if self.lost_acknowledgements:
            self.lost_acknowledgements -= 1
            raise ConnectionError
        self.acknowledged = self.received


def consume(url, broker, *patterns):
    app, got = Relay(url, broker=broker), []
    app.handler(patterns, group="orders")(lambda message: got.append(message))
    app.run(until_idle=True)
    return got


def test_an_id_that_comes_twice_in_a_batch_or_after_a_restart_is_handled_once(url):
    first = Message("1", "order.placed", body=b"1", source="shop")
    broker = ListBroker(first, first, Message("1", "order.placed", body=b"2", source="other shop"))
    broker.lost_acknowledgements = 1
    assert sorted(message.payload for message in consume(url, broker, "order.*")) == [1, 2]
    broker.log.append(first)
    assert consume(url, broker, "order.*") == []
    assert broker.acknowledged == 4


def test_until_idle_waits_for_the_round_trip(url, engine):
    send(engine, 1, 2, 3, key="a")
    send(engine, 4, topic="order.paid")
    assert [message.payload for message in consume(url, ListBroker(), "order.placed")] == [1, 2, 3]


def test_foreign_messages_are_delivered_or_kept_as_dead_letters(url, engine):
    broker = ListBroker(
        Message("1", "order", body=b'"no type"'),
        Message("2", "not a topic", body=b"\xff1"),
        Message("3\x00", "order.placed", body=b"\xff2"),
        Message("4", "order.placed", "k" * 300, b"\xff3"),
        Message("5", "user", body=b"\xff4"),
    )
    got = consume(url, broker, "order.placed", "user.created", "user.deleted")
    assert [(message.id, message.topic, message.payload) for message in got] == [
        ("1", "order.placed", "no type")
    ]
    assert [(row.body, row.reason) for row in parked(engine)] == [
        (b"\xff%d" % n, "malformed") for n in range(1, 5)
    ]


def test_lag_stays_in_the_broker(url, engine):
    broker = ListBroker(*(Message(str(n), "order.placed", body=b"1", source="shop") for n in range(1000)))
    app, release, got = Relay(url, broker=broker, ingest_limit=200), threading.Event(), []

    @app.handler("order.placed", group="orders", batch=100)
    def slow(messages):
        release.wait(60)
        got.extend(messages)

    with in_background(app):
        wait_until(lambda: broker.acknowledged >= 200)
        time.sleep(0.3)
        assert broker.received == len(ready(engine)) == 200
        release.set()
        wait_until(lambda: len(got) == 1000)

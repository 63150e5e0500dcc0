"""Reads the history back: with plain SQL, and with each broker's own client."""

import asyncio
import json
import time
from collections import defaultdict

import aiormq
import redis
import sqlalchemy as sa

from tests.faults.checker import History
from tests.faults.records import GROUPS, effects, notes, orders, steps, writes

_TAP = "tap"
_UNENDED = "FROM sagabox_sagas WHERE status IN ('running', 'compensating', 'stuck')"
# A saga's timer stays until it is due, also after the saga has ended.
_WAITING = [
    "FROM sagabox_messages",
    "FROM sagabox_parked WHERE NOT (state = 'delayed' AND lane LIKE 'saga%')",
]


def _rows(engines, query):
    found = []
    for engine in engines:
        with engine.connect() as connection:
            found += map(tuple, connection.execute(sa.text(query) if isinstance(query, str) else query))
    return found


def _count(engines, rest):
    return sum(count for (count,) in _rows(engines, f"SELECT count(*) {rest}"))


def backlog(engines):
    """Ready messages, and sagas that have not ended or begun."""
    waiting = _count(engines, f"{_WAITING[0]} WHERE lane LIKE 'saga%'")
    return _count(engines, _WAITING[0]), waiting + _count(engines, _UNENDED)


def all_leases_live(engines):
    held = "FROM sagabox_leases JOIN sagabox_relays ON id = owner"
    return not _count(engines, f"{held} WHERE expires_at < {time.time()}")


def progress(engines):
    """Whether all seems done, and a value that changes while anything is being done."""
    posted = _rows(engines[:1], "SELECT topic, sum(size), count(junk) FROM writes GROUP BY topic")
    sums = _rows(engines[:1], "SELECT handler, sum(size) FROM effects GROUP BY handler")
    handled = {handler: int(size) for handler, size in sums}
    behind = any(handled.get(name, 0) < size - junk for topic, size, junk in posted for name in GROUPS[topic])
    waiting = sum(_count(engines, rest) for rest in [*_WAITING, _UNENDED])
    return not behind and not waiting, (handled, _count(engines, "FROM steps"))


def gather(folder, engines, broker):
    shop, handled = engines[:1], defaultdict(list)
    for _, handler, _, entries in _rows(shop, effects.select().order_by(effects.c.place)):
        handled[handler] += map(tuple, json.loads(entries))
    done = [row[1:] for row in _rows(engines, steps.select().order_by(steps.c.place))]
    return History(
        writes=[row[1:] for row in _rows(shop, writes.select())],
        effects=handled,
        watched=[tuple(entry) for batch in notes(folder, "watched") for entry in batch],
        broker=broker and [tuple(json.loads(body)["entry"]) for body in _stored(broker)],
        orders=[row[1:] for row in _rows(shop, orders.select())],
        steps=sorted(done, key=lambda row: row[1] in ("book", "unbook", "ship")),
        bank=notes(folder, "bank"),
        cancelled={id for action, id in notes(folder, "operator") if action == "cancelled"},
        unended=_rows(engines, f"SELECT saga, id, status, error {_UNENDED}"),
        leftovers=[row for rest in _WAITING for row in _rows(engines, f"SELECT lane, topic, id {rest}")],
        alarms=notes(folder, "alarms"),
    )


def tap(broker):
    """Have the broker keep a copy of the ledger's messages. A Redis stream does so anyway."""

    async def declare():
        async with aiormq.Connection(broker) as connection:
            channel = await connection.channel()
            await channel.exchange_declare("outbox", exchange_type="topic", durable=True)
            await channel.queue_declare(_TAP, durable=True, arguments={"x-queue-type": "quorum"})
            for topic in GROUPS:
                await channel.queue_bind(_TAP, "outbox", topic)

    if broker.startswith("amqp"):
        asyncio.run(declare())


def _stored(broker):
    if broker.startswith("amqp"):
        return asyncio.run(asyncio.wait_for(_read_tap(broker), 600))
    bodies = []
    with redis.Redis.from_url(broker) as client:
        for stream in {f"outbox.{topic.partition('.')[0]}" for topic in GROUPS}:
            start = "-"
            while entries := client.xrange(stream, start, count=10_000):
                bodies += [fields[b"data"] for _, fields in entries]
                start = b"(" + entries[-1][0]
    return bodies


async def _read_tap(broker):
    arrivals, bodies = asyncio.Queue(), []
    async with aiormq.Connection(broker) as connection:
        channel = await connection.channel()
        # A last message of our own, since a queue's count may lag behind it.
        await channel.basic_publish(b"", routing_key=_TAP)
        await channel.basic_qos(prefetch_count=2000)
        await channel.basic_consume(_TAP, arrivals.put)
        while (message := await arrivals.get()).body:
            bodies.append(message.body)
            if len(bodies) % 500 == 0:
                await channel.basic_ack(message.delivery_tag, multiple=True)
    return bodies

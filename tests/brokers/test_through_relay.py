"""The relay's promises, kept through each broker."""

import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack

import psutil
import pytest
from sqlalchemy.orm import Session

from outbox import Retry, publish
from relay import Relay
from relay.brokers.conformance import ids, message
from tests.brokers.plain import CLIENTS
from tests.brokers.support import publish_all, read_all, subscribe, with_options
from tests.support import kill_and_pause
from tests.support.own_servers import own_server
from tests.support.relays import in_background, parked, ready, recorded, send, send_keyed
from tests.support.servers import wait_until

pytestmark = pytest.mark.parametrize("kind", ["postgres"])

# These shorten the wait for what a stopped process holds.
CONSUMING = {"redis": "", "rabbitmq": "heartbeat=2", "nats": "", "kafka": "", "sqs": "visibility=3"}
REAL = ["redis", "rabbitmq", "nats"]
PREDECESSOR = """
import asyncio, os, signal, sys
from relay.brokers import from_url

async def main():
    broker = from_url(sys.argv[1])
    await broker.open()
    async with broker.consume("billing", ["order.#"]) as consumer:
        assert await consumer.receive(3, 60)
        waiting = asyncio.create_task(consumer.receive(3, 60))
        await asyncio.sleep(0.05)
        os.kill(os.getpid(), signal.SIGSTOP)

asyncio.run(main())
"""


def listen(app, pattern="order.#", group="billing"):
    seen = defaultdict(list)

    @app.handler(pattern, group=group, batch=100)
    def note(session, messages):
        for each in messages:
            seen[each.key].append(each.payload)

    return seen


def count(seen):
    return sum(map(len, list(seen.values())))


@pytest.mark.parametrize("broker", CONSUMING)
@pytest.mark.timeout(600)  # nine interpreters start, which is slow on a busy machine
def test_effects_happen_once_and_in_order_under_kills_and_pauses(url, url_of, tmp_path, broker):
    broker_url = with_options(url_of(broker), CONSUMING[broker])
    kill_and_pause.run(url, tmp_path, broker=broker_url, messages=120, timeout=500)


@pytest.mark.parametrize("broker", CONSUMING)
def test_a_successor_gets_what_a_stopped_process_holds_in_order(kind, url_of, broker):
    url, sent = with_options(url_of(broker), CONSUMING[broker]), [message(key="k") for _ in range(8)]
    subscribe(url)
    publish_all(url, sent[:3])
    process = psutil.Popen([sys.executable, "-c", PREDECESSOR, url], stdin=subprocess.DEVNULL)
    try:
        wait_until(lambda: process.poll() is not None or process.status() == psutil.STATUS_STOPPED, 90)
        assert process.poll() is None
        publish_all(url, sent[3:])
        assert ids(read_all(url, sent)) == ids(sent)
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize("broker", REAL)
def test_a_killed_broker_loses_nothing_and_delays_no_other_route(url, engine, url_of, tmp_path, broker):
    def write(numbers):
        send_keyed(engine, [(f"key{n % 50}", n) for n in numbers])

    with own_server(broker, tmp_path) as server:
        routes = {"mail.#": url_of("redis")}
        # With one attempt, any that the outage spent would leave a dead letter.
        app = Relay(url, broker=server.url, routes=routes, retry=Retry(attempts=1))
        orders, mails = listen(app), listen(app, "mail.#", "audit")
        subscribe(server.url, group="ledger")  # reads nothing until the end, so its backlog spans the kill
        with in_background(app):
            write(range(500))
            wait_until(lambda: count(orders) == 500, 60)
            write(range(500, 2500))
            wait_until(lambda: len(recorded(engine, "sent")) > 500, 60)
            server.kill()
            write(range(2500, 3000))
            send_keyed(engine, [("k", n) for n in range(200)], "mail.sent")
            wait_until(lambda: count(mails) == 200, 60)
            server.start()
            wait_until(lambda: count(orders) >= 3000, 90)
        assert orders == {f"key{key}": list(range(key, 3000, 50)) for key in range(50)}
        assert parked(engine) == []
        late = Relay(url, broker=server.url, routes=routes)
        ledger = listen(late, group="ledger")
        late.run(until_idle=True)
        assert ledger == orders


@pytest.mark.parametrize("broker", [*CONSUMING, "webhook"])
def test_an_oversized_message_is_a_dead_letter_and_its_neighbours_arrive(
    url, engine, url_of, receiver, tmp_path, broker
):
    with ExitStack() as stack:
        if broker == "rabbitmq":
            config = "max_message_size = 1000000"
            broker_url = stack.enter_context(own_server(broker, tmp_path, config=config)).url
        else:
            broker_url = url_of(broker) + ("&max_size=1000000" if broker == "redis" else "")
        app = Relay(url, broker=broker_url)
        seen = None if broker == "webhook" else listen(app)
        with Session(engine) as session, session.begin():
            publish(session, "order.placed", 1, key="a")
            publish(session, "order.placed", 2, key="b")
            large = publish(session, "order.placed", b"x" * 1_100_000, key="b", max_size=2_000_000)
            publish(session, "order.placed", 3, key="b")
            publish(session, "order.placed", 4, key="c", headers={"CC": "illegal in AMQP"})
            publish(session, "order.placed", 5, key="a")
        app.run(until_idle=True)
    if seen is None:
        assert sorted(request.body for request in receiver.accepted) == [b"1", b"2", b"4", b"5"]
    else:
        assert seen == {"a": [1, 5], "b": [2], "c": [4]}
    [dead] = parked(engine, "dead")
    assert dead.id == large
    assert "too large" in dead.error
    assert ready(engine) == []


def test_an_unrouted_message_is_not_marked_sent(url, engine, url_of):
    app = Relay(url, broker=url_of("rabbitmq"))
    seen = listen(app)
    [unrouted] = send(engine, 1, topic="mail.sent", key="k")
    send(engine, 2, key="k")
    app.run(until_idle=True)
    assert seen == {"k": [2]}
    assert [(row.id, row.reason) for row in parked(engine)] == [(unrouted, "unrouted")]


@pytest.mark.parametrize("broker", CONSUMING)
def test_foreign_messages_are_handled_or_kept_as_dead_letters(url, engine, url_of, prefix, broker):
    plain = CLIENTS[broker](url_of(broker), prefix)
    app, totals = Relay(url, broker=plain.url, on_dead="continue"), []

    @app.handler("order.paid", group="billing")
    def add(session, message):
        totals.append(message.payload["total"])

    subscribe(plain.url, ["order.paid"])
    plain.write(b"{not json", {})
    plain.write(b"{}", {"ce-id": "1", "ce-type": "not a topic"})
    plain.write(b'{"total":5}', {})
    app.run(until_idle=True)
    assert totals == [5]
    assert sorted(bytes(row.body) for row in parked(engine, "dead")) == [b"{not json", b"{}"]

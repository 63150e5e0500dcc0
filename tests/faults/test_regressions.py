"""Faults that the harness, or reading for it, has found."""

import asyncio
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from outbox import Retry, tables
from relay import Relay
from relay.delivery.errors import Outage
from tests.consuming.test_ingest import ListBroker
from tests.support.relays import in_background, parked, ready, send
from tests.support.servers import wait_until

WORKER = """
import os, signal, sys
from relay import Relay

app = Relay(sys.argv[1], lease=1)

@app.handler("order.placed", group="orders")
async def handle(message):
    if message.payload == "guilty":
        os.kill(os.getpid(), signal.SIGKILL)

app.run(until_idle=True)
"""


def suspects(url, engine, *payloads):
    """Messages in a group's lane that were running at one crash."""
    app = Relay(url)
    app.handler("order.placed", group="orders")(lambda message: None)
    app.run(until_idle=True)
    send(engine, *payloads)
    with engine.begin() as connection:
        connection.execute(tables.messages.update().values(lane="orders", crashes=1))


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_message_that_finished_just_before_each_crash_is_not_blamed(url, engine):
    suspects(url, engine, "innocent", "guilty")
    endings = [subprocess.run([sys.executable, "-c", WORKER, url]).returncode for _ in range(3)]
    assert endings == [-signal.SIGKILL] * 2 + [0]
    assert [(row.body, row.reason) for row in parked(engine)] == [(b'"guilty"', "crashed")]


@pytest.mark.parametrize("kind", ["postgres"])
def test_outages_and_rebalancing_are_not_counted_as_crashes(url, engine):
    suspects(url, engine, "innocent")
    app, calls = Relay(url, retry=Retry(attempts=1)), []

    @app.handler("order.placed", group="orders")
    async def handle(message):
        calls.append(message.id)
        if len(calls) <= 4:
            app.worker.lanes["orders"].window.forget_queued()  # as a lost connection or a new peer does
            raise Outage

    with in_background(app):
        wait_until(lambda: not ready(engine))
    assert (len(calls), parked(engine)) == (5, [])


@pytest.mark.parametrize("kind", ["sqlite"])
def test_one_crash_does_not_make_a_batch_run_a_message_at_a_time(url, engine):
    suspects(url, engine, *range(200))
    app, sizes = Relay(url), []
    app.handler("order.placed", group="orders", batch=100)(lambda messages: sizes.append(len(messages)))
    app.run(until_idle=True)
    assert sizes == [100, 100]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_only_the_guilty_message_of_a_batch_is_blamed(url, engine):
    suspects(url, engine, 1, 2, "guilty", 3)
    script = WORKER.replace('group="orders"', 'group="orders", batch=10').replace(
        'message.payload == "guilty"', 'any(each.payload == "guilty" for each in message)'
    )
    endings = [subprocess.run([sys.executable, "-c", script, url]).returncode for _ in range(3)]
    assert endings == [-signal.SIGKILL] * 2 + [0]
    assert [(row.body, row.reason) for row in parked(engine)] == [(b'"guilty"', "crashed")]


class DeafBroker(ListBroker):
    """Loses one cancellation, as `asyncio.wait_for` inside a client library can."""

    def __init__(self):
        super().__init__()
        self.waiting = set()

    async def _miss_a_cancellation(self, where):
        if where not in self.waiting:
            self.waiting.add(where)
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(600)

    async def publish(self, messages):
        await self._miss_a_cancellation("publish")

    async def receive(self, limit, wait):
        await self._miss_a_cancellation("receive")
        return await super().receive(limit, wait)


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_relay_stops_though_a_client_swallows_its_cancellation(url, engine):
    app = Relay(url, broker=(broker := DeafBroker()), grace=0, send_timeout=600)
    app.handler("order.placed", group="orders")(lambda message: None)
    send(engine, 1)
    with in_background(app):  # which fails unless the relay ends
        wait_until(lambda: broker.waiting == {"publish", "receive"})


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_task_group_that_fails_in_a_handler_fails_only_its_message(url, engine):
    app = Relay(url, retry=Retry(attempts=1))

    async def fail():
        await asyncio.sleep(0.01)
        raise ValueError

    @app.handler("order.placed", group="orders")
    async def handle(message):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    send(engine, 1)
    app.run(until_idle=True)
    assert [row.reason for row in parked(engine)] == ["failed"]

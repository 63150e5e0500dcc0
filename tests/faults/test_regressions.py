"""Faults that the harness, or reading for it, has found."""

import signal
import subprocess
import sys

import pytest

from outbox import Retry, tables
from relay import Relay
from relay.delivery.errors import Outage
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

import signal
import subprocess
import sys

import pytest

from tests.support.relays import parked, send

WORKER = """
import os, signal, sys, time
import sqlalchemy as sa
from relay import Relay

app = Relay(sys.argv[1], lease=1)

@app.handler("order.placed", group="orders")
def handle(session, message):
    time.sleep(0.02)
    if message.payload == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.05)
    session.execute(sa.text("INSERT INTO orders (status) VALUES (:n)"), {"n": str(message.payload)})

app.run(until_idle=True)
"""


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_message_that_kills_the_process_dies_and_its_neighbours_do_not(url, engine, effects):
    send(engine, *range(12))
    endings = [subprocess.run([sys.executable, "-c", WORKER, url]).returncode for _ in range(5)]
    assert endings == [-signal.SIGKILL] * 4 + [0]
    assert sorted(effects()) == [n for n in range(12) if n != 5]
    assert [(row.body, row.reason) for row in parked(engine)] == [(b"5", "crashed")]

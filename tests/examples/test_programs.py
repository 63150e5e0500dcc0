"""The examples as people start them."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.support.servers import wait_until

ROOT = Path(__file__).parents[2]
OWN = ("BROKER", "ORDERS_DATABASE", "BILLING_DATABASE", "WAREHOUSE_DATABASE")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in OWN} | {
    "PYTHONPATH": str(ROOT)
}


def output_of(*arguments, cwd):
    done = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ("transfer", ["to-bob completed", "to-nobody compensated", "ann has 7500 and bob has 2500"]),
        (
            "travel",
            ["Lisbon completed", "Oslo compensated", "held: flight in Lisbon, room in Lisbon, car in Lisbon"],
        ),
    ],
    ids=["transfer", "travel"],
)
def test_a_script_tells_its_story(module, expected, tmp_path):
    assert output_of(f"examples.{module}", cwd=tmp_path) == expected


def test_fulfilment_serves_with_nothing_set_up(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "examples.fulfilment", "--port", str(port)]

    def placed():
        with suppress(httpx.ConnectError):
            return client.post("/orders", json={"id": "o1", "customer": "ann", "sku": "book"}).is_success

    with (
        subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as client,
    ):
        try:
            wait_until(placed, timeout=90)
            wait_until(lambda: client.get("/orders/o1").json()["status"] == "confirmed")
        finally:
            process.terminate()
    assert process.returncode in (0, -signal.SIGTERM)

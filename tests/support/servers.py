"""Where the test servers are. A missing one fails in CI and skips elsewhere."""

import os
import socket
import time
import uuid
from functools import cache
from urllib.parse import urlsplit

import pytest

DEFAULT_URLS = {
    "postgres": "postgresql://postgres@127.0.0.1:5432/postgres",
    "mysql": "mysql://root@127.0.0.1:3306/mysql",
    "redis": "redis://127.0.0.1:6379",
    "rabbitmq": "amqp://guest:guest@127.0.0.1:5672",
    "nats": "nats://127.0.0.1:4222",
}


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def server_url(name):
    """The URL of a running server, which SAGABOX_TEST_<NAME> overrides."""
    variable = f"SAGABOX_TEST_{name.upper()}"
    url = os.environ.get(variable, DEFAULT_URLS[name])
    address = urlsplit(url)
    if not _was_listening(address.hostname, address.port or urlsplit(DEFAULT_URLS[name]).port):
        missing(f"no {name} server: run `docker compose --profile {name} up -d`, or set {variable}")
    return url


def is_listening(host, port):
    try:
        socket.create_connection((host, port), timeout=2).close()
    except OSError:
        return False
    return True


_was_listening = cache(is_listening)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def unique_name():
    return f"sagabox_{uuid.uuid4().hex[:12]}"


def wait_until(condition, timeout=30):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} seconds"
        time.sleep(0.02)
    return value

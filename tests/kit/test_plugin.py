import os
import subprocess
import sys

USERS_TESTS = """
import sys

LOADED = {name.partition(".")[0] for name in sys.modules}

from outbox import publish
from relay import Relay

app = Relay("sqlite:///shop.db")


def test_the_plugin_is_light():
    assert not LOADED & {"sqlalchemy", "msgspec", "outbox", "saga"}


def test_that_fails(relay_harness):
    harness = relay_harness(app)
    with harness.session() as session:
        publish(session, "order.paid", {})
    harness.drain()
    assert harness.published("order.shipped")


def test_the_next_one_starts_afresh(relay_harness):
    assert relay_harness(app).published() == []
"""


def test_the_fixture_in_a_users_suite(tmp_path):
    (tmp_path / "test_shop.py").write_text(USERS_TESTS)
    output = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "relay.testing.plugin"],
        cwd=tmp_path,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    ).stdout

    assert "1 failed, 2 passed" in output
    assert "[] (published: 1 order.paid)" in output
    assert "order.paid is dead in outbox" in output.partition("relay harness")[2]

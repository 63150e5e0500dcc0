import logging
import sys

import pytest
from typer.testing import CliRunner

from relay.cli import cli
from tests.operations.conftest import ops, shop  # noqa: F401


@pytest.fixture
def kind():
    return "sqlite"


@pytest.fixture
def relay(tmp_path, monkeypatch):
    """Runs a command in this process, from an empty folder, and checks its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    root = logging.getLogger()
    monkeypatch.setattr(root, "handlers", root.handlers[:])
    for name in ("RELAY_DATABASE", "RELAY_SCHEMA", "RELAY_BROKER"):
        monkeypatch.delenv(name, raising=False)
    level = root.level

    def invoke(*arguments, code=0, **options):
        result = CliRunner().invoke(cli, [str(each) for each in arguments], catch_exceptions=False, **options)
        assert result.exit_code == code, result.output
        return result

    yield invoke
    root.setLevel(level)
    sys.modules.pop("worker", None)


@pytest.fixture
def worker(tmp_path, url):
    """`worker:app`, whose group prints what it gets."""
    (tmp_path / "worker.py").write_text(
        f"from relay import Relay\napp = Relay({url!r})\nnumber = 1\n"
        "app.handler('order.*', group='billing')(lambda message: print('got', message.payload))\n"
    )
    return "worker:app"


@pytest.fixture
def database(url, monkeypatch, relay):
    monkeypatch.setenv("RELAY_DATABASE", url)

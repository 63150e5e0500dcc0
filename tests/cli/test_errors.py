import sys

import pytest
import sqlalchemy as sa

from outbox import Message, Reject
from relay import Relay
from tests.support.relays import send
from tests.support.servers import free_port

COMMANDS = [
    "status", "migrate", "run", "dashboard", "search k", "pause outbox", "dead list", "dead show x",
    "dead redrive --all", "replay --group g", "subscribe --group g --topic t", "unsubscribe g -y",
    "sagas list",
]  # fmt: skip


def only_line(result):
    [line] = result.stderr.splitlines()
    assert line.startswith("Error: ") and "hunter2" not in line and not result.stdout
    return line


@pytest.mark.parametrize("command", COMMANDS)
def test_a_database_that_is_down(relay, command):
    for scheme in ("postgres", "mysql"):
        url = f"{scheme}://app:hunter2@127.0.0.1:{free_port()}/shop?password=hunter2"
        assert "server is running" in only_line(relay(*command.split(), "--database", url, code=3))


@pytest.mark.parametrize("command", [command for command in COMMANDS if command != "migrate"])
def test_missing_tables(relay, command, tmp_path):
    (tmp_path / "empty.db").touch()
    assert "relay migrate" in only_line(relay(*command.split(), "-d", "sqlite:///empty.db", code=3))


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_a_wrong_database_name_or_url_option(relay, empty_url):
    url = sa.make_url(empty_url)
    absent = url.set(database="sagabox_absent").render_as_string(hide_password=False)
    assert "sagabox_absent" in only_line(relay("status", "-d", absent, code=3))
    code = 2 if empty_url.startswith("mysql") else 3  # libpq reports it as a failure to connect
    assert "sslmod" in only_line(relay("status", "-d", f"{empty_url}?sslmod=x", code=code))


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ([], "RELAY_DATABASE"),
        (["-d", ""], "RELAY_DATABASE"),
        (["-d", "app:hunter2@localhost/shop"], "such as postgresql://"),
        (["app:hunter2@localhost/shop"], "module:app"),
        (["-d", "postgres://app:hunter2/shop"], "such as postgresql://"),
        (["-d", "postgres://app:hunter2@x@localhost/shop"], "%40"),
        (["-d", "oracle://app:hunter2@localhost/shop"], "not supported"),
        (["-d", "sqlite://app.db"], "three slashes"),
        (["-d", "sqlite:///a.db", "--broker", "carrier://app:hunter2@pigeon"], "redis://"),
        (["-d", "sqlite:///a.db", "--log-level", "loud"], "warning"),
        (["absent:app"], "no module 'absent'"),
        (["worker:ap"], "Use worker:app"),
        (["worker:number"], "int, not a Relay"),
        (["worker:app", "--broker", "redis://127.0.0.1"], "names its own broker"),
    ],
)
def test_bad_arguments(relay, worker, arguments, remedy):
    assert remedy in only_line(relay("run", *arguments, code=2))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            "\nimport absent_library",
            "(worker.py, line 2): ModuleNotFoundError: No module named 'absent_library'",
        ),
        ("def broken(:", "SyntaxError"),
        ("raise KeyError('postgres://app:hunter2@db')", "KeyError"),
        ("import relay\napp = relay.Relay('nonsense')", "line 2): The database must be"),
    ],
)
def test_an_application_that_does_not_import(relay, tmp_path, source, cause):
    (tmp_path / "worker.py").write_text(source)
    assert cause in only_line(relay("run", "worker:app", code=2))


def test_a_missing_extra(relay, url, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("relay.dashboard", "relay.brokers.redis"))]:
        monkeypatch.delitem(sys.modules, name)
    for name in [name for name in sys.modules if name.partition(".")[0] in ("psycopg", "redis", "starlette")]:
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("psycopg", "redis", "starlette"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delattr("relay.dashboard", raising=False)
    assert "sagabox[postgres]" in only_line(relay("status", "-d", "postgres://127.0.0.1/shop", code=2))
    assert "sagabox[redis]" in only_line(relay("run", "-d", url, "--broker", "redis://127.0.0.1", code=2))
    assert "sagabox[dashboard]" in only_line(relay("dashboard", "-d", url, code=2))
    assert "sagabox[dashboard]" in only_line(relay("demo", "--dashboard", code=2))


@pytest.mark.usefixtures("database")
def test_markup_and_terminal_escapes_show_as_text(relay, url, engine):
    nasty = "[/bold][link=x]:smile:\x1b]0;title\x07\x9b2J\r\u202e"
    app = Relay(url)

    @app.handler("order.*", group="billing")
    def fail(message: Message) -> None:
        raise Reject(nasty)

    send(engine, nasty.encode(), id=nasty, key=nasty, headers={"note": nasty})
    app.run(until_idle=True)
    for arguments, times, code in [
        (["dead", "list"], 3, 0),
        (["dead", "list", "--by-cause"], 1, 0),
        (["dead", "show", nasty], 5, 0),
        (["search", nasty], 5, 0),
        (["pause", nasty], 1, 1),
        (["dead", "show", nasty, "--json"], 6, 0),
        (["search", nasty, "--json"], 9, 0),
    ]:
        output = relay(*arguments, code=code).output
        assert output.count("[/bold][link=x]:smile:") == times, output
        assert output.isascii() and output.replace("\n", "").isprintable()

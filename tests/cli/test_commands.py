import json
import sqlite3
from pathlib import Path

import pytest
import typer
from rich.console import Console

from relay.cli import cli, output
from relay.operations import Operations, Unavailable
from tests.operations.support import lane, numbers
from tests.support.relays import send
from tests.support.servers import free_port


def data(result):
    return json.loads(result.stdout)


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "mysql"])
def test_migrate_and_status(relay, empty_url):
    assert "relay migrate" in relay("status", "--database", empty_url, code=3).stderr
    assert "Created" in relay("migrate", "--database", empty_url).stdout
    assert data(relay("migrate", empty_url, "--json")) == {"found": 1, "version": 1}
    status = data(relay("status", "--json", env={"RELAY_DATABASE": empty_url}))
    assert (status["pending"], status["held"], status["dead"]) == (0, 0, 0)


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_schema_by_option_environment_or_application(relay, empty_url, tmp_path):
    (tmp_path / "worker.py").write_text(f"import relay\napp = relay.Relay({empty_url!r}, schema='events')")
    relay("migrate", "worker:app")
    relay("run", "-d", empty_url, "--schema", "events", "--until-idle")
    relay("status", "-d", empty_url, env={"RELAY_SCHEMA": "events"})
    relay("status", "-d", empty_url, code=3)


def test_the_printed_sql_makes_tables_that_work(relay, tmp_path):
    sql = relay("migrate", "--sql", "--database", "sqlite:///by-hand.db").stdout
    assert not (tmp_path / "by-hand.db").exists()
    connection = sqlite3.connect("by-hand.db")
    connection.executescript(sql)
    connection.close()
    relay("status", "--database", "sqlite:///by-hand.db")
    assert (
        "CREATE TABLE events.sagabox_messages"
        in relay("migrate", "--sql", "-d", "postgres://", "--schema", "events").stdout
    )


@pytest.mark.parametrize("name", ["worker:app", "worker", "worker.py:app"])
def test_run_finds_the_application_in_the_current_folder(relay, worker, engine, name):
    send(engine, "secret payload")
    result = relay("run", name, "--until-idle", "--log-json")
    assert result.stdout == "got secret payload\n"
    assert any("serves" in json.loads(line)["message"] for line in result.stderr.splitlines())
    assert "secret" not in result.stderr


def test_a_stray_relay_is_refused_unless_it_reroutes(relay, worker, url):
    relay("run", worker, "--until-idle")
    stray = ["run", "-d", url, "--until-idle", "--broker", f"redis://127.0.0.1:{free_port()}"]
    assert "--reroute" in relay(*stray, code=2).stderr
    relay(*stray, "--reroute")
    assert data(relay("status", "-d", url, "--json"))["destination"] == "redis"


@pytest.mark.usefixtures("database")
class TestWithADatabase:
    def test_status(self, relay, shop):
        relay("status", "--check")
        shop.kill(1, 2, key="k")
        lines = relay("status", "--check", code=1).stdout.splitlines()
        assert lines[0].startswith("0 pending, 1 held, 1 dead")
        assert lines[4].split()[:6] == ["billing", "0", "0", "0", "1", "1"] and "no relay" in lines[4]

    def test_watch_outlives_an_outage(self, relay, engine, monkeypatch):
        turns = iter([lambda: send(engine, 1), down, lambda: None])
        status = Operations.status

        def next_turn(ops, **options):
            next(turns, interrupt)()
            return status(ops, **options)

        monkeypatch.setattr(Operations, "status", next_turn)
        lines = [
            json.loads(line)
            for line in relay("status", "--watch", "--every", "1ms", "--json").stdout.splitlines()
        ]
        assert [line.get("pending", line.get("error")) for line in lines] == [1, "down", 1]

    def test_dead_list_pages(self, relay, shop):
        assert "no dead letters" in relay("dead", "list").stdout
        ids = shop.kill(1, 2, 3)
        first = relay("dead", "list", "--limit", 2, "--json")
        rest = relay("dead", "list", "--json", *first.stderr.split()[-2:])
        assert [letter["id"] for letter in data(first) + data(rest)] == ids[::-1]
        assert len(data(relay("dead", "list", "--all", "-n", 1, "--json"))) == 3
        assert data(relay("dead", "list", "--by-cause", "--json"))[0]["total"] == 3
        assert data(relay("dead", "list", "--topic", "mail.#", "--json")) == []

    def test_show_and_redrive_by_an_id_with_a_colon(self, relay, shop, ops, worker):
        shop.kill("poison", id="order:first")
        shop.kill("poison", id="order:second")
        assert '"poison"' in relay("dead", "show", "order:first").stdout
        assert (
            data(relay("dead", "show", worker, "order:first", "--json"))["content"]["payload"] == '"poison"'
        )
        assert "Nothing was changed" in relay("dead", "redrive", "order:first", "typo", code=1).stderr
        assert data(relay("dead", "redrive", "order:first", "--json")) == {"redriven": 1}
        assert data(relay("dead", "discard", worker, "order:second", "--json")) == {"discarded": 1}
        assert numbers(ops) == (1, 0, 0)
        relay("dead", "show", "order:first", code=1)

    def test_a_bulk_discard_shows_the_count_and_asks(self, relay, shop, ops):
        shop.kill(1, 2, 3)
        assert "--all" in relay("dead", "discard", "--yes", code=2).stderr
        assert "Discard 3 dead letters?" in relay("dead", "discard", "--all", input="n\n", code=1).stderr
        assert "--yes" in relay("dead", "discard", "--group", "billing", code=2).stderr
        assert "No dead letter fits" in relay("dead", "discard", "--group", "", "--yes").stdout
        assert numbers(ops) == (0, 0, 3)
        assert "Discarded 3" in relay("dead", "discard", "--all", input="y\n").stdout

    def test_what_dies_while_the_question_is_open_is_not_discarded(self, relay, shop, ops, monkeypatch):
        shop.kill(1, 2)
        monkeypatch.setattr("typer.confirm", lambda *_, **__: bool(shop.kill(3)))
        assert data(relay("dead", "discard", "--all", "--json")) == {"discarded": 2}
        assert data(relay("dead", "redrive", "--all", "--json")) == {"redriven": 1}

    def test_a_narrow_terminal_keeps_ids_whole(self, relay, shop, monkeypatch):
        monkeypatch.setattr(output, "console", lambda stderr=False: Console(width=60, stderr=stderr))
        [poison] = shop.kill(1, key="k")
        assert relay("dead", "list").stdout.splitlines() == [
            poison,
            "  group billing, topic order.placed, key k, holds 0",
            "  rejected: card declined for order.placed",
        ]
        assert relay("search", "k").stdout.splitlines().count(poison) == 2

    def test_search(self, relay, shop):
        ids = shop.send(1, 2, 3, key="user:7")
        first = relay("search", "user:7", "-n", 2, "--json")
        rest = relay("search", "--key", "user:7", "--json", *first.stderr.split()[-2:])
        assert [found["id"] for found in data(first) + data(rest)] == ids[::-1]
        assert "ready" in relay("search", ids[0]).stdout
        relay("search", "absent", code=1)

    def test_pause_and_resume(self, relay, ops, worker):
        assert data(relay("subscribe", worker, "--json")) == {"billing": ["order.*"]}
        relay("pause", "billing")
        assert lane(ops).paused
        assert data(relay("resume", worker, "billing", "--json"))["changed"] and not lane(ops).paused
        assert "no lane 'saga:typo'" in relay("pause", "saga:typo", code=1).stderr

    def test_replay_asks_before_effects_happen_again(self, relay, shop, ops):
        shop.send(1, 2)
        shop.drain()
        assert "skipped 2" in relay("replay", "--group", "billing", "--since", "1h").stdout
        assert "Replay 2 messages" in relay("replay", "--group", "billing", "--again", code=2).stderr
        assert "has 2" in relay("replay", "--group", "billing", "--again", "--dry-run").stdout
        assert numbers(ops) == (0, 0, 0)
        assert data(relay("replay", "--group", "billing", "--again", "--yes", "--json"))["replayed"] == 2

    def test_unsubscribe_says_what_becomes_of_the_lane(self, relay, shop, ops):
        shop.kill(1, 2)
        assert (
            "2 messages in its lane will stay" in relay("unsubscribe", "billing", input="n\n", code=1).stderr
        )
        assert lane(ops).patterns
        assert "keeps 2 messages" in relay("unsubscribe", "--group", "billing", "--yes").stdout
        assert "--discarded" in relay("unsubscribe", "billing", "--discard", "--yes").stdout
        assert "order.#" in relay("subscribe", "--group", "billing", "--topic", "order.#").stdout

    def test_the_doctors_exit_code(self, relay, shop):
        assert "0 problems, 1 warning" in relay("doctor").stdout
        relay("doctor", "--strict", code=1)
        shop.drain()
        assert "relay unsubscribe --group billing" in relay("doctor", code=1).stdout
        assert {"check", "level", "text", "remedy"} == data(relay("doctor", "--json", code=1))[0].keys()


def down():
    raise Unavailable("down")


def interrupt():
    raise KeyboardInterrupt


def test_the_manual_names_every_command():
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    commands = typer.main.get_command(cli).commands
    for name in [*commands.keys() - {"dead"}, *(f"dead {name}" for name in commands["dead"].commands)]:
        assert f"`relay {name}`" in manual

"""Operating sagas from the database alone, in Python and on the command line."""

import asyncio
import json
import sys
import time

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine
from typer.testing import CliRunner

import outbox
from outbox import Reject
from relay import Relay
from relay.cli import cli
from saga import Call, Saga, Step, WaitFor, operations
from saga.tables import instances
from tests.sagas.conftest import one_database, raises, running, writes
from tests.support.databases import with_driver
from tests.support.servers import wait_until

CHECKOUT = Saga(
    "checkout",
    steps=[
        Step(writes("reserve"), undo=writes("release")),
        WaitFor("approved", when=lambda ctx: ctx.data.get("large")),
        Call(raises(OSError("bank \x1b[31m[bold]down"), "capture"), pivot=True),
        Step(lambda ctx: ctx.results["capture"], name="receipt"),
    ],
)


@pytest.fixture
def sagas(world):
    def run(*words, code=0):
        result = CliRunner().invoke(cli, ["sagas", *words, "--database", world.url])
        assert result.exit_code == code, (result.output, result.exception)
        return json.loads(result.stdout) if "--json" in words else result.output

    return run


def test_show_explains_a_stuck_saga_and_skip_moves_it_on(world, sagas):
    world.finish(CHECKOUT, {"card": "4242"}, id="order 42")
    screen = sagas("show", "order 42")
    assert screen.startswith(
        "checkout order 42 (version 1) is stuck\ncapture: outcome unknown: OSError: bank"
    )
    assert "[bold]down" in screen and "\x1b" not in screen and "4242" not in screen
    assert "relay sagas retry" in screen and len(screen.splitlines()) <= 24
    assert [(found["id"], found["status"]) for found in sagas("list", "--status", "Stuck", "--json")] == [
        ("order 42", "stuck")
    ]
    assert "order 42" in sagas("list", "checkout")
    assert '[["capture<br>pivot<br>stuck"]]:::stuck' in sagas("diagram", "checkout", "order 42")
    assert sagas("diagram", "checkout") == CHECKOUT.diagram()
    assert "Use retry or skip" in sagas("cancel", "order 42", code=2)

    sagas("skip", "checkout", "order 42", "--result", '{"id": 7}', "--by", "ann")
    world.relay(CHECKOUT).run(until_idle=True)
    found = sagas("show", "checkout", "order 42", "--json")
    assert (found["status"], found["results"]["receipt"]) == ("completed", {"id": 7})
    assert [entry["detail"] for entry in found["history"] if entry["event"] == "operator skip"] == ["by ann"]


@one_database
def test_retry_cancel_and_a_pivot_that_did_not_happen(world, sagas):
    app = world.relay(CHECKOUT)
    world.finish(CHECKOUT)
    world.start(CHECKOUT, {"large": True}, id="2")
    assert "is queued" in sagas("show", "2", code=1)
    assert sagas("retry", "1", "--json") == {"queued": "retry", "steps": ["capture"]}
    with running(app):
        world.until(CHECKOUT, "operator retry")
        world.until(CHECKOUT, "stuck")
        world.until(CHECKOUT, "waiting", id="2")
        assert "no step is stuck" in sagas("skip", "2", code=2)
        sagas("skip", "1", "--rejected")
        sagas("cancel", "2", "--by", "bob")
        world.until(CHECKOUT, "compensated")
        assert world.until(CHECKOUT, "compensated", id="2").error == "cancelled by bob"
    assert world.effects("1") == world.effects("2") == ["reserve", "release"]


@one_database
def test_mistakes_name_the_remedy(world, sagas):
    assert "no relay has run one" in sagas("list", "checkout", code=1)
    world.relay(CHECKOUT).run(until_idle=True)
    assert "It has: checkout" in sagas("show", "chekout", "1", code=1)
    assert "No instance" in sagas("show", "1", code=1)
    assert "Use one of: running" in sagas("list", "--status", "broken", code=2)
    assert "must be JSON" in sagas("skip", "1", "--result", "{", code=2)
    assert "has no version 3" in sagas("diagram", "checkout", "--version", "3", code=1)
    assert "Name one instance" in sagas("show", code=2)


@one_database
def test_check_fails_a_deploy_that_would_strand_instances(world, monkeypatch):
    second = Saga("checkout", version=2, steps=[WaitFor("approved")])

    def check(*definitions):
        monkeypatch.setattr(sys.modules[__name__], "app", world.relay(*definitions), raising=False)
        result = CliRunner().invoke(cli, ["sagas", "check", f"{__name__}:app"])
        return result.exit_code, result.output

    world.start(CHECKOUT, {"large": True})
    assert check(second) == (1, "checkout: 1 queued for version 1, which the code lacks. Keep it.\n")
    world.relay(CHECKOUT).run(until_idle=True)
    assert check(second)[1].startswith("checkout: 1 live instance of version 1, which the code lacks")
    assert (check()[0], check(CHECKOUT, second)[0]) == (1, 0)


def test_pages_neither_skip_nor_repeat_even_when_times_tie(world):
    both = [Saga(name, steps=[WaitFor("go", when=lambda ctx: int(ctx.id) % 2)]) for name in "ab"]
    for saga in both:
        for id in range(5):
            world.start(saga, id=id)
    world.relay(*both).run(until_idle=True)
    world.do(lambda db: db.execute(instances.update().where(instances.c.id != "3").values(created_at=1.1)))
    seen, after = [], None
    while page := world.do(operations.find, limit=3, after=after):
        seen, after = seen + [found.saga + found.id for found in page], page[-1].cursor
    assert (sorted(seen[:2]), seen[2:]) == (["a3", "b3"], ["b4", "b2", "b1", "b0", "a4", "a2", "a1", "a0"])
    assert world.do(operations.counts)["a"].items() >= {"running": 2, "completed": 3, "stuck": 0}.items()


def test_a_horizon_forgets_only_what_has_ended_and_old_timers_spare_a_reused_id(world):
    saga = Saga("s", deadline="1d", steps=[WaitFor("go", when=lambda ctx: ctx.data)])
    world.start(saga, {}, id="ended")
    world.start(saga, {"wait": True}, id="live")
    with running(world.relay(saga, keep_sagas=0.01, keep_history=1)):
        wait_until(lambda: saga.get(world.engine, "ended") is None)
    assert saga.get(world.engine, "live").status == "running"
    again = Saga("s", steps=[WaitFor("go", when=lambda ctx: ctx.data)])
    world.start(again, {"wait": True}, id="ended")
    world.relay(again).run(until_idle=True)
    world.fire_timers()
    world.relay(again).run(until_idle=True)
    assert [again.get(world.engine, id).status for id in ("ended", "live")] == ["running", "compensated"]


@one_database
@pytest.mark.parametrize("own_engine", [False, True])
def test_the_tables_may_be_in_another_schema(empty_url, own_engine):
    outbox.migrate(empty_url, schema="Other one")
    engine = sa.create_engine(
        sa.make_url(empty_url).set(drivername="postgresql+psycopg"), poolclass=sa.NullPool
    )
    engine = engine.execution_options(sagabox_schema="Other one")
    saga = Saga(
        "s", steps=[Step(lambda ctx: 1, name="a"), Step(lambda ctx: 2, name="b"), Call(raises(Reject("no")))]
    )
    with engine.begin() as connection:
        saga.start(connection, {}, id="1")
    Relay(engine if own_engine else empty_url, schema="Other one", sagas=[saga]).run(until_idle=True)
    assert saga.get(engine, "1").status == "compensated"


@one_database
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_relay_in_the_same_process_ends_a_wait_without_a_poll(world, monkeypatch, asynchronous):
    monkeypatch.setattr(Saga, "_pauses", lambda *_: [0, 600])
    saga = Saga("s", steps=[Step(lambda ctx: time.sleep(0.2), name="slow")])

    async def wait():
        engine = create_async_engine(with_driver(world.url), poolclass=sa.NullPool)
        return await saga.wait_async(engine, "1")

    world.start(saga)
    with running(world.relay(saga)):
        assert (asyncio.run(wait()) if asynchronous else saga.wait(world.engine, "1")).ended

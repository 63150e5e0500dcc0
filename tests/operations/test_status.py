import os

import pytest
import sqlalchemy as sa

from outbox import Broker, ConfigurationError, SchemaError, migrate, publish, tables
from outbox.message import Message
from outbox.store import appending, census
from outbox.store.rows import row_of
from relay import Relay
from relay.operations import NotFound, Operations, Unavailable
from tests.operations.support import Shop, everything, lane, numbers, on_sqlite
from tests.support.databases import with_driver
from tests.support.relays import in_background, send
from tests.support.servers import free_port, unique_name, wait_until


def put_in_lane(engine, *keys):
    with engine.begin() as connection:
        rows = [row_of("billing", Message(unique_name(), "order.paid", key, b"1")) for key in keys]
        appending.append(connection, rows)


def test_every_message_counts_once_in_its_state(shop, ops):
    shop.flaky.add("flaky")
    shop.send("fine", "flaky")
    shop.send("later", delay="1h")
    shop.kill("poison", "behind", "behind too", key="k")
    shop.send("new")

    status = ops.status()
    outbox, billing = status.lanes
    assert (status.pending, status.held, status.dead, status.delayed, status.exact) == (2, 2, 1, 1, True)
    assert (outbox.name, outbox.ready, outbox.delayed) == ("outbox", 1, 1)
    assert (billing.ready, billing.retrying, billing.held, billing.dead) == (0, 1, 2, 1)
    assert billing.patterns == ["order.*"]
    assert 0 <= outbox.oldest_age < billing.oldest_age == status.oldest_age < 120
    assert (billing.rate * 60, billing.failure_rate * 60) == pytest.approx((1, 2))
    assert (status.destination, status.relays, billing.served) == ("database", [], False)

    chart = ops.throughput(window="1h", step="10m")
    assert [(s.lane, s.delivered, s.failed[-1]) for s in chart.lanes] == [
        ("billing", [0, 0, 0, 0, 0, 1], 2),
        ("outbox", [0, 0, 0, 0, 0, 5], 0),
    ]


def test_a_message_is_held_before_any_relay_has_moved_it(shop, ops, engine, monkeypatch):
    shop.kill("poison", key="k")
    put_in_lane(engine, "k", "K", None, "k")
    assert numbers(ops) == (2, 2, 1)
    assert ops.dead_letters().letters[0].holds_back == 2
    assert len(everything(ops, state="held")) == len(everything(ops, state="ready")) == 2

    monkeypatch.setattr(census, "HEAD", 3)
    assert (numbers(ops), ops.status().exact) == ((3, 1, 1), False)
    assert (numbers(ops, exact=True), ops.status(exact=True).exact) == ((2, 2, 1), True)


def test_a_message_that_moves_during_the_count_is_not_missed(ops, engine, monkeypatch):
    put_in_lane(engine, "k")
    count_parked = census.count_parked

    def and_then_a_relay_parks_it(connection):
        rows = count_parked(connection)
        with engine.begin() as other:
            other.execute(sa.delete(tables.messages))
        return rows

    monkeypatch.setattr(census, "count_parked", and_then_a_relay_parks_it)
    assert numbers(ops) == (1, 0, 0)


@on_sqlite
def test_a_delayed_message_is_pending_once_due(ops, engine):
    send(engine, 1, delay=0.01)
    assert wait_until(lambda: ops.status().pending) == 1
    assert ops.status().delayed == 0


def test_a_paused_lane_keeps_its_messages_while_others_flow(shop, ops):
    shop.drain()
    assert (ops.pause("billing"), ops.pause("billing")) == (True, False)
    with in_background(shop.app):
        shop.send(1, 2)
        wait_until(lambda: lane(ops).ready == 2 and ops.status().relays[0].leases.get("billing") == 64)
        assert (shop.handled, lane(ops).paused, lane(ops).served) == ([], True, True)
        assert ops.status().relays[0].pid == os.getpid()
        assert ops.resume("billing")
        wait_until(lambda: shop.handled == [1, 2])
    with pytest.raises(NotFound, match="The lanes are: billing, outbox"):
        ops.pause("Billing")


@on_sqlite
def test_an_open_breaker_shows_with_its_error(url, ops, engine):
    class Down(Broker):
        async def publish(self, messages):
            raise ConnectionError("no route to amqp://app:hunter2@broker")

    send(engine, 1)
    with in_background(Relay(url, broker=Down())):
        trouble = wait_until(lambda: lane(ops, "outbox").trouble)
        assert lane(ops, "outbox").needs_attention
        assert any("cut off" in finding.text for finding in ops.doctor())
    assert trouble == "ConnectionError: no route to amqp://app:***@broker"


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_every_operation_finds_the_tables_in_their_schema(empty_url, kind):
    schema = unique_name()
    engine = sa.create_engine(with_driver(empty_url), execution_options={"sagabox_schema": schema})
    migrate(empty_url, schema=schema)
    try:
        with Operations(empty_url, schema=schema) as ops:
            shop = Shop(empty_url, engine, schema=schema)
            shop.kill(1, 2, key="k")
            assert numbers(ops) == (0, 1, 1)
            assert ops.dead_causes()[0].total == ops.dead_letters().total == ops.redrive(topic="#") == 1
            assert len(everything(ops, "k")) == 4
            assert ops.throughput().lanes and ops.pause("billing")
            assert ops.replay(group="billing", again=True).replayed == 2
            assert {"schema", "permissions"} <= {each.check for each in ops.doctor() if each.level == "ok"}
            assert ops.unsubscribe("billing", discard=True).discarded == 4
        with Operations(empty_url) as ops, pytest.raises(SchemaError, match="relay migrate"):
            ops.status()
    finally:
        if kind == "mysql":
            with engine.begin() as connection:
                connection.exec_driver_sql(f"DROP SCHEMA {schema}")
        engine.dispose()


def test_it_is_made_from_an_engine_database_or_relay(url, engine):
    with engine.begin() as connection:
        publish(connection, "order.paid", 1)
    app = Relay(url)
    for source in (engine, app, app.database):
        with Operations(source) as ops:
            assert numbers(ops) == (1, 0, 0)
    app.database.close()


@on_sqlite
def test_bad_input_is_explained(ops, tmp_path):
    with pytest.raises(ConfigurationError, match="Raise step"):
        ops.throughput(window="1d", step=1)
    with pytest.raises(ConfigurationError, match="needs a URL"):
        Operations(None)
    with pytest.raises(SchemaError, match="no SQLite database"):
        Operations(f"sqlite:///{tmp_path}/typo.db").status()
    assert not (tmp_path / "typo.db").exists()
    with pytest.raises(Unavailable, match="server is running") as raised:
        Operations(f"postgresql://app:hunter2@127.0.0.1:{free_port()}/shop").status()
    assert "hunter2" not in str(raised.value)

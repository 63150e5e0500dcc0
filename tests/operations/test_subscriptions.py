import pytest
import redis

from outbox import ConfigurationError, UsageError
from relay import Relay
from relay.operations import NotFound, Operations, subscriptions
from tests.operations.support import Shop, lane, numbers, on_sqlite
from tests.support.own_servers import own_server
from tests.support.relays import in_background
from tests.support.servers import wait_until


def test_a_group_that_subscribes_before_its_deploy_misses_nothing(shop, url):
    assert Operations(shop.app).subscribe() == {"billing": ["order.*"]}
    shop.send(1)
    Relay(url).run(until_idle=True)
    shop.drain()
    assert shop.handled == [1]


def test_unsubscribing_keeps_the_lane_until_it_is_discarded_on_purpose(shop, ops, url, monkeypatch):
    monkeypatch.setattr(subscriptions, "_SWEEP_BATCH", 2)
    shop.kill(1, 2, 3, key="k")
    ops.redrive(all=True)
    shop.drain()  # the head is parked again, after its followers
    shop.send(4, 5, key="k")
    Relay(url).run(until_idle=True)

    assert ops.unsubscribe("billing", dry_run=True).removed == lane(ops).patterns == ["order.*"]
    left = ops.unsubscribe("billing")
    assert (left.waiting, left.discarded, lane(ops).patterns, numbers(ops)) == (5, 0, [], (0, 4, 1))
    emptied = ops.unsubscribe("billing", discard=True)
    assert (emptied.waiting, emptied.discarded) == (0, 5)
    assert [each.name for each in ops.status().lanes] == ["outbox"]

    ops.subscribe("billing", "order.*")
    assert ops.replay(group="billing", discarded=True).replayed == 5
    shop.bad.clear()
    shop.drain()
    assert shop.handled == [1, 2, 3, 4, 5]


@on_sqlite
def test_a_discard_stops_if_the_group_comes_back(shop, ops, url, monkeypatch):
    monkeypatch.setattr(subscriptions, "_SWEEP_BATCH", 1)
    shop.kill(1, 2, 3)
    with pytest.raises(UsageError, match="again"):
        ops.unsubscribe("billing", discard=True, progress=lambda *_: ops.subscribe("billing", "order.*"))
    assert numbers(ops) == (0, 0, 2)


@on_sqlite
def test_only_a_pattern_that_no_live_relay_handles_can_go(shop, ops):
    ops.subscribe("billing", ["mail.*"])
    with in_background(shop.app):
        wait_until(lambda: lane(ops).served)
        for topics in ((), "order.*"):
            with pytest.raises(UsageError, match="still handles"):
                ops.unsubscribe("billing", topics)
        with pytest.raises(UsageError, match="altogether"):
            ops.unsubscribe("billing", "mail.*", discard=True)
        assert ops.unsubscribe("billing", "mail.*").kept == lane(ops).patterns == ["order.*"]
    with pytest.raises(NotFound, match=r"patterns are: order\.\*"):
        ops.unsubscribe("billing", "order.paid")
    with pytest.raises(NotFound, match="groups are: billing"):
        ops.unsubscribe("biling")
    with pytest.raises(UsageError, match="module:app"):
        ops.subscribe()


@on_sqlite
def test_the_broker_follows_and_cannot_be_forgotten(url, engine, ops, tmp_path):
    with own_server("redis", tmp_path) as server, redis.Redis.from_url(server.url) as client:
        shop = Shop(url, engine, broker=server.url)
        with_app = Operations(shop.app)
        with_app.subscribe()
        assert [group["name"] for group in client.xinfo_groups("outbox.order")] == [b"billing"]
        shop.send(1)
        shop.drain()
        client.flushall()
        with_app.subscribe()
        assert ops.replay(broker=server.url).replayed == client.xlen("outbox.order") == 1
        shop.drain()
        assert shop.handled == [1]

        with pytest.raises(ConfigurationError, match="--broker"):
            ops.unsubscribe("billing")
        assert with_app.unsubscribe("billing").brokers == ["redis"]
        assert client.xinfo_groups("outbox.order") == []
        shop.app.database.close()

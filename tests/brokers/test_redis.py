import asyncio
import time

import msgspec
import pytest
import redis

from outbox.outcomes import RetryLater
from relay.brokers import from_url
from relay.brokers.conformance import ids, message, opened
from tests.brokers.support import call, peek, publish_all, read_all, subscribe
from tests.support.own_servers import own_server
from tests.support.servers import server_url


@pytest.fixture
def url(url_of):
    return url_of("redis")


@pytest.fixture
def client():
    with redis.Redis.from_url(server_url("redis")) as client:
        yield client


def add_aged(client, stream, days, count=300):
    start = int((time.time() - days * 86400) * 1000)
    return [client.xadd(stream, {"data": "{}"}, id=f"{start + n}-0") for n in range(count)]


def test_a_broken_stream_stops_only_its_keys(url, client, prefix):
    client.set(f"{prefix}.mail", "not a stream")
    batch = [message(key="a"), message("mail.sent", "a"), message(key="a"), message(key="b"), message()]
    failures = call(url, "publish", batch)
    assert set(failures) == {batch[1].id, batch[2].id}
    assert isinstance(failures[batch[1].id], RetryLater)
    assert "WRONGTYPE" in str(failures[batch[1].id])
    assert ids(peek(url, 3)) == [batch[0].id, batch[3].id, batch[4].id]


def test_trimming_spares_what_any_group_has_not_acknowledged(url, client, prefix):
    stream = f"{prefix}.order"
    old = add_aged(client, stream, days=30)
    subscribe(url, group="audit")
    client.xreadgroup("audit", "relay", {stream: ">"})
    client.xack(stream, "audit", *old[:150])
    sent = [message()]
    publish_all(url, sent)
    read_all(url, sent)
    left = [entry for entry, _ in client.xrange(stream)]
    assert old[0] not in left
    assert set(old[150:]) <= set(left)


def test_trimming_spares_a_stream_that_a_wildcard_group_has_not_found(url, client, prefix):
    subscribe(url, ["#"])
    add_aged(client, f"{prefix}.order", days=30)
    publish_all(url, [message()])
    assert client.xlen(f"{prefix}.order") == 301


def test_a_stream_without_groups_keeps_a_week(url, client, prefix):
    add_aged(client, f"{prefix}.order", days=8)
    recent = add_aged(client, f"{prefix}.order", days=6)
    publish_all(url, [message()])
    left = [entry for entry, _ in client.xrange(f"{prefix}.order")]
    assert set(recent) <= set(left)
    assert len(left) < 450


def test_foreign_entries_of_any_shape_keep_their_bytes(url, client, prefix):
    shapes = [[b"total", b"5"], [b"blob", b"\xff"], [b"data", b"1", b"data", b"2"]]
    for fields in shapes:
        client.execute_command("XADD", f"{prefix}.order", "*", *fields)
    plain, *odd = peek(url, 3, ["#"])
    assert plain.payload == {"total": "5"}
    assert [msgspec.msgpack.decode(each.payload) for each in odd] == shapes[1:]


def test_an_entry_deleted_while_pending_is_reported_and_passed(url, client, prefix, caplog):
    sent = [message(), message()]
    publish_all(url, sent)
    peek(url, 2)
    client.xdel(f"{prefix}.order", client.xrange(f"{prefix}.order")[0][0])
    assert ids(read_all(url, sent[1:])) == [sent[1].id]
    assert "was deleted" in caplog.text


def test_entries_that_another_program_holds_do_not_stall_the_group(url, client, prefix):
    subscribe(url)
    publish_all(url, [message()])
    client.xreadgroup("billing", "theirs", {f"{prefix}.order": ">"})

    async def receive():
        async with opened(from_url(url)) as broker, broker.consume("billing", ["order.#"]) as consumer:
            return await consumer.receive(10, 0)

    assert asyncio.run(receive()) == []


def test_unsubscribing_removes_the_group(url, client, prefix):
    subscribe(url)
    call(url, "unsubscribe", "billing", ["order.#"], [])
    assert client.xinfo_groups(f"{prefix}.order") == []


def test_risky_settings_are_diagnosed_and_a_full_server_is_an_outage(tmp_path):
    with own_server("redis", tmp_path) as server, redis.Redis.from_url(server.url) as client:
        assert call(server.url, "diagnose") == []
        client.config_set("appendfsync", "everysec", "maxmemory-policy", "allkeys-lru")
        fsync, eviction = call(server.url, "diagnose")
        assert "appendfsync always" in fsync
        assert "noeviction" in eviction
        client.config_set("appendonly", "no", "maxmemory-policy", "noeviction", "maxmemory", 1)
        assert "appendonly yes" in call(server.url, "diagnose")[0]
        with pytest.raises(redis.ResponseError, match="maxmemory"):
            call(server.url, "publish", [message(key="k"), message(key="k")])

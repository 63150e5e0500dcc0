from datetime import UTC, datetime, timedelta

import pytest

from outbox import ConfigurationError, Message, Reject, UsageError
from outbox.store import history, retained
from relay import Relay
from relay.operations import NotFound, Operations, Unavailable
from tests.operations.support import on_sqlite
from tests.support.relays import Recorder, send, send_keyed


def remember(engine, *messages):
    with engine.begin() as connection:
        for message in messages:
            history.record(connection, "outbox", "sent", [message])


def test_a_new_group_gets_the_past_in_order_and_once(shop, ops, monkeypatch):
    monkeypatch.setattr(retained, "_STRETCH", 1)
    for payloads in ([1, 2], [3], [4, 5]):
        shop.send(*payloads, key="k")
        shop.drain()
    shop.send("not wanted", topic="order.paid")
    shop.drain()
    audited = []
    shop.app.handler("order.placed", group="audit")(lambda message: audited.append(message.payload))
    Operations(shop.app).subscribe()

    assert (ops.replay(group="audit", dry_run=True).matched, ops.status().pending) == (5, 0)
    first, second = ops.replay(group="audit"), ops.replay(group="audit")
    assert (first.replayed, first.skipped, second.replayed, second.skipped) == (5, 0, 0, 5)
    shop.drain()
    assert (audited, len(shop.handled)) == ([1, 2, 3, 4, 5], 6)


def test_again_handles_each_message_once_more_even_if_it_was_sent_twice(shop, ops):
    shop.send("twice", "twice", id="same")
    shop.send("other", key="k")
    shop.drain()
    assert ops.replay(group="billing").replayed == 0
    assert ops.replay(group="billing", id="same", again=True).replayed == 1
    assert ops.replay(group="billing", key="k", topic="order.#", again=True).replayed == 1
    shop.drain()
    assert shop.handled == ["twice", "other"] * 2


@on_sqlite
def test_times_as_people_write_them(ops, engine):
    now = datetime.now(UTC)
    remember(
        engine, *(Message(f"m{h}", "order.paid", timestamp=now.timestamp() - h * 3600) for h in (5, 3, 1))
    )
    then = now - timedelta(hours=4)

    def count(**times):
        return ops.replay(broker=Recorder(), dry_run=True, **times).matched

    for since in (
        "4h",
        "4 hours ago",
        14400,
        then,
        then.isoformat(),
        f"{then:%Y-%m-%d %H:%M} utc",
        f"{then:%Y-%m-%dT%H:%M}z",
    ):
        assert (count(since=since), count(until=since), count(since=since, until="2h")) == (2, 1, 1), since
    for times, remedy in [
        ({"since": "2031-05-17 14:30"}, "no time zone"),
        ({"since": "2031-13-01"}, "such as"),
        ({"until": "yesterday"}, "such as"),
        ({"since": "1h", "until": "2h"}, "Swap"),
    ]:
        with pytest.raises(ConfigurationError, match=remedy):
            count(**times)


@on_sqlite
def test_a_broker_gets_each_key_in_order_and_a_refusal_stops_the_key(url, ops, engine):
    send_keyed(engine, [(key, n) for n in range(3) for key in ("a", "b", None)])
    Relay(url, broker=Recorder()).run(until_idle=True)
    remember(engine, Message("old", "order.paid", "a", b"9", timestamp=1, lifetime=1))

    broker = Recorder()
    result = ops.replay(broker=broker)
    assert (result.replayed, result.skipped) == (9, 1)
    assert broker.payloads("a") == broker.payloads("b") == [0, 1, 2]
    for batch in broker.batches:
        keys = [message.key for message in batch if message.key]
        assert len(set(keys)) == len(keys)

    picky = Recorder(
        lambda message: Reject("too large") if (message.key, message.payload) == ("a", 1) else None
    )
    with pytest.raises(Unavailable, match="too large"):
        ops.replay(broker=picky)
    assert picky.payloads("a") == [0]


@on_sqlite
def test_an_applications_broker_gets_only_its_own_topics(url, engine):
    broker = Recorder()
    app = Relay(url, routes={"audit.*": broker}, fire_and_forget=["#"])
    send(engine, 1, topic="audit.login")
    send(engine, 2)
    app.run(until_idle=True)
    assert Operations(app).replay(broker="Recorder").replayed == 1
    assert broker.payloads() == [1, 1]
    with pytest.raises(ConfigurationError, match=r"\(recorder\)"):
        Operations(app).replay(broker="kafka")
    app.database.close()


@on_sqlite
def test_the_target_must_be_one_that_exists(shop, ops, engine):
    shop.drain()
    with pytest.raises(NotFound, match="one of: billing"):
        ops.replay(group="biling")
    for target in ({}, {"group": "billing", "broker": Recorder()}, {"broker": Recorder(), "again": True}):
        with pytest.raises(UsageError, match="group"):
            ops.replay(**target)

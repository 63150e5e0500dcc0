import base64

import pytest
import sqlalchemy as sa

from outbox import ConfigurationError, Message, UsageError, publish
from outbox.store import dead_letters, parking
from relay.operations import NotFound, dead
from tests.operations.support import everything, numbers, on_sqlite


def bury(engine, count, *, lane="billing", topic="order.paid", reason="failed", body=None):
    with engine.begin() as connection:
        for n in range(count):
            message = Message(f"{topic}-{n}", topic, f"key-{n}", body or str(n).encode())
            parking.bury(connection, lane, message, reason, f"{reason} in {lane}")


def test_a_redrive_restores_the_order_of_its_key(shop, ops):
    shop.bad.add("first")
    ids = shop.send("first", "second", "third", key="k", headers={"tenant": "acme"})
    shop.drain()
    [brief] = ops.dead_letters().letters
    letter = ops.dead_letter(brief.ref)
    assert (letter.id, letter.group, letter.reason, letter.holds_back) == (ids[0], "billing", "rejected", 2)
    assert (letter.content.payload, letter.content.headers) == ('"first"', {"tenant": "acme"})
    assert letter.cause == "card declined for order.placed" and "in bill" in letter.error

    shop.bad.clear()
    assert (ops.redrive(id=ids[0]), ops.redrive(id=ids[0])) == (1, 0)
    assert numbers(ops) == (1, 2, 0)
    shop.drain()
    assert (shop.handled, numbers(ops)) == (["first", "second", "third"], (0, 0, 0))
    with pytest.raises(NotFound):
        ops.dead_letter(brief.ref)


def test_a_discard_frees_the_key_and_can_be_undone_once(shop, ops):
    shop.bad.add("first")
    first, _ = shop.send("first", "second", key="k")
    shop.drain()
    assert ops.discard(group="billing") == 1
    shop.drain()
    assert shop.handled == ["second"]
    assert [found.state for found in everything(ops, id=first, lane="billing")] == ["discarded"]

    shop.bad.clear()
    assert [ops.replay(group="billing", discarded=True).replayed for _ in range(2)] == [1, 0]
    shop.drain()
    assert shop.handled == ["second", "first"]


def test_filters_pages_and_causes(ops, engine):
    bury(engine, 5)
    bury(engine, 2, topic="order.sent.late", reason="rejected")
    bury(engine, 3, lane="mail")
    for filters, total in [
        ({}, 10),
        ({"group": "mail"}, 3),
        ({"topic": "order.*"}, 8),
        ({"topic": "#.late"}, 2),
        ({"topic": "order.paid", "group": "billing", "key": "key-4"}, 1),
        ({"reason": " Rejected"}, 2),
        ({"cause": "failed in mail"}, 3),
        ({"id": ["order.paid-0", "order.paid-4"]}, 3),
        ({"ref": [1, 10**30]}, 1),
        ({"id": []}, 0),
        ({"group": ""}, 0),
        ({"topic": "mail.*"}, 0),
        ({"id": "%' OR 1=1 --\\\"\0\udc80"}, 0),
    ]:
        assert ops.count_dead(**filters).total == len(ops.dead_letters(**filters).letters) == total, filters

    pages = [ops.dead_letters(limit=5)]
    pages.append(ops.dead_letters(limit=5, before=pages[0].next))
    assert [letter.ref for page in pages for letter in page.letters] == list(range(10, 0, -1))
    assert (pages[1].next, pages[1].total) == (None, 10)
    assert [(each.total, each.cause) for each in ops.dead_causes()] == [
        (5, "failed in billing"),
        (3, "failed in mail"),
        (2, "rejected in billing"),
    ]
    assert (ops.discard(group="mail"), ops.redrive(reason="rejected"), ops.count_dead().total) == (3, 2, 5)


@on_sqlite
def test_a_bulk_action_needs_a_filter_or_all(ops, engine):
    bury(engine, 2)
    for action in (ops.redrive, ops.discard):
        for filters in ({}, {"group": None}, {"up_to": 99}):
            with pytest.raises(UsageError, match="all=True"):
                action(**filters)
        with pytest.raises(UsageError, match="no filter 'gruop'"):
            action(all=True, gruop="mail")
        assert action(id=[]) == action(group="") == 0
    with pytest.raises(ConfigurationError, match="1 to 1,000"):
        ops.dead_letters(limit=0)
    assert ops.count_dead().total == 2


def test_batches_are_bounded_and_spare_what_dies_later(ops, engine, monkeypatch):
    monkeypatch.setattr(dead, "_BATCH", 4)
    bury(engine, 10)
    confirmed, reports = ops.count_dead(), []
    bury(engine, 1, lane="after-the-count")

    def progress(done, total):
        reports.append((done, total, ops.count_dead(group="billing").total))
        bury(engine, 1, lane="meanwhile")

    assert ops.discard(all=True, up_to=confirmed.up_to, progress=progress) == 10
    assert reports == [(4, 10, 6), (8, 10, 2), (10, 10, 0)]
    assert ops.redrive(all=True, progress=progress) == 4


def test_a_letter_that_another_operator_has_redriven_is_not_discarded(ops, engine, monkeypatch):
    bury(engine, 2)
    mark = dead_letters.mark

    def after_a_redrive(connection, refs, state):
        mark(connection, refs[:1], parking.State.RETRYING)
        return mark(connection, refs, state)

    monkeypatch.setattr(dead_letters, "mark", after_a_redrive)
    assert (ops.discard(all=True), numbers(ops)) == (1, (1, 0, 0))


@pytest.mark.parametrize("kind", ["mysql", "postgres"])
def test_operators_and_writers_never_wait_for_each_other(shop, ops, engine, monkeypatch):
    shop.kill(1, 2, 3)
    impatient = "SET innodb_lock_wait_timeout = 1" if engine.name == "mysql" else "SET lock_timeout = '1s'"
    commits = []

    def write(connection):
        connection.exec_driver_sql(impatient)
        publish(connection, "order.paid", "now")
        publish(connection, "order.paid", "later", delay=60)

    def while_the_operator_holds_its_locks():
        with engine.begin() as other:
            write(other)

    @sa.event.listens_for(ops.database.store, "before_cursor_execute")
    def before_a_snapshot_ends(connection, cursor, statement, *_):
        if statement == "ROLLBACK":
            while_the_operator_holds_its_locks()

    def commit_late(connection, commit=ops.database.dialect.commit_store):
        commits.append(while_the_operator_holds_its_locks())
        commit(connection)

    monkeypatch.setattr(ops.database.dialect, "commit_store", commit_late)
    with engine.begin() as long_open:
        write(long_open)
        assert (ops.status().dead, ops.redrive(ref=1), ops.discard(all=True)) == (3, 1, 2)
        assert ops.replay(group="billing", again=True).replayed == 3
        assert ops.unsubscribe("billing", discard=True).waiting == 0
    assert len(commits) >= 5


@on_sqlite
def test_a_body_that_is_not_text_is_kept_exactly(ops, engine):
    bury(engine, 1, body=b"\xff\x00")
    content = ops.dead_letter(1).content
    assert (content.encoding, base64.b64decode(content.payload), content.size) == ("base64", b"\xff\x00", 2)

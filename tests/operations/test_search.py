import pytest

from outbox import ConfigurationError, UsageError
from relay.operations import search
from tests.operations.support import everything, on_sqlite


def test_a_message_is_found_wherever_it_is(shop, ops):
    shop.flaky.add("flaky")
    shop.send("flaky", topic="order.paid")
    shop.send("later", key="k", delay="1h")
    shop.kill("poison", "behind", key="k")
    [new] = shop.send("new", key="k", topic="order_x.paid")

    def places(*text, **filters):
        return [(each.lane, each.state, each.content.payload) for each in everything(ops, *text, **filters)]

    assert places("k") == places(key="k")
    assert sorted(places("k")) == [
        ("billing", "dead", '"poison"'),
        ("billing", "held", '"behind"'),
        ("outbox", "delayed", '"later"'),
        ("outbox", "ready", '"new"'),
        ("outbox", "sent", '"behind"'),
        ("outbox", "sent", '"poison"'),
    ]
    assert places(new) == places(id=new) == places(topic="order_x.#") == [("outbox", "ready", '"new"')]
    assert places("order.paid") == [("billing", "retrying", '"flaky"'), ("outbox", "sent", '"flaky"')]
    assert (len(places("order.*")), len(places("*.paid")), len(places(lane="billing"))) == (7, 3, 3)
    assert places("K") == places("order") == places(id="k") == places("%") == places("k\0") == []
    [retry] = everything(ops, lane="billing", state="Retrying")
    assert retry.cause == "ConnectionError: the bank is down" and retry.due_at > retry.since
    assert ops.dead_letter(everything(ops, state="dead")[0].ref).key == "k"


def test_pages_miss_and_repeat_nothing_however_they_are_cut(shop, ops, monkeypatch):
    shop.app.handler("mail.*", group="mail", batch=100)(lambda messages: None)
    ids = shop.send(*range(70), topic="mail.sent")
    shop.drain()
    ids += shop.send(*range(30), topic="mail.sent", delay="1h") + shop.send(*range(100), topic="mail.sent")
    whole = [found.id for found in everything(ops, "mail.sent", limit=1000)]
    assert sorted(whole) == sorted(ids)
    assert [found.id for found in everything(ops, "mail.sent", limit=23)] == whole

    monkeypatch.setattr(search, "_PAGE_SECONDS", -1)
    assert (ops.search(ids[0]).messages, [found.id for found in everything(ops, ids[0])]) == ([], ids[:1])


@on_sqlite
def test_bad_input_is_explained(ops):
    with pytest.raises(UsageError, match="Say what to look for"):
        ops.search()
    for options, remedy in [
        ({"after": "é"}, "earlier page"),
        ({"after": "Wzld"}, "earlier page"),
        ({"state": "gone"}, "one of"),
        ({"topic": "order*"}, "whole word"),
    ]:
        with pytest.raises(ConfigurationError, match=remedy):
            ops.search("k", **options)

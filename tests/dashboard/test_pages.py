import threading
from html import unescape
from urllib.parse import urlsplit

import pytest
from starlette.testclient import TestClient

from outbox import Broker
from relay import Relay
from relay.dashboard import Dashboard, text
from relay.dashboard.app import _PAGES
from relay.operations import Content
from tests.dashboard.shop import NASTY, addresses, crawl, press
from tests.support.relays import in_background, send
from tests.support.servers import wait_until

SHOWN = "<img src=x onerror=alert(1)>\"'</pre>\\x1b[31m\\u202e/../?&#{{7*7}}"


def admitting(source):
    return TestClient(Dashboard(source, authorize=lambda request: True))


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "mysql"])
def test_every_link_leads_to_a_page_that_shows_users_text_as_text(shop, client):
    pages = crawl(client)
    assert {urlsplit(address).path for address in pages} >= _PAGES.keys()
    for address, page in pages.items():
        assert page.status_code == 200, address
        assert not any(raw in page.text for raw in ("<img src=x", "\x1b", "\u202e")), address

    letter = client.get("/dead/letter", params={"ref": next(x.ref for x in shop.dead() if x.id == NASTY)})
    assert unescape(letter.text).count(SHOWN) == 3  # the id, the key and the header
    saga = client.get("/sagas/instance", params={"saga": "checkout", "id": NASTY})
    assert f"<h1>{SHOWN} " in unescape(saga.text)


def test_the_overview_says_what_is_wrong_and_why(shop, client):
    page = client.get("/").text
    assert "Nothing is being delivered" in page
    assert "3 checkout sagas are stuck" in page
    assert "no tax rate for XX" in page
    assert "the mail server refused" in client.get("/lane?name=mail").text
    letter = client.get(f"/dead/letter?ref={next(x.ref for x in shop.dead() if x.key == 'order:7')}").text
    assert "2 later messages of its key" in letter
    first_traceback = letter.split("<h2>Error</h2>")[1].split("<details>")[0]
    assert "in invoice" in first_traceback
    assert "lane.py" not in first_traceback


def test_an_open_breaker_is_shown_with_its_cause_until_it_closes(url, engine):
    up = threading.Event()

    class Flaky(Broker):
        async def publish(self, messages):
            if not up.is_set():
                raise ConnectionError("amqp://app:hunter2@broker is down")

    send(engine, {})
    client = admitting(url)
    with in_background(Relay(url, broker=Flaky())):
        wait_until(lambda: "Some messages are not being delivered" in client.get("/").text)
        for path in ("/", "/relays", "/lane?name=outbox"):
            assert "amqp://app:***@broker is down" in client.get(path).text
        up.set()
        wait_until(lambda: "verdict good" in client.get("/").text)


def test_search_finds_by_id_key_topic_and_saga_id(shop, client):
    (id,) = shop.send("order.paid", {"n": 99}, key="order:99")
    for query in ({"text": f" {id} "}, {"text": "order:99"}, {"key": "order:99"}, {"topic": "order.*"}):
        assert id in client.get("/search", params=query).text
    assert id not in client.get("/search", params={"key": "order:7"}).text
    assert "/sagas/instance?saga=checkout&id=order-42" in addresses(client.get("/search?text=order-42").text)
    assert "shown as base64" in client.get("/search?topic=mail.welcome").text


def test_a_bulk_action_touches_only_what_was_counted(shop, client):
    question = client.get("/dead/confirm?do=discard&group=billing")
    assert "Discard 2 dead letters?" in question.text
    (late,) = shop.send("order.paid", {"n": 6, "error": "late"})
    shop.work()
    assert "Discard" in press(client, question, "discard").text
    wait_until(lambda: [letter.id for letter in shop.dead()] == [late])
    shop.work()
    assert shop.invoiced == [5, 2, 3]

    csrf = {"csrf": client.cookies["sagabox_csrf"]}
    assert client.post("/dead/discard?up_to=999", data=csrf).status_code == 400
    client.post("/dead/discard?group=&up_to=999", data=csrf)
    assert len(shop.dead()) == 1


def test_a_long_bulk_action_shows_its_progress(shop, client, monkeypatch):
    go_on, redrive = threading.Event(), shop.operations.redrive

    def slowly(progress, **filters):
        progress(1, 2)
        go_on.wait(60)
        return redrive(**filters)

    monkeypatch.setattr(shop.operations, "redrive", slowly)
    press(client, client.get("/dead/confirm?do=redrive"), "redrive")
    wait_until(lambda: "Redriving dead letters: 1 of 2" in client.get("/dead").text)
    go_on.set()
    wait_until(lambda: "Redrove 2 dead letters." in client.get("/dead").text)
    assert not shop.dead()


def test_a_paused_lane_waits_until_it_is_resumed(shop, client):
    paused = press(client, client.get("/lane?name=billing"), "pause")
    shop.send("order.paid", {"n": 6})
    shop.work()
    assert shop.invoiced == [5]
    assert "billing is paused" in client.get("/").text
    press(client, paused, "resume")
    shop.work()
    assert shop.invoiced == [5, 6]


def test_skip_and_cancel(shop, client):
    def ask(verb, id, **more):
        return client.get("/sagas/confirm", params={"do": verb, "saga": "checkout", "id": id, **more})

    pivot = ask("skip", "order-44", step="capture")
    assert "must be JSON" in press(client, pivot, "skip", result="{oops").text
    press(client, pivot, "skip", result='{"charge": 7}')
    press(client, ask("skip", NASTY, step="reserve"), "skip")
    press(client, ask("cancel", "order-43"), "cancel")
    shop.broken = False
    shop.work()
    assert (shop.saga("order-44").status, shop.saga("order-44").results["capture"]) == (
        "completed",
        {"charge": 7},
    )
    assert shop.saga(NASTY).status == shop.saga("order-43").status == "compensated"
    assert "is not stuck" in ask("skip", "order-44", step="capture").text


def test_a_pivot_that_did_not_happen_compensates(shop, client):
    question = client.get("/sagas/confirm?do=skip&saga=checkout&id=order-44&step=capture")
    assert "Queued a skip of capture" in press(client, question, "skip", rejected="on").text
    shop.broken = False
    shop.work()
    assert shop.saga("order-44").status == "compensated"


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_bad_address_gets_a_reason(shop, client):
    for address, status, reason in (
        ("/lane", 400, "lacks name="),
        ("/lane?name=%00", 404, "no lane"),
        ("/?window=1y", 400, "5m, 1h, 24h"),
        ("/dead/letter?ref=%C2%B2", 400, "whole number"),
        ("/dead/letter?ref=9999999999999999999", 404, "no dead letter"),
        ("/dead?before=-1", 400, "whole number"),
        ("/dead?key=%00", 200, "No dead letter fits"),
        ("/dead/confirm?do=burn", 400, "redrive or discard"),
        ("/search?text=%00", 200, "No message fits"),
        ("/search?topic=a+b", 400, "pattern"),
        ("/search?text=a&after=!!x", 400, "earlier page"),
        ("/sagas?status=sad", 400, "not a status"),
        ("/sagas?saga=%00", 404, "no saga named"),
        ("/sagas?after=x", 400, "earlier page"),
        ("/sagas/instance?saga=checkout&id=%00", 400, "NUL"),
        ("/static/nothing.css", 404, "Not Found"),
    ):
        page = client.get(address)
        assert (page.status_code, reason in page.text) == (status, True), address


def test_a_database_without_the_tables_names_the_remedy(empty_url):
    for path in ("/", "/dead", "/sagas", "/relays", "/search?text=a"):
        page = admitting(empty_url).get(path)
        assert (page.status_code, "relay migrate" in page.text) == (503, True)


def test_payloads_are_indented_without_changing_a_number_and_are_bounded():
    def shown(payload):
        fields = {"encoding": "text", "size": 0, "content_type": "", "headers": {}, "source": None}
        return text.payload(Content(payload=payload, **fields))

    assert shown('{"sum":0.10000000000000000001}').text == '{\n  "sum": 0.10000000000000000001\n}'
    assert shown("[" * 5000 + "]" * 5000).text == "[" * 5000 + "]" * 5000
    assert shown("x" * 1_000_000).left_out == 900_000

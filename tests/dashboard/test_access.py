import os
import signal
import subprocess
import sys

import httpx
import pytest
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Mount
from starlette.testclient import TestClient

from outbox.errors import ConfigurationError
from relay import dashboard
from relay.dashboard import Dashboard
from relay.dashboard.app import _ACTIONS, _PAGES
from tests.dashboard.shop import addresses, crawl, press


def test_without_the_token_nothing_is_shown_or_done(shop, stranger, link):
    token = link.partition("=")[2]
    for path in (*_PAGES, "/static/style.css", "/nowhere"):
        assert stranger.get(path).status_code == 401
        assert stranger.get(path, params={"token": token[:-1] + "é"}).status_code == 401
        assert stranger.get(path, params={"token": ""}).status_code == 401
    for path in _ACTIONS:
        assert stranger.post(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert stranger.get("/", headers={"Authorization": f"Bearer {token}"}).status_code == 200

    welcome = stranger.get("/dead", params={"group": "billing", "token": token})
    assert (welcome.status_code, welcome.headers["location"]) == (303, "/dead?group=billing")
    assert "HttpOnly" in welcome.headers["set-cookie"]


def test_it_listens_on_loopback_and_answers_only_to_loopback_names(client, link):
    assert link.startswith("http://127.0.0.1:")
    token = {"Authorization": f"Bearer {link.partition('=')[2]}"}
    for host, status in (("localhost:9000", 200), ("[::1]", 200), ("shop.example", 400), ("[", 400)):
        assert client.get("/relays", headers={"Host": host, **token}).status_code == status


def test_a_post_from_anywhere_but_the_page_does_nothing(shop, client):
    page = client.get("/dead")
    (token,) = set(addresses(page.text, 'name="csrf" value'))
    target = f"/dead/discard?ref={shop.dead()[0].ref}"
    for form, headers in (
        ({}, {}),
        ({"csrf": "x" * 32}, {}),
        ({"csrf": token}, {"Origin": "http://shop.example"}),
        ({"csrf": token}, {"Origin": "null"}),
        ({"csrf": token}, {"Sec-Fetch-Site": "cross-site"}),
        ({"csrf": token}, {"Sec-Fetch-Site": "same-site"}),
    ):
        assert client.post(target, data=form, headers=headers).status_code == 403
    assert client.get(target).status_code == 404
    assert client.post(target, data={"csrf": token, "more": "x" * 300_000}).status_code == 413
    assert len(shop.dead()) == 2

    client.post(target, data={"csrf": token}, headers={"Origin": str(client.base_url)})
    assert len(shop.dead()) == 1
    assert "default-src 'none'" in page.headers["content-security-policy"]


def test_read_only_offers_no_action_and_refuses_each(shop):
    client = TestClient(Dashboard(shop.operations, authorize=lambda request: True, read_only=True))
    for page in crawl(client).values():
        assert 'method="post"' not in page.text
        assert "/confirm" not in page.text
    for path in _ACTIONS:
        refusal = client.post(
            f"{path}?ref={shop.dead()[0].ref}", data={"csrf": client.cookies["sagabox_csrf"]}
        )
        assert refusal.status_code == 403
        assert "is read-only" in refusal.text
    assert len(shop.dead()) == 2


def test_mounted_it_stays_under_its_prefix_and_records_who_acted(shop, engine):
    async def staff(request):
        return request.headers.get("x-user")

    api = FastAPI()
    api.mount("/admin/my queues", Dashboard(engine, authorize=staff))
    assert TestClient(api).get("/admin/my queues/").status_code == 403
    client = TestClient(api, headers={"x-user": "on-call"})
    pages = crawl(client, "/admin/my%20queues")
    assert len(pages) > 30
    assert all(a.startswith("/admin/my%20queues") and page.status_code == 200 for a, page in pages.items())

    press(client, pages["/admin/my%20queues/sagas/instance?saga=checkout&id=order-42"], "retry")
    shop.work()
    assert "by on-call" in [entry.detail for entry in shop.saga("order-42").history]


def test_an_authoriser_is_required_and_only_a_clear_yes_admits(url):
    def answer(value):
        app = Starlette(routes=[Mount("/ops", Dashboard(url, authorize=lambda request: value))])
        return TestClient(app, follow_redirects=False).get("/ops/static/style.css")

    with pytest.raises(TypeError, match="authorize"):
        Dashboard(url)
    with pytest.raises(ConfigurationError, match="must be a function"):
        Dashboard(url, authorize=True)
    with pytest.raises(ConfigurationError, match="must return a bool"):
        answer(object())
    assert [answer(value).status_code for value in (True, False, None, "")] == [200, 403, 403, 403]
    assert answer(RedirectResponse("/login")).headers["location"] == "/login"


def test_a_busy_port_an_empty_host_and_a_weak_token_are_named(url):
    def start(**options):
        with dashboard.running(url, **options):
            pass

    with dashboard.running(url, port=0) as link, pytest.raises(ConfigurationError, match="another port"):
        start(port=httpx.URL(link).port)
    with pytest.raises(ConfigurationError, match="is empty"):
        start(port=0, host="")
    with pytest.raises(ConfigurationError, match="16 to 256"):
        start(port=0, token="secret")


def test_the_command_prints_a_link_that_works_and_stops_on_ctrl_c(url):
    command = [sys.executable, "-m", "relay", "dashboard", "--database", url, "--port", "0"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"RELAY_DASHBOARD_TOKEN": ""},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    ) as process:
        try:
            link = process.stdout.readline().split()[-1]
            page = httpx.get(link, follow_redirects=True, trust_env=False, timeout=30)
            assert "No relay is alive" in page.text
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()

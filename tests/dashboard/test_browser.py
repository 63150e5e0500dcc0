import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

from relay import dashboard
from tests.dashboard.shop import NASTY, Shop, crawl
from tests.support.relays import in_background
from tests.support.servers import missing, wait_until

OFFLINE = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        missing("no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        context.set_default_timeout(60_000)
        yield context.new_page()


@pytest.fixture
def shop(url, engine):
    """Filled on a thread, since Playwright keeps an event loop running on this one."""
    shop = Shop(url, engine)
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(shop.fill).result()
    shop.app.database.close()


def test_find_a_dead_letter_and_redrive_it(shop, link, page):
    shop.broken = False
    with in_background(shop.app):
        page.goto(link)
        assert "token" not in page.url
        page.locator(".finding", has_text="no tax rate for XX").get_by_role("link", name="Open").click()
        page.get_by_role("link", name="order.paid").click()
        expect(page.get_by_text("2 later messages of its key")).to_be_visible()
        page.get_by_role("button", name="Redrive").click()
        expect(page.get_by_role("status")).to_have_text("Redrove 1 dead letter.")
        wait_until(lambda: shop.invoiced == [5, 1, 2, 3])


def test_find_a_stuck_saga_and_retry_it(shop, link, page):
    shop.broken = False
    page.goto(link)
    page.get_by_role("link", name="3 checkout sagas are stuck").click()
    page.get_by_role("link", name="order-42").click()
    expect(page.locator(".step.stuck")).to_contain_text("the warehouse does not answer")
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("status")).to_contain_text("Queued a retry of reserve")
    with in_background(shop.app):
        expect(page.locator("h1")).to_contain_text("compensated")  # with no reload
    expect(page.locator(".step.undone").first).to_contain_text("reserve")


def test_every_page_fits_a_phone_and_runs_and_fetches_nothing_foreign(shop, link, client, page):
    complaints, requests = [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(link)
    # The longest of each kind of page is the one with the hostile text in it.
    found = sorted(crawl(client).items(), key=lambda pair: (pair[1].text.count("onerror"), len(pair[1].text)))
    for address in {a.partition("?")[0]: a for a, _ in found if "/static/" not in a}.values():
        page.goto(f"{client.base_url}{address}")
        assert page.locator("main img").count() == 0
        overflow = "main, .card, .top nav"
        assert page.locator(overflow).evaluate_all("all => all.every(e => e.scrollWidth <= e.clientWidth)"), (
            address
        )
    page.goto(f"{client.base_url}/sagas")
    expect(page.get_by_role("link", name=NASTY[:30])).to_be_visible()
    assert complaints == []
    assert all(url.startswith(f"{client.base_url}/") for url in requests)


def test_a_page_says_when_it_has_stopped_updating(url, page):
    page.clock.install()
    with dashboard.running(url, port=0) as link:
        page.goto(link)
        expect(page.get_by_role("alert")).to_be_hidden()
    page.clock.fast_forward(5000)
    expect(page.get_by_role("alert")).to_contain_text("stopped updating")

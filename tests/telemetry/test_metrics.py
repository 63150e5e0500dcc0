import re
import threading
from pathlib import Path

import httpx
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from outbox import resilience, tables
from outbox.errors import ConfigurationError, UsageError
from relay import Relay
from relay.operations import Operations
from relay.telemetry import DatabaseMetrics, Health, metrics, serve_metrics
from tests.dashboard.shop import Shop
from tests.support.relays import in_background, send
from tests.support.servers import wait_until

DOCS = Path(__file__).parents[2] / "docs"


def get(server, path):
    return httpx.get(server.url + path, trust_env=False, timeout=30)


def parse(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def scrape(collector):
    registry = CollectorRegistry()
    registry.register(collector)
    return parse(generate_latest(registry).decode())


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "mysql"])
def test_prometheus_reads_what_happened_and_every_metric_that_the_docs_name(url, engine):
    shop = Shop(url, engine).fill()
    resilience.events.record("retry", "bank")
    with serve_metrics(shop.app, port=0) as server, in_background(shop.app):
        shop.send("order.paid", {"n": 6}, {"n": 7, "error": "again"})
        wait_until(lambda: len(shop.dead()) == 3 and 6 in shop.invoiced and get(server, "/readyz").is_success)
        wait_until(lambda: shop.operations.status().pending == 1)
        text = get(server, "/metrics").text
    found = parse(text)
    expected = {
        ("sagabox_delivered_total", "billing"): 1,
        ("sagabox_failed_total", "billing"): 1,
        ("sagabox_delivery_seconds_count", "billing"): 2,
        ("sagabox_leases", "billing"): 64,
        ("sagabox_breaker_open", "outbox"): 0,
        ("sagabox_messages", "billing", "dead"): 3,
        ("sagabox_messages", "billing", "held"): 2,
        ("sagabox_messages", "mail", "retrying"): 1,
        ("sagabox_sagas", "checkout", "stuck"): 3,
        ("sagabox_relays",): 1,
        ("sagabox_database_up",): 1,
    }
    assert {name: found.get(name) for name in expected} == expected
    assert found["sagabox_oldest_pending_seconds", "mail"] > 0
    assert found["sagabox_policy_events_total", "retry", "bank"] >= 1
    assert not re.search(r"order[-:.]|onerror", text)  # no id, key or topic

    names = set(re.findall(r"# TYPE (sagabox_\w+)", text)) - {"sagabox_delivery_seconds_created"}
    assert set(re.findall(r"sagabox_\w+", (DOCS / "monitoring.md").read_text())) == names
    selectors = re.findall(r'(sagabox_\w+)(?:\{(?!job)(\w+="\w+")\})?', (DOCS / "alerts.yml").read_text())
    assert len(selectors) >= 4
    for name, label in selectors:
        assert re.search(rf"^{name}\b.*{label}", text, re.M), name


def test_policy_names_are_bounded(url, monkeypatch):
    monkeypatch.setattr(resilience, "counts", lambda: {("retry", f"user-{n}"): 1 for n in range(600)})
    found = scrape(metrics.RelayMetrics(Relay(url)))
    assert len(found) == 501
    assert found["sagabox_policy_events_total", "retry", "(other)"] == 100


def test_the_backlog_is_measured_without_a_relay(url, engine):
    send(engine, {}, {})
    found = scrape(DatabaseMetrics(engine))
    assert (found["sagabox_relays",], found["sagabox_messages", "outbox", "ready"]) == (0, 2)


def test_a_database_that_fails_or_hangs_reports_no_figures_rather_than_old_ones(url, engine, monkeypatch):
    collector = DatabaseMetrics(url, max_age=0)
    assert scrape(collector)["sagabox_database_up",] == 1
    tables.parked.drop(engine)
    assert scrape(collector) == {("sagabox_database_up",): 0}

    answer, calls = threading.Event(), []
    monkeypatch.setattr(metrics, "_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(Operations, "status", lambda self: calls.append(1) or answer.wait(60))
    assert [scrape(collector) for _ in range(3)] == [{("sagabox_database_up",): 0}] * 3
    assert wait_until(lambda: calls) == [1]
    answer.set()


def test_ready_follows_the_lease_and_an_outage_is_no_reason_to_restart(url, engine):
    app = Relay(url, lease=1)
    with serve_metrics(app, port=0) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert [get(server, path).status_code for path in ("/livez", "/readyz", "/")] == [200, 503, 404]
        with in_background(app):
            wait_until(lambda: get(server, "/readyz").is_success)
            with pytest.raises(UsageError, match="before starting"):
                serve_metrics(app, port=0)
            with engine.connect() as connection:
                connection.exec_driver_sql("BEGIN EXCLUSIVE")
                wait_until(lambda: "cannot be reached" in get(server, "/readyz").text)
                assert get(server, "/livez").is_success
            wait_until(lambda: get(server, "/readyz").is_success)
        assert [get(server, path).status_code for path in ("/livez", "/readyz")] == [200, 503]
        with pytest.raises(ConfigurationError, match="another port"):
            serve_metrics(app, port=httpx.URL(server.url).port)
    assert not (app.middleware or app.sidecars)


def test_a_blocked_event_loop_is_not_alive(url, engine):
    app, go_on = Relay(url), threading.Event()
    health = Health(app, stalled_after=0.2)

    @app.handler("order.placed", group="slow")
    async def block(message):
        go_on.wait(60)

    send(engine, {})
    with in_background(app):
        wait_until(lambda: "blocked" in health.live().detail)
        go_on.set()
        wait_until(health.live)


def test_a_relay_that_failed_in_the_background_is_not_alive(url):
    async def fail(worker):
        raise RuntimeError("a bug")

    app = Relay(url)
    health = Health(app)
    app.sidecars.append(fail)
    with pytest.raises(ExceptionGroup):
        app.run()
    assert "has failed" in health.live().detail
    assert not health.live()

import pytest
from fastapi.testclient import TestClient

from examples.fulfilment import billing, choreographed, orchestrated, orders, warehouse
from examples.fulfilment.common import Purchase
from examples.fulfilment.web import create_api
from relay.testing import Harness, explore


@pytest.fixture(params=[orchestrated, choreographed], ids=["orchestrated", "choreographed"])
def style(request):
    return request.param


@pytest.fixture
def harness(style):
    tables = {
        style.orders: orders.Base.metadata,
        style.billing: billing.Base.metadata,
        style.warehouse: warehouse.Base.metadata,
    }
    with Harness(*tables, metadata=tables) as harness:
        for app, service in ((style.billing, billing), (style.warehouse, warehouse)):
            with harness.session(app) as session:
                service.seed(session)
        yield harness


def money_and_books(harness, style):
    with harness.session(style.billing) as wallets, harness.session(style.warehouse) as stock:
        return wallets.get_one(billing.Wallet, "ann").cents, stock.get_one(warehouse.Stock, "book").units


def test_orders_over_http(harness, style):
    wishes = {"fine": ("ann", "book"), "no-stock": ("ann", "lamp"), "no-money": ("bob", "book")}
    with TestClient(create_api(style.orders, style.begin)) as client:
        for id, (customer, sku) in wishes.items():
            assert (
                client.post("/orders", json={"id": id, "customer": customer, "sku": sku}).status_code == 202
            )
        assert (
            client.post("/orders", json={"id": "fine", "customer": "ann", "sku": "book"}).status_code == 409
        )
        assert client.get("/orders/fine").json()["status"] == "pending"
        harness.drain()
        statuses = [client.get(f"/orders/{id}").json()["status"] for id in wishes]

    assert statuses == ["confirmed", "rejected", "rejected"]
    assert money_and_books(harness, style) == (8_800, 4)
    assert harness.dead() == []


def test_an_order_is_paid_and_stocked_or_neither_under_any_fault(harness, style):
    def start(session):
        session.add(orders.Order(id="o1"))
        style.begin(session, Purchase("o1", "ann", "book", 1, 1_200))

    def invariant(run):
        with harness.session() as session:
            status = session.get_one(orders.Order, "o1").status
        expected = ("confirmed", 8_800, 4) if run.completed else ("rejected", 10_000, 5)
        assert (status, *money_and_books(harness, style)) == expected

    runs = explore(harness, start=start, invariant=invariant)

    assert {run.completed for run in runs} == {True, False}

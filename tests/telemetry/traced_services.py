"""A shop and a courier, each a process with its own database, which write their spans to a file."""

import sys
from pathlib import Path

import sqlalchemy as sa
from fastapi import FastAPI
from fastapi.testclient import TestClient
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from outbox import Reject, publish
from relay import Relay
from relay.brokers import RedisBroker
from relay.telemetry import enable_tracing
from saga import Call, Command, Saga, Step


def reserve(ctx): ...
def release(ctx): ...
async def authorize(ctx): ...
def void(ctx): ...


checkout = Saga(
    "checkout", dict, steps=[Step(reserve, undo=release), Call(authorize, undo=void), Command("courier.book")]
)


def web(database):
    """A writer with no Relay."""
    enable_tracing()
    api, engine = FastAPI(), sa.create_engine(database)

    @api.post("/orders/{id}")
    def place(id: str):
        with trace.get_tracer("web").start_as_current_span("request"), engine.begin() as connection:
            publish(connection, "order.placed", {}, key=id)

    for id in range(4):
        TestClient(api).post(f"/orders/{id}").raise_for_status()


def shop(database, broker):
    app = Relay(database, name="shop", broker=broker, sagas=[checkout])

    @app.handler("order.placed", group="checkout")
    def begin(session, message):
        checkout.start(session, {}, id=message.key)

    return app


def courier(database, broker):
    app = Relay(database, name="courier", broker=broker)

    @app.command("courier.book")
    def book(session, message):
        raise Reject("no driver")

    return app


if __name__ == "__main__":
    role, database, broker_url, prefix, spans = sys.argv[1:]
    provider = TracerProvider()
    exporter = ConsoleSpanExporter(out=Path(spans).open("a"), formatter=lambda s: s.to_json(None) + "\n")  # noqa: SIM115
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    if role == "web":
        web(database)
    else:
        app = {"shop": shop, "courier": courier}[role](database, RedisBroker(broker_url, prefix=prefix))
        enable_tracing(app)
        app.run(until_idle=True)

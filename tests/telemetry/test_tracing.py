import pytest
from opentelemetry import baggage, context
from opentelemetry.trace import SpanKind, StatusCode

from outbox import Broker, Reject, Retry, publish
from outbox.outcomes import RetryLater
from relay import Relay
from relay.telemetry import disable_tracing, enable_tracing

FOREIGN = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.fixture
def app(url, traces):
    app = Relay(url, retry=Retry(attempts=1))
    enable_tracing(app)
    enable_tracing(app)
    return app


def send(engine, topic, **options):
    with engine.begin() as connection:
        return publish(connection, topic, {}, **options)


def test_a_request_and_all_that_follows_from_it_are_one_trace(app, engine, traces):
    tenants = []

    @app.handler("order.paid", group="billing")
    def invoice(session, message):
        publish(session, "invoice.sent", {})

    @app.handler("invoice.sent", group="mail")
    async def mail(message):
        tenants.append(baggage.get_baggage("tenant"))

    token = context.attach(baggage.set_baggage("tenant", "acme"))
    with traces.request("POST /pay"):
        id = send(engine, "order.paid", key="order:1")
    context.detach(token)
    app.run(until_idle=True)

    names = ["POST /pay", "create order.paid", "process order.paid", "create invoice.sent"]
    chain = [traces.one(name) for name in (*names, "process invoice.sent")]
    assert [span.parent.span_id for span in chain[1:]] == [span.context.span_id for span in chain[:-1]]
    assert len({span.context.trace_id for span in traces.exporter.get_finished_spans()}) == 1
    assert tenants == ["acme"]
    create, process, sent = chain[1], chain[2], traces.one("send order.paid")
    assert (create.kind, sent.kind, process.kind) == (SpanKind.PRODUCER, SpanKind.CLIENT, SpanKind.CONSUMER)
    assert create.attributes["messaging.message.id"] == id
    assert [link.context.span_id for link in (*process.links, *sent.links)] == [create.context.span_id] * 2
    assert dict(process.attributes) == {
        "messaging.system": "sagabox",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "order.paid",
        "messaging.consumer.group.name": "billing",
        "messaging.message.id": id,
        "messaging.message.body.size": 2,
        "sagabox.message.key": "order:1",
        "sagabox.attempt": 1,
    }


def test_a_batch_of_several_traces_links_to_each(app, engine, traces):
    app.handler("click.made", group="stats", batch=10)(lambda messages: None)
    for _ in range(3):
        with traces.request("GET /"):
            send(engine, "click.made")
    with traces.request("startup"):
        app.run(until_idle=True)
    process = traces.one("process click.made")
    assert process.parent is None
    assert process.attributes["messaging.batch.message_count"] == 3
    requests = {span.context.trace_id for span in traces.named("GET /")}
    assert {link.context.trace_id for link in process.links} == requests
    assert {span.context.trace_id for span in traces.named("send click.made")} == requests


def test_a_failure_marks_its_span_without_the_parameters(app, engine, traces):
    @app.handler("order.paid", group="billing")
    def fail(session, message):
        session.connection().exec_driver_sql("SELECT ? FROM gone", ("card-4242",))

    @app.handler("order.held", group="billing")
    def wait(message):
        raise RetryLater(60)

    send(engine, "order.paid")
    send(engine, "order.held")
    app.run(until_idle=True)
    failed = traces.one("process order.paid")
    assert failed.status.status_code is StatusCode.ERROR
    assert failed.attributes["error.type"] == "OperationalError"
    assert "card-4242" not in failed.to_json()
    assert traces.one("process order.held").status.status_code is StatusCode.UNSET


def test_a_brokers_refusal_marks_only_that_message(url, engine, traces):
    class Picky(Broker):
        async def publish(self, messages):
            return {message.id: Reject("too large") for message in messages if message.topic == "big.one"}

    app = Relay(url, broker=Picky(), routes={"audit.*": None})
    enable_tracing(app)
    send(engine, "big.one")
    send(engine, "small.one")
    app.run(until_idle=True)
    assert traces.one("send big.one").status.description == "too large"
    assert traces.one("send small.one").status.is_ok
    assert traces.one("send small.one").attributes["messaging.system"] == "picky"


def test_a_callers_own_context_is_kept_and_a_broken_one_does_no_harm(app, engine, traces):
    seen = {}
    app.handler("a.*", group="all")(lambda message: seen.update({message.topic: dict(message.headers)}))
    send(engine, "a.foreign", headers={"Traceparent": FOREIGN})
    send(engine, "a.broken", headers={"traceparent": "<b>"})
    app.run(until_idle=True)
    assert seen == {"a.foreign": {"Traceparent": FOREIGN}, "a.broken": {"traceparent": "<b>"}}
    assert f"{traces.one('process a.foreign').context.trace_id:032x}" in FOREIGN
    assert traces.one("process a.broken").parent is None


def test_turning_it_off_leaves_no_header_and_no_span(app, engine, traces):
    seen = []
    app.handler("a.b", group="all")(lambda message: seen.append(dict(message.headers)))
    disable_tracing()
    send(engine, "a.b")
    app.run(until_idle=True)
    assert seen == [{}]
    assert not traces.exporter.get_finished_spans()

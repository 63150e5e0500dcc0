"""Other programs read what we publish, and we consume what they publish."""

import pytest
import standardwebhooks
from cloudevents.core.bindings import http, kafka
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

from outbox.errors import ConfigurationError
from relay.brokers.conformance import ids, message
from tests.brokers.plain import CLIENTS, Kafka
from tests.brokers.support import SECRET, call, peek, publish_all, subscribe, with_options


@pytest.fixture(params=CLIENTS)
def broker_kind(request):
    return request.param


@pytest.fixture(params=["our topology", "their topology"])
def plain(request, broker_kind, url_of, prefix):
    plain = CLIENTS[broker_kind](url_of(broker_kind), prefix)
    if request.param == "their topology":
        plain.url = with_options(plain.url, plain.adopt())
    subscribe(plain.url)
    return plain


def paid(**fields):
    return message("order.paid", "order:7", body=b'{"total":5}', headers={"tenant": "acme"}, **fields)


def test_the_plain_client_reads_ours(plain):
    sent = paid(timestamp=1767225600.5)
    publish_all(plain.url, [sent])
    body, headers = plain.read()
    assert body == b'{"total":5}'
    assert headers.items() >= {
        ("ce-specversion", "1.0"),
        ("ce-id", sent.id),
        ("ce-source", "shop"),
        ("ce-type", "order.paid"),
        ("ce-time", "2026-01-01T00:00:00.500000Z"),
        ("ce-partitionkey", "order:7"),
        ("tenant", "acme"),
    }


def test_we_consume_the_plain_clients(plain, broker_kind):
    odd = b"{not json" if broker_kind == "sqs" else b"\xff\x00"
    plain.write(b'{"total":5}', {})
    plain.write(b'{"total":5}', {})
    plain.write(odd, {"tenant": "acme"})
    plain.write(b"1", {"ce-id": "e1", "ce-source": "/erp", "ce-type": "order.sent", "ce-specversion": "1.0"})
    first, twin, broken, event = got = peek(plain.url, 4)
    assert first.payload == twin.payload == {"total": 5}
    assert first.topic == ("order.paid" if broker_kind in ("rabbitmq", "nats") else "order")
    assert first.source == ""
    assert (broken.body, dict(broken.headers)) == (odd, {"tenant": "acme"})
    assert (event.id, event.source, event.topic) == ("e1", "/erp", "order.sent")
    assert len(ids(got)) == 4
    assert sorted(ids(peek(plain.url, 4))) == sorted(ids(got)), "ids must be the same on redelivery"


@pytest.mark.parametrize("kind", ["redis", "rabbitmq", "nats", "sqs", "sns"])  # the Kafka mock always creates
def test_missing_topology_is_named_when_we_may_not_create_it(kind, url_of, prefix):
    with pytest.raises(ConfigurationError, match=f"{prefix}.*create=false"):
        call(with_options(url_of(kind), "create=false"), "publish", [paid()])


def assert_is_paid(event, sent):
    assert (event.get_id(), event.get_source(), event.get_type()) == (sent.id, "shop", "order.paid")
    assert event.get_time() == sent.created_at
    assert event.get_data() == {"total": 5}


def test_the_cloudevents_sdk_parses_our_kafka_events(url_of, prefix):
    plain, sent = Kafka(url_of("kafka"), prefix), paid(id="é 1")
    publish_all(plain.url, [sent])
    record = plain.record()
    assert record.key() == b"order:7"
    event = kafka.from_binary(
        kafka.KafkaMessage(dict(record.headers()), record.key(), record.value()), JSONFormat()
    )
    assert_is_paid(event, sent)


def test_we_consume_the_cloudevents_sdks_kafka_events(url_of, prefix):
    plain = Kafka(url_of("kafka"), prefix)
    attributes = {"id": "e1", "source": "/erp", "type": "order.paid", "partitionkey": "order:7"}
    record = kafka.to_binary(
        CloudEvent({**attributes, "datacontenttype": "application/json"}, {"total": 5}), JSONFormat()
    )
    plain.write(record.value, record.headers, record.key)
    [got] = peek(plain.url, 1)
    assert (got.id, got.source, got.topic, got.key) == tuple(attributes.values())
    assert got.payload == {"total": 5}


def test_the_cloudevents_sdk_and_standardwebhooks_accept_our_requests(receiver):
    sent = paid(id='é "1" 100%')
    publish_all(receiver.url, [sent])
    [request] = receiver.requests
    assert_is_paid(http.from_binary(http.HTTPMessage(request.headers, request.body), JSONFormat()), sent)
    verifier = standardwebhooks.Webhook(SECRET)
    assert verifier.verify(request.body, request.headers) == {"total": 5}
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        verifier.verify(b'{"total":6}', request.headers)

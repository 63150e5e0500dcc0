import subprocess
import sys
import traceback
from importlib.metadata import EntryPoint

import pytest

import relay.brokers
from outbox.errors import ConfigurationError
from relay.brokers import from_url
from tests.brokers.support import SECRET


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        ("redis://localhost", "redis"),
        (" REDISS://:p%40ss@localhost:6380/2?Prefix=shop&retention=2h \n", "redis"),
        ("redis://[::1]:6379/?create=No", "redis"),
        ("amqp://guest:p@ss@localhost/%2f?heartbeat=10s&queue.billing=bills", "rabbitmq"),
        ("AMQPS://localhost", "rabbitmq"),
        ("kafka://localhost:9092,localhost:9093?compression.type=lz4&stream.order=orders", "kafka"),
        ("kafkas://ann:secret@localhost?sasl.mechanism=SCRAM-SHA-512", "kafka"),
        ("nats://token@localhost, localhost:4223/?replicas=3", "nats"),
        ("nats+tls://localhost", "nats"),
        ("sqs://a:b@eu-west-1?visibility=1m&endpoint_url=http://127.0.0.1:1", "sqs"),
        ("sns://a:b@us-gov-west-1?endpoint_url=http://127.0.0.1:1", "sns"),
        (f"https://localhost/@shop?token=1#secret={SECRET}&timeout=5s", "webhook"),
        (f"HTTP://localhost/hook?secret={SECRET}", "webhook"),
    ],
)
def test_a_url_picks_its_adapter(url, kind):
    broker = from_url(url)
    assert broker.kind == kind
    assert broker.can_consume == (kind not in ("sns", "webhook"))


@pytest.mark.parametrize(
    ("url", "explanation"),
    [
        (None, "starts with a scheme"),
        ("ann:hunter2@localhost:6379", "starts with a scheme"),
        ("rabbit://ann:hunter2@localhost", "amqp://"),
        ("redis://", "no host"),
        ("redis://:hunter2@localhost:port", "valid host and port"),
        ("redis://:hunter2@localhost:70000", "valid host and port"),
        ("redis://ann:hunter2", "valid host and port"),
        ("amqp://ann:12/hunter2@localhost", "Percent-encode"),
        ("amqp://ann:12?hunter2@localhost", "Percent-encode"),
        ("amqp://ann:hunter2#1@localhost", "Percent-encode"),
        ("amqp://ann:[hunter2]@localhost", "Percent-encode"),
        ("redis://:hunter2@localhost/zero", "database number"),
        ("redis://:hunter2@localhost,localhost", "one host"),
        ("redis://:hunter2@localhost?prefx=a", "Did you mean 'prefix'"),
        ("redis://localhost?pasword=hunter2", "Did you mean 'password'"),
        ("redis://localhost?prefix=a&prefix=b", "twice"),
        ("redis://localhost?prefix=a.b", "letters, digits"),
        ("redis://localhost?create=maybe", "true or false"),
        ("redis://localhost?retention=soon", "retention must be"),
        ("redis://localhost?cafile=ca.pem", "rediss://"),
        ("redis://localhost?stream.order.paid=x", "first word"),
        ("amqps://localhost?cafile=/no/such/file", "readable PEM"),
        ("amqp://localhost?prefetch=0", "whole number"),
        ("nats://localhost/orders", "no path"),
        ("nats://localhost?stream.order=a.*", "not legal"),
        ("kafka://ann:hunter2@localhost?linger.msec=1", "linger.msec"),
        ("kafka://localhost?request.required.acks=1", "may lose"),
        ("sqs://localhost:4566", "endpoint_url"),
        ("https://localhost/hook?secret=hunter2", "signing secret"),
        ("https://localhost/hook#secret=hunter2", "base64"),
        (f"https://localhost/hook#secret={SECRET}&timout=1", "Did you mean 'timeout'"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, explanation):
    with pytest.raises(ConfigurationError, match=explanation) as caught:
        from_url(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_client_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "relay.brokers.webhook", raising=False)
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(ConfigurationError, match=r"pip install 'sagabox\[http\]'"):
        from_url("https://localhost")


def test_no_client_is_imported_until_it_is_needed():
    clients = "{'redis', 'aiormq', 'nats', 'confluent_kafka', 'boto3', 'aiohttp', 'pytest'}"
    code = f"import sys, relay.brokers; print({clients} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_third_party_registers_a_scheme(monkeypatch):
    plugin = EntryPoint("Mine", "builtins:str", "sagabox.brokers")
    monkeypatch.setattr(relay.brokers, "entry_points", lambda group: [plugin] * (group == plugin.group))
    assert from_url(" MINE://Host ") == "mine://Host"

import asyncio
from contextlib import asynccontextmanager

import pytest

from outbox.broker import Broker, Consumer
from relay.brokers import from_url
from relay.brokers.conformance import BrokerConformance
from relay.brokers.envelope import Envelope
from tests.brokers.support import aws_client, with_options


class ByUrl(BrokerConformance):
    options = ""

    @pytest.fixture
    def make_broker(self, url_of):
        url = with_options(url_of(self.kind), self.options) if self.options else url_of(self.kind)
        assert from_url(url).kind == self.kind
        return lambda: from_url(url)


class TestRedis(ByUrl):
    kind, options, oversized = "redis", "max_size=500000", 500_001


class TestRabbitMQ(ByUrl):
    kind, oversized = "rabbitmq", 128 * 2**20 + 1  # version 3's limit; version 4 allows 16 MiB


class TestNats(ByUrl):
    kind, oversized = "nats", 2**20 - 20  # too large only with its headers


class TestKafka(ByUrl):
    kind, oversized = "kafka", 1_000_000


class TestSqs(ByUrl):
    kind, oversized, copies_for_groups = "sqs", 2**20 - 20, False


class TestSns(ByUrl):
    kind, oversized, keeps_groups = "sns", 256 * 1024, False

    @pytest.fixture
    def make_reader(self, url_of, aws_endpoint, prefix):
        sns, sqs = aws_client("sns", aws_endpoint), aws_client("sqs", aws_endpoint)
        name = f"{prefix}--order.fifo"
        topic = sns.create_topic(Name=name, Attributes={"FifoTopic": "true"})["TopicArn"]
        queue = sqs.create_queue(QueueName=name, Attributes={"FifoQueue": "true"})["QueueUrl"]
        arn = sqs.get_queue_attributes(QueueUrl=queue, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
        sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=arn)
        return lambda: from_url(url_of("sqs"))


class Received(Broker, Consumer):
    """What the test's HTTP server accepted, as messages."""

    envelope = Envelope(reserved="(?i)host|accept.*|user-agent|content-length|webhook-.*", escaped=True)

    def __init__(self, receiver):
        self.requests = receiver.accepted

    async def publish(self, messages):
        raise NotImplementedError

    @asynccontextmanager
    async def consume(self, group, patterns):
        yield self

    async def receive(self, limit, wait):
        await asyncio.sleep(0 if self.requests else wait)
        taken = [self.requests.pop(0) for _ in self.requests[:limit]]
        return [self.envelope.message(each.headers, each.body, id="", topic="") for each in taken]

    async def acknowledge(self):
        pass


class TestWebhook(ByUrl):
    kind, oversized, keeps_groups = "webhook", 500_001, False

    @pytest.fixture
    def make_reader(self, receiver):
        return lambda: Received(receiver)

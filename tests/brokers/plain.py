"""Each broker's own client, used as a program that knows nothing of sagabox would use it."""

import asyncio
import json
import uuid

import aio_pika
import confluent_kafka
import nats
import redis

from tests.brokers.support import aws_client
from tests.support.servers import wait_until


class Plain:
    """`name` is the stream for "order": ours by default, or the user's own after `adopt`."""

    def __init__(self, url, prefix):
        self.url, self.prefix, self.server = url, prefix, url.partition("?")[0]
        self.name = f"{prefix}.order"

    def adopt(self):
        """Create topology by hand, and return the options that map onto it."""
        self.name = f"{self.prefix}_legacy"
        return f"create=false&stream.order={self.name}"


class Redis(Plain):
    def adopt(self):
        options = super().adopt()
        with redis.Redis.from_url(self.server) as client:
            client.xgroup_create(self.name, "theirs", mkstream=True)
        return options

    def write(self, body, headers):
        with redis.Redis.from_url(self.server) as client:
            client.xadd(self.name, {"data": body, **headers})

    def read(self):
        with redis.Redis.from_url(self.server, decode_responses=True) as client:
            [(_, fields)] = client.xrange(self.name)
        return fields.pop("data").encode(), fields


class RabbitMQ(Plain):
    def __init__(self, url, prefix):
        super().__init__(url, prefix)
        self.name, self.queue = prefix, f"{prefix}.billing"

    def on_channel(self, action):
        async def run():
            async with await aio_pika.connect(self.server) as connection:
                return await action(await connection.channel())

        return asyncio.run(run())

    def adopt(self):
        options = super().adopt()
        self.queue = self.name

        async def declare(channel):
            exchange = await channel.declare_exchange(self.name, "fanout", durable=True)
            await (await channel.declare_queue(self.queue, durable=True)).bind(exchange)

        self.on_channel(declare)
        return f"{options}&queue.billing={self.queue}"

    def write(self, body, headers):
        async def write(channel):
            exchange = await channel.get_exchange(self.name)
            await exchange.publish(aio_pika.Message(body, headers=headers), "order.paid")

        self.on_channel(write)

    def read(self):
        async def read(channel):
            async with (await channel.get_queue(self.queue)).iterator(no_ack=True) as messages:
                return await anext(messages)

        got = self.on_channel(read)
        assert (got.routing_key, got.delivery_mode, got.content_type) == ("order.paid", 2, "application/json")
        return got.body, got.headers


class Nats(Plain):
    def on_stream(self, action):
        async def run():
            async with await nats.connect(self.server) as client:
                return await action(client.jetstream())

        return asyncio.run(run())

    def adopt(self, **config):
        options = super().adopt()
        self.on_stream(lambda js: js.add_stream(name=self.name, subjects=[f"{self.name}.*"], **config))
        return options

    def write(self, body, headers):
        self.on_stream(lambda js: js.publish(f"{self.name}.paid", body, headers=headers or None))

    def read(self):
        async def read(js):
            return await (await js.subscribe(f"{self.name}.paid")).next_msg(30)

        got = self.on_stream(read)
        return got.data, got.headers


class Kafka(Plain):
    def __init__(self, url, prefix):
        super().__init__(url, prefix)
        self.config = {"bootstrap.servers": self.server.removeprefix("kafka://"), "log_level": 2}

    def adopt(self):
        options = super().adopt()
        producer = confluent_kafka.Producer(self.config)
        wait_until(lambda: producer.list_topics(self.name, 30).topics[self.name].partitions)
        return options

    def write(self, body, headers, key=None):
        producer = confluent_kafka.Producer(self.config)
        headers = {name.replace("ce-", "ce_"): value for name, value in headers.items()}
        producer.produce(self.name, body, key, partition=0, headers=headers)
        assert producer.flush(30) == 0

    def record(self):
        consumer = confluent_kafka.Consumer({**self.config, "group.id": self.prefix, "fetch.wait.max.ms": 50})
        partitions = consumer.list_topics(self.name, 30).topics[self.name].partitions
        start = confluent_kafka.OFFSET_BEGINNING
        consumer.assign([confluent_kafka.TopicPartition(self.name, number, start) for number in partitions])
        try:
            return consumer.poll(30)
        finally:
            consumer.close()

    def read(self):
        got = self.record()
        return got.value(), {name.replace("ce_", "ce-"): value.decode() for name, value in got.headers()}


class Sqs(Plain):
    def __init__(self, url, prefix):
        super().__init__(url, prefix)
        self.client = aws_client("sqs", url.partition("endpoint_url=")[2].partition("&")[0])
        self.name = f"{prefix}--order.fifo"

    @property
    def queue(self):
        return self.client.get_queue_url(QueueName=self.name)["QueueUrl"]

    def adopt(self):
        options = super().adopt()
        self.client.create_queue(QueueName=self.name)
        return options

    def write(self, body, headers):
        attributes = {name: {"DataType": "String", "StringValue": value} for name, value in headers.items()}
        fifo = {"MessageGroupId": "g", "MessageDeduplicationId": uuid.uuid4().hex}
        self.client.send_message(
            QueueUrl=self.queue,
            MessageBody=body.decode(),
            MessageAttributes=attributes,
            **(fifo if self.name.endswith(".fifo") else {}),
        )

    def read(self):
        [got] = self.client.receive_message(QueueUrl=self.queue, MessageAttributeNames=["All"])["Messages"]
        return got["Body"].encode(), json.loads(got["MessageAttributes"]["cloudevent"]["StringValue"])


CLIENTS = {"redis": Redis, "rabbitmq": RabbitMQ, "nats": Nats, "kafka": Kafka, "sqs": Sqs}

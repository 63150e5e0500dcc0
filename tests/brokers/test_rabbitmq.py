import asyncio

import pytest

from outbox.outcomes import RetryLater, Unrouted
from relay.brokers import from_url
from relay.brokers.conformance import ids, message, opened
from tests.brokers.plain import RabbitMQ
from tests.brokers.support import call, peek, publish_all, read_all, subscribe


@pytest.fixture
def url(url_of):
    url = url_of("rabbitmq")
    subscribe(url)
    return url


def test_a_message_that_nobody_is_bound_to_is_unrouted(url):
    routed, unrouted = message(), message("mail.sent")
    failures = call(url, "publish", [routed, unrouted])
    assert list(failures) == [unrouted.id]
    assert isinstance(failures[unrouted.id], Unrouted)
    call(url, "unsubscribe", "billing", ["order.#"], ["order.paid"])
    assert isinstance(call(url, "publish", [routed])[routed.id], Unrouted)


def test_overlapping_calls_with_one_id_each_get_their_own_outcome(url):
    async def run():
        async with opened(from_url(url)) as broker:
            await broker.publish([message(), message()])
            return await asyncio.gather(*(broker.publish([message(t, id="1")]) for t in ("mail", "order")))

    unrouted, routed = asyncio.run(run())
    assert isinstance(unrouted["1"], Unrouted)
    assert routed is None


def test_more_than_twenty_crashes_lose_nothing(url):
    sent = [message(key="k") for _ in range(3)]
    publish_all(url, sent)
    for _ in range(22):
        peek(url, 1)
    got = read_all(url, sent)
    assert ids(got) == ids(sent)
    assert not got[0].headers


def test_a_full_queue_is_not_the_messages_fault(url, prefix):
    async def limit(channel):
        arguments = {"x-max-length": 1, "x-overflow": "reject-publish"}
        queue = await channel.declare_queue(f"{prefix}_legacy", durable=True, arguments=arguments)
        await queue.bind(prefix, "mail.#")

    RabbitMQ(url, prefix).on_channel(limit)
    first, second = message("mail.sent"), message("mail.sent")
    publish_all(url, [first])
    failures = call(url, "publish", [second, message()])
    assert list(failures) == [second.id]
    assert isinstance(failures[second.id], RetryLater)


def test_a_deleted_queue_ends_the_consumer(url):
    async def run():
        async with opened(from_url(url)) as broker, broker.consume("billing", ["order.#"]) as consumer:
            await consumer.receive(1, 0)
            await broker.unsubscribe("billing", ["order.#"], [])
            await consumer.receive(1, 30)

    with pytest.raises(ConnectionError, match="ended the consumer"):
        asyncio.run(run())

import asyncio

import pytest

from relay.brokers import from_url
from relay.brokers.conformance import message, opened
from tests.brokers.plain import Kafka
from tests.brokers.support import call, peek, publish_all
from tests.support.own_servers import mock_kafka


def test_binary_keys_and_tombstones_are_delivered(url_of, prefix):
    plain = Kafka(url_of("kafka"), prefix)
    plain.write(None, {"flag": None, "raw": b"\xff"}, key=(7).to_bytes(8))
    [got] = peek(plain.url, 1)
    assert (got.key, got.body, got.headers) == ("0000000000000007", b"", {"flag": "", "raw": "\\xff"})


def test_a_cluster_that_went_away_is_an_outage():
    async def run():
        with mock_kafka() as url:
            broker = from_url(f"{url}?message.timeout.ms=1500")
            await broker.open()
            assert await broker.publish([message()]) is None
        async with asyncio.timeout(30):
            try:
                with pytest.raises(ConnectionError, match="timed out"):
                    await broker.publish([message(), message()])
            finally:
                await broker.close()

    asyncio.run(run())


def test_a_failed_producer_is_replaced(url_of):
    async def run():
        async with opened(from_url(url_of("kafka"))) as broker:
            failed = broker._sender
            failed.failed = True  # as after a fatal error, which the mock cluster cannot be told to cause
            assert await broker.publish([message()]) is None
            assert broker._sender is not failed

    asyncio.run(run())


def test_risky_topic_settings_are_diagnosed(monkeypatch):
    settings = {"outbox.order": {"min.insync.replicas": "1", "cleanup.policy": "compact"}}
    with mock_kafka() as url:
        publish_all(url, [message()])
        # The mock cluster does not answer requests for settings.
        monkeypatch.setattr("relay.brokers.kafka.KafkaBroker._settings", lambda *_: settings)
        in_sync, compacted = call(url, "diagnose")
    assert "min.insync.replicas" in in_sync
    assert "compacted" in compacted

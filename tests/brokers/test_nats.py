import asyncio
import time

import pytest

from outbox.outcomes import Reject
from relay.brokers import from_url
from relay.brokers.conformance import ids, message, opened
from relay.brokers.nats_consumer import NatsConsumer
from tests.brokers.plain import Nats
from tests.brokers.support import call, peek, publish_all, read_all, subscribe, with_options


@pytest.fixture
def plain(url_of, prefix):
    return Nats(url_of("nats"), prefix)


def test_trimming_spares_recent_messages_and_what_any_group_needs(plain, prefix):
    def stored():
        return plain.on_stream(lambda js: js.stream_info(f"{prefix}_order")).state.messages

    subscribe(plain.url, group="audit")
    read, unread = [message() for _ in range(5)], [message() for _ in range(4)]
    publish_all(plain.url, read)
    read_all(plain.url, read, group="audit")
    publish_all(plain.url, unread)
    read_all(plain.url, read + unread)
    assert stored() == 9
    time.sleep(0.01)
    publish_all(with_options(plain.url, "retention=1ms"), [message()])
    assert stored() == 5
    assert ids(read_all(plain.url, unread, group="audit"))[:4] == ids(unread)


def test_a_message_lost_on_its_way_is_not_acknowledged_with_the_next(plain, monkeypatch):
    sent = [message(key="k") for _ in range(3)]
    publish_all(plain.url, sent)
    arrive = NatsConsumer._arrive
    with monkeypatch.context() as patch:
        patch.setattr(
            NatsConsumer,
            "_arrive",
            lambda self, reader, got: got.headers.get("ce-id") == sent[0].id or arrive(self, reader, got),
        )
        with pytest.raises(ConnectionError, match="lost on its way"):
            read_all(plain.url, sent[1:])
    assert ids(read_all(plain.url, sent)) == ids(sent)


def test_a_backlog_of_large_messages_comes_in_several_pulls(plain):
    sent = [message(body=b"x" * 900_000) for _ in range(40)]
    publish_all(plain.url, sent)
    assert ids(read_all(plain.url, sent)) == ids(sent)


def test_takeovers_leave_one_consumer_and_unsubscribing_none(plain, prefix):
    publish_all(plain.url, [message()])
    for _ in range(3):
        peek(plain.url, 1)
    assert len(plain.on_stream(lambda js: js.consumers_info(f"{prefix}_order"))) == 1
    call(plain.url, "unsubscribe", "billing", ["order.#"], [])
    assert plain.on_stream(lambda js: js.consumers_info(f"{prefix}_order")) == []


def test_a_streams_own_limits_are_reported(plain):
    url = with_options(plain.url, plain.adopt(max_msg_size=1000, max_age=3600, storage="memory"))
    large = message(body=b"x" * 1000)
    failures = call(url, "publish", [message(), large])
    assert list(failures) == [large.id]
    assert isinstance(failures[large.id], Reject)
    risks = " ".join(call(url, "diagnose"))
    assert all(remedy in risks for remedy in ("file storage", "max_age", "three replicas"))


def test_a_deleted_stream_is_an_outage_and_is_made_again(plain, prefix):
    async def run():
        async with opened(from_url(plain.url)) as broker:
            await broker.publish([message()])
            await asyncio.to_thread(plain.on_stream, lambda js: js.delete_stream(f"{prefix}_order"))
            with pytest.raises(ConnectionError, match="No JetStream stream"):
                await broker.publish([message()])
            assert await broker.publish([message()]) is None

    asyncio.run(run())

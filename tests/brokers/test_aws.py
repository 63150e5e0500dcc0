import asyncio

import pytest
from botocore.exceptions import ClientError

from outbox.errors import ConfigurationError
from outbox.outcomes import Reject, RetryLater, Unrouted
from relay.brokers import from_url
from relay.brokers.conformance import ids, message, opened
from tests.brokers.plain import Sqs
from tests.brokers.support import aws_client, call, peek, publish_all, read_all, subscribe, with_options


def publish_with(url, send_batch, messages):
    """moto never fails a part of a batch, so `send_batch` plays AWS."""

    async def run():
        async with opened(from_url(url)) as broker:
            broker._client.send_message_batch = lambda QueueUrl, Entries: send_batch(Entries)
            return await broker.publish(messages)

    return asyncio.run(run())


def test_failed_entries_of_a_successful_call_are_not_sent(url_of):
    failed = [{"Id": "1", "Code": "InvalidMessageContents"}, {"Id": "2", "Code": "InternalError"}]
    sent = [message(id=str(n)) for n in range(4)]
    failures = publish_with(url_of("sqs"), lambda _: {"Successful": [{"Id": "0"}], "Failed": failed}, sent)
    assert {id_: type(error) for id_, error in failures.items()} == {
        "1": Reject,
        "2": RetryLater,
        "3": RetryLater,
    }


def test_an_entry_that_fails_the_whole_call_is_found(url_of):
    def send_batch(entries):
        if any(entry["MessageBody"] == "bad" for entry in entries):
            raise ClientError({"Error": {"Code": "InvalidParameterValue"}}, "SendMessageBatch")
        return {"Successful": entries}

    failures = publish_with(url_of("sqs"), send_batch, [message(), message(id="1", body=b"bad"), message()])
    assert {id_: type(error) for id_, error in failures.items()} == {"1": Reject}


def test_throttling_is_an_outage(url_of):
    def send_batch(entries):
        raise ClientError({"Error": {"Code": "RequestThrottled"}}, "SendMessageBatch")

    with pytest.raises(ConnectionError, match="RequestThrottled"):
        publish_with(url_of("sqs"), send_batch, [message(), message()])


def test_large_messages_are_spread_over_calls(url_of):
    sent = [message(body=b"x" * 400_000) for _ in range(4)]
    publish_all(url_of("sqs"), sent)
    assert set(ids(read_all(url_of("sqs"), sent))) == set(ids(sent))


def test_a_second_group_is_refused_until_the_first_leaves(url_of):
    url = url_of("sqs")
    subscribe(url)
    with pytest.raises(ConfigurationError, match="serves the group 'billing'"):
        subscribe(url, group="audit")
    call(url, "unsubscribe", "billing", ["order.#"], [])
    subscribe(url, group="audit")


def test_a_standard_queue_is_unordered(url_of, prefix):
    plain = Sqs(url_of("sqs"), prefix)
    url = with_options(plain.url, plain.adopt())
    assert from_url(plain.url).ordered
    assert not from_url(url).ordered
    assert "keeps no order" in call(url, "diagnose")[0]


def test_an_sns_topic_without_subscription_is_unrouted(url_of):
    assert isinstance(call(url_of("sns"), "publish", [message(id="1")])["1"], Unrouted)
    assert "no subscription" in call(url_of("sns"), "diagnose")[0]


@pytest.mark.parametrize("raw", ["true", "false"])
def test_sns_delivers_to_sqs_with_or_without_its_wrapper(url_of, aws_endpoint, prefix, raw):
    sns, plain = aws_client("sns", aws_endpoint), Sqs(url_of("sqs"), prefix)
    queue_url = with_options(plain.url, plain.adopt())
    topic = sns.create_topic(Name=prefix)["TopicArn"]
    queue = plain.client.get_queue_attributes(QueueUrl=plain.queue, AttributeNames=["QueueArn"])["Attributes"]
    sns.subscribe(
        TopicArn=topic, Protocol="sqs", Endpoint=queue["QueueArn"], Attributes={"RawMessageDelivery": raw}
    )
    sent = message(key="k", body=b"\xff")
    publish_all(with_options(url_of("sns"), f"stream.order={topic}"), [sent])
    sns.publish(TopicArn=topic, Message='{"total":5}')
    ours, foreign = peek(queue_url, 2)
    assert (ours.id, ours.key, ours.body) == (sent.id, "k", b"\xff")
    assert foreign.payload == {"total": 5}

"""Amazon SQS: a FIFO queue per first word. A queue has one copy of a message, so it serves one group."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from outbox.broker import Consumer
from outbox.errors import ConfigurationError
from outbox.message import Message
from relay.brokers.aws import AwsBroker, decode
from relay.brokers.common import CheckingConsumer, Every
from relay.brokers.names import needs_discovery, safe_name

_OWNER_TAG = "sagabox-group"
_LONGEST_RETENTION = 14 * 86400


class SqsBroker(AwsBroker):
    """`sqs://[key id:secret@][region]`. `?visibility=` bounds the wait for what a dead relay held."""

    service = "sqs"
    body_field = "MessageBody"
    default_max_size = 1024 * 1024

    async def subscribe(self, group: str, patterns: Sequence[str]) -> None:
        for queue in await self._queues(patterns):
            await self._call(self._claim, queue, group)

    async def unsubscribe(self, group: str, patterns: Sequence[str], kept: Sequence[str]) -> None:
        for queue in (await self._queues(patterns)).keys() - (await self._queues(kept)).keys():
            if await self._call(self._owner, queue) == safe_name(group, 200):
                await self._call(self._client.untag_queue, QueueUrl=queue, TagKeys=[_OWNER_TAG])

    @asynccontextmanager
    async def consume(self, group: str, patterns: Sequence[str]) -> AsyncIterator[Consumer]:
        self._destinations.clear()
        consumer = _SqsConsumer(self, group, patterns)
        try:
            yield consumer
        finally:
            await consumer.close()

    async def diagnose(self) -> Sequence[str]:
        risks = []
        for queue in await self._queues(["#"]):
            reply = await self._call(
                self._client.get_queue_attributes, QueueUrl=queue, AttributeNames=["All"]
            )
            findings = {
                "is a standard queue, which keeps no order. Use a FIFO queue.": not queue.endswith(".fifo"),
                "deletes unread messages sooner than it must. Set MessageRetentionPeriod to 14 days.": (
                    int(reply["Attributes"]["MessageRetentionPeriod"]) < _LONGEST_RETENTION
                ),
                "has a redrive policy, so a database outage can move messages out of their order. Remove "
                "it: the relay keeps dead letters itself.": "RedrivePolicy" in reply["Attributes"],
            }
            name = queue.rpartition("/")[2]
            risks += [f"The SQS queue {name!r} {risk}" for risk, found in findings.items() if found]
        return risks

    def _init_service(self) -> None:
        self._visibility = min(math.ceil(self._options.duration("visibility", 30)), 12 * 3600)

    async def _queues(self, patterns: Sequence[str]) -> dict[str, str]:
        """The URLs of the queues that the patterns need, each with the topic of its foreign messages."""
        queues = await self._call(self._discover) if needs_discovery(patterns) else {}
        return queues | {await self._destination(word): word for word in self._streams.words(patterns)[::-1]}

    def _discover(self) -> dict[str, str]:
        start = f"{self._streams.prefix}--"
        pages = self._client.get_paginator("list_queues").paginate(
            QueueNamePrefix=start, PaginationConfig={"PageSize": 1000}
        )
        return {
            queue: queue.rpartition("/")[2].removeprefix(start).removesuffix(".fifo")
            for queue in pages.search("QueueUrls[]")
            if queue and queue.endswith(".fifo")
        }

    def _owner(self, queue: str) -> str | None:
        owner: str | None = self._client.list_queue_tags(QueueUrl=queue).get("Tags", {}).get(_OWNER_TAG)
        return owner

    def _claim(self, queue: str, group: str) -> None:
        """A second group would take messages that the first one needs, so the queue records its group."""
        if self._owner(queue) is None:
            self._client.tag_queue(QueueUrl=queue, Tags={_OWNER_TAG: safe_name(group, 200)})
        if (owner := self._owner(queue)) not in (None, safe_name(group, 200)):
            raise ConfigurationError(
                f"The SQS queue {queue.rpartition('/')[2]!r} serves the group {owner!r}, and SQS cannot give "
                f"{group!r} a copy. Use one group, or publish to SNS and give each service its own queue."
            )

    def _locate(self, name: str) -> str:
        if "://" in name:
            return name
        with suppress(self._client.exceptions.QueueDoesNotExist):
            return str(self._client.get_queue_url(QueueName=name)["QueueUrl"])
        if not self._create:
            raise ConfigurationError(f"SQS has no queue {name!r}. Create it, or drop create=false.")
        attributes = {"MessageRetentionPeriod": str(_LONGEST_RETENTION)}
        if name.endswith(".fifo"):
            attributes |= {
                "FifoQueue": "true",
                "DeduplicationScope": "messageGroup",
                "FifoThroughputLimit": "perMessageGroupId",
            }
        return str(self._client.create_queue(QueueName=name, Attributes=attributes)["QueueUrl"])

    def _send_batch(self, destination: str, entries: list[dict[str, Any]]) -> Any:
        return self._client.send_message_batch(QueueUrl=destination, Entries=entries)


class _SqsConsumer(CheckingConsumer):
    """A FIFO queue withholds a key while any of its messages is in flight, so a takeover keeps order."""

    def __init__(self, broker: SqsBroker, group: str, patterns: Sequence[str]) -> None:
        self._broker, self._client, self._group, self._patterns = broker, broker._client, group, patterns
        self._words: dict[str, str] = {}
        self._discovery = Every(5)
        self._polls: dict[str, asyncio.Task[list[Any]]] = {}
        self._quiet: set[str] = set()
        self._waiting: list[tuple[str, Any]] = []
        self._received: list[tuple[str, Any]] = []

    async def _take(self, limit: int, wait: float) -> Sequence[Message[Any]]:
        if not self._waiting:
            await self._poll(limit, wait)
        taken, self._waiting = self._waiting[:limit], self._waiting[limit:]
        self._received += taken
        if taken:
            self._quiet.clear()
        return [decode(message, self._words[queue]) for queue, message in taken]

    async def _is_drained(self) -> bool:
        """Whether each queue's latest poll came back empty, since this was last true."""
        if self._words.keys() - self._quiet or await self._claim_new_queues():
            return False
        self._quiet.clear()
        return True

    async def acknowledge(self) -> None:
        received, self._received = self._received, []
        await self._for_each(received, self._client.delete_message_batch, {})

    async def close(self) -> None:
        """Hand back what was not acknowledged, so that a successor need not wait for it."""
        with suppress(TimeoutError, ClientError, BotoCoreError):
            async with asyncio.timeout(5):
                polls = await asyncio.gather(*self._polls.values(), return_exceptions=True)
                for queue, messages in zip(self._polls, polls, strict=True):
                    self._waiting += (
                        [(queue, each) for each in messages] if isinstance(messages, list) else []
                    )
                release = self._client.change_message_visibility_batch
                await self._for_each(self._received + self._waiting, release, {"VisibilityTimeout": 0})

    async def _claim_new_queues(self) -> bool:
        queues = await self._broker._queues(self._patterns)
        new = queues.keys() - self._words.keys()
        for queue in new:
            await self._broker._call(self._broker._claim, queue, self._group)
        self._words |= queues
        return bool(new)

    async def _poll(self, limit: int, wait: float) -> None:
        if self._discovery.due():
            await self._claim_new_queues()
        for queue in self._words.keys() - self._polls.keys():
            self._polls[queue] = asyncio.create_task(self._broker._call(self._fetch, queue, limit))
        if not self._polls:
            await asyncio.sleep(wait)
            return
        await asyncio.wait(self._polls.values(), timeout=wait, return_when=asyncio.FIRST_COMPLETED)
        for queue in [queue for queue, poll in self._polls.items() if poll.done()]:
            self._quiet.add(queue)
            self._waiting += [(queue, message) for message in self._polls.pop(queue).result()]

    def _fetch(self, queue: str, limit: int) -> list[Any]:
        messages: list[Any] = []
        stop = time.monotonic() + self._broker._visibility / 10
        while True:
            page = self._client.receive_message(
                QueueUrl=queue,
                MaxNumberOfMessages=10,
                WaitTimeSeconds=0 if messages else 1,  # short enough for a prompt shutdown
                VisibilityTimeout=self._broker._visibility,
                MessageAttributeNames=["All"],
                MessageSystemAttributeNames=["MessageGroupId", "SentTimestamp"],
            ).get("Messages", [])
            messages += page
            if len(page) < 10 or len(messages) >= min(limit, 200) or time.monotonic() > stop:
                return messages

    async def _for_each(self, messages: list[tuple[str, Any]], call: Any, fields: Mapping[str, int]) -> None:
        # An entry that fails comes again after the visibility timeout, and is recognised by its id.
        entries = defaultdict(list)
        for place, (queue, message) in enumerate(messages):
            entries[queue].append({"Id": str(place), "ReceiptHandle": message["ReceiptHandle"], **fields})
        calls = [
            self._broker._call(call, QueueUrl=queue, Entries=each[start : start + 10])
            for queue, each in entries.items()
            for start in range(0, len(each), 10)
        ]
        await asyncio.gather(*calls)

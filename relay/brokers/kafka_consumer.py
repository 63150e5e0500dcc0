"""Reading from Kafka.

The relay's lease already picks one reader per group, so it assigns itself every partition and uses
the Kafka group only to store offsets. No rebalance delays a takeover, and all that a paused
predecessor can do is commit an older offset, which repeats messages.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import confluent_kafka
from confluent_kafka import OFFSET_END, KafkaError, KafkaException, TopicPartition

from outbox.message import Message
from relay.brokers.common import CheckingConsumer, Every
from relay.brokers.envelope import Envelope, text
from relay.brokers.names import Streams, needs_discovery

T = TypeVar("T")

ENVELOPE = Envelope("ce_")
TIMEOUT = 5

_DEFAULTS = {
    "log_level": 2,
    "auto.offset.reset": "earliest",
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 20,
    "queued.max.messages.kbytes": 16_384,
    "session.timeout.ms": 10_000,  # also how long a commit waits for its coordinator
}
_FIXED = {"enable.auto.commit": False, "enable.auto.offset.store": False, "enable.partition.eof": True}


class KafkaConsumer(CheckingConsumer):
    """The client blocks, so every call runs on one thread of its own."""

    def __init__(self, config: Mapping[str, Any], streams: Streams, patterns: Sequence[str]) -> None:
        self._client: Any = confluent_kafka.Consumer({**_DEFAULTS, **config, **_FIXED})
        self._streams, self._patterns = streams, patterns
        self._thread = ThreadPoolExecutor(1, "sagabox-kafka")
        self._words: dict[str, str] = {}
        self._committed: dict[tuple[str, int], int] = {}  # negative before a partition's first commit
        self._received: dict[tuple[str, int], int] = {}
        self._reached: dict[tuple[str, int], int] = {}
        self._discovery = Every(2 if needs_discovery(patterns) else 10)
        self._renewal = Every(3600)

    async def _take(self, limit: int, wait: float) -> Sequence[Message[Any]]:
        return await self._call(self._receive, limit, min(0.5, wait))

    async def _is_drained(self) -> bool:
        return await self._call(self._has_reached_the_ends)

    async def acknowledge(self) -> None:
        received, self._received = self._received, {}
        await self._call(self._commit, received)

    async def close(self) -> None:
        closing = self._thread.submit(self._client.close)
        self._thread.shutdown(wait=False)
        with suppress(TimeoutError, KafkaException):
            await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(closing)), TIMEOUT)

    async def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def _receive(self, limit: int, wait: float) -> list[Message[Any]]:
        if self._discovery.due():
            self._assign()
        if self._renewal.due():  # Kafka forgets an offset that nobody commits for a week
            self._commit({place: offset for place, offset in self._committed.items() if offset >= 0})
        first = self._client.poll(wait)  # `consume` alone would wait for a full batch
        if first is None:
            return []
        messages = []
        for record in [first, *(self._client.consume(limit - 1, 0) if limit > 1 else ())]:
            if (error := record.error()) is None:
                messages.append(self._decode(record))
            elif error.code() == KafkaError._PARTITION_EOF:
                self._reached[record.topic(), record.partition()] = record.offset()
            else:
                raise KafkaException(error)
        return messages

    def _has_reached_the_ends(self) -> bool:
        if needs_discovery(self._patterns):
            self._assign()
        asked = [TopicPartition(*place, OFFSET_END) for place in self._committed]
        ends = _checked(self._client.offsets_for_times(asked, TIMEOUT)) if asked else []
        return all(end.offset <= self._reached.get((end.topic, end.partition), 0) for end in ends)

    def _assign(self) -> None:
        if needs_discovery(self._patterns):
            topics = self._client.list_topics(timeout=TIMEOUT).topics
        else:
            names = self._streams.needed(self._patterns)
            topics = {name: self._client.list_topics(name, TIMEOUT).topics[name] for name in names}
        self._words |= self._streams.needed(self._patterns, self._streams.words_in(topics))
        new = []
        for name in self._words.keys() & topics.keys():
            if (error := topics[name].error) and error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                raise KafkaException(error)
            new += [
                TopicPartition(name, n) for n in topics[name].partitions if (name, n) not in self._committed
            ]
        if new:
            positions = _checked(self._client.committed(new, TIMEOUT))
            self._committed |= {(each.topic, each.partition): each.offset for each in positions}
            self._client.incremental_assign(positions)

    def _commit(self, offsets: Mapping[tuple[str, int], int]) -> None:
        if offsets:
            positions = [TopicPartition(*place, offset) for place, offset in offsets.items()]
            _checked(self._client.commit(offsets=positions, asynchronous=False))
            self._committed |= offsets

    def _decode(self, record: Any) -> Message[Any]:
        topic, partition, offset, key = record.topic(), record.partition(), record.offset(), record.key()
        self._received[topic, partition] = self._reached[topic, partition] = offset + 1
        milliseconds = record.timestamp()[1]
        try:
            headers = {name: text(value) for name, value in record.headers() or ()}
        except (UnicodeDecodeError, SystemError):  # the client cannot read a name that is not UTF-8
            headers = {}
        return ENVELOPE.message(
            headers,
            record.value() or b"",
            id=f"{topic}:{partition}:{offset}:{milliseconds}",  # a new topic counts from 0 again
            topic=self._words[topic],
            key=_key(key) if key else None,
            timestamp=milliseconds / 1000,
        )


def _key(raw: bytes) -> str:
    """Foreign keys are often binary, such as a Java long or Avro."""
    with suppress(UnicodeDecodeError):
        if b"\0" not in raw:
            return raw.decode()
    return raw.hex()


def _checked(positions: list[Any]) -> list[Any]:
    for position in positions:
        if position.error:
            raise KafkaException(position.error)
    return positions

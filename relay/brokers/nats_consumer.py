"""Reading from JetStream in order, whatever a predecessor still does.

A group's position in a stream is a durable consumer named `<group>-<random>`. Each new reader makes
its own, just past what the earlier ones had acknowledged, and then deletes those. So it begins with
what they left, and a paused predecessor has nothing left to pull from.
"""

import re
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from nats.aio.msg import Msg

from outbox.message import Message
from relay.brokers.common import Arrivals, CheckingConsumer, Every
from relay.brokers.envelope import Envelope
from relay.brokers.names import safe_name
from relay.brokers.nats_link import TIMEOUT, JetStreamError, Link

ENVELOPE = Envelope(
    content_type="ce-datacontenttype", reserved="(?i)nats-.*|status|description", escaped=True
)

_SECOND = 10**9
_PULL_SECONDS = 3


def acknowledged(consumer: Any) -> int:
    """The stream sequence up to which a consumer needs nothing."""
    return int(max(consumer["ack_floor"]["stream_seq"], consumer["config"].get("opt_start_seq", 1) - 1))


async def positions(link: Link, stream: str, group: str) -> list[Any]:
    is_ours = re.compile(rf"{safe_name(group, 40)}-[0-9a-f]{{12}}").fullmatch
    return [
        each for each in await link.listed(f"CONSUMER.LIST.{stream}", "consumers") if is_ours(each["name"])
    ]


async def add_position(link: Link, stream: str, group: str, after: int) -> str:
    name = f"{safe_name(group, 40)}-{secrets.token_hex(6)}"
    config = {
        "durable_name": name,
        "deliver_policy": "by_start_sequence",
        "opt_start_seq": after + 1,
        "ack_policy": "all",
        "ack_wait": 365 * 86400 * _SECOND,  # a successor redelivers, never a timer
        "max_ack_pending": 20_000,
    }
    await link.api(f"CONSUMER.DURABLE.CREATE.{stream}.{name}", stream_name=stream, config=config)
    return name


async def remove_positions(link: Link, stream: str, consumers: Sequence[Any]) -> None:
    for consumer in consumers:
        with suppress(JetStreamError):  # another relay was faster
            await link.api(f"CONSUMER.DELETE.{stream}.{consumer['name']}")


@dataclass
class _Reader:
    consumer: str  # "<stream>.<name>"
    inbox: str
    delivered: int = 0
    owed: int = 0  # what the open pull request may still bring
    overdue: float = 0


class NatsConsumer(CheckingConsumer):
    def __init__(
        self,
        link: Link,
        group: str,
        find_streams: Callable[[], Awaitable[set[str]]],
        topic_of: Callable[[str], str],
    ) -> None:
        self._link, self._group, self._find_streams, self._topic_of = link, group, find_streams, topic_of
        self._readers: dict[str, _Reader] = {}
        self._discovery = Every(2)
        self._arrivals: Arrivals[tuple[Msg, list[str]]] = Arrivals()
        self._received: dict[str, str] = {}
        link.on_close.add(partial(self._arrivals.fail, ConnectionError("The connection to NATS closed.")))

    async def _take(self, limit: int, wait: float) -> Sequence[Message[Any]]:
        if self._discovery.due():
            await self._take_over_new_streams()
        if len(self._arrivals) < limit:
            for reader in self._readers.values():
                await self._pull(reader, limit)
        return [self._decode(*each) for each in await self._arrivals.take(limit, wait)]

    async def _is_drained(self) -> bool:
        await self._take_over_new_streams()
        for reader in self._readers.values():
            info = await self._link.api(f"CONSUMER.INFO.{reader.consumer}")
            if info["num_pending"] or info["delivered"]["consumer_seq"] > reader.delivered:
                return False
        return not self._arrivals

    async def _take_over_new_streams(self) -> None:
        for stream in await self._find_streams() - self._readers.keys():
            await self._take_over(stream)

    async def acknowledge(self) -> None:
        received, self._received = self._received, {}
        for subject in received.values():
            await self._link.client.request(subject, timeout=TIMEOUT / 2)

    async def _take_over(self, stream: str) -> None:
        earlier = await positions(self._link, stream, self._group)
        name = await add_position(self._link, stream, self._group, max(map(acknowledged, earlier), default=0))
        await remove_positions(self._link, stream, earlier)
        reader = self._readers[stream] = _Reader(f"{stream}.{name}", self._link.client.new_inbox())

        async def arrive(message: Msg) -> None:
            self._arrive(reader, message)

        await self._link.client.subscribe(reader.inbox, cb=arrive, pending_bytes_limit=0)

    async def _pull(self, reader: _Reader, limit: int) -> None:
        if reader.owed > 0:
            if time.monotonic() < reader.overdue:
                return
            await self._link.api(f"CONSUMER.INFO.{reader.consumer}")  # raises if it was taken over
        reader.owed, reader.overdue = limit, time.monotonic() + _PULL_SECONDS + 2
        most = max(16_000_000, 2 * self._link.client.max_payload)
        request = msgspec.json.encode({"batch": limit, "expires": _PULL_SECONDS * _SECOND, "max_bytes": most})
        subject = f"{self._link.api_prefix}.CONSUMER.MSG.NEXT.{reader.consumer}"
        await self._link.client.publish(subject, request, reader.inbox)

    def _arrive(self, reader: _Reader, message: Msg) -> None:
        if not message.reply:  # a status, which ends the pull request
            status = message.headers or {}
            description = status.get("Description", "")
            if status.get("Status") == "408" or "MaxBytes" in description or "Completed" in description:
                reader.owed = 0
                self._arrivals.wake()
            else:
                self._arrivals.fail(ConnectionError(f"JetStream ended the consumer: {description or status}"))
            return
        # $JS.ACK.[domain.account.]stream.consumer.deliveries.stream seq.consumer seq.time.pending
        tokens = message.reply.split(".")
        tokens = tokens[2:] if len(tokens) == 9 else tokens[4:]
        reader.delivered += 1
        reader.owed -= 1
        if int(tokens[4]) == reader.delivered:
            self._arrivals.add((message, tokens))
        else:  # acknowledging this one would also acknowledge the one that went missing
            self._arrivals.fail(ConnectionError("A message was lost on its way from NATS; reading again."))

    def _decode(self, message: Msg, tokens: list[str]) -> Message[Any]:
        stream, _, _, sequence, _, stored = tokens[:6]
        self._received[stream] = message.reply
        return ENVELOPE.message(
            message.headers or {},
            message.data,
            id=f"{stream}:{sequence}:{stored}",  # with the time, since a new stream counts from 1 again
            topic=self._topic_of(message.subject),
            timestamp=int(stored) / _SECOND,
        )

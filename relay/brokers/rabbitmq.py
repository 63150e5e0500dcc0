"""RabbitMQ: one topic exchange, and a quorum queue per group.

It uses aiormq, the protocol layer of aio-pika, because a closed connection must fail the publishes
in flight instead of being mended behind the relay's back.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import quote, urlencode

import aiormq
from aiormq import Channel
from aiormq.abc import AbstractConnection, DeliveredMessage
from aiormq.exceptions import ChannelNotFoundEntity, ChannelPreconditionFailed, DeliveryError, PublishError
from pamqp.commands import Basic

from outbox.broker import Broker, Consumer
from outbox.durations import Duration
from outbox.errors import ConfigurationError
from outbox.message import Message, new_id
from outbox.outcomes import Reject, Unrouted
from outbox.topics import stream_of
from relay.brokers.common import Arrivals, CheckingConsumer, too_large, with_outages
from relay.brokers.envelope import Envelope, text
from relay.brokers.names import Streams, digest, needs_discovery, safe_name
from relay.brokers.urls import BrokerUrl, tls_context

_ENVELOPE = Envelope(
    reserved="B?CC|x-(delivery-count|acquired-count|death|(first|last)-death-.*|delay)",
    other_prefixes=("cloudEvents_", "cloudEvents:"),
)
_NAME = r"[A-Za-z0-9_.:@#,/ -]{1,127}"
_QUEUE_ARGUMENTS: dict[str, Any] = {
    "x-queue-type": "quorum",
    "x-single-active-consumer": True,
    # Version 4 drops a message after 20 redeliveries. Version 3, given no limit, requeues at the back.
    "x-delivery-limit": 2**31 - 1,
    "x-overflow": "reject-publish",  # should a policy limit the length, wait rather than drop the oldest
}


class RabbitMQBroker(Broker):
    """`amqp://[user:password@]host[:port][/vhost]`, or `amqps://` for TLS."""

    kind = "rabbitmq"

    def __init__(
        self,
        url: str,
        *,
        prefix: str = "outbox",
        exchange: str | None = None,
        streams: Mapping[str, str] | None = None,
        queues: Mapping[str, str] | None = None,
        create: bool = True,
        heartbeat: Duration = 5,
        prefetch: int = 1000,
        client_options: Mapping[str, Any] | None = None,
    ) -> None:
        address = BrokerUrl(url, ("amqp", "amqps"))
        address.require_host()
        options = address.options
        self._streams = Streams(options, prefix, streams, legal=_NAME)
        self._exchange = options.text("exchange", exchange or self._streams.prefix)
        self._queues = options.mapping("queue", queues)
        for name in (self._exchange, *self._queues.values()):
            if not re.fullmatch(_NAME, name):
                raise ConfigurationError(f"The exchange or queue name {name!r:.60} must match {_NAME}.")
        self._create = options.flag("create", create)
        self._prefetch = options.count("prefetch", prefetch, most=65535)
        self._heartbeat = max(1, round(options.duration("heartbeat", heartbeat)))
        secure = address.scheme == "amqps"
        files = address.tls_files("amqps", secure=secure)
        self._client_options = {
            **({"context": tls_context(files)} if secure else {}),
            **(client_options or {}),
        }
        query = urlencode(
            {"heartbeat": self._heartbeat, "name": "sagabox", **options.among(("name", "auth"))}
        )
        options.refuse_unknown()
        login = f"{quote(address.user, safe='')}:{quote(address.password, safe='')}@" if address.user else ""
        self._url = f"{address.scheme}://{login}{address.hosts[0]}{address.path or '/'}?{query}"
        self._connection: AbstractConnection | None = None
        self._connecting = asyncio.Lock()
        self._idle: list[Channel] = []
        self._exchanges: set[str] = set()

    async def open(self) -> None:
        await self._connected()

    async def close(self) -> None:
        connection, self._connection, self._connecting = self._connection, None, asyncio.Lock()
        if connection is not None:
            await _close(connection)

    async def publish(self, messages: Sequence[Message[Any]]) -> Mapping[str, Exception] | None:
        failures: dict[str, Exception] = {}
        outages: dict[str, Exception] = {}
        exchanges = {topic: self._exchange_of(topic) for topic in {message.topic for message in messages}}
        for exchange in set(exchanges.values()):
            await self._ensure_exchange(exchange)
        todo = [messages]
        while todo:
            batch = todo.pop()
            unknown = []
            for message, result in zip(batch, await self._send(batch, exchanges), strict=True):
                if not isinstance(result, BaseException):
                    continue
                if isinstance(result, PublishError):
                    failures[message.id] = Unrouted(
                        f"No queue is bound to {message.topic!r} on the exchange "
                        f"{exchanges[message.topic]!r}. Subscribe a group to it, then redrive."
                    )
                elif isinstance(result, DeliveryError):
                    outages[message.id] = ConnectionError("A RabbitMQ queue is full or unavailable.")
                elif isinstance(result, ChannelPreconditionFailed):
                    unknown.append((message, result))
                elif isinstance(result, ValueError | TypeError):
                    failures[message.id] = Reject(f"AMQP cannot carry the message: {result}")
                elif unknown:  # sent after the channel had closed
                    unknown.append((message, unknown[0][1]))
                else:
                    self._exchanges.clear()
                    raise ConnectionError(f"RabbitMQ closed the channel: {result!r}") from result
            # A bad message closes the channel, and everything unconfirmed gets its error. Halve to find it.
            if len(batch) == 1 and unknown:
                failures[batch[0].id] = _refusal(*unknown[0])
            elif suspects := [message for message, _ in unknown]:
                middle = len(suspects) // 2
                todo += filter(None, (suspects[middle:], suspects[:middle]))
        return with_outages(failures, outages, len(messages))

    async def subscribe(self, group: str, patterns: Sequence[str]) -> None:
        queue = self._queue_of(group)
        if not await self._exists("queue", queue):
            async with self._channel() as channel:
                await channel.queue_declare(queue, durable=True, arguments=_QUEUE_ARGUMENTS)
        for exchange, pattern in self._bindings(patterns):
            await self._ensure_exchange(exchange)
            async with self._channel() as channel:
                await channel.queue_bind(queue, exchange, pattern)

    async def unsubscribe(self, group: str, patterns: Sequence[str], kept: Sequence[str]) -> None:
        async with self._channel() as channel:
            if self._create and not kept and group not in self._queues:
                await channel.queue_delete(self._queue_of(group))
                return
            for exchange, pattern in self._bindings(patterns) - self._bindings(kept):
                await channel.queue_unbind(self._queue_of(group), exchange, pattern)

    @asynccontextmanager
    async def consume(self, group: str, patterns: Sequence[str]) -> AsyncIterator[Consumer]:
        self._exchanges.clear()
        await self.subscribe(group, patterns)
        connection = await self._dial()  # its own, since a resource alarm blocks connections that publish
        try:
            channel: Any = await connection.channel(publisher_confirms=False)
            await channel.basic_qos(prefetch_count=self._prefetch)
            yield _RabbitConsumer(channel, self._queue_of(group), self._streams, 6 * self._heartbeat + 10)
        finally:
            await _close(connection)

    async def diagnose(self) -> Sequence[str]:
        await self._connected()
        return [
            f"The queue {queue!r} of the group {group!r} was made by hand, and AMQP does not show its "
            "settings. Check that it is a quorum queue with a single active consumer, and that no "
            "delivery limit, length limit or TTL drops its messages."
            for group, queue in self._queues.items()
        ]

    def _exchange_of(self, topic: str) -> str:
        return self._streams.mapped.get(stream_of(topic), self._exchange)

    def _queue_of(self, group: str) -> str:
        return self._queues.get(group) or f"{self._streams.prefix}.{safe_name(group, 80)}"

    def _bindings(self, patterns: Sequence[str]) -> set[tuple[str, str]]:
        bindings = set()
        for pattern in patterns if self._create else ():
            others = self._streams.mapped.values() if needs_discovery([pattern]) else ()
            bindings |= {(exchange, pattern) for exchange in (self._exchange_of(pattern), *others)}
        return bindings

    async def _send(self, messages: Sequence[Message[Any]], exchanges: Mapping[str, str]) -> list[Any]:
        async with self._channel() as channel:
            sends = [_publish(channel, exchanges[message.topic], message) for message in messages]
            return await asyncio.gather(*sends, return_exceptions=True)

    async def _ensure_exchange(self, exchange: str) -> None:
        if exchange not in self._exchanges:
            if not await self._exists("exchange", exchange):
                async with self._channel() as channel:
                    await channel.exchange_declare(exchange, exchange_type="topic", durable=True)
            self._exchanges.add(exchange)

    async def _exists(self, what: str, name: str) -> bool:
        """Ask before declaring, so that what exists is used with whatever settings it has."""
        try:
            async with self._channel() as channel:
                await getattr(channel, f"{what}_declare")(name, passive=True)
        except ChannelNotFoundEntity:
            if self._create:
                return False
            raise ConfigurationError(
                f"RabbitMQ has no {what} {name!r}. Create it, or drop create=false."
            ) from None
        return True

    @asynccontextmanager
    async def _channel(self) -> AsyncIterator[Channel]:
        """A channel for one caller: returns are matched by message id, so equal ids must not share one."""
        connection = await self._connected()
        self._idle = [channel for channel in self._idle if not channel.is_closed]
        channel: Any = self._idle.pop() if self._idle else await connection.channel(on_return_raises=True)
        try:
            yield channel
        except asyncio.CancelledError:
            # Confirmations are outstanding and the server may be blocking us, so start afresh.
            if self._connection is connection:
                self._connection = None
            await _close(connection)
            raise
        if self._connection is connection:
            self._idle.append(channel)

    async def _connected(self) -> AbstractConnection:
        async with self._connecting:
            if self._connection is None or self._connection.is_closed:
                self._idle, self._exchanges = [], set()
                self._connection = await self._dial()
            return self._connection

    async def _dial(self) -> AbstractConnection:
        async with asyncio.timeout(10):
            return await aiormq.connect(self._url, **self._client_options)


class _RabbitConsumer(CheckingConsumer):
    """Waits until the queue has no other consumer, so that what a predecessor held is back at its head.

    The server drops a paused predecessor when its heartbeats stop.
    """

    def __init__(self, channel: Channel, queue: str, streams: Streams, patience: float) -> None:
        self._channel, self._queue = channel, queue
        self._words = {exchange: word for word, exchange in streams.mapped.items()}
        self._give_up = time.monotonic() + patience
        self._arrivals: Arrivals[DeliveredMessage] = Arrivals()
        self._tag: str | None = None
        self._last = 0

    async def _take(self, limit: int, wait: float) -> Sequence[Message[Any]]:
        await self._attach()
        deliveries = await self._arrivals.take(limit, min(0.25, wait))
        if deliveries:
            self._last = deliveries[-1].delivery_tag or 0
        return [self._decode(delivery) for delivery in deliveries]

    async def _is_drained(self) -> bool:
        if not self._tag:
            return True  # nothing is ours to take while a predecessor holds the queue
        ready = (await self._channel.queue_declare(self._queue, passive=True)).message_count
        # The count leaves out what is being delivered. That comes ahead of a second answer.
        await self._channel.queue_declare(self._queue, passive=True)
        return not ready and not self._arrivals

    async def acknowledge(self) -> None:
        await self._channel.basic_ack(self._last, multiple=True)

    async def _attach(self) -> None:
        if self._channel.is_closed or (self._tag and self._tag not in self._channel.consumers):
            raise ConnectionError(f"RabbitMQ ended the consumer of {self._queue!r}.")
        if self._tag:
            return
        if not (await self._channel.queue_declare(self._queue, passive=True)).consumer_count:
            self._tag = (await self._channel.basic_consume(self._queue, self._arrive)).consumer_tag
        elif time.monotonic() > self._give_up:
            raise ConnectionError(
                f"Another program consumes the queue {self._queue!r}. Stop it, or rename the group."
            )

    async def _arrive(self, delivery: DeliveredMessage) -> None:
        self._arrivals.add(delivery)

    def _decode(self, delivery: DeliveredMessage) -> Message[Any]:
        properties = delivery.header.properties
        headers = {name: text(value) for name, value in (properties.headers or {}).items()}
        for name, value in (
            ("content-type", properties.content_type),
            ("content-encoding", properties.content_encoding),
            ("correlation-id", properties.correlation_id),
            ("reply-to", properties.reply_to),
        ):
            if value:
                headers.setdefault(name, value)
        return _ENVELOPE.message(
            headers,
            delivery.body,
            # RabbitMQ numbers nothing. A hash of the body would merge two equal events, and lose one.
            id=properties.message_id or new_id(),
            topic=delivery.routing_key or self._words.get(delivery.exchange or "", ""),
            timestamp=properties.timestamp.timestamp() if properties.timestamp else None,
        )


async def _publish(channel: Channel, exchange: str, message: Message[Any]) -> object:
    headers: dict[str, Any] = _ENVELOPE.headers(message)
    properties = Basic.Properties(
        content_type=headers.pop("content-type"),
        headers=headers,
        delivery_mode=2,
        message_id=message.id if len(message.id.encode()) < 256 else digest(message.id),
    )
    return await channel.basic_publish(
        message.body,
        exchange=exchange,
        routing_key=message.topic,
        properties=properties,
        mandatory=True,
        wait=False,
    )


def _refusal(message: Message[Any], error: Exception) -> Reject:
    if limit := re.search(r"larger than (?:configured )?max size (\d+)", str(error)):
        return too_large(len(message.body), int(limit[1]), "raise RabbitMQ's max_message_size")
    return Reject(f"RabbitMQ refused the message: {error}")


async def _close(connection: AbstractConnection) -> None:
    with suppress(Exception):  # it is being thrown away, and may be dead already
        async with asyncio.timeout(2):
            # Other callers get this error. By default they would get CancelledError.
            await connection.close(ConnectionError("The connection to RabbitMQ was closed."))

"""NATS JetStream: the subject is `<prefix>.<topic>`, and each first word has a stream."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from typing import Any

from nats.errors import Error as NatsError

from outbox.broker import Broker, Consumer
from outbox.durations import Duration
from outbox.errors import ConfigurationError
from outbox.message import Message
from outbox.outcomes import Reject
from outbox.topics import stream_of
from relay.brokers.common import Every, log, too_large, with_outages
from relay.brokers.names import Streams, needs_discovery, safe_name
from relay.brokers.nats_consumer import (
    ENVELOPE,
    NatsConsumer,
    acknowledged,
    add_position,
    positions,
    remove_positions,
)
from relay.brokers.nats_link import JetStreamError, Link
from relay.brokers.urls import BrokerUrl, tls_context

_MADE_BY_US = "Created by sagabox, which removes old messages once every consumer has acknowledged them."
_TOO_LARGE = (10054, 10097)  # the message, and its headers


class NatsBroker(Broker):
    """`nats://[user:password@ or token@]host[:port][,host...]`, or `nats+tls://` for TLS."""

    kind = "nats"

    def __init__(
        self,
        url: str,
        *,
        prefix: str = "outbox",
        streams: Mapping[str, str] | None = None,
        create: bool = True,
        replicas: int = 1,
        retention: Duration = "7d",
        domain: str = "",
        client_options: Mapping[str, Any] | None = None,
    ) -> None:
        address = BrokerUrl(url, ("nats", "nats+tls", "tls"), several_hosts=True)
        address.require_host()
        address.refuse_path()
        options = address.options
        self._streams = Streams(options, prefix, streams, legal=r"[^\s.*>]+(\.[^\s.*>]+)*")
        self._create = options.flag("create", create)
        self._replicas = options.count("replicas", replicas, most=5)
        self._retention = options.duration("retention", retention)
        domain = options.text("domain", domain)
        self._api_prefix = f"$JS.{domain}.API" if domain else "$JS.API"
        secure = address.scheme != "nats"
        files = address.tls_files("nats+tls", secure=secure)
        login = {"user": address.user, "password": address.password}
        self._client_options: dict[str, Any] = {
            "servers": [f"{'tls' if secure else 'nats'}://{host}" for host in address.hosts],
            "name": "sagabox",
            "connect_timeout": options.duration("connect_timeout", 5),
            "max_reconnect_attempts": 1,  # this also bounds the tries of the first connection
            "reconnect_time_wait": 0,
            "ping_interval": 10,
            **(login if address.password else {"token": address.user or None}),
            **({"tls": tls_context(files)} if secure else {}),
            **options.among(
                ("name", "token", "user_credentials", "nkeys_seed", "inbox_prefix", "tls_hostname")
            ),
            **(client_options or {}),
        }
        options.refuse_unknown()
        self._link: Link | None = None
        self._connecting = asyncio.Lock()
        self._found: dict[str, set[str]] = {}
        self._trimming: dict[str, Every] = defaultdict(lambda: Every(300))

    async def open(self) -> None:
        await (await self._connected()).api("INFO")

    async def close(self) -> None:
        link, self._link, self._connecting = self._link, None, asyncio.Lock()
        if link is not None:
            await link.close()

    async def publish(self, messages: Sequence[Message[Any]]) -> Mapping[str, Exception] | None:
        link = await self._connected()
        subjects = {topic: self._subject_of(topic) for topic in {message.topic for message in messages}}
        streams = await self._find(link, list(subjects))
        failures: dict[str, Exception] = {}
        outages: dict[str, Exception] = {}
        sent, outgoing, limit = [], [], link.client.max_payload
        for message in messages:
            headers = ENVELOPE.headers(message)
            all_text = "".join(headers) + "".join(headers.values())
            if "Nats-" in all_text:  # older servers find their own headers anywhere in the block
                headers = {_disarm(name): _disarm(value) for name, value in headers.items()}
                all_text = "".join(headers) + "".join(headers.values())
            # The server counts the headers too, and answers an excess by closing the connection.
            size = len(message.body) + len(all_text) + 4 * len(headers) + 12
            if size > limit:
                failures[message.id] = too_large(size, limit, "raise the NATS server's max_payload")
            else:
                sent.append(message)
                outgoing.append((subjects[message.topic], message.body, headers))
        for message, error in zip(sent, await link.store(outgoing), strict=True):
            if isinstance(error, JetStreamError) and error.code in _TOO_LARGE:
                failures[message.id] = Reject(f"The message is too large for its stream. {error}")
            elif error is not None:
                outages[message.id] = error
        if outages:
            self._found.clear()
        else:
            await self._trim(link, streams)
        return with_outages(failures, outages, len(messages))

    async def subscribe(self, group: str, patterns: Sequence[str]) -> None:
        link = await self._connected()
        self._found.clear()
        for stream in await self._find(link, patterns):
            if not await positions(link, stream, group):
                await add_position(link, stream, group, 0)

    async def unsubscribe(self, group: str, patterns: Sequence[str], kept: Sequence[str]) -> None:
        link = await self._connected()
        joined = await self._find(link, patterns if kept else [*patterns, "#"])
        for stream in joined - await self._find(link, kept):
            await remove_positions(link, stream, await positions(link, stream, group))

    @asynccontextmanager
    async def consume(self, group: str, patterns: Sequence[str]) -> AsyncIterator[Consumer]:
        self._found.clear()
        link = await Link(self._api_prefix).connect(self._client_options)
        try:
            yield NatsConsumer(link, group, partial(self._find, link, patterns), self._topic_of)
        finally:
            await link.close()

    async def diagnose(self) -> Sequence[str]:
        link = await self._connected()
        risks = []
        for stream in sorted(await self._find(link, ["#"], create=False)):
            config = (await link.api(f"STREAM.INFO.{stream}"))["config"]
            limited = max(config["max_msgs"], config["max_bytes"], config.get("max_msgs_per_subject", 0)) > 0
            findings = {
                "is kept in memory, so a restart empties it. Use file storage.": config["storage"] != "file",
                "drops messages that no consumer wants yet. Use limits retention.": (
                    config["retention"] == "interest"
                ),
                "has limits that delete unread messages. Remove max_age, and set discard to new.": (
                    config["max_age"] > 0 or (limited and config["discard"] == "old")
                ),
                "has one replica, so a power cut may lose the last two minutes. Use three replicas, or set "
                "'sync_interval: always' on the server.": config["num_replicas"] == 1,
            }
            risks += [f"The NATS stream {stream!r} {risk}" for risk, found in findings.items() if found]
        return risks

    def _subject_of(self, topic: str) -> str:
        word, dot, rest = topic.partition(".")
        return self._streams.name(word) + dot + rest

    def _topic_of(self, subject: str) -> str:
        for word, root in self._streams.mapped.items():
            if subject == root or subject.startswith(f"{root}."):
                return word + subject[len(root) :]
        return subject.removeprefix(f"{self._streams.prefix}.")

    async def _find(self, link: Link, patterns: Sequence[str], *, create: bool = True) -> set[str]:
        """The JetStream streams that hold these topics. One that exists is used, whatever its name."""
        streams: set[str] = set()
        if needs_discovery(patterns):
            streams.update(await link.listed("STREAM.NAMES", "streams", subject=f"{self._streams.prefix}.>"))
        for word in self._streams.words(map(stream_of, patterns)):
            if not (found := self._found.get(word)):
                root, found = self._streams.name(word), set()
                for subject in (root, f"{root}.>"):
                    found.update(await link.listed("STREAM.NAMES", "streams", subject=subject))
                if not found and create:
                    found = {await self._add_stream(link, word)}
                self._found[word] = found
            streams |= found
        return streams

    async def _add_stream(self, link: Link, word: str) -> str:
        root, name = self._streams.name(word), f"{self._streams.prefix}_{safe_name(word, 60)}"
        if not self._create:
            raise ConfigurationError(f"No NATS stream takes {root}.>. Create one, or drop create=false.")
        await link.api(
            f"STREAM.CREATE.{name}",
            name=name,
            description=_MADE_BY_US,
            subjects=[root, f"{root}.>"],
            storage="file",
            retention="limits",
            discard="new",
            num_replicas=self._replicas,
        )
        return name

    async def _trim(self, link: Link, streams: set[str]) -> None:
        """JetStream's own max_age would also delete what a stopped group has not read."""
        for stream in streams:
            if self._create and self._trimming[stream].due():
                try:
                    if (keep := await self._first_needed(link, stream)) > 1:
                        await link.api(f"STREAM.PURGE.{stream}", seq=keep)
                except (OSError, NatsError) as error:
                    log.warning("The NATS stream %r was not trimmed: %s", stream, error)

    async def _first_needed(self, link: Link, stream: str) -> int:
        info = await link.api(f"STREAM.INFO.{stream}")
        state, cutoff = info["state"], datetime.fromtimestamp(max(0, time.time() - self._retention), UTC)
        if info["config"].get("description") != _MADE_BY_US or not state["messages"]:
            return 0
        if datetime.fromisoformat(state["first_ts"]) >= cutoff:
            return 0
        consumers = await link.listed(f"CONSUMER.LIST.{stream}", "consumers")
        # Search for the first recent message, no further than the slowest consumer. The last one stays.
        low, high = state["first_seq"], min([state["last_seq"], *(acknowledged(c) + 1 for c in consumers)])
        while low < high:
            middle = (low + high) // 2
            stored = (await link.api(f"STREAM.MSG.GET.{stream}", seq=middle))["message"]["time"]
            low, high = (middle + 1, high) if datetime.fromisoformat(stored) < cutoff else (low, middle)
        return int(high)

    async def _connected(self) -> Link:
        async with self._connecting:
            if self._link is None or not self._link.client.is_connected:
                self._found.clear()
                self._link = await Link(self._api_prefix).connect(self._client_options)
            return self._link


def _disarm(text: str) -> str:
    return text.replace("Nats-", "%4Eats-")

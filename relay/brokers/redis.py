"""Redis Streams: a stream per first word, and a consumer group per group."""

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

from outbox.broker import Broker, Consumer
from outbox.chunks import chunks
from outbox.durations import Duration
from outbox.errors import ConfigurationError
from outbox.message import Message
from outbox.outcomes import RetryLater
from outbox.topics import stream_of
from relay.brokers import redis_scripts
from relay.brokers.common import CheckingConsumer, Every, log, too_large, with_outages
from relay.brokers.envelope import Envelope, text
from relay.brokers.names import Streams, needs_discovery
from relay.brokers.urls import BrokerUrl

_ENVELOPE = Envelope(reserved="data")
_CONSUMER = "relay"  # one name for all, so that a successor owns what its predecessor left pending
_UNREAD_RETENTION = 7 * 86400
_TLS_OPTIONS = {"cafile": "ssl_ca_certs", "certfile": "ssl_certfile", "keyfile": "ssl_keyfile"}

Entry = tuple[str, bytes, list[bytes] | None]  # stream, id, and fields unless the entry was deleted


class RedisBroker(Broker):
    """`redis://[user:password@]host[:port][/db]`, or `rediss://` for TLS."""

    kind = "redis"
    stops_key_on_failure = True

    def __init__(
        self,
        url: str,
        *,
        prefix: str = "outbox",
        streams: Mapping[str, str] | None = None,
        create: bool = True,
        retention: Duration = "1d",
        max_size: int = 500_000_000,
        client_options: Mapping[str, Any] | None = None,
    ) -> None:
        address = BrokerUrl(url, ("redis", "rediss"))
        address.require_host()
        if not re.fullmatch("/?[0-9]*/?", address.path):
            raise ConfigurationError("The path of a Redis URL is a database number, as in redis://host/0.")
        options = address.options
        self._url = address.without_options
        self._streams = Streams(options, prefix, streams)
        self._create = options.flag("create", create)
        self._retention = options.duration("retention", retention)
        self._max_size = options.count("max_size", max_size)
        secure = address.scheme == "rediss"
        self._client_options: dict[str, Any] = {
            "socket_timeout": options.duration("socket_timeout", 10),
            "socket_connect_timeout": options.duration("socket_connect_timeout", 5),
            "retry": Retry(NoBackoff(), 0),  # the relay retries
            **({"ssl_check_hostname": True} if secure else {}),
            **{_TLS_OPTIONS[name]: file for name, file in address.tls_files("rediss", secure=secure).items()},
            **options.among(("db", "username", "password", "client_name")),
            **options.among((*_TLS_OPTIONS.values(), "ssl_cert_reqs") if secure else ()),
            **(client_options or {}),
            "protocol": 2,
            "decode_responses": False,
        }
        options.refuse_unknown()
        self._index = f"{self._streams.prefix}:streams"
        self._wildcard_groups = f"{self._streams.prefix}:wildcard-groups"
        self._trimming: dict[str, Every] = defaultdict(lambda: Every(5))
        self._client: Any = None

    async def open(self) -> None:
        if self._client is None:
            self._client = Redis.from_url(self._url, **self._client_options)
            # The client's own parsing is slow, and drops a field that an entry repeats.
            self._client.set_response_callback("XREADGROUP", lambda reply, **_: reply)
        await self._client.ping()

    async def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            await client.aclose()

    async def publish(self, messages: Sequence[Message[Any]]) -> Mapping[str, Exception] | None:
        failures: dict[str, Exception] = {}
        outages: dict[str, Exception] = {}
        stopped: set[str | None] = set()
        names = {topic: self._streams.name(stream_of(topic)) for topic in {each.topic for each in messages}}
        streams = list(set(names.values()))
        places = {topic: streams.index(name) + 2 for topic, name in names.items()}
        if not self._create:
            await self._require(streams)
        # The server does nothing else while a script runs, so a large batch goes in parts.
        for chunk in chunks(messages, lambda message: len(message.body), size=8_000_000, count=1000):
            sent, entries = [], []
            for message in chunk:
                if message.key in stopped:
                    failures[message.id] = _stopped()
                elif len(message.body) > self._max_size:
                    failures[message.id] = too_large(len(message.body), self._max_size, "raise max_size")
                    stopped |= {message.key} - {None}
                else:
                    entry = [places[message.topic], message.key or False, len(message.body)]
                    for field in _ENVELOPE.headers(message).items():
                        entry += field
                    sent.append(message)
                    entries.append(entry)
            arguments = msgspec.msgpack.encode(entries), b"".join([message.body for message in sent])
            reply = await self._client.eval(
                redis_scripts.PUBLISH, len(streams) + 1, self._index, *streams, *arguments
            )
            for place, error in zip(reply[::2], reply[1::2], strict=True):
                message = sent[place - 1]
                stopped |= {message.key} - {None}
                outages[message.id] = (
                    ResponseError(f"Redis refused {names[message.topic]!r}: {text(error)}")
                    if error
                    else _stopped()
                )
        await self._trim(streams)
        return with_outages(failures, outages, len(messages))

    async def subscribe(self, group: str, patterns: Sequence[str]) -> None:
        if needs_discovery(patterns):
            await self._client.sadd(self._wildcard_groups, group)
        await self._join(group, self._streams.needed(patterns, await self._discover(patterns, scan=True)))

    async def unsubscribe(self, group: str, patterns: Sequence[str], kept: Sequence[str]) -> None:
        if needs_discovery(kept):
            return
        await self._client.srem(self._wildcard_groups, group)
        patterns = patterns if kept else [*patterns, "#"]
        joined = self._streams.needed(patterns, await self._discover(patterns, scan=True))
        for stream in joined.keys() - self._streams.needed(kept).keys():
            if await self._client.exists(stream):
                await self._client.xgroup_destroy(stream, group)

    @asynccontextmanager
    async def consume(self, group: str, patterns: Sequence[str]) -> AsyncIterator[Consumer]:
        await self.subscribe(group, patterns)  # a server without persistence forgets its groups
        yield _RedisConsumer(self, group, patterns)

    async def diagnose(self) -> Sequence[str]:
        info = await self._client.info()
        risks = []
        if not info.get("aof_enabled"):
            risks.append(
                "Redis keeps no append-only file, so a restart loses messages that it acknowledged. "
                "Set 'appendonly yes' and 'appendfsync always'."
            )
        else:
            try:
                fsync = (await self._client.config_get("appendfsync")).get("appendfsync")
            except ResponseError:  # hosted servers refuse CONFIG
                fsync = "always"
            if fsync != "always":
                risks.append(
                    f"Redis has 'appendfsync {fsync}', so a power cut loses the latest messages that it "
                    "acknowledged. Set 'appendfsync always'."
                )
        if str(policy := info.get("maxmemory_policy")).startswith("allkeys"):
            risks.append(
                f"Redis has 'maxmemory-policy {policy}', so it may evict a whole stream. "
                "Set 'maxmemory-policy noeviction'."
            )
        return risks

    async def _discover(self, patterns: Sequence[str], *, scan: bool) -> set[str]:
        """The index has the streams that relays wrote. A scan also finds those of foreign producers."""
        if not needs_discovery(patterns):
            return set()
        names = set(await self._client.smembers(self._index))
        if scan:
            match = f"{self._streams.prefix}.*"
            names |= {name async for name in self._client.scan_iter(match, count=5000, _type="stream")}
        return self._streams.words_in(map(text, names))

    async def _require(self, streams: Iterable[str]) -> None:
        for stream in streams:
            if not await self._client.exists(stream):
                raise ConfigurationError(f"Redis has no stream {stream!r}. Create it, or drop create=false.")

    async def _join(self, group: str, streams: Iterable[str]) -> None:
        if not self._create:
            await self._require(streams)
        for stream in streams:
            try:
                await self._client.xgroup_create(stream, group, "0", mkstream=True)
            except ResponseError as error:
                if "BUSYGROUP" not in str(error):
                    raise

    async def _trim(self, streams: Iterable[str]) -> None:
        keep = round(self._retention * 1000), round(max(self._retention, _UNREAD_RETENTION) * 1000)
        for stream in streams:
            if self._create and stream not in self._streams.mapped.values() and self._trimming[stream].due():
                try:
                    await self._client.eval(redis_scripts.TRIM, 2, stream, self._wildcard_groups, *keep)
                except RedisError as error:
                    log.warning("The Redis stream %r was not trimmed: %s", stream, error)


class _RedisConsumer(CheckingConsumer):
    """Trusts newly read entries only if nothing else is pending, since a predecessor may take some too."""

    def __init__(self, broker: RedisBroker, group: str, patterns: Sequence[str]) -> None:
        self._broker, self._client, self._group, self._patterns = broker, broker._client, group, patterns
        self._longest_block = min(1.0, (broker._client_options["socket_timeout"] or 2) / 2)
        self._words: dict[str, str] = {}
        self._discovery, self._scan = Every(1), Every(30)
        self._recovering = True
        self._waiting: list[Entry] = []
        self._received: dict[str, list[bytes]] = defaultdict(list)

    async def _take(self, limit: int, wait: float) -> Sequence[Message[Any]]:
        if not self._waiting:
            self._waiting = await self._fetch(limit, wait)
        entries, self._waiting = self._waiting[:limit], self._waiting[limit:]
        messages = []
        for stream, entry_id, fields in entries:
            if fields:
                self._received[stream].append(entry_id)
                messages.append(_decode(stream, self._words[stream], entry_id.decode(), fields))
            else:
                log.error("Entry %s of %r was deleted before %r got it", entry_id, stream, self._group)
                await self._client.xack(stream, self._group, entry_id)
                self._recovering = True
        return messages

    async def _is_drained(self) -> bool:
        return not self._recovering and not await self._join_new_streams()

    async def acknowledge(self) -> None:
        received, self._received = self._received, defaultdict(list)
        for stream, ids in received.items():
            await self._client.xack(stream, self._group, *ids)
        await self._broker._trim(received)

    async def _join_new_streams(self) -> bool:
        discovered = await self._broker._discover(self._patterns, scan=self._scan.due())
        needed = self._broker._streams.needed(self._patterns, discovered)
        new = needed.keys() - self._words.keys()
        await self._broker._join(self._group, new)
        self._words |= needed
        return bool(new)

    async def _fetch(self, limit: int, wait: float) -> list[Entry]:
        if self._discovery.due():
            await self._join_new_streams()
        wait = min(wait, self._longest_block)
        if not self._words:
            self._recovering = False
            await asyncio.sleep(wait)
            return []
        if self._recovering and (entries := await self._read("0", limit)):
            return entries
        entries = await self._read(">", limit, block=round(wait * 1000))
        async with self._client.pipeline(transaction=False) as pipeline:
            for stream in self._words:
                pipeline.xpending(stream, self._group)
            pending = await pipeline.execute()
        owners = [owner for summary in pending for owner in summary["consumers"]]
        self._recovering = sum(o["pending"] for o in owners if text(o["name"]) == _CONSUMER) != len(entries)
        return await self._read("0", limit) if self._recovering else entries

    async def _read(self, start: str, limit: int, block: int = 0) -> list[Entry]:
        starts = dict.fromkeys(self._words, start)
        reply = await self._client.xreadgroup(
            self._group, _CONSUMER, starts, count=limit, block=block if block > 0 else None
        )
        return [(stream.decode(), *entry) for stream, entries in reply or () for entry in entries]


def _stopped() -> RetryLater:
    return RetryLater(0, "an earlier message of its key failed")


def _decode(stream: str, word: str, entry_id: str, flat: list[bytes]) -> Message[Any]:
    fields = dict(zip(flat[::2], flat[1::2], strict=True))
    distinct = len(fields) * 2 == len(flat)
    body = fields.pop(b"data", None) if distinct else None
    try:
        headers = {name.decode(): value.decode() for name, value in fields.items()}
    except UnicodeDecodeError:
        distinct = False
    if not distinct:  # only a list of bytes can hold this entry
        headers, body = {"content-type": "application/msgpack"}, msgspec.msgpack.encode(flat)
    elif body is None and "ce-id" not in headers:
        headers, body = {}, msgspec.json.encode(headers)
    added = int(entry_id.partition("-")[0]) / 1000
    return _ENVELOPE.message(headers, body or b"", id=f"{stream}:{entry_id}", topic=word, timestamp=added)

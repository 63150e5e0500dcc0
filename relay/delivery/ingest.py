"""Copies one group's messages from a broker into its lane, and then acknowledges them."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from outbox.chunks import chunks
from outbox.errors import InvalidMessage
from outbox.message import MAX_HEADER_BYTES, MAX_NAME_LENGTH, Message, check_name, new_id, storable
from outbox.store import appending, parking, reading, registry, settling
from outbox.store.rows import BEFORE_ALL, row_of
from outbox.store.settling import Fenced
from outbox.topics import check_topic, matches_any, stream_of
from relay.delivery.duty import SoleDuty
from relay.delivery.errors import summary
from relay.delivery.link import Link
from relay.delivery.membership import Membership
from relay.delivery.store import Store
from relay.delivery.target import within

log = logging.getLogger("relay")

MAX_BODY = 8_000_000
"""Decoding JSON can take twenty times its size, so a larger body goes to no handler unless it is redriven."""

_BATCH = 1000
_BATCH_BYTES = 4_000_000
_WAIT_SECONDS = 1.0
_HURRIED_WAIT_SECONDS = 0.1
_REFRESH_SECONDS = 10.0


class _Resubscribed(Exception):
    """Newer code has changed the group's patterns."""


class Ingest(SoleDuty):
    def __init__(
        self, group: str, link: Link, store: Store, membership: Membership, *, room: int, hurried: bool
    ) -> None:
        super().__init__(f"ingest:{group}:{link.name}")
        self.found_none_at = 0.0
        """When the last `receive` that brought nothing began."""
        self.ingested = 0
        self._group, self._link, self._store, self._membership = group, link, store, membership
        self._room = room
        self._wait = _HURRIED_WAIT_SECONDS if hurried else _WAIT_SECONDS
        self._below_first = BEFORE_ALL

    async def perform(self) -> None:
        while True:
            try:
                await self._consume()
            except _Resubscribed:
                continue
            except Fenced:
                self._membership.doubt()
            except Exception as error:
                if not self.trouble:
                    log.warning("%s cannot receive, and keeps trying: %s", self.name, summary(error))
                self.trouble = summary(error)
            await asyncio.sleep(0.5)

    async def _consume(self) -> None:
        link, claim = self._link, self.claim
        patterns = await self._store.run(self._patterns)
        if not patterns:
            self.found_none_at = time.monotonic()
            return
        await link.ready()
        await within(link.timeout, link.broker.subscribe(self._group, patterns))
        async with link.broker.consume(self._group, patterns) as consumer:
            refreshed, room, limit = time.monotonic(), 0, _BATCH // 10
            while True:
                started = time.monotonic()
                if started >= self._membership.valid_until:
                    raise Fenced
                if room <= 0 and (room := await self._store.run(self._count_room)) <= 0:
                    await asyncio.sleep(0.1)
                    continue
                batch = await within(
                    self._wait + link.timeout, consumer.receive(min(limit, room), self._wait)
                )
                self.trouble = None
                if batch:
                    await self._store.transact(self._store_batch, claim, patterns, batch)
                    await within(link.timeout, consumer.acknowledge())
                    self.ingested += len(batch)
                    room -= len(batch)
                    size = sum([len(message.body) for message in batch]) + 1
                    limit = max(1, min(_BATCH, _BATCH_BYTES * len(batch) // size))
                    continue
                self.found_none_at = started
                if started - refreshed > _REFRESH_SECONDS:
                    refreshed = started
                    if await self._store.run(self._patterns) != patterns:
                        raise _Resubscribed

    def _patterns(self, connection: sa.Connection) -> list[str]:
        """From the database, which also knows those of newer code."""
        return self._link.carries(registry.subscribers(connection).get(self._group, []))

    def _count_room(self, connection: sa.Connection) -> int:
        """Only runnable messages count. When the lane is full of them, the lag stays in the broker."""
        ready, self._below_first = reading.count_ready(connection, self._group, self._room, self._below_first)
        return self._room - ready

    def _store_batch(
        self,
        connection: sa.Connection,
        claim: settling.Claim,
        patterns: list[str],
        batch: Sequence[Message[Any]],
    ) -> None:
        settling.fence(connection, claim, [0])
        if self._patterns(connection) != patterns:
            raise _Resubscribed
        wanted: list[Message[Any]] = []
        defects: dict[int, str] = {}
        for message in batch:
            message, defect = _screen(message, patterns)
            if defect:
                defects[id(message)] = defect
            if defect or matches_any(patterns, message.topic):
                wanted.append(message)
        fresh = appending.first_sightings(connection, self._group, wanted)
        for message in fresh:
            if defect := defects.get(id(message)):
                log.error("%s: %r is a dead letter (malformed): %s", self._group, message, defect)
                if len(message.body) > self._store.database.dialect.largest_body(connection):
                    message = msgspec.structs.replace(message, body=b"")
                    defect += " The body is too large for the database, and was not kept."
                parking.bury(connection, self._group, message, "malformed", defect)
        rows = [row_of(self._group, m) for m in fresh if id(m) not in defects]
        # A statement is several times the size of its bodies, and large ones may follow small ones.
        for chunk in chunks(rows, lambda row: len(row["body"]), size=_BATCH_BYTES, count=_BATCH):
            appending.append(connection, chunk)


def _screen(message: Message[Any], patterns: Sequence[str]) -> tuple[Message[Any], str | None]:
    """The message in a form that can be stored, and what is wrong with it, if anything is."""
    try:
        check_topic(message.topic)
        for what, name in (("id", message.id), ("key", message.key), ("source", message.source or None)):
            if name is not None:
                check_name(name, what)
        check_name(message.content_type, "content type")
        if message.headers and len(msgspec.json.encode(dict(message.headers))) > 8 * MAX_HEADER_BYTES:
            raise InvalidMessage(f"The headers take more than {8 * MAX_HEADER_BYTES:,} bytes.")
        if len(message.body) > MAX_BODY:
            raise InvalidMessage(
                f"The body is {len(message.body):,} bytes and the limit is {MAX_BODY:,}. "
                "Have its producer send a reference to the data."
            )
    except (InvalidMessage, UnicodeError) as error:
        return _storable(message), summary(error)
    if not message.source and "." not in message.topic and not matches_any(patterns, message.topic):
        # A foreign message with no type: only its stream is known.
        candidates = [pattern for pattern in patterns if stream_of(pattern) == message.topic]
        if len(candidates) > 1:
            return message, f"It has no ce-type header, and could be any of {candidates}."
        if candidates:
            topic = candidates[0].replace("*", "unknown").replace("#", "unknown")
            return msgspec.structs.replace(message, topic=topic), None
    return message, None


def _storable(message: Message[Any]) -> Message[Any]:
    def name(text: str) -> str:
        """Cut or cleaned names stay distinct, so that dedupe does not take one message for another."""
        clean = storable(text, MAX_NAME_LENGTH)
        digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
        return text if clean == text else f"{clean[:180]}~{digest}"

    headers = list(message.headers.items())[:50]
    return msgspec.structs.replace(
        message,
        id=name(message.id) or new_id(),
        topic=name(message.topic),
        key=name(message.key) if message.key else None,
        source=name(message.source),
        content_type=name(message.content_type),
        headers={storable(header, 100): storable(value, 1000) for header, value in headers},
    )

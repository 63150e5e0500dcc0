"""Sending retained messages once more, in the order in which they first went."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import sqlalchemy as sa

from outbox.broker import Broker
from outbox.errors import ConfigurationError
from outbox.message import Message
from outbox.outcomes import Unrouted
from outbox.store import appending, leases, registry, retained
from outbox.store.rows import row_of
from outbox.topics import matches_any
from relay.delivery.errors import summary
from relay.operations.access import Access, NotFound, Progress, Unavailable, answering
from relay.operations.results import Replayed
from relay.operations.search import Query
from relay.operations.values import Moment, timestamp

Batches = list[tuple[int, list[Message[Any]]]]


@dataclass(kw_only=True)
class Replay:
    access: Access
    query: Query
    since: Moment | None
    until: Moment | None
    discarded: bool
    dry_run: bool
    progress: Progress | None

    def __post_init__(self) -> None:
        self._result = Replayed()

    def to_group(self, group: str, *, again: bool) -> Replayed:
        with self.access.connect() as connection:
            groups = registry.subscribers(connection)
        if group not in groups:
            raise NotFound(
                f"The group {group!r:.120} has no subscription. Run `relay subscribe` first, or name one of: "
                f"{', '.join(groups) or '(there are none)'}."
            )
        lane = group if self.discarded else None
        for batches in self._read(lane, partial(matches_any, groups[group]), distinct=again):
            self._count(batches, self.access.transact_batch(partial(self._append, group, batches, again)))
        return self._result

    def _append(self, group: str, batches: Batches, again: bool, connection: sa.Connection) -> int:
        chosen = [message for _, batch in batches for message in batch]
        if self.discarded:
            # The group has been given these, so each discarding is remembered apart, and undone once.
            fresh = [
                message
                for ref, batch in batches
                for message in appending.first_sightings(connection, f"{group}:restored:{ref}", batch)
            ]
        else:
            fresh = appending.first_sightings(connection, group, chosen)
        appending.append(connection, [row_of(group, message) for message in (chosen if again else fresh)])
        return len(chosen if again else fresh)

    def to_broker(self, broker: Broker | str) -> Replayed:
        broker, carries = self._find_broker(broker)

        async def send_all() -> None:
            for batches in self._read(None, carries, distinct=True):
                alive = [
                    message
                    for _, batch in batches
                    for message in batch
                    if message.lifetime is None or message.timestamp + message.lifetime > self._now
                ]
                self._count(batches, sum([await self._send(broker, wave) for wave in _waves(alive, broker)]))

        if self.dry_run:
            list(self._read(None, carries, distinct=True))
        else:
            self.access.on_broker(broker, send_all)
        return self._result

    def _find_broker(self, named: Broker | str) -> tuple[Broker, Callable[[str], bool]]:
        """A URL or a Broker takes every topic. One of the application's, named by kind, takes its own."""
        from relay.brokers import from_url

        if isinstance(named, Broker) or "://" in named:
            return named if isinstance(named, Broker) else from_url(named), lambda topic: True
        app = self.access.app
        own = [to for to in app.routing.destinations if to.broker] if app else []
        fitting = [to for to in own if to.kind.lower() == named.strip().lower()]
        if not app or len(fitting) != 1 or not fitting[0].broker:
            kinds = ", ".join(to.kind for to in own) or "none is known here"
            raise ConfigurationError(
                f"Name the broker by its URL, or by the kind of exactly one of the application's ({kinds})."
            )
        return fitting[0].broker, lambda topic: app.routing.lane_of(topic) == fitting[0].lane

    async def _send(self, broker: Broker, wave: list[Message[Any]]) -> int:
        async with answering(broker):
            failures = await broker.publish(wave) or {}
        for message_id, error in failures.items():
            if not isinstance(error, Unrouted):
                raise Unavailable(
                    f"The {broker.kind} broker refused message {message_id!r}: {summary(error)}. The replay "
                    "stopped there, to keep its key in order. Fix the cause and run it again: groups skip "
                    "what they have had."
                )
        return len(wave) - len(failures)

    def _read(self, lane: str | None, wanted: Callable[[str], bool], *, distinct: bool) -> Iterator[Batches]:
        """What fits, counted. A dry run yields nothing. The history has an id twice if it was sent twice."""
        met: set[bytes] = set()

        def is_new(message: Message[Any]) -> bool:
            identity = f"{message.source}\0{message.topic}\0{message.id}".encode()
            digest = hashlib.blake2b(identity, digest_size=12).digest()
            new = digest not in met
            met.add(digest)
            return new

        with self.access.connect() as connection:
            self._now = now = leases.now(connection)
            since = None if self.since is None else timestamp(self.since, "since", now)
            until = None if self.until is None else timestamp(self.until, "until", now)
            if since is not None and until is not None and since >= until:
                raise ConfigurationError("since must be earlier than until. Swap them.")

            def fits(message: Message[Any]) -> bool:
                return (
                    wanted(message.topic)
                    and self.query.fits(message)
                    and (since is None or message.timestamp >= since)
                    and (until is None or message.timestamp < until)
                    and (not distinct or is_new(message))
                )

            terms = replace(self.query.terms, lane=lane)
            for batches in retained.batches(
                connection, terms, outcome="discarded" if self.discarded else "sent", since=since
            ):
                batches = [(ref, kept) for ref, batch in batches if (kept := list(filter(fits, batch)))]
                self._result.matched += sum(len(batch) for _, batch in batches)
                if batches and not self.dry_run:
                    yield batches
                if self.progress:
                    self.progress(self._result.matched, None)

    def _count(self, batches: Batches, replayed: int) -> None:
        self._result.replayed += replayed
        self._result.skipped += sum(len(batch) for _, batch in batches) - replayed


def _waves(batch: Sequence[Message[Any]], broker: Broker) -> Iterator[list[Message[Any]]]:
    """Cut a batch so that no call holds an id twice, or two of a key unless the broker can take that."""
    waves: list[list[Message[Any]]] = []
    after_key: dict[str | None, int] = {}
    after_id: dict[str, int] = {}
    for message in batch:
        number = max(after_key.get(message.key, 0), after_id.get(message.id, 0))
        if number == len(waves):
            waves.append([])
        waves[number].append(message)
        after_id[message.id] = number + 1
        if message.key is not None:
            after_key[message.key] = number + (not broker.stops_key_on_failure)
    for wave in waves:
        for start in range(0, len(wave), broker.batch_size):
            yield wave[start : start + broker.batch_size]

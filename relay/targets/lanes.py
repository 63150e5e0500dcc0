"""Targets that move messages to other lanes, in the transaction that settles them."""

from collections.abc import Callable, Sequence
from functools import partial

import sqlalchemy as sa

from outbox.outcomes import Unrouted
from outbox.store import appending, history, registry
from outbox.store.rows import Stored
from outbox.topics import matches_any
from relay.delivery.target import Delivery, Failures, Target


class _BulkTarget(Target):
    batch_size = 1000
    concurrency = 2
    takes_runs = True


class DatabaseBroker(_BulkTarget):
    """Gives each subscribed group its own copy."""

    def __init__(self, fire_and_forget: Sequence[str]) -> None:
        self._fire_and_forget = fire_and_forget

    async def deliver(self, delivery: Delivery) -> Failures:
        return await delivery.transact(partial(self._fan_out, delivery))

    def _fan_out(self, delivery: Delivery, connection: sa.Connection) -> Failures:
        lane, batch = delivery.claim.duty, delivery.messages
        topics = {message.topic for message in batch}
        unrouted = {topic for topic in topics if not matches_any(self._fire_and_forget, topic)}
        for group, patterns in registry.subscribers(connection).items():
            if wanted := {topic for topic in topics if matches_any(patterns, topic)}:
                unrouted -= wanted
                fresh = appending.first_sightings(connection, group, [m for m in batch if m.topic in wanted])
                appending.copy(connection, lane, fresh, group)
        sent = [message for message in batch if message.topic not in unrouted]
        history.record(connection, lane, "sent", sent)
        delivery.settle(connection, sent)
        errors = {
            topic: Unrouted(
                f"No group is subscribed to {topic!r}. Add a handler and redrive it, or list the topic in "
                "Relay(fire_and_forget=[...])."
            )
            for topic in unrouted
        }
        return {message.seq: errors[message.topic] for message in batch if message.topic in errors}


class Splitter(_BulkTarget):
    """Sorts the outbox into a lane for each broker, so that one that is down delays only its own."""

    def __init__(self, lane_of: Callable[[str], str]) -> None:
        self._lane_of = lane_of

    async def deliver(self, delivery: Delivery) -> None:
        await delivery.transact(partial(self._split, delivery))

    def _split(self, delivery: Delivery, connection: sa.Connection) -> None:
        lanes = {topic: self._lane_of(topic) for topic in {message.topic for message in delivery.messages}}
        batches: dict[str, list[Stored]] = {}
        for message in delivery.messages:
            batches.setdefault(lanes[message.topic], []).append(message)
        for lane, batch in batches.items():
            appending.copy(connection, delivery.claim.duty, batch, lane)
        delivery.settle(connection)

"""Publishing to a broker."""

from collections.abc import Sequence

from outbox.outcomes import Reject, RetryLater, Unrouted
from outbox.resilience.gate import Gate
from outbox.topics import matches_any
from relay.delivery.errors import Outage, Split
from relay.delivery.link import Link
from relay.delivery.target import Delivery, Failures, Target, within


class BrokerTarget(Target):
    concurrency = 4
    keeps_history = True

    def __init__(self, link: Link, gate: Gate, fire_and_forget: Sequence[str]) -> None:
        self._link, self._gate, self._fire_and_forget = link, gate, fire_and_forget
        self.batch_size = min(link.broker.batch_size, gate.batch_limit or link.broker.batch_size)
        self.takes_runs = link.broker.stops_key_on_failure
        self.breaker = gate.breaker

    async def deliver(self, delivery: Delivery) -> Failures | None:
        link, batch = self._link, delivery.messages
        if len(batch) > 1 and len({message.id for message in batch}) < len(batch):
            raise Split
        try:
            if not link.is_ready:
                await link.ready()
            if self._gate.waits:
                database = delivery.store.database.store
                async with self._gate.admit(len(batch), database=database, wanted=delivery.wanted):
                    failures = await within(link.timeout, link.broker.publish(batch[:]))
            else:
                failures = await within(link.timeout, link.broker.publish(batch[:]))
        except (Reject, RetryLater):
            raise
        except Exception as error:
            raise Outage from error
        if not failures:
            return None
        failed = [(message, failures[message.id]) for message in batch if message.id in failures]
        if sum(isinstance(error, Exception) for _, error in failed) < len(failures):
            raise Outage(
                f"{link.broker.kind}.publish must return None, or exceptions by the ids it was given."
            )
        return {
            message.seq: error
            for message, error in failed
            if not (isinstance(error, Unrouted) and matches_any(self._fire_and_forget, message.topic))
        }

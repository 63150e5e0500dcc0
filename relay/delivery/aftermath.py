"""What a lane does once a delivery has ended: with its messages, and with its belief in the target."""

import asyncio
import logging
from functools import partial
from typing import TYPE_CHECKING

from outbox.outcomes import RetryLater, Unrouted
from outbox.resilience import Breaker
from outbox.resilience.errors import Withdrawn
from outbox.store.rows import Stored
from outbox.store.settling import Fenced
from relay.delivery.blame import NEVER_TRIED, Blame
from relay.delivery.errors import Conflict, Outage, summary
from relay.delivery.target import Delivery, Failures, Outcome
from relay.delivery.verdicts import judge

if TYPE_CHECKING:
    from relay.delivery.lane import Lane

log = logging.getLogger("relay")


class Aftermath:
    def __init__(self, lane: "Lane", breaker: Breaker) -> None:
        self._lane, self._breaker = lane, breaker
        self._blame = Blame(partial(lane.membership.step_aside, lane.name))

    async def act_on(self, outcome: Outcome, generation: int) -> None:
        """`generation` is the window's from when the delivery was taken."""
        window, (delivery, failures, error, began) = self._lane.window, outcome
        if not began:
            window.running.discard(delivery)
            window.queue.ready.extendleft(delivery.messages)
            window.to_run.set()
            if generation != window.generation:
                window.forget_queued()
            return
        if isinstance(error, Conflict):
            await asyncio.sleep(self._blame.pause_after_conflict(delivery.messages))
        window.running.discard(delivery)
        self._note_health(delivery, error)

        if error is not None and len(delivery.settled) < len(delivery.messages):
            failures = self._blame.failures(delivery.messages, error)
            if failures is None:
                if isinstance(error, Fenced | Withdrawn) or generation != window.generation:
                    window.forget_queued()
                    self._lane.membership.doubt()
                elif isinstance(error, Conflict):
                    window.queue.pieces.append(delivery.messages)
                else:
                    window.queue.split(delivery.messages)
                window.to_run.set()
                return
        if not self._conclude(delivery, failures) and generation != window.generation:
            window.forget_queued()  # what was put back may no longer be ours

    def _note_health(self, delivery: Delivery, error: Exception | None) -> None:
        lane = self._lane
        if isinstance(error, Outage):
            self._breaker.failed()
            if self._breaker.state != "closed" and not lane.trouble:
                lane.trouble = summary(error)
                log.warning(
                    "%s cannot deliver, and keeps its messages until it can: %s", lane.name, lane.trouble
                )
                lane.membership.announce()
        elif isinstance(error, NEVER_TRIED):
            self._breaker.abandoned()
        else:
            self._breaker.succeeded()
            self._blame.note_answer(delivery)
            if lane.trouble:
                lane.trouble = None
                log.info("%s delivers again.", lane.name)
                lane.membership.announce()

    def _conclude(self, delivery: Delivery, failures: Failures | None) -> bool:
        """Sort a batch into done and failed. False if messages went back into the queue."""
        lane, window, batch = self._lane, self._lane.window, delivery.messages
        self._blame.forget(batch)
        keys = {message.key for message in batch}
        stopped: list[Stored] = []
        if failures:
            batch, locked, now = [], set[str | None](), lane.store.now()
            for message in delivery.messages:
                error = failures.get(message.seq)
                if message.key is not None and message.key in locked:
                    stopped.append(message)
                elif error is None:
                    batch.append(message)
                else:
                    window.failed.append(judge(lane.name, message, error, delivery.target, now))
                    lane.failed += not isinstance(error, RetryLater)
                    if not isinstance(error, Unrouted):
                        locked.add(message.key)
            keys -= locked
            window.queue.put_back(stopped)
            window.to_read.set()
        lane.delivered += len(batch)
        if delivery.settled:
            window.drop(delivery.settled)
        elif batch:
            window.finished += batch
            window.to_settle.set()
        window.queue.release(keys)
        return not stopped

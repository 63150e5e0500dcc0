"""Whether an exception from a target is the fault of the messages that it was given."""

import math
import random
import time
from collections.abc import Callable, Sequence

from outbox.outcomes import RetryLater
from outbox.resilience.errors import Withdrawn
from outbox.store.rows import Stored
from outbox.store.settling import Fenced
from relay.delivery.errors import Conflict, Outage, Split, Unserved, summary
from relay.delivery.target import Delivery, Failures

NEVER_TRIED = (Fenced, Split, Withdrawn)
"""These say nothing of the messages or of the target's health."""

_MOST_CONFLICTS = 25


class Blame:
    def __init__(self, step_aside: Callable[[str], bool]) -> None:
        self._step_aside = step_aside
        self._conflicts: dict[int, int] = {}
        self._failed_alone: dict[int, float] = {}
        self._last_answer_started = 0.0

    def note_answer(self, delivery: Delivery) -> None:
        self._last_answer_started = max(self._last_answer_started, delivery.started)

    def pause_after_conflict(self, batch: Sequence[Stored]) -> float:
        return random.uniform(0, 0.005 * (1 + self._conflicts.get(batch[0].seq, 0)))

    def failures(self, batch: Sequence[Stored], error: Exception) -> Failures | None:
        """What an exception amounts to, or None if the batch should simply go again."""
        seq = batch[0].seq
        if isinstance(error, NEVER_TRIED):
            return None
        if isinstance(error, Unserved) and self._step_aside(error.need):
            # Soon, or two relays could each keep taking over just when only the other's message is due.
            error = RetryLater(random.uniform(0.02, 0.1), "Left for a relay that has the code for it.")
        if isinstance(error, Conflict):
            self._conflicts[seq] = self._conflicts.get(seq, 0) + 1
            if self._conflicts[seq] <= _MOST_CONFLICTS:
                return None
            if len(batch) > 1:
                error = RetryLater(1, summary(error))
        if isinstance(error, RetryLater):
            return dict.fromkeys((message.seq for message in batch), error)
        if len(batch) > 1:
            return None
        # An outage is the message's fault only if another has got through since it last failed.
        if isinstance(error, Outage) and self._failed_alone.get(seq, math.inf) >= self._last_answer_started:
            self._failed_alone[seq] = time.monotonic()
            return None
        if isinstance(error, Outage | Conflict) and isinstance(error.__cause__, Exception):
            error = error.__cause__
        return {seq: error}

    def forget(self, batch: Sequence[Stored]) -> None:
        if self._conflicts or self._failed_alone:
            for message in batch:
                self._conflicts.pop(message.seq, None)
                self._failed_alone.pop(message.seq, None)

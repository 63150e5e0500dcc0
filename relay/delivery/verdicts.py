"""What becomes of a message that failed."""

import logging

from outbox.outcomes import Reject, RetryLater, Unrouted
from outbox.resilience import Retry
from outbox.store.parking import State, Verdict
from outbox.store.rows import Stored
from relay.delivery.errors import Unserved, report, summary
from relay.delivery.target import DEFAULT_RETRY, Target

log = logging.getLogger("relay")

UNROUTED = "unrouted"
_UNSERVED_DELAY = 1.0


class Crashed(Reject):
    """The process has died too often while running this message."""


def is_last_attempt(retry: Retry, attempt: int, error: Exception) -> bool:
    try:
        return attempt >= retry.attempts or not retry.worth_retrying(error)
    except Exception as broken:
        log.error("A Retry's on= raised, so the error is retried: %s", summary(broken))
        return False


def judge(lane: str, message: Stored, error: Exception, target: Target, now: float) -> Verdict:
    attempt, retry, reason = message.attempt, target.retry, "failed"
    delay: float | None
    if isinstance(error, Unserved):
        retry, reason = DEFAULT_RETRY, "unserved"
    if isinstance(error, RetryLater):
        delay, reason = error.delay, "postponed"
    elif isinstance(error, Unserved) and error.patient:
        delay = _UNSERVED_DELAY
    elif is_last_attempt(retry, attempt, error):
        delay = None
        kinds = {Unrouted: UNROUTED, Crashed: "crashed", Reject: "rejected"}
        reason = next((name for kind, name in kinds.items() if isinstance(error, kind)), reason)
    else:
        delay = retry.delay(attempt)
        attempt += 1

    state = State.DEAD if delay is None else State.RETRYING
    holds = state is State.RETRYING or (target.dead_holds_key and reason != UNROUTED)
    cause = summary(error)
    details = cause if reason in ("postponed", UNROUTED) else report(error)
    if state is State.DEAD:
        log.error("%s: %r is a dead letter (%s): %s", lane, message, reason, details)
    elif attempt > message.attempt:
        log.warning("%s: %r failed, and is retried in %.1f s: %s", lane, message, delay, cause)
    if holds and message.lifetime is not None:
        # It must come back by then, to be recorded as expired and let its key go on.
        left = max(message.timestamp + message.lifetime - now, 0) + 0.01
        delay = left if delay is None else min(delay, left)
    return Verdict(message, state, holds, attempt, delay, reason, cause, details)

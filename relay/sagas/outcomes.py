"""From what a user's function returned or raised to the event that its machine hears."""

import logging
from typing import Any

from outbox.errors import ConfigurationError, InvalidMessage
from outbox.outcomes import Reject, RetryLater
from outbox.resilience import Retry
from outbox.resilience.errors import Withdrawn
from outbox.store.settling import Fenced
from relay.delivery.errors import Conflict, Outage, Unserved, report, summary
from relay.delivery.verdicts import is_last_attempt
from saga.events import Done, Failed, Outcome, Postponed, Rejected
from saga.program import Program
from saga.state import Job
from saga.store import Record

log = logging.getLogger("relay")

NOT_THE_STEPS_FAULT = (Outage, Conflict, Fenced, Unserved, Withdrawn)


class Unstorable(InvalidMessage):
    """The function's result cannot be kept, and another attempt would return the same."""


def done(program: Program[Any], job: Job, value: Any) -> Done:
    try:
        return program.done(job, value)
    except (InvalidMessage, ConfigurationError) as error:
        raise Unstorable(str(error)) from None


def failure(record: Record, job: Job, error: Exception, retry: Retry, *, lingers: bool = False) -> Outcome:
    path, turn, attempt, text = job.path, job.cell.turn, job.cell.failures + 1, summary(error)
    if isinstance(error, Reject):
        return Rejected(path, turn, text)
    if isinstance(error, RetryLater):
        return Postponed(path, turn, text, error.delay)
    where = f"{record.saga} {record.id!r}: {path} ({job.cell.stage})"
    if isinstance(error, Unstorable) or is_last_attempt(retry, attempt, error):
        log.error("%s failed its last attempt: %s", where, report(error))
        return Failed(path, turn, text, None, lingers)
    delay = retry.delay(attempt)
    log.warning(
        "%s failed, and is retried in %.1f s: %s", where, delay, report(error) if attempt == 1 else text
    )
    return Failed(path, turn, text, delay, lingers)


def is_final(outcome: Outcome) -> bool:
    return isinstance(outcome, Failed) and outcome.retry_in is None

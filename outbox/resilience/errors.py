"""What the policies raise. A refusal is a `RetryLater`, so in a handler or step it spends no attempt."""

from outbox.errors import SagaboxError
from outbox.outcomes import RetryLater


class TimedOut(SagaboxError, TimeoutError):
    """A timeout or deadline passed. The work may have happened, and on a thread may still be running."""


class Refused(RetryLater):
    """A policy did not let the call start. `delay` says when to ask again."""


class Withdrawn(Refused):
    """The caller stopped wanting the call while it waited: it is shutting down, say, or lost its lease."""


class BreakerOpen(Refused):
    """The dependency is failing."""


class BulkheadFull(Refused):
    """No slot came free in time."""


class RateLimited(Refused):
    """The next token is too far off."""

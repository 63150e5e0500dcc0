"""The exceptions that a handler, step or adapter raises to say what should happen to a message."""

from outbox.durations import Duration, seconds
from outbox.errors import SagaboxError


class Reject(SagaboxError):
    """This can never succeed: do not retry it."""


class Unrouted(Reject):
    """The broker can hand this message to nobody."""


class RetryLater(SagaboxError):
    """Try again after `delay`, without spending an attempt."""

    def __init__(self, delay: Duration, reason: str = "asked to retry later") -> None:
        super().__init__(delay, reason)
        self.delay = seconds(delay, "RetryLater's delay", zero=True)
        self.reason = reason

    def __str__(self) -> str:
        return self.reason

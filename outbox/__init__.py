"""Messages that commit together with the rows that they are about."""

from outbox.broker import Broker, Consumer
from outbox.errors import (
    Backlogged,
    ConfigurationError,
    InvalidMessage,
    SagaboxError,
    SchemaError,
    UsageError,
)
from outbox.message import Message
from outbox.outcomes import Reject, RetryLater, Unrouted
from outbox.resilience import Retry
from outbox.schema import migrate, upgrade
from outbox.writing.capacity import require_capacity
from outbox.writing.mixin import OutboxMixin
from outbox.writing.publish import publish
from outbox.writing.track import Track

__all__ = [
    "Backlogged",
    "Broker",
    "ConfigurationError",
    "Consumer",
    "InvalidMessage",
    "Message",
    "OutboxMixin",
    "Reject",
    "Retry",
    "RetryLater",
    "SagaboxError",
    "SchemaError",
    "Track",
    "Unrouted",
    "UsageError",
    "migrate",
    "publish",
    "require_capacity",
    "upgrade",
]

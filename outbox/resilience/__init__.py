"""Policies for a broker, a handler, a saga step (`policy=`), or any function as a decorator."""

from outbox.resilience.breaker import Breaker
from outbox.resilience.errors import BreakerOpen, BulkheadFull, RateLimited, Refused, TimedOut
from outbox.resilience.events import counts, listen
from outbox.resilience.retry import Retry
from outbox.resilience.timeout import Timeout, deadline, remaining

__all__ = [
    "Breaker",
    "BreakerOpen",
    "BulkheadFull",
    "RateLimited",
    "Refused",
    "Retry",
    "TimedOut",
    "Timeout",
    "counts",
    "deadline",
    "listen",
    "remaining",
]

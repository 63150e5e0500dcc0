"""Policies for a broker, a handler, a saga step (`policy=`), or any function as a decorator."""

from outbox.resilience.breaker import Breaker
from outbox.resilience.bulkhead import Bulkhead
from outbox.resilience.cache import Cache
from outbox.resilience.calls import Guard
from outbox.resilience.errors import BreakerOpen, BulkheadFull, RateLimited, Refused, TimedOut
from outbox.resilience.events import counts, listen
from outbox.resilience.fallback import Fallback
from outbox.resilience.policy import Policy
from outbox.resilience.rate_limit import RateLimit
from outbox.resilience.retry import Retry
from outbox.resilience.timeout import Timeout, deadline, remaining

__all__ = [
    "Breaker",
    "BreakerOpen",
    "Bulkhead",
    "BulkheadFull",
    "Cache",
    "Fallback",
    "Guard",
    "Policy",
    "RateLimit",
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

"""Counters and listeners for telemetry. Nothing is recorded for a call that simply succeeds."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from typing import Literal

Event = Literal[
    "fallback",
    "retry",
    "timeout",
    "breaker_opened",
    "breaker_closed",
    "breaker_refused",
    "bulkhead_refused",
    "rate_limit_refused",
    "cache_stale",
]
Listener = Callable[[Event, str], None]

log = logging.getLogger("outbox.resilience")

_lock = threading.Lock()
_counts: Counter[tuple[Event, str]] = Counter()
_listeners: list[Listener] = []


def counts() -> dict[tuple[Event, str], int]:
    """How often each (event, name) has happened in this process."""
    with _lock:
        return dict(_counts)


def listen(listener: Listener) -> Callable[[], None]:
    """Call `listener(event, name)` on the thread of each event. Returns the function that stops it."""
    _listeners.append(listener)
    return lambda: _listeners.remove(listener)


def record(event: Event, name: str) -> None:
    with _lock:
        _counts[event, name] += 1
    for listener in tuple(_listeners):
        try:
            listener(event, name)
        except Exception:
            log.exception("A listener failed on the event %s of %s", event, name)

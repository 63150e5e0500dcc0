"""Lets a relay tell those who wait in its own process that an instance has come to rest. Only a hint."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_waiting: dict[tuple[str, str], set[Callable[[], object]]] = {}
_lock = threading.Lock()


@contextmanager
def awaited(saga: str, id: str, wake: Callable[[], object]) -> Iterator[None]:
    """`wake` may be called from any thread."""
    with _lock:
        (waiting := _waiting.setdefault((saga, id), set())).add(wake)
    try:
        yield
    finally:
        with _lock:
            waiting.remove(wake)
            if not waiting:
                del _waiting[saga, id]


def announce(saga: str, id: str) -> None:
    for wake in tuple(_waiting.get((saga, id), ())):
        with suppress(RuntimeError):  # the waiter's event loop has closed
            wake()

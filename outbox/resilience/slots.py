"""A first-come, first-served semaphore that threads and any number of event loops can share."""

import threading
from collections import OrderedDict
from concurrent.futures import Future

from outbox.resilience.calls import Call


class Slots:
    def __init__(self, size: int) -> None:
        self.free = size
        self._lock = threading.RLock()  # The collector may close a coroutine that holds a slot.
        self._waiting: OrderedDict[Future[None], None] = OrderedDict()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def acquire(self, call: Call, timeout: float | None) -> bool:
        with self._lock:
            if self.free:
                self.free -= 1
                return True
            turn: Future[None] = Future()
            self._waiting[turn] = None
        try:
            await call.wait(turn, timeout)
        except BaseException:
            if self._granted(turn):
                self.release()
            raise
        return self._granted(turn)

    def release(self) -> None:
        with self._lock:
            if not self._waiting:
                self.free += 1
                return
            turn, _ = self._waiting.popitem(last=False)
        turn.set_result(None)

    def _granted(self, turn: Future[None]) -> bool:
        """Leave the line. Whoever is no longer in it was given a slot."""
        with self._lock:
            return self._waiting.pop(turn, True) is True

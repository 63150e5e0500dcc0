"""Blocking work, off the event loop."""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_Job = tuple[Callable[[], Any], "asyncio.Future[Any]", "Future[Any] | None"]
_current = threading.local()


def abandoned() -> bool:
    """Whether the caller of this thread's work has stopped waiting. Such work must not commit."""
    waiter = getattr(_current, "waiter", None)
    return waiter is not None and waiter.cancelled()


class Threads:
    """Starts a thread whenever none is idle: callers bound themselves, and can ask how many are `busy`.

    They are daemons. An executor joins its threads at exit, so one hung handler would keep the process.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.busy = 0
        self._started = 0
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()

    def run(self, work: Callable[[], T], ended: "Future[Any] | None" = None) -> "asyncio.Future[T]":
        """`ended` is set when the thread is done, even if the returned future was cancelled long before."""
        waiter: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.busy += 1
        if self.busy > self._started:
            self._started += 1
            threading.Thread(target=self._serve, name=f"relay {self.name}", daemon=True).start()
        context = contextvars.copy_context()
        self._jobs.put((lambda: context.run(work), waiter, ended))
        return waiter

    def close(self) -> None:
        for _ in range(self._started):
            self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            self._do(*job)
            del job  # an idle thread must not keep its last batch alive

    def _do(
        self, work: Callable[[], Any], waiter: "asyncio.Future[Any]", ended: "Future[Any] | None"
    ) -> None:
        _current.waiter = waiter
        result, failure = None, None
        try:
            result = None if waiter.cancelled() else work()
        except BaseException as error:
            failure = as_failure(error)
        _current.waiter = None
        if ended is not None:
            ended.set_result(None)
        with suppress(RuntimeError):  # the relay has stopped, and its loop is closed
            waiter.get_loop().call_soon_threadsafe(self._finish, waiter, result, failure)

    def _finish(self, waiter: "asyncio.Future[Any]", result: Any, failure: Exception | None) -> None:
        self.busy -= 1
        if waiter.cancelled():
            return
        if failure is None:
            waiter.set_result(result)
        else:
            waiter.set_exception(failure)


def as_failure(error: BaseException) -> Exception:
    """`sys.exit()` in a handler fails its message, not the relay. Futures cannot carry StopIteration."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    failure = RuntimeError(f"The code raised {type(error).__name__}.")
    failure.__cause__ = error
    return failure

"""How one implementation serves `def` and `async def`.

Every guard is written once, as a coroutine that waits only through its `Call`. For a `def`, those waits
block instead of suspending, so the coroutine runs to its end in one step and needs no event loop.
"""

import asyncio
import contextlib
import functools
import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from concurrent import futures
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, cast

from outbox.errors import ConfigurationError

P = ParamSpec("P")
T = TypeVar("T")
Proceed = Callable[[], Coroutine[Any, Any, Any]]


@dataclass(slots=True)
class Call:
    """One call of a guarded function, and the ways in which its caller can wait."""

    name: str
    blocking: bool
    function: Callable[..., Any] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    async def sleep(self, duration: float) -> None:
        if self.blocking:
            time.sleep(duration)
        else:
            await asyncio.sleep(duration)

    async def wait(self, future: futures.Future[Any], timeout: float | None) -> bool:
        """Whether `future` ended in time. Others may share it, so it is never cancelled."""
        if self.blocking:
            futures.wait([future], timeout)
        elif timeout is None or timeout > 0:
            loop, ended = asyncio.get_running_loop(), asyncio.Event()

            def wake(_: object) -> None:
                with contextlib.suppress(RuntimeError):  # The waiter left, and its loop is closed.
                    loop.call_soon_threadsafe(ended.set)

            future.add_done_callback(wake)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await ended.wait()
        return future.done()

    async def offload(self, function: Callable[[], T]) -> T:
        """Run blocking work without stalling an event loop."""
        return function() if self.blocking else await asyncio.to_thread(function)


class Guard(ABC):
    """What all policies share: each is a decorator that keeps its function's signature."""

    @property
    def _parts(self) -> tuple["Guard", ...]:
        return (self,)

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        kind = type(self).__name__
        if isinstance(function, Guard | staticmethod | classmethod) or not callable(function):
            raise ConfigurationError(
                f"{kind} decorates a function, so put it right above the `def`; got {function!r:.60}. "
                "To combine policies, use Policy(...)."
            )
        name = getattr(function, "__qualname__", type(function).__name__)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigurationError(
                f"{kind} cannot guard {name}: a generator does its work after the call has returned. "
                "Decorate the function that fetches each item."
            )
        blocking = not is_async(function)
        self._check(name, blocking)

        async def guarded(*args: Any, **kwargs: Any) -> Any:
            async def invoke() -> Any:
                result = function(*args, **kwargs)
                if not blocking:
                    return await cast(Awaitable[Any], result)
                if inspect.iscoroutine(result):
                    result.close()
                    raise ConfigurationError(
                        f"{name} is a `def` that returns a coroutine, which {kind} cannot guard. "
                        "Make it an `async def`."
                    )
                return result

            return await self._run(Call(name, blocking, function, args, kwargs), invoke)

        def guarded_blocking(*args: Any, **kwargs: Any) -> Any:
            return finish(guarded(*args, **kwargs))

        wrapper: Any = functools.wraps(function)(guarded_blocking if blocking else guarded)
        wrapper._sagabox_guards = self._parts + guards_of(function)
        return cast(Callable[P, T], wrapper)

    def _check(self, name: str, blocking: bool) -> None:  # noqa: B027
        """Refuse a function that this guard cannot serve."""

    @abstractmethod
    async def _run(self, call: Call, proceed: Proceed) -> Any:
        """Guard `proceed`, which runs the inner guards and then the function."""


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    except RuntimeError as error:
        # Python rewraps a StopIteration that leaves a coroutine, which the `def` knows nothing of.
        if isinstance(error.__cause__, StopIteration) and str(error).startswith("coroutine raised"):
            raise error.__cause__ from None
        raise
    raise AssertionError("a blocking call suspended")


def guards_of(function: object) -> tuple[Guard, ...]:
    """The guards that decorate `function`."""
    guards = getattr(function, "_sagabox_guards", ())
    return guards if isinstance(guards, tuple) else ()


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)

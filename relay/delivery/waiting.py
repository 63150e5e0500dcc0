"""Waiting for a nudge or a time, whichever comes first, and for tasks to end."""

import asyncio
from collections.abc import Collection

_CLEAN_UP_SECONDS = 2.5


async def end(tasks: Collection["asyncio.Task[None]"]) -> None:
    """Cancel until they have ended: a client library or a handler can swallow a cancellation."""
    while tasks := [task for task in tasks if task.cancel()]:
        await asyncio.wait(tasks, timeout=_CLEAN_UP_SECONDS)


async def nudged(event: asyncio.Event, timeout: float | None = None) -> None:
    """Wait for the event, for at most `timeout`, and clear it."""
    if not event.is_set():
        timer = None if timeout is None else asyncio.get_running_loop().call_later(timeout, event.set)
        await event.wait()
        if timer:
            timer.cancel()
    event.clear()

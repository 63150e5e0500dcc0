"""Waiting for a nudge or a time, whichever comes first."""

import asyncio


async def nudged(event: asyncio.Event, timeout: float | None = None) -> None:
    """Wait for the event, for at most `timeout`, and clear it."""
    if not event.is_set():
        timer = None if timeout is None else asyncio.get_running_loop().call_later(timeout, event.set)
        await event.wait()
        if timer:
            timer.cancel()
    event.clear()

"""Telling relays that a lane has new work. Only a hint: polling finds whatever it misses.

The signal is sent when the writer's connection returns to its pool, outside the business transaction,
where NOTIFY would hold a cluster-wide lock until the commit is on disk.
"""

import os
import re
import secrets
import time
from collections.abc import Callable, Iterable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.pool import ConnectionPoolEntry, PoolResetState

from outbox.store.statements import dialect_of

QUIET = 0.004
"""A relay polls this soon after any message, so a writer that is faster need not signal."""

listeners: set[Callable[[Iterable[str]], None]] = set()
"""The relays in this process."""

_MARK = "sagabox.wake"
_TOKEN = secrets.token_hex(6)
_PLAIN_NAME = re.compile(r"[\w.:*#-]+", re.ASCII)
_last_written: dict[str, float] = {}


def after_transaction(connection: sa.Connection, lanes: Iterable[str]) -> None:
    connection.info.setdefault(_MARK, (dialect_of(connection), set()))[1].update(lanes)


def lanes_of(signal: str) -> list[str]:
    """No lanes if the signal is from this process, whose `listeners` have heard already."""
    sender, *lanes = signal.split(" ")
    return [] if sender == _sender() else lanes


def _sender() -> str:
    return f"{_TOKEN}.{os.getpid()}"  # a fork keeps the token


@sa.event.listens_for(sa.Pool, "reset")
def _signal(driver_connection: Any, entry: ConnectionPoolEntry | None, state: PoolResetState) -> None:
    if entry is None or _MARK not in entry.info:
        return
    dialect, lanes = entry.info.pop(_MARK)
    for listener in tuple(listeners):
        listener(lanes)
    now = time.monotonic()
    quiet = [
        lane for lane in lanes if now - _last_written.get(lane, 0) > QUIET and _PLAIN_NAME.fullmatch(lane)
    ]
    _last_written.update(dict.fromkeys(lanes, now))
    if quiet and dialect.can_signal and state.asyncio_safe:
        try:
            driver_connection.rollback()
            dialect.signal(driver_connection, " ".join([_sender(), *quiet]))
        except Exception as error:
            # The transaction has ended, and this must not look like its failure.
            entry.invalidate(error, soft=True)

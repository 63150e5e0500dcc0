"""Time that moves only when a test moves it.

The database's clock and the application's stay real. Before a lane looks for parked messages that are due,
each new one is pinned: its due time becomes `_EPOCH` plus the moment on this clock, which the database will
never reach. Moving this clock makes those that it passes due, and ages whatever waits.
"""

from typing import Any

import sqlalchemy as sa

from outbox.store.parking import State
from outbox.store.rows import dump_headers, load_headers
from outbox.store.statements import dialect_of, execute
from outbox.tables import parked
from saga import wire

_EPOCH = 1e10
NEVER = 1e11
"""A due time that this clock does not reach either."""

TICK = 0.001
"""Due times are differences of the database's timestamps, which are no finer than this."""

_PINNED = sa.and_(parked.c.due_at >= _EPOCH, parked.c.due_at < NEVER)
# What an operator has made due, and what only waits for its key, is not waiting for a time.
_TIMED = sa.or_(
    parked.c.state.in_([State.DELAYED.value, State.DEAD.value]),
    (parked.c.state == State.RETRYING.value) & ((parked.c.attempt > 1) | (parked.c.reason == "postponed")),
)
_PIN = (
    sa.update(parked)
    .where(parked.c.due_at < _EPOCH, parked.c.due_at > parked.c.parked_at, _TIMED)
    .values(due_at=parked.c.due_at - parked.c.parked_at + sa.bindparam("origin"))
)
_NEXT = sa.select(sa.func.min(parked.c.due_at)).where(_PINNED)
# Moved into the past, so that those which fall due together keep their order.
_RELEASE = (
    sa.update(parked)
    .where(_PINNED, parked.c.due_at <= sa.bindparam("up_to"))
    .values(due_at=parked.c.due_at - _EPOCH - NEVER)
)
_AGE = (
    sa.update(parked)
    .where(parked.c.lifetime.is_not(None))
    .values(created_at=parked.c.created_at - sa.bindparam("by"))
)
_COMMANDS = sa.select(parked.c.ref, parked.c.headers).where(parked.c.headers.contains(wire.DEADLINE))


class Clock:
    def __init__(self) -> None:
        self.now = 0.0

    def pin(self, connection: sa.Connection) -> None:
        execute(connection, _PIN, {"origin": _EPOCH + self.now})

    def next_due(self, connection: sa.Connection) -> float | None:
        self.pin(connection)
        due_at = execute(connection, _NEXT).scalar()
        return None if due_at is None else float(due_at) - _EPOCH

    def move(self, connection: sa.Connection, to: float) -> None:
        """Bring one database to a moment. Set `now` once all of them are there."""
        execute(connection, _RELEASE, {"up_to": _EPOCH + to + TICK})
        by = to - self.now + TICK
        execute(connection, _AGE, {"by": by})
        for ref, text in execute(connection, _COMMANDS).all():
            headers = dict(load_headers(text))
            try:
                headers[wire.DEADLINE] = f"{float(headers[wire.DEADLINE]) - by:.3f}"
            except (KeyError, ValueError):  # not a command, or one that its participant will refuse
                continue
            execute(connection, sa.update(parked).filter_by(ref=ref).values(headers=dump_headers(headers)))

    def unpin(self, connection: sa.Connection) -> None:
        """Hand the timers back to the real clock."""
        now = dialect_of(connection).now
        due_at = parked.c.due_at - (_EPOCH + self.now) + now
        execute(connection, sa.update(parked).where(_PINNED).values(due_at=due_at, parked_at=now))

    def due_in(self, row: sa.Row[Any]) -> float | None:
        """The seconds that a whole row of the `parked` table has yet to wait."""
        if row.due_at is None or row.due_at >= NEVER:
            return None
        return max(0.0, float(row.due_at - (_EPOCH + self.now if row.due_at >= _EPOCH else row.parked_at)))

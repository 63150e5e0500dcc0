"""A participant's memory of each command, which makes its effect happen once and never after its undo.

A command and its undo both end by writing the command's row. When they race, the second to write finds the
row changed, rolls back, and on its next try sees what the first did.
"""

from typing import NamedTuple

import sqlalchemy as sa

from outbox.outcomes import RetryLater
from outbox.store.dialects import Dialect
from outbox.store.statements import Statement, execute, insert, insert_missing
from saga.tables import barriers

_HORIZON = ""
"""In place of a command's id, on the row that says up to when rows have been pruned."""


class Barrier(NamedTuple):
    outcome: str | None
    """"done", "rejected" or "undone"; None if the command is new here."""
    reply: str
    now: float
    horizon: float


def look_up(connection: sa.Connection, command: str) -> Barrier:
    row = _look_up.first(connection, command=command)
    return Barrier(row.outcome, row.reply or "null", row.now, row.horizon or 0)


@Statement
def _look_up(sql: Dialect) -> sa.Executable:
    mark = barriers.alias()
    horizon = sa.select(mark.c.created_at).where(mark.c.command == _HORIZON).scalar_subquery()
    clock = sa.select(sql.now.label("now"), horizon.label("horizon")).subquery()
    joined = clock.outerjoin(barriers, barriers.c.command == sa.bindparam("command"))
    return sa.select(clock, barriers.c.outcome, barriers.c.reply).select_from(joined)


def record(connection: sa.Connection, command: str, seen: Barrier, outcome: str, reply: str) -> None:
    """Move the command on from what was `seen`, or raise so that the transaction rolls back."""
    if seen.outcome is not None:
        if _move.count(connection, of=command, was=seen.outcome, outcome=outcome, reply=reply):
            return
    else:
        row = {"command": command, "outcome": outcome, "reply": reply, "created_at": seen.now}
        try:
            insert(connection, barriers, [row])
            return
        except sa.exc.IntegrityError:
            pass
    raise RetryLater(0, "the command and its undo met")


@Statement
def _move(sql: Dialect) -> sa.Executable:
    return sa.update(barriers).where(
        barriers.c.command == sa.bindparam("of"), barriers.c.outcome == sa.bindparam("was")
    )


def prune(connection: sa.Connection, before: float, limit: int) -> int:
    """Forget a bounded number of commands. Those sent before `before` can no longer be undone."""
    mark = {"command": _HORIZON, "outcome": "horizon", "reply": "", "created_at": before}
    insert_missing(connection, barriers, [mark])
    older = barriers.c.created_at < before
    execute(
        connection, sa.update(barriers).where(barriers.c.command == _HORIZON, older).values(created_at=before)
    )
    commands = execute(connection, sa.select(barriers.c.command).where(older).limit(limit)).scalars().all()
    execute(connection, sa.delete(barriers).where(barriers.c.command.in_(commands)))
    return len(commands)

"""Messages that step out of a lane's scan, and their return.

A ready message must wait if a parked one holds its key with a lower sequence number. The holders of a key
form a line. Only its head is ever waiting for a time or a person, and a head that leaves makes the next
one due. Only the relay that leases the partition changes a line's members; operators just mark them due.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import takewhile
from typing import Any

import sqlalchemy as sa

from outbox.message import Message
from outbox.store import history
from outbox.store.dialects import Dialect
from outbox.store.rows import Stored, message_of, row_of
from outbox.store.settling import Claim, choose, chosen, fence, remove
from outbox.store.statements import Statement, insert
from outbox.tables import MESSAGE_COLUMNS, messages, parked

_RETURN_LIMIT = 1000
_LINE_LIMIT = 250
"""How many held messages of one key return at once: all of them park again if the first fails."""
_SWEEP_LIMIT = 50

_LANE = sa.bindparam("in_lane", type_=sa.Text())
_COPIED = list(MESSAGE_COLUMNS)


class State(StrEnum):
    DELAYED = "delayed"
    RETRYING = "retrying"
    HELD = "held"
    DEAD = "dead"
    DISCARDED = "discarded"


@dataclass(slots=True)
class Verdict:
    """Why a message is parked, and until when."""

    message: Stored
    state: State
    holds: bool
    attempt: int
    delay: float | None = None
    reason: str | None = None
    cause: str | None = None
    error: str | None = None


def park(
    connection: sa.Connection, claim: Claim, verdicts: Sequence[Verdict], held: Sequence[Stored]
) -> None:
    """Park messages by their verdicts, and others behind the holders of their keys."""
    lane = claim.duty
    batch = [*(verdict.message for verdict in verdicts), *held]
    fence(connection, claim, list({message.part for message in batch}))
    alike: dict[tuple[Any, ...], list[Stored]] = {}
    for verdict in verdicts:
        terms = (verdict.state, verdict.holds, verdict.attempt, verdict.delay)
        alike.setdefault((*terms, verdict.reason, verdict.cause, verdict.error), []).append(verdict.message)
    for (state, holds, attempt, delay, reason, cause, error), group in alike.items():
        _park(
            connection,
            holds,
            True,
            **choose(lane, group),
            new_state=state.value,
            new_attempt=attempt,
            delay=delay,
            new_reason=reason,
            new_cause=cause,
            new_error=error,
        )
    if held:
        _park(connection, True, False, **choose(lane, held), new_state=State.HELD.value)
    remove(connection, claim, batch)


def make_wait(connection: sa.Connection, claim: Claim, lines: Sequence[Sequence[Stored]]) -> None:
    """Park the followers of running keys. Each line is due, and returns when its key is free."""
    heads = [Verdict(line[0], State.HELD, True, line[0].attempt, delay=0) for line in lines]
    park(connection, claim, heads, [message for line in lines for message in line[1:]])


@Statement
def _park(sql: Dialect, holds: bool, judged: bool) -> sa.Executable:
    values: dict[str, Any] = {name: messages.c[name] for name in ["lane", "seq", *_COPIED]}
    values["state"] = sa.bindparam("new_state", type_=sa.Text())
    if holds:
        values["holds"] = messages.c.key
    if judged:
        values["due_at"] = sql.now + sa.bindparam("delay", type_=sa.Double())
        for name in ("attempt", "reason", "cause", "error"):
            values[name] = sa.bindparam(f"new_{name}", type_=parked.c[name].type)
    rows = sa.select(*values.values()).where(chosen(sql)).order_by(messages.c.seq)
    return sa.insert(parked).from_select(list(values), rows)


def bury(connection: sa.Connection, lane: str, message: Message[Any], reason: str, error: str) -> None:
    """Store a message that cannot enter the lane as a dead letter that holds nothing."""
    verdict = {"state": State.DEAD.value, "reason": reason, "cause": error[:255], "error": error}
    insert(connection, parked, [row_of(lane, message) | verdict])


@dataclass(slots=True)
class Returned:
    seqs: list[int] = field(default_factory=list)
    """Messages that came back to their old places. The others joined the end."""
    waiting_for: set[str] = field(default_factory=set)
    """Busy keys whose lines are due."""
    more: bool = False
    next_in: float | None = None
    """Seconds until the next message of the lane is due."""


def unpark(
    connection: sa.Connection, claim: Claim, parts: Sequence[int], busy: Collection[str], source: str
) -> Returned:
    """Return a bounded number of due messages to the lane. Lines of `busy` keys stay until they are not."""
    lane = claim.duty
    fence(connection, claim, parts)
    due = _due(connection, in_lane=lane, parts=parts, limit=_RETURN_LIMIT + len(busy)).all()
    returned = Returned(more=len(due) >= _RETURN_LIMIT)
    in_place: list[sa.Row[Any]] = []
    at_end, swept, next_up, stepped_back = (list[int]() for _ in range(4))
    lines_seen = set()
    for row in due:
        if len(in_place) >= _RETURN_LIMIT or len(swept) >= _SWEEP_LIMIT:
            returned.more = True
            break
        if row.state == State.HELD and row.holds in busy:
            returned.waiting_for.add(row.holds)
            continue
        if row.holds is not None and row.holds in lines_seen:
            returned.more = True
            continue
        lines_seen.add(row.holds)
        line = _line(connection, in_lane=lane, holder=row.holds).all() if row.neighbour is not None else [row]
        leaving = [row]
        if row.state == State.DISCARDED:
            swept.append(row.ref)
        elif row.holds is None:
            at_end.append(row.ref)
        elif line[0].ref != row.ref:
            stepped_back.append(row.ref)
        else:
            if row.state == State.HELD:
                leaving = list(takewhile(lambda member: member.state == State.HELD, line[:_LINE_LIMIT]))
            in_place += leaving
        if line[0].ref == row.ref and len(line) > len(leaving) and line[len(leaving)].state == State.HELD:
            next_up.append(line[len(leaving)].ref)

    if swept:
        rows = _whole(connection, refs=swept)
        history.record(connection, lane, "discarded", [message_of(row, source) for row in rows])
    if in_place:
        _return(connection, True, refs=[row.ref for row in in_place])
    if at_end:
        _return(connection, False, refs=at_end)
    if gone := [*(row.ref for row in in_place), *at_end, *swept]:
        _delete(connection, refs=gone)
    if stepped_back:
        _hold(connection, False, refs=stepped_back)
    if next_up:
        _hold(connection, True, refs=next_up)
        returned.more = True
    returned.seqs = sorted(row.seq for row in in_place)
    returned.next_in = _next_due(connection, in_lane=lane).scalar()
    return returned


@Statement
def _next_due(sql: Dialect) -> sa.Executable:
    later = sa.select(parked.c.due_at - sql.now).where(parked.c.lane == _LANE, parked.c.due_at > sql.now)
    return later.order_by(parked.c.due_at).limit(1)


@Statement
def _due(sql: Dialect) -> sa.Executable:
    limit = sa.bindparam("limit", type_=sa.Integer())
    query = (
        sa.select(*parked.c["ref", "seq", "state", "holds", "due_at"])
        .where(parked.c.lane == _LANE, parked.c.due_at <= sql.now, sql.among(parked.c.part, "parts"))
        .order_by(parked.c.due_at, parked.c.ref)
    )
    page = sql.first(query, limit)
    others = parked.alias()
    neighbour = (
        sa.select(others.c.seq)
        .where(others.c.lane == _LANE, others.c.holds == page.c.holds, others.c.seq != page.c.seq)
        .order_by(others.c.seq)
        .limit(1)
    )
    return sa.select(page, neighbour.scalar_subquery().label("neighbour")).order_by(page.c.due_at, page.c.ref)


@Statement
def _line(sql: Dialect) -> sa.Executable:
    query = sa.select(*parked.c["ref", "seq", "state"]).order_by(parked.c.seq)
    query = query.where(parked.c.lane == _LANE, parked.c.holds == sa.bindparam("holder"))
    page = sql.first(query, sa.literal_column(str(_LINE_LIMIT + 1), sa.Integer()))
    return sa.select(page).order_by(page.c.seq)


@Statement
def _whole(sql: Dialect) -> sa.Executable:
    return sa.select(parked).where(sql.among(parked.c.ref, "refs"))


@Statement
def _return(sql: Dialect, in_place: bool) -> sa.Executable:
    names = ["lane", *_COPIED, *(["seq"] if in_place else [])]
    rows = sa.select(*(parked.c[name] for name in names)).where(sql.among(parked.c.ref, "refs"))
    return sa.insert(messages).from_select(names, rows.order_by(parked.c.due_at, parked.c.ref))


@Statement
def _delete(sql: Dialect) -> sa.Executable:
    return sql.delete_by_key(parked).where(sql.among(parked.c.ref, "refs"))


@Statement
def _hold(sql: Dialect, due: bool) -> sa.Executable:
    values = {"state": State.HELD.value, "due_at": sql.now if due else sa.null()}
    return sa.update(parked).where(sql.among(parked.c.ref, "refs")).values(values)

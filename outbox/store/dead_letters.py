"""Finding dead letters and marking them. The relay that leases a letter's partition acts on the mark."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from outbox.store import census
from outbox.store.dialects import Dialect
from outbox.store.parking import State
from outbox.store.statements import Statement, dialect_of, execute
from outbox.tables import parked

# Written out, since a parameter would hide the partial index from the planner.
_DEAD = parked.c.state == sa.literal_column("'dead'")
_BRIEF = [column for column in parked.c if column.name not in ("body", "headers", "error")]


@dataclass(frozen=True, slots=True)
class Selection:
    among: dict[str, Sequence[str] | Sequence[int]] = field(default_factory=dict)
    """The values that each named column may have."""
    up_to: int | None = None
    """The highest `ref`."""


def _run(connection: sa.Connection, query: Any, selection: Selection) -> Sequence[Any]:
    sql = dialect_of(connection)
    query = query.where(_DEAD, *(sql.among(parked.c[name], f"any_{name}") for name in selection.among))
    if selection.up_to is not None:
        query = query.where(parked.c.ref <= selection.up_to)
    values = {f"any_{name}": list(allowed) for name, allowed in selection.among.items()}
    return execute(connection, query, values).all()


def count(connection: sa.Connection, selection: Selection) -> tuple[int, int]:
    """How many there are, and the highest `ref` among them."""
    [(total, newest)] = _run(connection, sa.select(sa.func.count(), sa.func.max(parked.c.ref)), selection)
    return total, newest or 0


def topics(connection: sa.Connection) -> list[str]:
    return [topic for (topic,) in _run(connection, sa.select(parked.c.topic).distinct(), Selection())]


def newest(
    connection: sa.Connection, selection: Selection, limit: int, *, whole: bool = False
) -> Sequence[sa.Row[Any]]:
    query = sa.select(*(parked.c if whole else _BRIEF))
    return _run(connection, query.order_by(parked.c.ref.desc()).limit(limit), selection)


def causes(connection: sa.Connection, selection: Selection, limit: int) -> Sequence[sa.Row[Any]]:
    alike = parked.c["lane", "reason", "cause"]
    total = sa.func.count().label("total")
    latest = sa.func.max(parked.c.ref).label("latest")
    times = (
        sa.func.min(parked.c.parked_at).label("first_at"),
        sa.func.max(parked.c.parked_at).label("last_at"),
    )
    query = sa.select(*alike, total, latest, *times).group_by(*alike)
    return _run(connection, query.order_by(total.desc(), latest.desc()).limit(limit), selection)


def held_behind(connection: sa.Connection, letters: Sequence[sa.Row[Any]]) -> dict[int, int]:
    """How many messages wait behind each letter, by `ref`."""
    holders = [letter for letter in letters if letter.holds is not None]
    if not holders:
        return {}
    counts = {row.ref: row.behind for row in _parked_behind(connection, refs=[each.ref for each in holders])}
    for lane in {letter.lane for letter in holders}:
        keys: dict[str, list[sa.Row[Any]]] = {}
        for letter in holders:
            if letter.lane == lane:
                keys.setdefault(letter.holds, []).append(letter)
        for key, seq in _ready_of(connection, lane=lane, keys=list(keys), limit=census.HEAD):
            for letter in keys[key]:
                counts[letter.ref] += seq > letter.seq
    return counts


@Statement
def _parked_behind(sql: Dialect) -> sa.Executable:
    line = parked.alias()
    behind = sa.select(sa.func.count()).where(
        line.c.lane == parked.c.lane, line.c.holds == parked.c.holds, line.c.seq > parked.c.seq
    )
    return sa.select(parked.c.ref, behind.scalar_subquery().label("behind")).where(
        sql.among(parked.c.ref, "refs")
    )


@Statement
def _ready_of(sql: Dialect) -> sa.Executable:
    page = census.head(sql).c
    return sa.select(page.key, page.seq).where(sql.among(page.key, "keys"))


def oldest_refs(connection: sa.Connection, selection: Selection, above: int, limit: int) -> list[int]:
    query = sa.select(parked.c.ref).where(parked.c.ref > above).order_by(parked.c.ref).limit(limit)
    return [ref for (ref,) in _run(connection, query, selection)]


def mark(connection: sa.Connection, refs: Sequence[int], state: State) -> int:
    """Make letters due, to be retried or swept. Returns how many were still dead."""
    return _mark(connection, state, refs=refs).rowcount


@Statement
def _mark(sql: Dialect, state: State) -> sa.Executable:
    fresh_start = {"attempt": 1} if state is State.RETRYING else {}
    # The concatenation hides the state from the planner, which must go by the primary key.
    still_dead = parked.c.state.concat("") == State.DEAD.value
    statement = sa.update(parked).where(sql.among(parked.c.ref, "refs"), still_dead)
    return statement.values(state=state.value, due_at=sql.now, **fresh_start)

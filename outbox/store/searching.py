"""Looking for messages in tables that have no index for it, one stretch of the primary key at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import sqlalchemy as sa

from outbox.store import reading
from outbox.store.history import Outcome, term
from outbox.store.parking import State
from outbox.store.statements import dialect_of, execute
from outbox.tables import history, messages, parked

READY = "ready"
STATES: dict[sa.Table, Sequence[str]] = {
    parked: list(State),
    messages: [READY, State.HELD],
    history: get_args(Outcome),
}
"""In the order in which they are searched."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Terms:
    """All that are given must fit."""

    text: str | None = None
    """An id, a key or a topic."""
    id: str | None = None
    key: str | None = None
    topic_start: str = ""
    lane: str | None = None
    state: str | None = None
    """One that the searched table can have."""


def place_in(table: sa.Table) -> sa.Column[int]:
    return table.c.seq if table is messages else table.c.ref


def last_place(connection: sa.Connection, table: sa.Table, lane: str | None, up_to: int) -> int | None:
    """The highest place in use. The ready table is ordered within each `lane`, and the others as a whole."""
    place = place_in(table)
    query = sa.select(place).where(place <= up_to).order_by(place.desc()).limit(1)
    found: int | None = execute(
        connection, query.where(table.c.lane == lane) if table is messages else query
    ).scalar()
    return found


def find(
    connection: sa.Connection, table: sa.Table, terms: Terms, *, low: int, high: int, limit: int
) -> Sequence[sa.Row[Any]]:
    """The last rows that fit in a stretch. Those of the history come without their messages."""
    place = place_in(table)
    if table is history:
        query = sa.select(*history.c["ref", "lane", "outcome", "at"]).where(*in_history(connection, terms))
    else:
        query = sa.select(table).where(*_in_columns(table, terms))
    if table is messages:
        holder = reading.holder_of(*messages.c["lane", "key", "seq"])
        query = query.add_columns(holder.label("holder"))
        if terms.state is not None:
            query = query.where(holder.is_(None) if terms.state == READY else holder.is_not(None))
    elif terms.state is not None:
        query = query.where((history.c.outcome if table is history else parked.c.state) == terms.state)
    if terms.lane is not None:
        query = query.where(table.c.lane == terms.lane)
    return execute(
        connection, query.where(place.between(low, high)).order_by(place.desc()).limit(limit)
    ).all()


def _in_columns(table: sa.Table, terms: Terms) -> list[sa.ColumnElement[bool]]:
    tests = [table.c[name] == value for name in ("id", "key") if (value := getattr(terms, name)) is not None]
    if terms.text is not None:
        tests.append(sa.or_(*(column == terms.text for column in table.c["id", "key", "topic"])))
    if terms.topic_start:
        tests.append(table.c.topic.startswith(terms.topic_start, autoescape=True))
    return tests


def in_history(connection: sa.Connection, terms: Terms) -> list[sa.ColumnElement[bool]]:
    """Conditions that every batch with a fitting message meets, and a few others do."""
    parts = [term(text) for text in (terms.text, terms.id, terms.key) if text is not None]
    if terms.topic_start:
        parts.append(term(terms.topic_start)[:-1])
    contains = dialect_of(connection).contains
    return [contains(history.c.terms, sa.literal(part, sa.LargeBinary())) for part in parts]

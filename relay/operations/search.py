"""Finding messages wherever they are. A page takes a bounded time, and says where to go on."""

import base64
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import msgspec
import sqlalchemy as sa

from outbox import tables
from outbox.durations import moment
from outbox.errors import ConfigurationError, UsageError
from outbox.message import Message
from outbox.store import census, retained, searching
from outbox.store.parking import State
from outbox.store.rows import message_of
from outbox.store.searching import READY, STATES, Terms
from outbox.topics import matches
from relay.operations.access import page_size
from relay.operations.results import Found, SearchPage
from relay.operations.values import HIGHEST, as_stored, content_of, fixed_start, is_pattern

TABLES = list(STATES)
_PAGE_SECONDS = 0.6
_STRETCH_SECONDS = 0.04
"""A stretch that is read faster than this is followed by a longer one."""


@dataclass(frozen=True, slots=True)
class Query:
    terms: Terms
    pattern: str | None

    @classmethod
    def of(cls, *, topic: str | None, **exact: str | None) -> "Query":
        given = {name: as_stored(value) for name, value in exact.items() if value is not None}
        return cls(Terms(**given, topic_start="" if topic is None else fixed_start(topic)), topic)

    def fits(self, message: Message[Any]) -> bool:
        terms = self.terms
        return (
            terms.id in (None, message.id)
            and (terms.key is None or terms.key == message.key)
            and (terms.text is None or terms.text in (message.id, message.key, message.topic))
            and (self.pattern is None or matches(self.pattern, message.topic))
        )


class _Cursor(NamedTuple):
    """The next place to look at. Places are read downwards."""

    table: Annotated[int, msgspec.Meta(ge=0, lt=len(TABLES))] = 0
    lane: str = ""
    place: Annotated[int, msgspec.Meta(ge=-HIGHEST, le=HIGHEST)] = HIGHEST
    shown: Annotated[int, msgspec.Meta(ge=0)] = 0
    """How many fitting messages of the row at that place are done."""


def search(
    connection: sa.Connection,
    *,
    text: str | None,
    topic: str | None,
    limit: int,
    after: str | None,
    **exact: str | None,
) -> SearchPage:
    if text is not None and topic is None and is_pattern(text):
        text, topic = None, text
    if text is None and topic is None and all(value is None for value in exact.values()):
        raise UsageError("Say what to look for: an id, a key, a topic, a lane or a state.")
    if exact["state"] is not None:
        exact["state"] = exact["state"].strip().lower()
        if exact["state"] not in (known := {state for states in STATES.values() for state in states}):
            raise ConfigurationError(f"state must be one of {', '.join(sorted(known))}.")
    page_size(limit)
    deadline = time.monotonic() + _PAGE_SECONDS
    page: list[Found] = []
    for found, cursor in _scan(connection, Query.of(text=text, topic=topic, **exact), _read_cursor(after)):
        if found:
            page.append(found)
        if len(page) == limit or time.monotonic() > deadline:
            return SearchPage(
                messages=page, next=base64.urlsafe_b64encode(msgspec.json.encode(cursor)).decode()
            )
    return SearchPage(messages=page, next=None)


def _read_cursor(text: str | None) -> _Cursor:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(text), type=_Cursor) if text else _Cursor()
    except (ValueError, msgspec.DecodeError):
        raise ConfigurationError(
            "`after` must be the `next` of an earlier page. Leave it out to start again."
        ) from None


def _scan(connection: sa.Connection, query: Query, start: _Cursor) -> Iterator[tuple[Found | None, _Cursor]]:
    """Each message found, and None after each stretch, with the cursor from which to go on."""
    wanted = query.terms.lane
    lanes = sorted(census.lanes_in_use(connection)) if wanted is None else [wanted]
    for number, table in enumerate(TABLES):
        for lane in lanes if table is tables.messages else [""]:
            if (number, lane) >= start[:2] and query.terms.state in (None, *STATES[table]):
                cursor = start if (number, lane) == start[:2] else _Cursor(number, lane)
                yield from _scan_table(connection, query, cursor)


def _scan_table(
    connection: sa.Connection, query: Query, cursor: _Cursor
) -> Iterator[tuple[Found | None, _Cursor]]:
    table = TABLES[cursor.table]
    terms = replace(query.terms, lane=cursor.lane) if table is tables.messages else query.terms
    stretch, rows_at_once = 64, 25
    while (high := searching.last_place(connection, table, terms.lane, cursor.place)) is not None:
        started, low = time.monotonic(), high - stretch
        rows = searching.find(connection, table, terms, low=low, high=high, limit=rows_at_once)
        if len(rows) < rows_at_once and time.monotonic() - started < _STRETCH_SECONDS:
            stretch = min(stretch * 2, 200_000)
        for row in rows:
            place = row._mapping[searching.place_in(table)]
            batch = retained.load(connection, place)[::-1] if table is tables.history else [message_of(row)]
            fitting = [message for message in batch if query.fits(message)]
            shown = cursor.shown if place == cursor.place else 0
            for count, message in enumerate(fitting[shown:], shown + 1):
                yield _describe(message, table, row), cursor._replace(place=place, shown=count)
            cursor = cursor._replace(place=place - 1, shown=0)
            yield None, cursor
        if len(rows) < rows_at_once:
            cursor = cursor._replace(place=low - 1, shown=0)
            yield None, cursor


def _describe(message: Message[Any], table: sa.Table, row: sa.Row[Any]) -> Found:
    where: dict[str, Any]
    if table is tables.history:
        where = {"state": row.outcome, "since": moment(row.at)}
    elif table is tables.messages:
        where = {"state": READY if row.holder is None else State.HELD.value}
    else:
        where = {"state": row.state, "since": moment(row.parked_at), "cause": row.cause}
        if row.state == State.DEAD:
            where["ref"] = row.ref
        elif row.state in (State.DELAYED, State.RETRYING):
            where["due_at"] = moment(row.due_at)
    return Found(
        id=message.id,
        topic=message.topic,
        key=message.key,
        lane=row.lane,
        created_at=message.created_at,
        content=content_of(message),
        **where,
    )

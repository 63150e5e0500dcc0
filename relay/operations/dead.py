"""Dead letters: choosing them, describing them, and resolving them in batches."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict

import sqlalchemy as sa

from outbox.durations import moment
from outbox.errors import UsageError
from outbox.store import dead_letters
from outbox.store.dead_letters import Selection
from outbox.store.parking import State
from outbox.store.rows import message_of
from outbox.topics import check_pattern, matches
from relay.operations.access import Access, NotFound, Progress, page_size
from relay.operations.results import Cause, DeadLetter, DeadLetterDetail, DeadPage
from relay.operations.values import HIGHEST, as_stored, content_of, is_pattern

_BATCH = 1000
_COLUMNS = {"id": "id", "group": "lane", "key": "key", "reason": "reason", "cause": "cause"}


class DeadFilter(TypedDict, total=False):
    """All that are given must fit. None is no filter, while an empty text or list fits nothing."""

    id: str | Sequence[str] | None
    ref: int | Sequence[int] | None
    group: str | None
    topic: str | None
    """A topic or a pattern."""
    key: str | None
    reason: str | None
    cause: str | None
    up_to: int | None
    """From an earlier count. It narrows, but does not stand in for `all`."""


def select(connection: sa.Connection, filters: DeadFilter) -> Selection:
    if unknown := filters.keys() - DeadFilter.__annotations__.keys():
        raise UsageError(f"There is no filter {min(unknown)!r}. Use {', '.join(DeadFilter.__annotations__)}.")
    given: dict[str, Any] = {name: value for name, value in filters.items() if value is not None}
    if "reason" in given:
        given["reason"] = given["reason"].strip().lower()
    among: dict[str, Sequence[Any]] = {
        column: [as_stored(text) for text in _listed(given[name])]
        for name, column in _COLUMNS.items()
        if name in given
    }
    if "ref" in given:
        among["ref"] = [ref for ref in map(int, _listed(given["ref"])) if 0 < ref <= HIGHEST]
    if "topic" in given and is_pattern(pattern := given["topic"]):
        check_pattern(pattern)
        among["topic"] = [topic for topic in dead_letters.topics(connection) if matches(pattern, topic)]
    elif "topic" in given:
        among["topic"] = [as_stored(given["topic"])]
    return Selection(among, max(min(given["up_to"], HIGHEST), 0) if "up_to" in given else None)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def page(connection: sa.Connection, filters: DeadFilter, limit: int, before: int | None) -> DeadPage:
    selection = select(connection, filters)
    total, up_to = dead_letters.count(connection, selection)
    rest = replace(selection, up_to=up_to if before is None else max(min(up_to, before - 1), 0))
    rows = dead_letters.newest(connection, rest, page_size(limit) + 1)
    held = dead_letters.held_behind(connection, rows[:limit])
    letters = [DeadLetter(**_fields(row, held)) for row in rows[:limit]]
    return DeadPage(total=total, up_to=up_to, letters=letters, next=letters[-1].ref if rows[limit:] else None)


def detail(connection: sa.Connection, ref: int) -> DeadLetterDetail:
    rows = dead_letters.newest(connection, select(connection, {"ref": ref}), 1, whole=True)
    if not rows:
        raise NotFound(f"There is no dead letter {ref}. It may have been redriven or discarded.")
    fields = _fields(rows[0], dead_letters.held_behind(connection, rows))
    return DeadLetterDetail(**fields, error=rows[0].error or "", content=content_of(message_of(rows[0])))


def _fields(row: sa.Row[Any], held: dict[int, int]) -> dict[str, Any]:
    return {
        "ref": row.ref,
        "id": row.id,
        "group": row.lane,
        "topic": row.topic,
        "key": row.key,
        "reason": row.reason or "",
        "cause": row.cause or "",
        "attempts": row.attempt,
        "created_at": moment(row.created_at),
        "died_at": moment(row.parked_at),
        "holds_key": row.holds is not None,
        "holds_back": held.get(row.ref, 0),
    }


def causes(connection: sa.Connection, filters: DeadFilter, limit: int) -> list[Cause]:
    return [
        Cause(
            group=row.lane,
            reason=row.reason or "",
            cause=row.cause or "",
            total=row.total,
            first_at=moment(row.first_at),
            last_at=moment(row.last_at),
            latest_ref=row.latest,
        )
        for row in dead_letters.causes(connection, select(connection, filters), page_size(limit))
    ]


def resolve(
    access: Access, state: State, filters: DeadFilter, *, everything: bool, progress: Progress | None
) -> int:
    with access.snapshot() as connection:
        selection = select(connection, filters)
        if not selection.among and not everything:
            raise UsageError(
                "Say which dead letters: an id, or a group, topic, key or reason. "
                "For every one of them, pass all=True (--all)."
            )
        total, up_to = dead_letters.count(connection, selection)
    # A letter that dies again gets a higher ref, so this ends however fast they fail.
    selection, done, refs = replace(selection, up_to=up_to), 0, [0]
    while True:
        with access.snapshot() as connection:
            refs = dead_letters.oldest_refs(connection, selection, refs[-1], _BATCH)
        if not refs:
            return done
        transact = access.transact_batch if len(refs) == _BATCH else access.transact
        done += transact(partial(dead_letters.mark, refs=refs, state=state))
        if progress:
            progress(done, total)

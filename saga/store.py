"""Instances in the database.

An instance is one row that ends in a journal of patches, so a step costs one UPDATE, guarded by the row's
revision. When the journal outgrows a page it moves to a row of its own, so a long saga's steps cost no more.
"""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from cachetools import LRUCache
from msgspec.structs import replace

from outbox.store.dialects import Dialect
from outbox.store.settling import Fenced
from outbox.store.statements import Statement, execute, insert, insert_missing
from outbox.tables import messages
from saga.shape import Shape
from saga.state import Patch, State
from saga.tables import attempts, cancels, definitions, instances, pages

PAGE_SIZE = 4096

_encode = msgspec.json.Encoder().encode_lines
_decode = msgspec.json.Decoder(Patch).decode_lines


class Overtaken(Exception):
    """Another worker changed the instance first. Roll back and load it again."""


class Record(msgspec.Struct, frozen=True):
    saga: str
    id: str
    state: State
    fingerprint: str = ""
    revision: int = 0
    """Zero until the row exists."""
    pages: int = 0
    created_at: float = 0
    last_message: str = ""
    data: str = "null"
    journal: bytes = b""


class PageCache:
    """The folded pages of the long instances that were used last."""

    def __init__(self) -> None:
        self._folded: LRUCache[tuple[str, str, float], tuple[int, State]] = LRUCache(
            maxsize=200_000, getsizeof=lambda entry: min(100_000, 2000 + len(entry[1].cells))
        )
        self._lock = threading.Lock()

    def fold(self, connection: sa.Connection, row: sa.Row[Any]) -> State:
        key = (row.saga, row.id, row.created_at)
        with self._lock:
            known, state = self._folded.get(key) or (0, State())
        if known > row.pages:
            known, state = 0, State()
        if known < row.pages:
            state = state.copy()
            for patch in _paged(connection, row, known):
                state.apply(patch)
            with self._lock:
                self._folded[key] = (row.pages, state)
        return state.copy()


def load(
    connection: sa.Connection, saga: str, id: str, cache: PageCache, unsettled: tuple[str, int] | None
) -> Record:
    """An instance, as of a moment when the message at `unsettled` (a lane and a place) was still there.

    That, with the revision, stops a worker that lost its lease from applying an old message again.
    """
    if unsettled is None:
        row = row_of(connection, saga, id)
    elif not (
        row := _load_for.first(connection, of_saga=saga, of_id=id, lane=unsettled[0], seq=unsettled[1])
    ):
        raise Fenced(f"A message of {unsettled[0]} was settled elsewhere.")
    if row is None or row.revision is None:
        return Record(saga, id, State())
    state = cache.fold(connection, row) if row.pages else State()
    for patch in _decode(row.journal):
        state.apply(patch)
    facts = (
        row.fingerprint,
        row.revision,
        row.pages,
        row.created_at,
        row.last_message,
        row.data,
        row.journal,
    )
    return Record(saga, id, state, *facts)


def _named(table: sa.Table) -> sa.ColumnElement[bool]:
    return (table.c.saga == sa.bindparam("of_saga")) & (table.c.id == sa.bindparam("of_id"))


@Statement
def _load_for(sql: Dialect) -> sa.Executable:
    return (
        sa.select(instances)
        .select_from(messages.outerjoin(instances, _named(instances)))
        .where(messages.c.lane == sa.bindparam("lane"), messages.c.seq == sa.bindparam("seq"))
    )


def row_of(connection: sa.Connection, saga: str, id: str) -> Any:
    return _row.first(connection, of_saga=saga, of_id=id)


@Statement
def _row(sql: Dialect) -> sa.Executable:
    return sa.select(instances).where(_named(instances))


def patches_of(connection: sa.Connection, row: sa.Row[Any]) -> list[Patch]:
    return [*(_paged(connection, row, 0) if row.pages else ()), *_decode(row.journal)]


def _paged(connection: sa.Connection, row: sa.Row[Any], first: int) -> Iterator[Patch]:
    for journal in _pages(connection, of_saga=row.saga, of_id=row.id, first=first, end=row.pages).scalars():
        yield from _decode(journal)


@Statement
def _pages(sql: Dialect) -> sa.Executable:
    wanted = (pages.c.page >= sa.bindparam("first")) & (pages.c.page < sa.bindparam("end"))
    return sa.select(pages.c.journal).where(_named(pages), wanted).order_by(pages.c.page)


def save(
    connection: sa.Connection,
    record: Record,
    patches: Sequence[Patch],
    *,
    starts: bool,
    unless_cancelled: bool,
) -> Record:
    """Store `record`, whose state has had `patches` since it was loaded. `starts` also stores its data."""
    now, journal = patches[-1].at, record.journal + _encode(patches)
    full = len(journal) > PAGE_SIZE
    saved = replace(
        record,
        revision=record.revision + 1,
        pages=record.pages + full,
        journal=b"" if full else journal,
        created_at=record.created_at or now,
    )
    values = {
        "status": str(record.state.status),
        "revision": saved.revision,
        "pages": saved.pages,
        "updated_at": now,
        "last_message": record.last_message,
        "error": record.state.error,
        "journal": saved.journal,
    }
    if starts or not record.revision:
        values |= {"fingerprint": record.fingerprint, "data": record.data}
    if not record.revision:
        try:
            insert(
                connection, instances, [{"saga": record.saga, "id": record.id, "created_at": now} | values]
            )
        except sa.exc.IntegrityError:
            raise Overtaken from None
    elif not _update.count(
        connection, unless_cancelled, of_saga=record.saga, of_id=record.id, was=record.revision, **values
    ):
        raise Overtaken
    if full:
        page = {"saga": record.saga, "id": record.id, "page": record.pages, "journal": journal}
        insert(connection, pages, [page])
    return saved


@Statement
def _update(sql: Dialect, unless_cancelled: bool) -> sa.Executable:
    update = sa.update(instances).where(_named(instances), instances.c.revision == sa.bindparam("was"))
    return update.where(~sa.exists().where(_named(cancels))) if unless_cancelled else update


def store_shape(connection: sa.Connection, shape: Shape, now: float) -> None:
    key = {"saga": shape.name, "fingerprint": shape.fingerprint}
    values = {"shape": msgspec.json.encode(shape).decode(), "stored_at": now}
    insert_missing(connection, definitions, [key | values])
    execute(connection, sa.update(definitions).filter_by(**key).values(values))


def shape_of(connection: sa.Connection, saga: str, fingerprint: str) -> Shape:
    query = sa.select(definitions.c.shape).filter_by(saga=saga, fingerprint=fingerprint)
    return msgspec.json.decode(execute(connection, query).scalar_one(), type=Shape)


def begin_attempt(connection: sa.Connection, message_id: str) -> None:
    """Record an attempt before it runs. Of two workers with one message, the second fails here."""
    insert(connection, attempts, [{"message": message_id}])


def has_begun(connection: sa.Connection, message_id: str) -> bool:
    return _attempt.first(connection, message=message_id) is not None


@Statement
def _attempt(sql: Dialect) -> sa.Executable:
    return sa.select(attempts).where(attempts.c.message == sa.bindparam("message"))


@Statement
def end_attempt(sql: Dialect) -> sa.Executable:
    return sql.delete_by_key(attempts).where(attempts.c.message == sa.bindparam("message"))

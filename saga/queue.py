"""How events reach an instance: as messages in its saga's lane, keyed by its id."""

from typing import Any

import sqlalchemy as sa

from outbox import codec
from outbox.message import Key
from outbox.store.dialects import Dialect
from outbox.store.statements import Statement, execute, insert
from outbox.tables import messages, parked
from outbox.writing.draft import Draft
from outbox.writing.publish import Writer, enlist
from saga import events
from saga.events import Cancel, Event, Start
from saga.tables import cancels

RUN = "saga-run"
"""The header that ties a timer to one instance, in case its id is pruned and used again."""


def lane_of(saga: str) -> str:
    """A choreography's lane is also its consumer group, so the name must suit every broker."""
    return f"flow.{saga.replace('/', '.')}" if "/" in saga else f"saga:{saga}"


def calls_lane_of(saga: str) -> str:
    """Calls have a lane apart, so that slow ones never hold up replies and timers."""
    return f"saga:{saga}:calls"


def filled(draft: Draft, body: bytes, content_type: str = codec.JSON) -> Draft:
    draft.row["body"], draft.row["content_type"] = body, content_type
    return draft


def event_draft(saga: str, id: Key, event: Event, **options: Any) -> Draft:
    return filled(Draft(events.topic_of(event), key=id, lane=lane_of(saga), **options), events.encode(event))


def post(writer: Writer, saga: str, id: Key, event: Event, *, model: type | None = None) -> None:
    draft = event_draft(saga, id, event)
    enlist(writer, draft, model=model)
    if isinstance(event, Cancel):
        enlist(writer, _CancelFlag(saga, draft, event.reason), model=model)


class _CancelFlag(Draft):
    """A row beside a cancel's message, since a lane has no index by key."""

    def __init__(self, saga: str, message: Draft, reason: str) -> None:
        super().__init__(message.row["topic"])
        self._flag = {"saga": saga, "id": message.row["key"], "message": message.id, "reason": reason}

    @property
    def is_plain(self) -> bool:
        return False

    def insert(self, connection: sa.Connection) -> None:
        insert(connection, cancels, [self._flag])


def queued_cancel(connection: sa.Connection, saga: str, id: str) -> Cancel | None:
    row = _cancel_reason.first(connection, saga=saga, id=id)
    return None if row is None else Cancel(row.reason)


@Statement
def _cancel_reason(sql: Dialect) -> sa.Executable:
    return sa.select(cancels.c.reason).filter_by(saga=sa.bindparam("saga"), id=sa.bindparam("id"))


@Statement
def clear_cancel(sql: Dialect) -> sa.Executable:
    return sql.delete_by_key(cancels).where(
        *(c == sa.bindparam(c.name) for c in cancels.c["saga", "id", "message"])
    )


def queued_start(connection: sa.Connection, saga: str, id: str) -> tuple[Start, float] | None:
    """The start that no worker has taken yet, and when it was written."""
    ready, waiting = (
        sa.select(table.c.body, table.c.created_at).where(
            table.c.lane == lane_of(saga), table.c[column] == id, table.c.topic == events.topic_of(Start)
        )
        for table, column in ((messages, "key"), (parked, "holds"))
    )
    rows = execute(connection, sa.union_all(ready, waiting)).all()
    if not rows:
        return None
    first = min(rows, key=lambda row: row.created_at)
    start = events.decode(first.body)
    assert isinstance(start, Start)
    return start, first.created_at


def queued_versions(connection: sa.Connection, saga: str) -> dict[int, int]:
    """How many starts of each version are waiting."""
    counts: dict[int, int] = {}
    for table in (messages, parked):
        query = sa.select(table.c.body).filter_by(lane=lane_of(saga), topic=events.topic_of(Start))
        for body in execute(connection, query).scalars():
            if isinstance(start := events.decode(body), Start):
                counts[start.version] = counts.get(start.version, 0) + 1
    return counts

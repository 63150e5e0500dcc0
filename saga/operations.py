"""What operators do with sagas. All of it works from the database alone, without the application's code.

Each function takes a sync `Connection`. `retry`, `skip` and `cancel` check that the action makes sense and
queue it in the connection's transaction; a worker applies it and writes it into the history.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec
import sqlalchemy as sa

from outbox.durations import Duration, moment, seconds
from outbox.errors import ConfigurationError, UsageError
from outbox.message import Key, check_name, storable
from outbox.store import leases
from outbox.store.statements import execute
from outbox.tables import parked
from saga import barrier, instance, queue, store, values
from saga.diagram import mermaid
from saga.events import Cancel, Resume, Skip
from saga.instance import Instance, StepState
from saga.program import Program
from saga.shape import END, Shape
from saga.state import ENDED, LIVE, UNSTARTED, Phase, Stage, Status, split_path
from saga.tables import definitions, instances, pages

STATUSES = (*Status, UNSTARTED)
MAX_PAGE = 10_000


class NotFound(UsageError, LookupError):
    """No saga or instance has this name."""


@dataclass(frozen=True, slots=True)
class Summary:
    saga: str
    id: str
    version: int
    status: str
    error: str | None
    created_at: datetime
    updated_at: datetime
    cursor: str
    """Pass it as `after` to list the instances that follow this one."""


def shapes(connection: sa.Connection, saga: str | None = None) -> list[Shape]:
    """Every definition that a relay has run here, by name and then oldest first."""
    query = sa.select(definitions.c.shape).order_by(definitions.c.stored_at)
    found = [msgspec.json.decode(text, type=Shape) for text in execute(connection, query).scalars()]
    found.sort(key=lambda shape: (shape.name, shape.version))
    if saga is None:
        return found
    names = {shape.name for shape in found}
    parts = {name for name in names if name.partition("/")[0] == saga}  # a choreography without its service
    if saga not in names and len(parts) != 1:
        known = ", ".join(sorted(parts or names)) or "none, since no relay has run one"
        raise NotFound(f"This database has no saga named {saga!r:.100}. It has: {known}.")
    return [shape for shape in found if shape.name in ({saga} if saga in names else parts)]


def find(
    connection: sa.Connection,
    *,
    saga: str | None = None,
    status: str | Iterable[str] | None = None,
    limit: int = 50,
    after: str | None = None,
) -> list[Summary]:
    """Instances, newest first. It reads only `limit` index entries for each saga and status."""
    if not 1 <= limit <= MAX_PAGE:
        raise ConfigurationError(f"The limit must be from 1 to {MAX_PAGE:,}; got {limit}.")
    versions = {(shape.name, shape.fingerprint): shape.version for shape in shapes(connection, saga)}
    columns = instances.c["saga", "id", "fingerprint", "status", "error", "created_at", "updated_at"]
    newest = sa.select(*columns).order_by(instances.c.created_at.desc(), instances.c.id.desc()).limit(limit)
    rows: list[sa.Row[Any]] = []
    for name in {name for name, _ in versions}:
        for wanted in _statuses(status):
            query = newest.filter_by(status=wanted, saga=name)
            rows += execute(connection, query if after is None else query.where(_follows(after, name)))
    rows.sort(key=lambda row: (row.created_at, row.saga, row.id), reverse=True)
    return [
        Summary(
            row.saga,
            row.id,
            versions.get((row.saga, row.fingerprint), 0),
            row.status,
            row.error,
            moment(row.created_at),
            moment(row.updated_at),
            f"{row.created_at!r} {row.saga} {row.id}",
        )
        for row in rows[:limit]
    ]


def _follows(cursor: str, saga: str) -> sa.ColumnElement[bool]:
    try:
        time, last_saga, last_id = storable(cursor, 1000).split(" ", 2)
        at = msgspec.json.decode(time, type=float)
    except (ValueError, msgspec.DecodeError):
        raise ConfigurationError("after= must be the cursor of an instance from an earlier page.") from None
    on_a_tie = instances.c.id < last_id if saga == last_saga else sa.literal(saga < last_saga)
    return (instances.c.created_at <= at) & ((instances.c.created_at < at) | on_a_tie)


def _statuses(status: str | Iterable[str] | None) -> set[str]:
    given = [status] if isinstance(status, str) else status or STATUSES
    wanted = {str(word).strip().lower() for text in given for word in text.split(",")}
    if unknown := wanted.difference(STATUSES):
        raise ConfigurationError(f"{min(unknown)!r:.60} is not a status. Use one of: {', '.join(STATUSES)}.")
    return wanted


def counts(connection: sa.Connection, *, most: int = 100_000) -> dict[str, dict[str, int]]:
    """For each saga, how many instances have each status. Counting stops at `most`."""

    def count(saga: str, status: str) -> int:
        some = sa.select(instances.c.status).filter_by(status=status, saga=saga).limit(most).subquery()
        return int(execute(connection, sa.select(sa.func.count()).select_from(some)).scalar_one())

    names = dict.fromkeys(shape.name for shape in shapes(connection))
    return {name: {str(status): count(name, str(status)) for status in STATUSES} for name in names}


def show(connection: sa.Connection, saga: str | None, id: Key) -> Instance[Any]:
    """One instance, with its data and results as plain JSON. `saga` may be None if the id is unambiguous."""
    id, names = check_name(id, "id"), dict.fromkeys(shape.name for shape in shapes(connection, saga))
    rows = [row for name in names if (row := store.row_of(connection, name, id)) is not None]
    if len(rows) > 1:
        raise UsageError(f"The id {id!r} is used by {', '.join(row.saga for row in rows)}. Name the saga.")
    if rows:
        return instance.read(connection, rows[0])
    for name in names:
        if queued := queue.queued_start(connection, name, id):
            raise NotFound(
                f"{name} {id!r} is queued, and waits for a relay with version {queued[0].version}."
            )
    raise NotFound(f"No instance{f' of {saga}' if saga else ''} has the id {id!r}. See `relay sagas list`.")


def holdup(connection: sa.Connection, found: Instance[Any]) -> str | None:
    """Why the instance's next event is not being applied, if a failed message holds it back."""
    line = sa.select(*parked.c["id", "state", "cause"]).filter_by(
        lane=queue.lane_of(found.saga), holds=found.id
    )
    head = execute(connection, line.order_by(parked.c.seq).limit(1)).first()
    if head is None or head.cause is None:
        return None
    remedy = f" Run `relay dead redrive {head.id}` once that is mended." if head.state == "dead" else ""
    return f"Its next event is {head.state}: {head.cause}{remedy}"


def diagram(
    connection: sa.Connection, saga: str | None, id: Key | None = None, *, version: int | None = None
) -> str:
    """Mermaid text of an instance, or of a definition: the newest, unless `version` says otherwise."""
    if id is not None:
        found = show(connection, saga, id)
        return mermaid(found.shape, found.steps)
    known = shapes(connection, saga or "")
    for shape in reversed(known):
        if version in (None, shape.version):
            return mermaid(shape)
    raise NotFound(f"{saga} has no version {version}. It has: {sorted({shape.version for shape in known})}.")


def retry(
    connection: sa.Connection, saga: str | None, id: Key, *, by: str, step: str | None = None
) -> list[str]:
    """Give stuck steps a new budget, and run those that wait to retry now. Returns their paths."""
    found = show(connection, saga, id)
    steps = _among(found, step, (Phase.STUCK, Phase.RETRYING))
    if found.shape.choreographed and [state.path for state in steps] == [END]:
        raise UsageError(f"{found.error}. Retrying cannot settle that: put it right by hand, then skip it.")
    queue.post(connection, found.saga, found.id, Resume(_who(by), step))
    return [state.path for state in steps]


def skip(
    connection: sa.Connection,
    saga: str | None,
    id: Key,
    *,
    by: str,
    step: str | None = None,
    result: object = None,
    rejected: bool = False,
) -> str:
    """Count a stuck step as done with `result`, or a stuck undo as undone. Returns its path.

    `rejected` says instead that a pivot whose outcome is unknown did not happen, so the saga compensates.
    """
    found = show(connection, saga, id)
    chosen, *others = _among(found, step, (Phase.STUCK,))
    if others:
        paths = ", ".join(state.path for state in [chosen, *others][:10])
        raise UsageError(f"Several steps are stuck: {paths}. Name the step to skip.")
    if rejected and not may_count_as_rejected(found, chosen):
        raise UsageError(
            f"Only a stuck pivot can count as rejected, and {chosen.path} is not one. Just skip it."
        )
    event = Skip(_who(by), chosen.path, values.dump(result, "The result"), rejected)
    queue.post(connection, found.saga, found.id, event)
    return chosen.path


def may_count_as_rejected(found: Instance[Any], step: StepState) -> bool:
    return step.stage is not Stage.UNDO and (found.shape.choreographed or _is_pivot(found, step))


def typed_result(text: str) -> Any:
    """The result for a skip, as an operator types it."""
    try:
        return msgspec.json.decode(text.strip() or "null")
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise UsageError('The result must be JSON, such as 42, "text" or {"id": 7}.') from None


def cancel(connection: sa.Connection, saga: str | None, id: Key, *, by: str) -> None:
    found = show(connection, saga, id)
    if refusal := why_not_cancel(found):
        raise UsageError(refusal)
    queue.post(connection, found.saga, found.id, Cancel(f"cancelled by {_who(by)}"))


def why_not_cancel(found: Instance[Any]) -> str | None:
    if found.shape.choreographed:
        topics = ", ".join(found.shape.failed_by) or "an event that fails it"
        return f"A choreography has no coordinator to cancel it. Publish one of: {topics}."
    if found.status not in (Status.RUNNING, UNSTARTED):
        remedy = " Use retry or skip." if found.status is Status.STUCK else ""
        return f"{found.saga} {found.id!r} is {found.status}, so it cannot be cancelled.{remedy}"
    for step in found.steps:
        if _is_pivot(found, step) and step.phase in (Phase.DONE, Phase.SKIPPED):
            return f"{found.saga} {found.id!r} has passed its pivot {step.path}, and only goes on."
    return None


def _is_pivot(found: Instance[Any], step: StepState) -> bool:
    node = found.shape.nodes.get(split_path(step.path)[0])
    return node is not None and node.pivot


def _among(found: Instance[Any], path: str | None, phases: tuple[Phase, ...]) -> list[StepState]:
    steps = [state for state in found.steps if state.phase in phases and path in (None, state.path)]
    if not steps:
        which = "no step" if path is None else f"no step {path!r:.120}"
        raise UsageError(f"{found.saga} {found.id!r} is {found.status}: {which} is {' or '.join(phases)}.")
    return steps


def _who(by: str) -> str:
    return storable(by, 100)


def check(connection: sa.Connection, programs: Iterable[Program[Any]]) -> list[str]:
    """What would be stranded if `programs` were all the code that ran here. Empty if nothing."""
    code = [program.shape for program in programs]
    stored = {(shape.name, shape.fingerprint): shape for shape in shapes(connection)}
    groups = instances.c["saga", "fingerprint"]
    live = sa.select(*groups, sa.func.count()).where(instances.c.status.in_(map(str, LIVE))).group_by(*groups)
    problems = []
    rows: list[Any] = list(execute(connection, live.order_by(*groups)))
    for name, fingerprint, count in rows:
        if problem := _stranded(stored[name, fingerprint], [shape for shape in code if shape.name == name]):
            problems.append(f"{name}: {count:,} live instance{'s' * (count != 1)} {problem}")
    for name in sorted({name for name, _ in stored} | {shape.name for shape in code}):
        for version, count in queue.queued_versions(connection, name).items():
            if not any((shape.name, shape.version) == (name, version) for shape in code):
                problems.append(
                    f"{name}: {count:,} queued for version {version}, which the code lacks. Keep it."
                )
    return problems


def _stranded(old: Shape, code: list[Shape]) -> str | None:
    if any(shape.can_run(old) for shape in code):
        return None
    if old.choreographed:
        return "with steps or undos that the code lacks. Keep them, under the same name=, until these end."
    if any(shape.version == old.version for shape in code):
        return (
            f"of version {old.version}, whose steps have changed in the code. Restore that definition, and "
            "give the changed one a new version."
        )
    return f"of version {old.version}, which the code lacks. Keep it in Relay(sagas=[...]) until they end."


def prune(connection: sa.Connection, *, older_than: Duration, limit: int = 500) -> int:
    """Forget a bounded number of ended instances and of participants' commands. Returns how many.

    A forgotten id can be started again, and the undo of a forgotten command leaves its saga stuck.
    """
    before = leases.now(connection) - seconds(older_than, "older_than")
    forgotten = barrier.prune(connection, before, limit)
    for name in dict.fromkeys(shape.name for shape in shapes(connection)):
        old = sa.and_(
            instances.c.status.in_([str(status) for status in ENDED]),
            instances.c.saga == name,
            instances.c.created_at < before,
            instances.c.updated_at < before,
        )
        query = sa.select(instances.c.id).where(old).limit(limit).with_for_update()
        ids = execute(connection, query).scalars().all()
        for table in (instances, pages):
            execute(connection, sa.delete(table).where(table.c.saga == name, table.c.id.in_(ids)))
        forgotten += len(ids)
    return forgotten

"""The pages that only read."""

import time
from contextlib import suppress
from typing import Any

from starlette.responses import Response

from outbox.errors import InvalidMessage, UsageError
from outbox.store.rows import PARTITIONS
from relay.dashboard import charts, diagram, findings
from relay.dashboard.visit import Visit
from relay.operations import NotFound, Throughput
from saga import operations as saga_operations
from saga.state import Phase, Status

PAGE = 50
DEAD_FILTERS = ("group", "topic", "key", "reason", "cause")

_MOST_COUNTED = 10_000
_LONGEST_TIMELINE = 500
_WINDOWS = {"5m": (300, 10), "1h": (3600, 60), "24h": (86400, 1200)}
"""Each with its step. Relays report every five seconds, so a step is a multiple of that."""


def overview(visit: Visit) -> Response:
    operations, status = visit.operations, visit.status()
    window, throughput = _throughput(visit)
    counts = visit.run(saga_operations.counts, most=_MOST_COUNTED)
    stuck = {
        saga: (count[Status.STUCK], visit.run(saga_operations.find, saga=saga, status=Status.STUCK, limit=1))
        for saga, count in counts.items()
        if count[Status.STUCK]
    }
    causes = operations.dead_causes(limit=3) if status.dead else []
    return visit.page(
        "overview",
        status=status,
        verdict=findings.verdict(status, causes, stuck, visit.url),
        lanes=[(x, findings.lane_state(x), charts.bars(throughput, x.name)) for x in status.lanes],
        chart=charts.bars(throughput),
        window=window,
        windows=_WINDOWS,
        stuck=sum(count for count, _ in stuck.values()),
        running=sum(count[Status.RUNNING] + count[Status.COMPENSATING] for count in counts.values()),
        most=_MOST_COUNTED,
    )


def lane(visit: Visit) -> Response:
    name, status = visit.required("name"), visit.status()
    found = next((lane for lane in status.lanes if lane.name == name), None)
    if found is None:
        raise NotFound(f"There is no lane {name!r:.120}. The overview lists them.")
    window, throughput = _throughput(visit)
    operations = visit.operations
    return visit.page(
        "lane",
        lane=found,
        state=findings.lane_state(found),
        now=status.at,
        relays=[relay for relay in status.relays if name in relay.leases],
        chart=charts.bars(throughput, name),
        trends=visit.site.trends.lines(name),
        window=window,
        windows=_WINDOWS,
        retrying=operations.search(lane=name, state="retrying", limit=10).messages if found.retrying else [],
    )


def _throughput(visit: Visit) -> tuple[str, Throughput]:
    name = visit.query.get("window", "5m")
    if name not in _WINDOWS:
        raise UsageError(f"window= must be one of {', '.join(_WINDOWS)}; got {name!r:.60}.")
    window, step = _WINDOWS[name]
    return name, visit.operations.throughput(window=window, step=step)


def relays(visit: Visit) -> Response:
    return visit.page("relays", status=visit.status(), partitions=PARTITIONS)


def dead_letters(visit: Visit) -> Response:
    filters = _trimmed(visit.given(*DEAD_FILTERS), "group", "topic")
    before = visit.integer("before") if "before" in visit.query else None
    return visit.page(
        "dead",
        filters=filters,
        causes=[] if before else visit.operations.dead_causes(limit=20, **filters),
        page=visit.operations.dead_letters(limit=PAGE, before=before, **filters),
        now=time.time(),
    )


def dead_letter(visit: Visit) -> Response:
    letter = visit.operations.dead_letter(visit.integer("ref"))
    held = []
    if letter.holds_back:
        held = visit.operations.search(lane=letter.group, key=letter.key, state="held", limit=10).messages
    return visit.page("letter", letter=letter, held=held, now=time.time())


def search(visit: Visit) -> Response:
    filters = _trimmed(visit.given("text", "id", "key", "topic", "lane", "state"), "text", "topic", "lane")
    page, instances = None, []
    if filters:
        page = visit.operations.search(limit=20, after=visit.query.get("after"), **filters)
    if (name := filters.get("text") or filters.get("key")) and "after" not in visit.query:
        for saga in dict.fromkeys(shape.name for shape in visit.run(saga_operations.shapes)):
            with suppress(saga_operations.NotFound, InvalidMessage):  # no instance has that id, or none could
                instances.append(visit.run(saga_operations.show, saga, name))
    return visit.page(
        "search",
        filters=filters,
        page=page,
        instances=instances,
        continued="after" in visit.query,
        now=time.time(),
    )


def _trimmed(filters: dict[str, Any], *names: str) -> dict[str, Any]:
    """Pasted text often ends in a space. In a key that may be meant, so the caller names the fields."""
    return {
        name: kept for name, value in filters.items() if (kept := value.strip() if name in names else value)
    }


def sagas(visit: Visit) -> Response:
    filters = visit.given("saga", "status")
    found = visit.run(saga_operations.find, limit=PAGE + 1, after=visit.query.get("after"), **filters)
    shape = visit.run(saga_operations.shapes, filters["saga"])[-1] if "saga" in filters else None
    return visit.page(
        "sagas",
        filters=filters,
        counts=visit.run(saga_operations.counts, most=_MOST_COUNTED),
        most=_MOST_COUNTED,
        statuses=[Status.STUCK, Status.RUNNING, Status.COMPENSATING, Status.COMPLETED, Status.COMPENSATED],
        instances=found[:PAGE],
        next=found[PAGE - 1].cursor if found[PAGE:] else None,
        shape=shape,
        boxes=shape and diagram.draw(shape),
        now=time.time(),
    )


def saga(visit: Visit) -> Response:
    instance = visit.run(saga_operations.show, visit.required("saga"), visit.required("id"))
    steps = instance.steps
    return visit.page(
        "saga",
        instance=instance,
        boxes=diagram.draw(instance.shape, steps),
        holdup=visit.run(saga_operations.holdup, instance),
        stuck=[step for step in steps if step.phase is Phase.STUCK],
        retrying=any(step.phase is Phase.RETRYING for step in steps),
        cancellable=not saga_operations.why_not_cancel(instance),
        history=instance.history[-_LONGEST_TIMELINE:],
        now=time.time(),
    )


def missing(visit: Visit) -> Response:
    return visit.error(404, "Not found", "There is no page at this address.")

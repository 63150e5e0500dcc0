"""What an operator can do, and the pages that ask first."""

import logging
from collections.abc import Callable
from typing import Any

from starlette.responses import Response

from outbox.errors import UsageError
from relay.dashboard.pages import DEAD_FILTERS
from relay.dashboard.visit import Visit
from relay.words import counted
from saga import operations as saga_operations
from saga.state import Phase

log = logging.getLogger("relay.dashboard")

_WAIT_SECONDS = 0.5
"""A bulk action that takes longer goes on behind a progress bar."""


def pause(visit: Visit) -> Response:
    visit.operations.pause(name := visit.required("name"))
    return _done(visit, f"Paused {name}. Its messages wait until you resume it.", "/lane", name=name)


def resume(visit: Visit) -> Response:
    visit.operations.resume(name := visit.required("name"))
    return _done(visit, f"Resumed {name}.", "/lane", name=name)


def confirm_dead(visit: Visit) -> Response:
    verb, filters = _choice(visit, "redrive", "discard"), _dead_filters(visit)
    page = visit.operations.dead_letters(limit=1, **filters)
    target = visit.url(f"/dead/{verb}", **filters, up_to=page.up_to, all=None if filters else 1)
    return visit.page("confirm_dead", verb=verb, filters=filters, page=page, target=target)


def redrive(visit: Visit) -> Response:
    return _resolve(visit, visit.operations.redrive, "Redriving", "Redrove")


def discard(visit: Visit) -> Response:
    return _resolve(visit, visit.operations.discard, "Discarding", "Discarded")


def _resolve(visit: Visit, resolve: Callable[..., int], doing: str, did: str) -> Response:
    filters, everything = _dead_filters(visit), visit.query.get("all") == "1"
    if "ref" in filters:
        return _resolved(visit, did, resolve(**filters))
    if not filters and not everything:
        raise UsageError("No dead letters were chosen. Start from the list of dead letters.")
    filters["up_to"] = visit.integer("up_to")  # only those that were counted for the operator
    total, jobs = visit.operations.count_dead(**filters).total, visit.site.jobs
    log.info("%s %s, for %r.", doing, counted(total, "dead letter"), visit.operator)
    job = jobs.start(doing, did, total, lambda note: resolve(all=everything, progress=note, **filters))
    if job.ended.wait(_WAIT_SECONDS) and not job.error:
        jobs.forget(job)
        return _resolved(visit, did, job.done)
    return visit.done("", visit.url("/dead"))


def _resolved(visit: Visit, did: str, count: int) -> Response:
    if not count:
        return visit.done("Nothing to do: it has been redriven or discarded already.", visit.url("/dead"))
    return _done(visit, f"{did} {counted(count, 'dead letter')}.", "/dead")


def _dead_filters(visit: Visit) -> dict[str, Any]:
    """An empty value stays and fits nothing. Dropping it would widen the action."""
    filters: dict[str, Any] = {name: visit.query[name] for name in DEAD_FILTERS if name in visit.query}
    return filters | ({"ref": visit.integer("ref")} if "ref" in visit.query else {})


def confirm_saga(visit: Visit) -> Response:
    verb, instance = _choice(visit, "skip", "cancel"), visit.run(saga_operations.show, *_instance(visit))
    step, may_reject = None, False
    if verb == "skip":
        path = visit.required("step")
        step = next((s for s in instance.steps if s.path == path and s.phase is Phase.STUCK), None)
        if step is None:
            raise UsageError(f"The step {path!r:.120} is not stuck, so there is nothing to skip.")
        may_reject = saga_operations.may_count_as_rejected(instance, step)
    return visit.page("confirm_saga", verb=verb, instance=instance, step=step, may_reject=may_reject)


def retry(visit: Visit) -> Response:
    paths = visit.run(
        saga_operations.retry, *_instance(visit), by=visit.operator, step=visit.query.get("step")
    )
    return _queued(visit, f"a retry of {', '.join(paths[:3])}{' and others' * (len(paths) > 3)}")


def skip(visit: Visit) -> Response:
    result = saga_operations.typed_result(str(visit.form.get("result", "")))
    path = visit.run(
        saga_operations.skip,
        *_instance(visit),
        by=visit.operator,
        step=visit.required("step"),
        result=result,
        rejected="rejected" in visit.form,
    )
    return _queued(visit, f"a skip of {path}")


def cancel(visit: Visit) -> Response:
    visit.run(saga_operations.cancel, *_instance(visit), by=visit.operator)
    return _queued(visit, "a cancel")


def _instance(visit: Visit) -> tuple[str, str]:
    return visit.required("saga"), visit.required("id")


def _queued(visit: Visit, what: str) -> Response:
    saga, id = _instance(visit)
    return _done(
        visit, f"Queued {what}. The timeline shows its outcome.", "/sagas/instance", saga=saga, id=id
    )


def _choice(visit: Visit, *verbs: str) -> str:
    if (verb := visit.required("do")) not in verbs:
        raise UsageError(f"do= must be {' or '.join(verbs)}; got {verb!r:.60}.")
    return verb


def _done(visit: Visit, notice: str, path: str, /, **query: object) -> Response:
    log.info("%r, for %r, with %r", notice, visit.operator, visit.request.url.query[:1000])
    return visit.done(notice, visit.url(path, **query))

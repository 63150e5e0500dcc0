"""OpenTelemetry spans, by its messaging conventions.

`publish` makes a `create` span and writes its context into the message's headers. `send` and `process`
spans are children of that context, so the trace goes wherever the message does.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, Tracer, TracerProvider

from outbox.outcomes import RetryLater
from outbox.store.rows import OUTBOX, Stored
from outbox.store.settling import Fenced
from outbox.writing.draft import header_sources
from relay.app import Relay
from relay.delivery.errors import Conflict, Outage, Split, summary
from relay.delivery.target import Deliver, Delivery, Failures
from relay.sagas import Probe, Site
from relay.targets.broker import BrokerTarget
from relay.targets.lanes import DatabaseBroker, Splitter
from relay.telemetry.health import refuse_running
from relay.telemetry.logs import field_sources
from saga.events import TOPIC_PREFIX
from saga.state import Stage, split_path

_OURS = "sagabox"
_SYSTEMS = {"database": _OURS, "sqs": "aws_sqs", "sns": "aws.sns"}
_NOT_FAILURES = (RetryLater, Conflict, Fenced, Split)

_tracer: Tracer = trace.NoOpTracer()


def enable_tracing(app: Relay | None = None, *, tracer_provider: TracerProvider | None = None) -> None:
    """Trace every `publish` in this process, and all that `app` delivers. Calling it again is harmless."""
    global _tracer
    if app is not None and not any(isinstance(wrap, _Deliveries) for wrap in app.middleware):
        refuse_running(app, "tracing")
        app.middleware.append(_Deliveries(app))
        app.sagas.probe = _Steps(app.sagas.probe)
    if tracer_provider is not None or _create not in header_sources:
        _tracer = trace.get_tracer(_OURS, tracer_provider=tracer_provider)
    if _create not in header_sources:
        header_sources.append(_create)
        field_sources.append(_log_fields)


def disable_tracing() -> None:
    global _tracer
    _tracer = trace.NoOpTracer()
    with suppress(ValueError):
        header_sources.remove(_create)
        field_sources.remove(_log_fields)


def _create(row: Mapping[str, Any], given: Mapping[str, str]) -> dict[str, str]:
    headers: dict[str, str] = {}
    if given and any(name.lower() == "traceparent" for name in given):
        return headers  # the conventions leave a caller's own context alone
    if row["lane"] != OUTBOX:
        propagate.inject(headers)  # a saga's note to itself is no message to the reader of a trace
        return headers
    attributes = _attributes("create", _OURS, row["topic"]) | _identity(row["id"], row["key"])
    span = _tracer.start_span(_name("create", row["topic"]), kind=SpanKind.PRODUCER, attributes=attributes)
    propagate.inject(headers, trace.set_span_in_context(span))
    span.end()
    return headers


def _log_fields() -> dict[str, str]:
    span = trace.get_current_span().get_span_context()
    return {"trace_id": f"{span.trace_id:032x}", "span_id": f"{span.span_id:016x}"} if span.is_valid else {}


class _Deliveries:
    def __init__(self, app: Relay) -> None:
        self._routing = app.routing
        self._systems = {to.lane: _SYSTEMS.get(to.kind, to.kind.lower()) for to in app.routing.destinations}

    def __call__(self, deliver: Deliver) -> Deliver:
        return partial(self._deliver, deliver)

    async def _deliver(self, deliver: Deliver, delivery: Delivery) -> Failures | None:
        if isinstance(delivery.target, Splitter):
            return await deliver(delivery)
        if isinstance(delivery.target, BrokerTarget | DatabaseBroker):
            return await self._send(deliver, delivery)
        return await self._process(deliver, delivery)

    async def _send(self, deliver: Deliver, delivery: Delivery) -> Failures | None:
        """A span for each message: a batch mixes traces, and one span could only be in one of them."""
        system, spans = self._systems[delivery.claim.duty], {}
        for message in delivery.messages:
            parent = _context_of(message)
            if links := _links(parent, message):
                spans[message.seq] = _tracer.start_span(
                    _name("send", message.topic),
                    parent,
                    SpanKind.CLIENT,
                    _attributes("send", system, message.topic) | _details(message),
                    links,
                )
        failures: Failures | None = None
        try:
            return (failures := await deliver(delivery))
        except Exception as error:
            failures = dict.fromkeys(spans, error)
            raise
        finally:
            for seq, span in spans.items():
                if failures and seq in failures:
                    _fail(span, failures[seq])
                span.end()

    async def _process(self, deliver: Deliver, delivery: Delivery) -> Failures | None:
        batch, lane = delivery.messages, delivery.claim.duty
        first, contexts = batch[0], [_context_of(message) for message in batch]
        topic = first.topic if all(message.topic == first.topic for message in batch) else None
        internal = first.topic.startswith(TOPIC_PREFIX)
        system = _OURS if internal else self._systems[self._routing.lane_of(first.topic)]
        attributes = _attributes("process", system, topic) | {"messaging.consumer.group.name": lane}
        attributes |= _details(first) if len(batch) == 1 else {"messaging.batch.message_count": len(batch)}
        links = [link for pair in zip(contexts, batch, strict=True) for link in _links(*pair)]
        traces = {trace.get_current_span(each).get_span_context().trace_id for each in contexts}
        parent = contexts[0] if len(traces) == 1 else context.Context()
        with _current(_name("process", topic), parent, SpanKind.CONSUMER, attributes, links) as span:
            failures = await deliver(delivery)
            if failures:
                _fail(span, next(iter(failures.values())))
            return failures


class _Steps(Probe):
    """A span around each of a saga's functions. The probe that was there before still sees everything."""

    def __init__(self, inner: Probe) -> None:
        self._inner = inner

    @contextmanager
    def around_call(self, site: Site) -> Iterator[None]:
        if site.kind == "participant":  # its `process` span is just this call
            with self._inner.around_call(site):
                yield
            return
        verb = "step" if site.stage == Stage.DO else site.stage
        facts = {"name": site.saga, "id": site.id, "step": site.step, "stage": site.stage}
        attributes = {f"sagabox.saga.{name}": str(fact) for name, fact in facts.items()}
        name = f"{verb} {site.saga}.{split_path(site.step)[0]}"
        with (
            _current(name, context.get_current(), SpanKind.INTERNAL, attributes, []),
            self._inner.around_call(site),
        ):
            yield

    def before_commit(self, site: Site) -> None:
        self._inner.before_commit(site)

    def after_commit(self, site: Site) -> None:
        self._inner.after_commit(site)


@contextmanager
def _current(
    name: str, parent: context.Context, kind: SpanKind, attributes: dict[str, Any], links: list[Link]
) -> Iterator[Span]:
    span = _tracer.start_span(name, parent, kind, attributes, links)
    token = context.attach(trace.set_span_in_context(span, parent))  # with the parent's baggage
    try:
        yield span
    except Exception as error:
        _fail(span, error)
        raise
    finally:
        context.detach(token)
        span.end()


def _fail(span: Span, error: BaseException) -> None:
    """Not `record_exception`, whose text may quote a payload or a statement's parameters."""
    if not isinstance(error, _NOT_FAILURES):
        cause = error.__cause__ if isinstance(error, Outage) and error.__cause__ else error
        span.set_attribute("error.type", type(cause).__qualname__)
        span.set_status(StatusCode.ERROR, summary(error))


def _context_of(message: Stored) -> context.Context:
    """Never the ambient context, which is whatever was current when the relay started."""
    empty = context.Context()
    if not message.headers:
        return empty
    try:
        return propagate.extract({name.lower(): value for name, value in message.headers.items()}, empty)
    except Exception:  # a propagator that trips on a foreign header must not cost the message an attempt
        return empty


def _links(creation: context.Context, message: Stored) -> list[Link]:
    span = trace.get_current_span(creation).get_span_context()
    return [Link(span, {"messaging.message.id": message.id})] if span.is_valid else []


def _name(operation: str, topic: str | None) -> str:
    return operation if topic is None else f"{operation} {topic}"


def _attributes(operation: str, system: str, topic: str | None) -> dict[str, Any]:
    return {
        "messaging.system": system,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
    } | ({} if topic is None else {"messaging.destination.name": topic})


def _identity(id: str, key: str | None) -> dict[str, Any]:
    return {"messaging.message.id": id} | ({} if key is None else {"sagabox.message.key": key})


def _details(message: Stored) -> dict[str, Any]:
    sizes = {"messaging.message.body.size": len(message.body), "sagabox.attempt": message.attempt}
    return _identity(message.id, message.key) | sizes

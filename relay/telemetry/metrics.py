"""Prometheus collectors. Labels are names from the code (lanes, sagas, policies), never from messages."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait

from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from outbox import resilience
from outbox.database import DatabaseLike
from outbox.durations import Duration, seconds
from relay.app import Relay
from relay.delivery.errors import summary
from relay.delivery.target import Deliver, Delivery, Failures
from relay.operations import Operations
from relay.telemetry.health import refuse_running
from saga.operations import counts as saga_counts
from saga.state import LIVE

log = logging.getLogger("relay")

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 300)
_MOST_POLICY_SERIES = 500
_PATIENCE_SECONDS = 5.0
_STATES = ("ready", "retrying", "delayed", "held", "dead")

Rows = Iterable[tuple[Sequence[str], float]]


def _family(name: str, text: str, labels: Sequence[str], rows: Rows) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"sagabox_{name}", text, labels=labels)
    for values, number in rows:
        family.add_metric(values, float(number))
    return family


class RelayMetrics(Collector):
    """What this process has done. Make it before the relay starts."""

    def __init__(self, app: Relay) -> None:
        refuse_running(app, "metrics")
        self._app = app
        self._durations = Histogram(
            "sagabox_delivery_seconds",
            "Time that a handler, saga or broker took over one message or batch.",
            ["lane"],
            buckets=_BUCKETS,
            registry=None,
        )
        app.middleware.append(self._timed)

    def close(self) -> None:
        if self._timed in self._app.middleware:
            self._app.middleware.remove(self._timed)

    def _timed(self, deliver: Deliver) -> Deliver:
        series: Histogram | None = None

        async def timed(delivery: Delivery) -> Failures | None:
            nonlocal series
            series = series or self._durations.labels(delivery.claim.duty)  # each lane wraps for itself
            started = time.monotonic()
            try:
                return await deliver(delivery)
            finally:
                series.observe(time.monotonic() - started)

        return timed

    def collect(self) -> Iterator[Metric]:
        worker = self._app.worker
        lanes = list(worker.lanes.values()) if worker else []
        duties = worker.membership.duties if worker else []
        yield _family(
            "delivered_total", "Messages delivered.", ["lane"], (([x.name], x.delivered) for x in lanes)
        )
        yield _family(
            "failed_total", "Attempts that failed.", ["lane"], (([x.name], x.failed) for x in lanes)
        )
        yield _family(
            "leases",
            "Partitions that this relay holds.",
            ["duty"],
            (([duty.name], len(duty.claim.epochs)) for duty in duties),
        )
        yield _family(
            "breaker_open",
            "1 while this relay cannot reach the duty's target or source.",
            ["duty"],
            (([duty.name], duty.trouble is not None) for duty in duties),
        )
        events: Counter[tuple[str, str]] = Counter()
        # A policy's name can be made at run time. The counts keep their order, so the first stay the first.
        for place, ((event, name), count) in enumerate(resilience.counts().items()):
            events[event, name if place < _MOST_POLICY_SERIES else "(other)"] += count
        yield _family(
            "policy_events_total", "What resilience policies did.", ["event", "name"], events.items()
        )
        yield from self._durations.collect()


class DatabaseMetrics(Collector):
    """The backlog, relays and sagas of a whole database. It needs no running relay."""

    def __init__(self, source: Operations | Relay | DatabaseLike, *, max_age: Duration = 5) -> None:
        self._operations = source if isinstance(source, Operations) else Operations(source)
        self._max_age = seconds(max_age, "max_age", zero=True)
        self._lock = threading.Lock()
        self._reading: Future[list[Metric]] | None = None
        self._read_at = 0.0

    def describe(self) -> list[Metric]:
        """Or registering it would query the database."""
        return []

    def collect(self) -> Iterator[Metric]:
        """One reading at a time, and a database that hangs must not cost the scrape its other metrics."""
        with self._lock:
            if self._reading is None or (
                self._reading.done() and time.monotonic() - self._read_at >= self._max_age
            ):
                self._reading = Future()
                threading.Thread(target=self._read, args=[self._reading], daemon=True).start()
            reading = self._reading
        families = reading.result() if wait([reading], _PATIENCE_SECONDS).done else []
        yield _family("database_up", "1 if the database answered this scrape.", [], [([], bool(families))])
        yield from families

    def _read(self, reading: Future[list[Metric]]) -> None:
        families = []
        try:
            families = list(self._families())
        except Exception as error:
            log.warning("The backlog cannot be measured: %s", summary(error))
        self._read_at = time.monotonic()
        reading.set_result(families)

    def _families(self) -> Iterator[Metric]:
        status = self._operations.status()
        with self._operations.database.store.connect() as connection:
            sagas = saga_counts(connection)
        lanes = status.lanes
        yield _family("relays", "Relays whose leases hold.", [], [([], len(status.relays))])
        yield _family(
            "messages",
            "Messages that wait.",
            ["lane", "state"],
            (([lane.name, state], getattr(lane, state)) for lane in lanes for state in _STATES),
        )
        for name, text, read in (
            ("oldest_pending_seconds", "Age of the oldest ready or retrying message.", "oldest_age"),
            ("lane_paused", "1 if an operator has paused the lane.", "paused"),
            ("lane_served", "1 if a live relay works on the lane.", "served"),
        ):
            yield _family(name, text, ["lane"], (([lane.name], getattr(lane, read) or 0) for lane in lanes))
        yield _family(
            "sagas",
            "Instances that have not ended.",
            ["saga", "status"],
            (([name, str(live)], counts[live]) for name, counts in sagas.items() for live in LIVE),
        )

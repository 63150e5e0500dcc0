"""A relay's sagas and choreographies, and the lanes that they need."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from outbox.durations import Duration, seconds
from outbox.errors import ConfigurationError
from outbox.message import storable
from outbox.store import leases
from outbox.writing.draft import write
from relay.delivery.target import Delivery, LanePlan, Target
from relay.sagas.calls import CallTarget
from relay.sagas.driver import SagaTarget
from relay.sagas.probe import Probe
from relay.sagas.versions import Versions
from saga import events, flow_machine, operations, queue, store, wire
from saga.program import Program
from saga.shape import Kind

if TYPE_CHECKING:
    from relay.app import Relay

log = logging.getLogger("relay")

CALLS_AT_ONCE = 32
"""For each saga, unless it sets `concurrency`. A call holds no connection, so it can be generous."""

_TRACE = ("traceparent", "tracestate", "baggage")
_EVENTS = f"{events.TOPIC_PREFIX}*"


class Runtime:
    def __init__(self, app: "Relay", programs: Iterable[Program[Any]]) -> None:
        if isinstance(programs, Program):
            programs = [programs]
        self.programs = list(programs)
        self.probe = Probe()
        self.service = ""
        self._settings = app.settings
        by_name: dict[str, list[Program[Any]]] = {}
        for program in self.programs:
            if not isinstance(program, Program):
                raise ConfigurationError(f"sagas= takes Saga and Choreography objects; got {program!r:.60}.")
            others = by_name.setdefault(program.shape.name, [])
            if any(other.shape.version == program.shape.version for other in others):
                raise ConfigurationError(f"sagas= has {program!r} twice. Give each its own name or version.")
            others.append(program)
        self._sagas = [Versions(programs, app.settings) for programs in by_name.values()]

    def plan(self, connection: sa.Connection, service: str) -> list[LanePlan]:
        self.service = service
        lanes: list[LanePlan] = []
        replies: dict[str, Target] = {}
        for versions in sorted(self._sagas, key=lambda versions: versions.name):
            for program in versions.programs:
                program.check_types()
                store.store_shape(connection, program.shape, leases.now(connection))
            name, newest, capabilities = versions.name, versions.newest, versions.capabilities()
            nodes = [node for program in versions.programs for node in program.shape.nodes.values()]
            topics = flow_machine.topics_of(newest.shape) if newest.shape.choreographed else []
            driver = self._tuned(SagaTarget(self, versions), newest.concurrency)
            targets = dict.fromkeys([*topics, _EVENTS], driver)
            lanes.append(LanePlan(queue.lane_of(name), targets, topics, [*topics, *capabilities]))
            if any(node.kind is Kind.CALL or node.reconciles for node in nodes):
                caller = self._tuned(CallTarget(self, versions), newest.concurrency or CALLS_AT_ONCE)
                lanes.append(LanePlan(queue.calls_lane_of(name), {"#": caller}, capabilities=capabilities))
            if any(node.kind is Kind.COMMAND for node in nodes):
                replies[wire.reply_topic(service, name)] = self._tuned(_ReplyTarget(name), 1)
        if replies:
            # Named after the service, since two services may have sagas of one name on one broker.
            lanes.append(LanePlan(f"replies.{service}", replies, subscribes=list(replies)))
        return lanes

    def _tuned(self, target: Target, concurrency: int | None) -> Target:
        # The lane retries only failures of our own. The user's functions have their budgets in the saga.
        target.concurrency = concurrency or self._settings.concurrency
        return target


class _ReplyTarget(Target):
    """Moves participants' replies into their saga's lane."""

    batch_size = 200
    takes_runs = True

    def __init__(self, saga: str) -> None:
        self._saga = saga

    async def deliver(self, delivery: Delivery) -> None:
        drafts = []
        for message in delivery.messages:
            if message.key is None:
                log.warning("%r names no instance of %s in its key, and is dropped.", message, self._saga)
            else:
                # A batch mixes traces, so each reply takes its own along.
                trace = {
                    name: storable(message.headers[name], 600) for name in _TRACE if name in message.headers
                }
                drafts.append(
                    queue.event_draft(self._saga, message.key, wire.read_reply(message), headers=trace)
                )

        def forward(connection: sa.Connection) -> None:
            write(connection, drafts)
            delivery.settle(connection)

        await delivery.transact(forward)


def install(app: "Relay", programs: Iterable[Program[Any]], keep: Duration | None) -> Runtime:
    runtime = Runtime(app, programs)
    app.planners.append(runtime.plan)
    if keep is not None:
        age = seconds(keep, "keep_sagas")
        app.chores.append(lambda connection: operations.prune(connection, older_than=age))
    return runtime

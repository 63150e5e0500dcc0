"""From an application's declarations to the lanes and broker links of one run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import sqlalchemy as sa

from outbox.errors import ConfigurationError
from outbox.schema import check_schema
from outbox.store import registry
from outbox.store.rows import OUTBOX
from relay.delivery.link import Link
from relay.delivery.target import LanePlan, Target
from relay.targets.broker import BrokerTarget
from relay.targets.lanes import DatabaseBroker, Splitter

if TYPE_CHECKING:
    from relay.app import Relay


@dataclass(frozen=True, slots=True)
class Plan:
    service: str
    lanes: list[LanePlan]
    links: list[Link]

    def ingests(self) -> list[tuple[str, Link]]:
        """Each group with each broker that it reads."""
        consuming = [link for link in self.links if link.broker.can_consume]
        return [
            (lane.name, link) for lane in self.lanes for link in consuming if link.carries(lane.subscribes)
        ]


def prepare(connection: sa.Connection, app: "Relay", *, reroute: bool = False) -> Plan:
    """Check the database against the application, and record its lanes and subscriptions there."""
    settings, routing = app.settings, app.routing
    check_schema(connection)
    routing.agree(connection, reroute=reroute)
    service = settings.name or registry.setting(connection, "database_id") or ""
    lanes = [lane for planner in app.planners for lane in planner(connection, service)]
    names = [lane.name for lane in lanes]
    if twice := {name for name in names if names.count(name) > 1}:
        raise ConfigurationError(f"A group and a saga share the name {twice.pop()!r}. Rename one of them.")
    if any(target.needs_async_engine for lane in lanes for target in lane.targets.values()):
        app.database.async_engine  # noqa: B018 - a missing driver must not spend the messages' attempts
    groups = {lane.name: lane.subscribes for lane in lanes if lane.subscribes}

    links = []
    for to in routing.destinations:
        target: Target
        if to.broker is None:
            target = DatabaseBroker(settings.fire_and_forget)
        else:
            timeout = to.gate.timeout or settings.send_timeout
            carries = partial(routing.carried, to)
            links.append(Link(to.lane, to.broker, carries=carries, groups=groups, timeout=timeout))
            target = BrokerTarget(links[-1], to.gate, settings.fire_and_forget)
        settings.apply(target, retry=to.gate.retry, concurrency=target.concurrency)
        lanes.append(LanePlan(to.lane, {"#": target}))
    if len(routing.destinations) > 1:
        lanes.append(LanePlan(OUTBOX, {"#": Splitter(routing.lane_of)}))
    _refuse_deaf_groups(app, groups)

    registry.add_lanes(connection, [lane.name for lane in lanes])
    registry.subscribe(connection, groups)
    return Plan(service, lanes, links)


def _refuse_deaf_groups(app: "Relay", groups: Mapping[str, Sequence[str]]) -> None:
    sources = [to for to in app.routing.destinations if to.broker is None or to.broker.can_consume]
    for group, patterns in groups.items():
        heard = {pattern for to in sources for pattern in app.routing.carried(to, patterns)}
        if deaf := [pattern for pattern in patterns if pattern not in heard]:
            raise ConfigurationError(
                f"The group {group!r} would never get {deaf[0]!r}: the broker for that topic only publishes. "
                f"Route it to one that can be read, or to the database with routes={{{deaf[0]!r}: None}}."
            )

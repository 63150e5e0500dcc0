"""Making and ending subscriptions, in the database and on the brokers."""

from collections.abc import Mapping, Sequence
from functools import partial

import sqlalchemy as sa

from outbox.broker import Broker
from outbox.errors import ConfigurationError, UsageError
from outbox.store import census, leases, registry, steering
from outbox.topics import check_pattern
from relay.operations.access import Access, NotFound, Progress, answering
from relay.operations.results import Unsubscribed
from relay.operations.status import destination
from relay.planning import prepare
from relay.routing import Route, Routing
from relay.settings import check_group

_SWEEP_BATCH = 200


def subscribe(access: Access, group: str | None, topics: Sequence[str]) -> dict[str, list[str]]:
    if group is not None and topics:
        groups = {check_group(group): [check_pattern(topic) for topic in topics]}
        routing = access.transact(partial(_routing, access))
        access.transact(partial(registry.subscribe, groups=groups))
    elif access.app and group is None and not topics:
        plan = access.transact(partial(prepare, app=access.app))
        groups = {lane.name: list(lane.subscribes) for lane in plan.lanes if lane.subscribes}
        routing = access.app.routing
    else:
        raise UsageError(
            "Name the application (module:app), whose handlers say what to subscribe, or else both a group "
            "and its topics."
        )
    for to in routing.destinations:
        carried = {name: found for name in groups if (found := routing.carried(to, groups[name]))}
        if to.broker and to.broker.can_consume and carried:
            access.on_broker(to.broker, partial(_join, to.broker, carried))
    return groups


async def _join(broker: Broker, groups: Mapping[str, Sequence[str]]) -> None:
    for group, patterns in groups.items():
        async with answering(broker):
            await broker.subscribe(group, patterns)


def _routing(access: Access, connection: sa.Connection) -> Routing:
    """The brokers that were given, which must be those that the outbox goes to."""
    routing = access.app.routing if access.app else Routing(Route(None), {})
    if recorded := destination(connection):
        try:
            routing.agree(connection, reroute=False)
        except ConfigurationError:
            raise ConfigurationError(
                f"This database's outbox goes to {recorded}, where the subscription must change too. "
                "Name the application (module:app), or give the same broker with --broker."
            ) from None
    return routing


def unsubscribe(
    access: Access,
    group: str,
    topics: Sequence[str],
    *,
    discard: bool,
    dry_run: bool,
    progress: Progress | None,
) -> Unsubscribed:
    result = access.transact(partial(_plan, group, topics))
    routing = access.transact(partial(_routing, access))
    if discard and result.kept:
        raise UsageError(
            f"Only a group that leaves altogether can have its messages discarded, and {group!r} keeps "
            f"{', '.join(result.kept)}. Let the lane drain, or discard what becomes a dead letter."
        )
    for to in routing.destinations:
        if to.broker and to.broker.can_consume and (removed := routing.carried(to, result.removed)):
            result.brokers.append(to.kind)
            # The broker goes first: if it fails, the record still says what is left to do.
            if not dry_run:
                kept = routing.carried(to, result.kept)
                access.on_broker(to.broker, partial(_leave, to.broker, group, removed, kept))
    if dry_run:
        return result
    access.transact(partial(steering.unsubscribe, group=group, patterns=result.removed))
    if discard:
        with access.connect() as connection:
            places = steering.places(connection, group)
        for start in range(0, len(places), _SWEEP_BATCH):
            batch = places[start : start + _SWEEP_BATCH]
            access.transact_batch(partial(steering.sweep, lane=group, batch=batch))
            result.discarded += len(batch)
            if progress:
                progress(result.discarded, len(places))
    with access.connect() as connection:
        result.waiting = census.count_waiting(connection, group)
        if not result.kept and not result.waiting:
            steering.forget_lane(connection, group)
    return result


def _plan(group: str, topics: Sequence[str], connection: sa.Connection) -> Unsubscribed:
    check_group(group)
    groups = registry.subscribers(connection)
    # A lane that has lost its subscriptions can still be emptied.
    if group not in groups and group not in census.paused_by_lane(connection):
        raise NotFound(f"There is no group {group!r}. The groups are: {', '.join(groups) or '(none)'}.")
    patterns = groups.get(group, [])
    if unknown := [topic for topic in topics if topic not in patterns]:
        raise NotFound(
            f"The group {group!r} is not subscribed to {unknown[0]!r:.210}. "
            f"Its patterns are: {', '.join(patterns) or '(none)'}."
        )
    removed = [pattern for pattern in patterns if not topics or pattern in topics]
    kept = [pattern for pattern in patterns if pattern not in removed]
    for peer in leases.alive(connection):
        handled = peer.profile.serves.get(group)
        if handled is not None and (not kept or set(handled) & set(removed)):
            raise UsageError(
                f"The relay on {peer.profile.host} (pid {peer.profile.pid}) still handles this for "
                f"{group!r}, and would subscribe again at its next start. Deploy without the handler, "
                "or stop the relay."
            )
    waiting = census.count_waiting(connection, group)
    return Unsubscribed(group=group, removed=removed, kept=kept, brokers=[], waiting=waiting)


async def _leave(broker: Broker, group: str, removed: Sequence[str], kept: Sequence[str]) -> None:
    async with answering(broker):
        await broker.unsubscribe(group, removed, kept)

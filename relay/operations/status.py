"""Whether messages flow, and how many wait."""

import math

import sqlalchemy as sa

from outbox.durations import moment
from outbox.errors import ConfigurationError
from outbox.store import census, leases, registry
from outbox.store.parking import State
from outbox.store.rows import OUTBOX
from relay.operations.results import LaneStatus, RelayStatus, Series, Status, Throughput

_RATE_SECONDS = 60
_MOST_POINTS = 2000


class _Lanes(dict[str, LaneStatus]):
    def __missing__(self, name: str) -> LaneStatus:
        return self.setdefault(name, LaneStatus(name=name))


def status(connection: sa.Connection, *, exact: bool) -> Status:
    now = leases.now(connection)
    lanes = _Lanes({OUTBOX: LaneStatus(name=OUTBOX)})
    for name, paused in census.paused_by_lane(connection).items():
        lanes[name].paused = paused
    for name, patterns in registry.subscribers(connection).items():
        lanes[name].patterns = patterns
    all_compared = _count(connection, lanes, now, exact=exact)
    for name, _, delivered, failed in census.sum_tallies(connection, now - _RATE_SECONDS, _RATE_SECONDS):
        if name in lanes:
            lanes[name].rate += delivered / _RATE_SECONDS
            lanes[name].failure_rate += failed / _RATE_SECONDS
    relays = _relays(connection, lanes, now)
    ordered = sorted(lanes.values(), key=lambda lane: (lane.name != OUTBOX, lane.name))
    return Status(
        pending=sum(lane.pending for lane in ordered),
        held=sum(lane.held for lane in ordered),
        dead=sum(lane.dead for lane in ordered),
        delayed=sum(lane.delayed for lane in ordered),
        oldest_age=max((lane.oldest_age for lane in ordered if lane.oldest_age is not None), default=None),
        exact=all_compared,
        at=moment(now),
        destination=destination(connection),
        lanes=ordered,
        relays=relays,
    )


def destination(connection: sa.Connection) -> str | None:
    from relay.routing import ROUTES_SETTING, describe

    record = registry.setting(connection, ROUTES_SETTING)
    return describe(record) if record else None


def _count(connection: sa.Connection, lanes: _Lanes, now: float, *, exact: bool) -> bool:
    """Fill in the numbers. False if a lane was too long to compare all of it with its held keys."""

    def waits_since(lane: LaneStatus, time: float) -> None:
        lane.oldest_age = max(lane.oldest_age or 0.0, now - time)

    for row in census.count_parked(connection):
        lane = lanes[row.lane]
        if row.state == State.DELAYED:
            lane.delayed = row.total - row.due
            lane.ready = row.due
            if row.due:
                waits_since(lane, row.first_due)
        elif row.state == State.RETRYING:
            lane.retrying = row.total
            waits_since(lane, row.oldest)
        elif row.state == State.HELD:
            lane.held = row.total
        elif row.state == State.DEAD:
            lane.dead = row.total

    all_compared = True
    for name in census.lanes_in_use(connection):
        lane = lanes[name]
        total, oldest = census.count_ready(connection, name)
        compared = total if exact else min(total, census.HEAD)
        held = 0
        if census.has_holds(connection, name):
            held = census.count_unmoved(connection, name, compared)
            all_compared &= compared == total
        lane.ready += total - held
        lane.held += held
        if total > held and oldest is not None:
            waits_since(lane, oldest)
    return all_compared


def _relays(connection: sa.Connection, lanes: _Lanes, now: float) -> list[RelayStatus]:
    held = census.count_leases(connection)
    relays = []
    for peer in leases.alive(connection):
        profile = peer.profile
        for duty in profile.serves.keys() & lanes.keys():
            lanes[duty].served = True
        for duty, trouble in profile.breakers.items():
            name = duty.split(":")[1] if duty.startswith("ingest:") else duty
            if name in lanes:
                lanes[name].trouble = trouble
        relays.append(
            RelayStatus(
                id=peer.id,
                host=profile.host,
                pid=profile.pid,
                started_at=moment(peer.started_at),
                expires_in=peer.expires_at - now,
                leases={duty: count for owner, duty, count in held if owner == peer.id},
                breakers=profile.breakers,
            )
        )
    return relays


def throughput(connection: sa.Connection, window: float, step: float) -> Throughput:
    points = math.ceil(window / step)
    if points > _MOST_POINTS:
        raise ConfigurationError(f"That is {points:,} points, and the limit is {_MOST_POINTS:,}. Raise step.")
    start = leases.now(connection) - points * step
    series: dict[str, Series] = {}
    for lane, slot, delivered, failed in census.sum_tallies(connection, start, step):
        if lane not in series:
            series[lane] = Series(lane=lane, delivered=[0] * points, failed=[0] * points)
        series[lane].delivered[min(slot, points - 1)] += delivered
        series[lane].failed[min(slot, points - 1)] += failed
    return Throughput(
        start=moment(start), step=step, points=points, lanes=[series[n] for n in sorted(series)]
    )

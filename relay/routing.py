"""Which broker each topic goes to, and the database's record of that."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

import msgspec
import sqlalchemy as sa

from outbox.broker import Broker
from outbox.errors import ConfigurationError
from outbox.resilience import Guard
from outbox.resilience.gate import Gate
from outbox.store import leases, registry
from outbox.store.rows import OUTBOX
from outbox.topics import check_pattern, matches, overlap
from relay.brokers import from_url

BrokerLike = str | Broker | None
"""None is the database itself."""

_EVERYTHING = "#"
ROUTES_SETTING = "routes"


@dataclass(frozen=True)
class Route:
    """A broker with a resilience policy of its own, for `routes=`."""

    broker: BrokerLike
    _: KW_ONLY
    policy: Guard | None = None


@dataclass(eq=False)
class Destination:
    lane: str
    broker: Broker | None
    gate: Gate
    patterns: list[str] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.broker.kind if self.broker else "database"


class Routing:
    """The first route whose pattern fits wins. The rest goes to the default broker."""

    def __init__(self, default: Route, routes: Mapping[str, BrokerLike | Route]) -> None:
        self.table: dict[str, Destination] = {}
        made: dict[tuple[object, int], Destination] = {}
        for pattern, value in [*routes.items(), *([] if _EVERYTHING in routes else [(_EVERYTHING, default)])]:
            check_pattern(pattern)
            if earlier := next((other for other in self.table if matches(other, pattern)), None):
                raise ConfigurationError(
                    f"The route {pattern!r} is never used: {earlier!r} comes first and covers it. Swap them."
                )
            route = value if isinstance(value, Route) else Route(value)
            same = (route.broker if isinstance(route.broker, str) else id(route.broker), id(route.policy))
            if same not in made:
                made[same] = _destination(registry.ROUTE_PREFIX + pattern, route)
            made[same].patterns.append(pattern)
            self.table[pattern] = made[same]
        self.destinations = list(made.values())
        if len(self.destinations) == 1:
            self.destinations[0].lane = OUTBOX

    def lane_of(self, topic: str) -> str:
        return next(to.lane for pattern, to in self.table.items() if matches(pattern, topic))

    def carried(self, destination: Destination, patterns: Sequence[str]) -> list[str]:
        """Those of a group's patterns whose topics can come through a destination's broker."""
        return [pattern for pattern in patterns if self._reaches(pattern, destination)]

    def _reaches(self, wanted: str, destination: Destination) -> bool:
        for pattern, to in self.table.items():
            if to is destination and overlap(pattern, wanted):
                return True
            if matches(pattern, wanted):
                break
        return False

    def agree(self, connection: sa.Connection, *, reroute: bool) -> None:
        """Record where the outbox goes, or check the record. A stray relay must not drain it elsewhere."""
        ours = msgspec.json.encode(
            [[pattern, to.kind, to.lane] for pattern, to in self.table.items()]
        ).decode()
        recorded = registry.settle_setting(connection, ROUTES_SETTING, ours)
        if recorded == ours:
            return
        if not reroute:
            raise ConfigurationError(
                f"This database's outbox goes to {describe(recorded)}, but this relay would send it to "
                f"{describe(ours)}. Give it the same broker and routes, or change the record on purpose "
                "with `relay run --reroute`."
            )
        if running := leases.alive(connection):
            names = ", ".join(f"{peer.profile.host} (pid {peer.profile.pid})" for peer in running)
            raise ConfigurationError(
                f"Relays that send to {describe(recorded)} are still running on {names}. Stop them first; "
                "one that was killed counts until its lease runs out."
            )
        registry.return_routed(connection)
        registry.change_setting(connection, ROUTES_SETTING, ours)


def describe(record: str) -> str:
    *routes, (_, default, _) = msgspec.json.decode(record)
    return "".join(f"{kind} for {pattern!r}, else " for pattern, kind, _ in routes) + str(default)


def _destination(lane: str, route: Route) -> Destination:
    broker = from_url(route.broker) if isinstance(route.broker, str) else route.broker
    if broker is not None and not isinstance(broker, Broker):
        raise ConfigurationError(
            f"A broker is a URL, an instance of a Broker subclass, or None; got {type(broker).__name__}."
        )
    if broker is None and route.policy is not None:
        raise ConfigurationError("A broker's policy needs a broker. Put the policy on the handlers instead.")
    return Destination(lane, broker, Gate(route.policy, name=broker.kind if broker else lane, role="broker"))

"""What the database records about its lanes: their names, subscriptions and destinations."""

from collections.abc import Iterable, Mapping, Sequence

import sqlalchemy as sa

from outbox.store.dialects import Dialect
from outbox.store.rows import OUTBOX
from outbox.store.statements import Statement, execute, insert_missing
from outbox.tables import lanes, messages, parked, settings, subscriptions

ROUTE_PREFIX = "route:"


def add_lanes(connection: sa.Connection, names: Iterable[str]) -> None:
    insert_missing(connection, lanes, [{"name": name} for name in sorted(names)])


def subscribe(connection: sa.Connection, groups: Mapping[str, Iterable[str]]) -> None:
    add_lanes(connection, groups)
    rows = [
        {"lane": group, "pattern": pattern} for group in sorted(groups) for pattern in sorted(groups[group])
    ]
    insert_missing(connection, subscriptions, rows)


def subscribers(connection: sa.Connection) -> dict[str, list[str]]:
    """Each group's topic patterns."""
    groups: dict[str, list[str]] = {}
    for group, pattern in _subscribers.tuples(connection):
        groups.setdefault(group, []).append(pattern)
    return groups


@Statement
def _subscribers(sql: Dialect) -> sa.Executable:
    return sa.select(subscriptions).order_by(subscriptions.c.lane, subscriptions.c.pattern)


def setting(connection: sa.Connection, name: str) -> str | None:
    value: str | None = execute(
        connection, sa.select(settings.c.value).where(settings.c.name == name)
    ).scalar()
    return value


def settle_setting(connection: sa.Connection, name: str, proposed: str) -> str:
    """The setting's value, which becomes `proposed` if it has none."""
    insert_missing(connection, settings, [{"name": name, "value": proposed}])
    return setting(connection, name) or proposed


def change_setting(connection: sa.Connection, name: str, value: str) -> None:
    execute(connection, sa.update(settings).where(settings.c.name == name).values(value=value))


def route_lanes(connection: sa.Connection) -> Sequence[str]:
    query = sa.select(lanes.c.name).where(lanes.c.name.startswith(ROUTE_PREFIX))
    return execute(connection, query).scalars().all()


def return_routed(connection: sa.Connection) -> None:
    """Put what waits in the routes' lanes back in the outbox, ahead of all that was written after it."""
    routes = route_lanes(connection)
    bounds = [
        execute(connection, sa.select(sa.func.min(table.c.seq), sa.func.max(table.c.seq))).one()
        for table in (messages, parked)
    ]
    lowest = min([0, *(low for low, _ in bounds if low is not None)])
    highest = max([0, *(high for _, high in bounds if high is not None)])
    for table in (messages, parked):
        moved = {"lane": OUTBOX, "seq": table.c.seq - sa.literal(highest - lowest + 1, sa.BigInteger())}
        execute(connection, sa.update(table).where(table.c.lane.in_(routes)).values(moved))
    execute(connection, sa.delete(lanes).where(lanes.c.name.in_(routes)))

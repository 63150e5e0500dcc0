"""Who is alive and who holds what, on the database's clock.

A lease lasts as long as its owner's row in `relays`, so renewing all of them is one write that no fence
can block. Each write here is one autocommit statement: a relay that freezes holds no lock.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from outbox.store.dialects import Dialect
from outbox.store.statements import Statement, insert_missing
from outbox.tables import leases, relays

_RELAY = sa.bindparam("relay", type_=sa.Text())
_FORGET_AFTER = 3600


class Profile(msgspec.Struct):
    """What a relay tells the others, and operators, about itself."""

    host: str
    pid: int
    serves: dict[str, list[str]]
    """The duties of which it wants a share, each with the topic patterns or capabilities that it handles."""
    aside: dict[str, float] = {}
    """The lanes that it leaves to relays with newer code, each with the time at which it stepped aside."""
    breakers: dict[str, str] = {}
    """Lanes and ingests that cannot reach their target, each with the last error."""


class Peer(msgspec.Struct):
    id: str
    profile: Profile
    started_at: float
    expires_at: float


def prepare(connection: sa.Connection, duties: Mapping[str, int]) -> None:
    """Create the lease rows of duties, given each one's number of partitions."""
    existing = {(row.duty, row.part) for row in holders(connection, list(duties))}
    wanted = [(duty, part) for duty in sorted(duties) for part in range(duties[duty])]
    insert_missing(connection, leases, [{"duty": d, "part": p} for d, p in wanted if (d, p) not in existing])


def enrol(connection: sa.Connection, relay: str, lease: float, profile: Profile) -> float:
    """Be alive for `lease` seconds. Returns the database's time."""
    _live(connection, True, relay=relay, lease=lease, about=msgspec.json.encode(profile).decode())
    return now(connection)


def renew(connection: sa.Connection, relay: str, lease: float, profile: Profile) -> float | None:
    """The same for a relay that has a row, else None: a late renewal must not bring back one that left."""
    renewed = _live(connection, False, relay=relay, lease=lease, about=msgspec.json.encode(profile).decode())
    return now(connection) if renewed.rowcount else None


@Statement
def _live(sql: Dialect, new: bool) -> sa.Executable:
    values: dict[str, Any] = {"expires_at": sql.now + sa.bindparam("lease"), "profile": sa.bindparam("about")}
    if new:
        return sa.insert(relays).inline().values(id=_RELAY, **values)
    return sa.update(relays).where(relays.c.id == _RELAY).values(values)


def now(connection: sa.Connection) -> float:
    return float(_now(connection).scalar_one())


@Statement
def _now(sql: Dialect) -> sa.Executable:
    return sa.select(sql.now)


def alive(connection: sa.Connection) -> list[Peer]:
    return [
        Peer(row.id, msgspec.json.decode(row.profile, type=Profile), row.started_at, row.expires_at)
        for row in _alive(connection)
    ]


@Statement
def _alive(sql: Dialect) -> sa.Executable:
    return sa.select(relays).where(relays.c.expires_at > sql.now).order_by(relays.c.id)


def holders(connection: sa.Connection, duties: Sequence[str]) -> Sequence[Any]:
    return _holders(connection, duties=duties).all()


@Statement
def _holders(sql: Dialect) -> sa.Executable:
    return sa.select(leases).where(sql.among(leases.c.duty, "duties"))


def acquire(
    connection: sa.Connection, relay: str, duty: str, parts: Sequence[int], previous: str | None
) -> None:
    """Take partitions that are free, or whose `previous` owner is no longer alive."""
    _pass_on(connection, previous is not None, relay=previous, of=duty, parts=parts, to=relay)


def release(connection: sa.Connection, relay: str, duty: str, parts: Sequence[int]) -> None:
    _release(connection, True, relay=relay, of=duty, parts=parts)


def leave(connection: sa.Connection, relay: str) -> None:
    _release(connection, False, relay=relay)
    _forget(connection, relay=relay)


def _named(sql: Dialect) -> sa.ColumnElement[bool]:
    return (leases.c.duty == sa.bindparam("of")) & sql.among(leases.c.part, "parts")


@Statement
def _pass_on(sql: Dialect, owned: bool) -> sa.Executable:
    lives = sa.exists().where(relays.c.id == _RELAY, relays.c.expires_at > sql.now)
    free = (leases.c.owner == _RELAY) & ~lives if owned else leases.c.owner.is_(None)
    return (
        sa.update(leases).where(_named(sql), free).values(owner=sa.bindparam("to"), epoch=leases.c.epoch + 1)
    )


@Statement
def _release(sql: Dialect, some: bool) -> sa.Executable:
    statement = sa.update(leases).where(leases.c.owner == _RELAY)
    return statement.where(_named(sql) if some else sa.true()).values(owner=None, epoch=leases.c.epoch + 1)


@Statement
def _forget(sql: Dialect) -> sa.Executable:
    return sa.delete(relays).where((relays.c.id == _RELAY) | (relays.c.expires_at < sql.now - _FORGET_AFTER))

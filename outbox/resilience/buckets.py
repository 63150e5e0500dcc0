"""Token buckets, in memory and in the database. Tokens may be owed: the debt is the line of waiters."""

import contextlib
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

LIMITS = sa.Table(
    "sagabox_limits",
    sa.MetaData(),
    sa.Column("name", sa.String(255), primary_key=True),
    sa.Column("tokens", sa.Double()),
    sa.Column("counted_at", sa.Double()),
    sa.Column("version", sa.BigInteger()),
)

_MYSQL_NOW = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6"
_NOW = {
    "postgresql": "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS float8)",
    "sqlite": "(julianday('now') - 2440587.5) * 86400.0",
    "mysql": _MYSQL_NOW,
    "mariadb": _MYSQL_NOW,
}


class Reservation(NamedTuple):
    granted: bool
    at: float
    """When the tokens may be used, by `time.monotonic`."""


@dataclass(frozen=True, slots=True)
class Bucket:
    rate: float
    burst: int

    def draw(self, tokens: float, elapsed: float, count: int) -> tuple[float, float]:
        """The tokens left after taking `count`, and the seconds until the debt is paid."""
        left = min(self.burst, tokens + max(0.0, elapsed) * self.rate) - count
        return left, max(0.0, -left / self.rate)


class LocalBucket:
    """Its one user at a time is the head of the limit's line."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._tokens = float(bucket.burst)
        self._counted_at = time.monotonic()

    def reserve(self, count: int, patience: float) -> Reservation:
        now = time.monotonic()
        left, wait = self._bucket.draw(self._tokens, now - self._counted_at, count)
        if wait <= patience:
            self._tokens, self._counted_at = left, now
        return Reservation(wait <= patience, now + wait)


def reserve_shared(
    connection: sa.Connection, name: str, bucket: Bucket, count: int, patience: float
) -> Reservation:
    """Compare and swap, each statement committed alone, so that a paused worker holds no lock."""
    connection.execution_options(isolation_level="AUTOCOMMIT")
    now: sa.ColumnElement[Any] = sa.literal_column(_NOW[connection.dialect.name], sa.Double)
    mine = LIMITS.c.name == name
    read = sa.select(LIMITS.c.tokens, LIMITS.c.counted_at, LIMITS.c.version, now).where(mine)
    while True:
        with connection.begin():
            row = connection.execute(read).first()
            read_at = time.monotonic()
        if row is None:
            with contextlib.suppress(sa.exc.IntegrityError), connection.begin():
                connection.execute(
                    LIMITS.insert().values(name=name, tokens=bucket.burst, counted_at=now, version=0)
                )
            continue
        tokens, counted_at, version, clock = row
        left, wait = bucket.draw(tokens, clock - counted_at, count)
        if wait > patience:
            return Reservation(False, read_at + wait)
        swap = LIMITS.update().where(mine, LIMITS.c.version == version)
        with connection.begin():
            if connection.execute(swap.values(tokens=left, counted_at=clock, version=version + 1)).rowcount:
                return Reservation(True, read_at + wait)

"""Token buckets, in memory and in the database. Tokens may be owed: the debt is the line of waiters."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from outbox.store.dialects import Dialect
from outbox.store.statements import Statement
from outbox.tables import table

limits = table("limits", name=sa.Text, tokens=sa.Double, counted_at=sa.Double, version=sa.BigInteger)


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


def reserve_shared(engine: sa.Engine, name: str, bucket: Bucket, count: int, patience: float) -> Reservation:
    """Compare and swap. On an autocommit engine a paused worker then holds no lock."""
    while True:
        with engine.begin() as connection:
            row = _read(connection, bucket=name).first()
            read_at = time.monotonic()
            if row is None:
                _create(connection, name=name, tokens=bucket.burst)
                continue
            tokens, counted_at, version, now = tuple(row)
            left, wait = bucket.draw(tokens, now - counted_at, count)
            if wait > patience:
                return Reservation(False, read_at + wait)
            if _swap(connection, bucket=name, seen=version, tokens=left, counted_at=now).rowcount:
                return Reservation(True, read_at + wait)


@Statement
def _read(dialect: Dialect) -> sa.Executable:
    columns = limits.c.tokens, limits.c.counted_at, limits.c.version, dialect.now
    return sa.select(*columns).where(limits.c.name == sa.bindparam("bucket"))


@Statement
def _create(dialect: Dialect) -> sa.Executable:
    return dialect.insert_missing(limits).values(counted_at=dialect.now, version=0)


@Statement
def _swap(dialect: Dialect) -> sa.Executable:
    unchanged = limits.c.name == sa.bindparam("bucket"), limits.c.version == sa.bindparam("seen")
    return limits.update().where(*unchanged).values(version=limits.c.version + 1)

"""What the outbox costs the application that writes to it."""

import asyncio
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Session

from benchmarks.drain import serve
from benchmarks.peers import ASYNCPG, Base, OutboxRow
from benchmarks.trials import SPAWN, payload, scratch
from outbox import OutboxMixin, Track, publish
from tests.support.databases import with_driver

BODY = payload(1)


class Order(Base):
    __tablename__ = "orders"
    id = sa.Column(sa.BigInteger, primary_key=True)
    total = sa.Column(sa.BigInteger, nullable=False)


def _fill(session: Any, way: str, messages: int) -> None:
    session.add(Order(total=1))
    for _ in range(messages):
        if way == "ours":
            publish(session, "order.placed", BODY, key="order:1")
        else:
            session.add(OutboxRow(topic="order.placed", payload=BODY))


def added_time(laps: int, *, asynchronous: bool, gap: float = 0) -> dict[str, float]:
    """Microseconds that messages add to a transaction with one row: medians, over short, alternating laps.

    After a `gap` between transactions, each of ours also pays for waking relays.
    """
    variants = [("bare", 0), ("ours", 1), ("theirs", 1), ("ours", 10), ("theirs", 10)]
    spent: dict[tuple[str, int], list[float]] = defaultdict(list)

    async def measure(url: str, engine: sa.Engine) -> None:
        async_engine = create_async_engine(with_driver(url, ASYNCPG))
        for _ in range(laps):
            for variant in variants:
                for _ in range(20):
                    if gap:
                        time.sleep(gap)
                    started = time.perf_counter()
                    if asynchronous:
                        async with AsyncSession(async_engine) as async_session, async_session.begin():
                            _fill(async_session, *variant)
                    else:
                        with Session(engine) as session, session.begin():
                            _fill(session, *variant)
                    spent[variant].append((time.perf_counter() - started) * 1e6)
        await async_engine.dispose()

    with scratch() as (url, engine):
        Base.metadata.create_all(engine)
        asyncio.run(measure(url, engine))
    bare = statistics.median(spent.pop(variants[0]))
    return {f"{way} {count}": statistics.median(times) - bare for (way, count), times in spent.items()}


def one_writer(count: int, style: str, *, kind: str = "postgres") -> float:
    """Transactions a second, of one row and one message each."""

    class Models(DeclarativeBase):
        pass

    class Sale(OutboxMixin, Models):
        __tablename__ = "sales"
        if style == "track":
            __outbox__ = Track("sale", fields=["id", "total"])
        id = sa.Column(sa.Integer, primary_key=True)
        total = sa.Column(sa.Integer, nullable=False)

    with scratch(kind) as (_, engine):
        Models.metadata.create_all(engine)
        started = time.perf_counter()
        for _ in range(count):
            with Session(engine) as session, session.begin():
                session.add(sale := Sale(total=1))
                if style == "emit":
                    sale.emit("sale.made", BODY)
                elif style == "publish":
                    publish(session, "sale.made", BODY, key="sale:1")
        return count / (time.perf_counter() - started)


def _commit_for(url: str, seconds: float, threads: int, ready: Any, commits: Any) -> None:
    engine = sa.create_engine(with_driver(url), pool_size=threads)

    def write(_: int) -> int:
        count, end = 0, time.monotonic() + seconds
        while time.monotonic() < end:
            with Session(engine) as session, session.begin():
                _fill(session, "ours", 1)
            count += 1
        return count

    ready.wait()
    with ThreadPoolExecutor(threads) as pool:
        commits.put(sum(pool.map(write, range(threads))))


def concurrent_commits(seconds: float, relay: str) -> float:
    """Commits a second by 32 writers in 4 processes, with a relay "absent", "listening" or "draining".

    A listening relay has its lane paused: it gets every signal, and leaves the cores to the writers.
    """
    with scratch() as (url, engine):
        Base.metadata.create_all(engine)
        with engine.begin() as connection:
            connection.execute(
                sa.text("INSERT INTO sagabox_lanes VALUES ('outbox', :p)"), {"p": relay == "listening"}
            )
        relays = [SPAWN.Process(target=serve, args=(url,), daemon=True)] if relay != "absent" else []
        ready, commits = SPAWN.Barrier(5), SPAWN.Queue()
        writers = [
            SPAWN.Process(target=_commit_for, args=(url, seconds, 8, ready, commits)) for _ in range(4)
        ]
        for process in (*relays, *writers):
            process.start()
        time.sleep(4)
        ready.wait()
        total = sum(commits.get() for _ in writers)
        for process in (*relays, *writers):
            process.terminate()
            process.join()
        return total / seconds

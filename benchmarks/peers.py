"""The same drains by other means, each with the best settings that we found for it."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import sqlalchemy as sa
import uvloop
from sqlalchemy.dialects import postgresql
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Session

from benchmarks.drain import ADD_EFFECT, EFFECTS
from benchmarks.trials import payload, scratch, settle_down, until_drained
from tests.support.databases import with_driver

BATCH = 1000
ASYNCPG = {"postgresql": "asyncpg"}


class Base(DeclarativeBase):
    pass


class OutboxRow(Base):
    """The outbox that an application writes for itself."""

    __tablename__ = "plain_outbox"
    __table_args__ = (sa.Index("plain_outbox_unsent", "id", postgresql_where=sa.text("sent_at IS NULL")),)
    id = sa.Column(sa.BigInteger, primary_key=True)
    topic = sa.Column(sa.Text, nullable=False)
    payload = sa.Column(postgresql.JSONB, nullable=False)
    created_at = sa.Column(sa.DateTime(timezone=True), server_default=sa.func.now())
    sent_at = sa.Column(sa.DateTime(timezone=True))


def _chunks(count: int) -> list[list[dict[str, Any]]]:
    return [[payload(n) for n in range(at, min(at + BATCH, count))] for at in range(0, count, BATCH)]


async def _rate(
    engine: sa.Engine, count: int, seen: list[Any], rows_left: str, start: Callable[[], Awaitable[Any]]
) -> tuple[float, "asyncio.Future[Any]"]:
    settle_down(engine)
    started = time.perf_counter()
    worker = asyncio.ensure_future(start())
    await until_drained(engine, lambda: len(seen) >= count, rows_left)
    return count / (time.perf_counter() - started), worker


def pgqueuer(count: int) -> float:
    import asyncpg
    from pgqueuer import AsyncpgPoolDriver, Queries, QueueManager

    async def drain(url: str, engine: sa.Engine) -> float:
        seen: list[None] = []
        async with asyncpg.create_pool(url, min_size=4, max_size=4) as pool:
            queries = Queries(AsyncpgPoolDriver(pool))
            await queries.install()
            await queries.optimize_autovacuum()
            for chunk in _chunks(count):
                bodies = [json.dumps(each).encode() for each in chunk]
                await queries.enqueue(["placed"] * len(chunk), bodies, [0] * len(chunk))
            manager = QueueManager(queries)

            @manager.entrypoint("placed")
            async def handle(job: Any) -> None:
                seen.append(None)

            rate, worker = await _rate(engine, count, seen, "pgqueuer", lambda: manager.run(batch_size=BATCH))
            manager.shutdown.set()
            await worker
        return rate

    with scratch(migrated=False) as (url, engine):
        return uvloop.run(drain(url, engine))


def faststream(count: int) -> float:
    from faststream_outbox import OutboxBroker, make_outbox_table

    async def drain(url: str, engine: sa.Engine) -> float:
        seen: list[None] = []
        table, async_engine = make_outbox_table(sa.MetaData()), create_async_engine(with_driver(url, ASYNCPG))
        table.metadata.create_all(engine)
        broker = OutboxBroker(async_engine, outbox_table=table, logger=None, apply_types=False)
        for chunk in _chunks(count):
            async with AsyncSession(async_engine) as session, session.begin():
                await broker.publish_batch(*chunk, queue="placed", session=session)

        @broker.subscriber("placed", fetch_batch_size=BATCH, terminal_flush_batch_size=BATCH)
        async def handle(message: dict[str, Any]) -> None:
            seen.append(None)

        rate, _ = await _rate(engine, count, seen, table.name, broker.start)
        await broker.stop()
        await async_engine.dispose()
        return rate

    with scratch(migrated=False) as (url, engine):
        return uvloop.run(drain(url, engine))


def hand_written_relay(count: int) -> float:
    """SKIP LOCKED in batches, and one UPDATE for each. It keeps no order between processes."""
    unsent = sa.select(OutboxRow).where(OutboxRow.sent_at.is_(None)).order_by(OutboxRow.id)
    claim = unsent.limit(BATCH).with_for_update(skip_locked=True)

    async def drain(url: str, engine: sa.Engine) -> float:
        seen: list[None] = []
        async_engine = create_async_engine(with_driver(url, ASYNCPG))
        async with async_engine.begin() as connection:
            for chunk in _chunks(count):
                await connection.execute(
                    sa.insert(OutboxRow), [{"topic": "placed", "payload": p} for p in chunk]
                )

        async def relay() -> None:
            async with AsyncSession(async_engine, expire_on_commit=False) as session:
                while rows := (await session.scalars(claim)).all():
                    seen.extend([None] * len(rows))
                    sent = sa.update(OutboxRow).where(OutboxRow.id.in_([row.id for row in rows]))
                    await session.execute(
                        sent.values(sent_at=sa.func.now()), execution_options={"synchronize_session": False}
                    )
                    await session.commit()

        rate, worker = await _rate(engine, count, seen, "plain_outbox WHERE sent_at IS NULL", relay)
        await worker
        await async_engine.dispose()
        return rate

    with scratch(migrated=False) as (url, engine):
        Base.metadata.create_all(engine)
        return uvloop.run(drain(url, engine))


def hand_written_inbox(count: int, threads: int) -> float:
    """A dedupe row, the effect and a commit. Its messages are already in memory, which is a head start."""
    inbox = sa.Table("inbox", sa.MetaData(), sa.Column("id", sa.Text, primary_key=True))
    remember = postgresql.insert(inbox).on_conflict_do_nothing().returning(inbox.c.id)
    bodies = [json.dumps(payload(number)) for number in range(count)]

    with scratch(migrated=False) as (_, engine):

        def consume(first: int) -> None:
            for number in range(first, count, threads):
                with Session(engine) as session, session.begin():
                    if session.execute(remember, {"id": f"{number:036}"}).first():
                        session.execute(ADD_EFFECT, {"n": json.loads(bodies[number])["n"]})

        inbox.create(engine)
        EFFECTS.create(engine)
        settle_down(engine)
        started = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(consume, range(threads)))
        return count / (time.perf_counter() - started)

"""Messages a second through our relay, from its start until the table is empty."""

import time
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
import uvloop

from benchmarks.trials import SPAWN, Nothing, scratch, settle_down, until_drained, write_backlog
from relay import Relay

EFFECTS = sa.Table("effects", sa.MetaData(), sa.Column("n", sa.Integer))
ADD_EFFECT = EFFECTS.insert()


def timed(app: Relay, engine: sa.Engine, count: int, handled: Callable[[], int]) -> float:
    async def drain() -> float:
        started = time.perf_counter()
        async with app.running():
            await until_drained(engine, lambda: handled() >= count, "sagabox_messages")
            return count / (time.perf_counter() - started)

    settle_down(engine)
    return uvloop.run(drain())  # the loop of `Relay.run`


def to_broker(count: int, *, kind: str = "postgres", keys: int | None = 1000, size: int = 256) -> float:
    with scratch(kind) as (url, engine):
        write_backlog(engine, count, keys=keys, size=size)
        broker = Nothing()
        return timed(Relay(url, broker=broker), engine, count, lambda: broker.count)


def to_handler(count: int, style: str, *, kind: str = "postgres", keys: int | None = 1000) -> float:
    """The database is the broker. The transactional styles insert one row for each message."""
    seen: list[Any] = []

    def batch(session: Any, messages: Any) -> None:
        seen.extend([None] * len(messages))

    def transactional(session: Any, message: Any) -> None:
        session.execute(ADD_EFFECT, {"n": message.payload["n"]})
        seen.append(None)

    async def transactional_async(session: Any, message: Any) -> None:
        await session.execute(ADD_EFFECT, {"n": message.payload["n"]})
        seen.append(None)

    def plain(message: Any) -> None:
        seen.append(None)

    async def plain_async(message: Any) -> None:
        seen.append(None)

    handlers: list[Callable[..., Any]] = [batch, transactional, transactional_async, plain, plain_async]
    with scratch(kind) as (url, engine):
        EFFECTS.create(engine)
        write_backlog(engine, count, keys=keys)
        app = Relay(url)
        handler = next(handler for handler in handlers if handler.__name__ == style)
        app.handler("order.placed", group="orders", batch=1000 if style == "batch" else None)(handler)
        return timed(app, engine, count, seen.__len__)


def serve(url: str, ready: Any = None) -> None:
    """A relay process that runs until it is terminated. It starts when all are `ready`."""
    app = Relay(url, broker=Nothing())
    if ready:
        ready.wait()
    app.run()


def with_processes(count: int, relays: int) -> float:
    with scratch() as (url, engine):
        write_backlog(engine, count)
        settle_down(engine)
        ready = SPAWN.Barrier(relays + 1)
        processes = [SPAWN.Process(target=serve, args=(url, ready), daemon=True) for _ in range(relays)]
        for process in processes:
            process.start()
        ready.wait()
        started = time.perf_counter()
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            while (connection.exec_driver_sql("SELECT sum(size) FROM sagabox_history").scalar() or 0) < count:
                time.sleep(0.02)
        rate = count / (time.perf_counter() - started)
        for process in processes:
            process.terminate()
            process.join()
        return rate

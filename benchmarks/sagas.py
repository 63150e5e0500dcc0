"""Sagas of three local steps, each of which inserts a row in a transaction of its own.

The clock runs from the first start to the last end, and each start is a transaction too. DBOS is called
directly, with READ COMMITTED and no pre-ping, which is its fastest way. Each contestant has one process, with
its callers in it.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import psutil
import sqlalchemy as sa
from sqlalchemy.orm import Session

from benchmarks.drain import ADD_EFFECT, EFFECTS
from benchmarks.trials import payload, scratch
from relay import Relay
from saga import Context, Saga, Step, WaitFor

WARM_UP = 50
CALLERS = 8


def _rate(engine: sa.Engine, count: int, run: Callable[[int], None]) -> float:
    def effects() -> int:
        with engine.connect() as connection:
            return connection.execute(sa.select(sa.func.count()).select_from(EFFECTS)).scalar_one()

    run(WARM_UP)
    before, started = effects(), time.perf_counter()
    run(count)
    rate = count / (time.perf_counter() - started)
    assert effects() - before == 3 * count
    return rate


def dbos(count: int, threads: int) -> float:
    from dbos import DBOS, SQLAlchemyDatasource

    with scratch(migrated=False) as (_, engine):
        EFFECTS.create(engine)
        url, pool = (
            engine.url.render_as_string(hide_password=False),
            {"pool_size": 12, "pool_pre_ping": False},
        )
        DBOS(
            config={
                "name": "bench",
                "system_database_url": url,
                "log_level": "ERROR",
                "db_engine_kwargs": pool,
            }
        )
        source = SQLAlchemyDatasource.create(url, engine_kwargs=dict(pool))

        @source.transaction(isolation_level="READ COMMITTED")
        def insert(number: int) -> None:
            source.sql_session().execute(ADD_EFFECT, {"n": number})

        @DBOS.workflow()
        def three_steps(data: dict[str, Any]) -> None:
            for _ in range(3):
                insert(data["n"])

        def run(count: int) -> None:
            with ThreadPoolExecutor(threads) as callers:
                list(callers.map(three_steps, map(payload, range(count))))

        DBOS.launch()
        try:
            return _rate(engine, count, run)
        finally:
            DBOS.destroy()


def bare(count: int) -> float:
    """The ceiling: the start and the three steps as plain transactions, with no state and no recovery."""
    with scratch(migrated=False) as (_, engine):
        starts = sa.Table("starts", sa.MetaData(), sa.Column("n", sa.Integer))
        statements = [starts.insert(), *[ADD_EFFECT] * 3]
        for table in (starts, EFFECTS):
            table.create(engine)

        def four_commits(number: int) -> None:
            for statement in statements:
                with Session(engine) as session, session.begin():
                    session.execute(statement, {"n": number})

        def run(count: int) -> None:
            with ThreadPoolExecutor(CALLERS) as callers:
                list(callers.map(four_commits, range(count)))

        return _rate(engine, count, run)


def _insert(ctx: Context[dict[str, Any]]) -> None:
    ctx.session.execute(ADD_EFFECT, {"n": ctx.data["n"]})


async def _insert_async(ctx: Context[dict[str, Any]]) -> None:
    await ctx.session.execute(ADD_EFFECT, {"n": ctx.data["n"]})


@contextmanager
def _running(kind: str, *first: Any, asynchronous: bool = False) -> Iterator[tuple[Saga[Any], sa.Engine]]:
    steps = [Step(_insert_async if asynchronous else _insert, name=f"step {n}") for n in range(3)]
    saga: Saga[Any] = Saga("bench", steps=[*first, *steps])
    with scratch(kind) as (url, engine):
        EFFECTS.create(engine)
        app = Relay(url, sagas=[saga])
        relay = threading.Thread(target=app.run)
        relay.start()
        try:
            yield saga, engine
        finally:
            app.stop()
            relay.join()


def _run_all(saga: Saga[Any], engine: sa.Engine, numbers: list[list[int]]) -> None:
    """Each inner list is started in one transaction."""

    def start(together: list[int]) -> None:
        with Session(engine) as session, session.begin():
            for number in together:
                saga.start(session, payload(number))

    with ThreadPoolExecutor(CALLERS) as callers:
        list(callers.map(start, numbers))
    waiting = "SELECT 1 FROM sagabox_messages WHERE lane = 'saga:bench' ORDER BY seq DESC LIMIT 1"
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        while connection.exec_driver_sql(waiting).first():
            time.sleep(0.02)


def ours(count: int, *, kind: str = "postgres", asynchronous: bool = False) -> float:
    with _running(kind, asynchronous=asynchronous) as (saga, engine):
        return _rate(engine, count, lambda count: _run_all(saga, engine, [[n] for n in range(count)]))


def ours_one_at_a_time(count: int) -> float:
    with _running("postgres") as (saga, engine):

        def run(count: int) -> None:
            for number in range(count):
                with Session(engine) as session, session.begin():
                    started = saga.start(session, payload(number))
                saga.wait(engine, started)

        return _rate(engine, count, run)


def beside_waiting(count: int, waiting: int) -> dict[str, float]:
    """Those that wait are of the same saga, so they share its lane, its table and its index."""
    with _running("postgres", WaitFor("never", timeout="30d", when=lambda ctx: ctx.data["n"] < 0)) as (
        saga,
        engine,
    ):

        def rate() -> float:
            return _rate(engine, count, lambda count: _run_all(saga, engine, [[n] for n in range(count)]))

        alone, memory = rate(), psutil.Process().memory_info().rss
        _run_all(saga, engine, [[-1] * 1000] * (waiting // 1000))
        growth = (psutil.Process().memory_info().rss - memory) / 1e6
        return {"a second before": alone, "a second beside them": rate(), "more MB": growth}

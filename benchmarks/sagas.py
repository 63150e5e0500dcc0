"""Sagas of three local steps on PostgreSQL, against DBOS, and beside many sagas that only wait.

    python -m benchmarks.sagas postgresql://postgres@127.0.0.1:5432/postgres

Each step inserts a row in a transaction of its own. The clock runs from the first start to the last end, and
each start is a transaction too. Every run has its own process and scratch database, the contestants take
turns, and medians are compared. DBOS (`pip install dbos`) is called directly from eight threads, with READ
COMMITTED and no pre-ping; sagabox has its default settings.
"""

import argparse
import json
import statistics
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import psutil
import sqlalchemy as sa
from sqlalchemy.orm import Session

WARM_UP = 50
EFFECTS = sa.Table(
    "effects", sa.MetaData(), sa.Column("saga", sa.BigInteger), sa.Column("step", sa.BigInteger)
)
ADD = EFFECTS.insert()


def data(n: int) -> dict[str, Any]:
    return {"n": n, "padding": "x" * 235}


@contextmanager
def scratch(server: str) -> Iterator[sa.Engine]:
    url, name = sa.make_url(server).set(drivername="postgresql+psycopg"), f"sagabench_{uuid.uuid4().hex[:12]}"
    with sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool).connect() as admin:
        admin.exec_driver_sql(f"CREATE DATABASE {name}")
        try:
            engine = sa.create_engine(url.set(database=name))
            EFFECTS.create(engine)
            yield engine
        finally:
            admin.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


def timed(engine: sa.Engine, count: int, run: Callable[[int], None]) -> float:
    def effects() -> int:
        with engine.connect() as connection:
            return connection.execute(sa.select(sa.func.count()).select_from(EFFECTS)).scalar_one()

    run(WARM_UP)
    before, began = effects(), time.perf_counter()
    run(count)
    rate = count / (time.perf_counter() - began)
    assert effects() - before == 3 * count
    return rate


def run_dbos(engine: sa.Engine, count: int, waiting: int) -> dict[str, float]:
    from dbos import DBOS, SQLAlchemyDatasource

    url, pool = engine.url.render_as_string(hide_password=False), {"pool_size": 12, "pool_pre_ping": False}
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR", "db_engine_kwargs": pool})
    source = SQLAlchemyDatasource.create(url, engine_kwargs=dict(pool))

    @source.transaction(isolation_level="READ COMMITTED")
    def insert(saga: int, step: int) -> None:
        source.sql_session().execute(ADD, {"saga": saga, "step": step})

    @DBOS.workflow()
    def three_steps(given: dict[str, Any]) -> None:
        for step in range(3):
            insert(given["n"], step)

    def run(count: int) -> None:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(three_steps, map(data, range(count))))

    DBOS.launch()
    try:
        return {"rate": timed(engine, count, run)}
    finally:
        DBOS.destroy()


def run_sagabox(engine: sa.Engine, count: int, waiting: int) -> dict[str, float]:
    from outbox import migrate
    from relay import Relay
    from saga import Context, Saga, Step, WaitFor, operations

    def insert(step: int) -> Step:
        def function(ctx: Context[dict[str, Any]]) -> None:
            ctx.session.execute(ADD, {"saga": ctx.data["n"], "step": step})

        return Step(function, name=f"step {step}")

    # Those that wait are of the same saga, so they share its lane, its table and its index.
    steps = [WaitFor("never", timeout="30d", when=lambda ctx: ctx.data["n"] < 0)] if waiting else []
    saga = Saga("bench", steps=[*steps, *map(insert, range(3))])
    migrate(engine)
    app = Relay(engine.url, sagas=[saga])
    worker = threading.Thread(target=app.run)

    def drain() -> None:
        query = sa.text("SELECT 1 FROM sagabox_messages WHERE lane = 'saga:bench' ORDER BY seq DESC LIMIT 1")
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            while connection.execute(query).first():
                time.sleep(0.02)

    def run(count: int) -> None:
        for n in range(count):
            with Session(engine) as session, session.begin():
                saga.start(session, data(n))
        drain()

    def park(count: int) -> None:
        for first in range(0, count, 1000):
            with Session(engine) as session, session.begin():
                for _ in range(min(1000, count - first)):
                    saga.start(session, data(-1))
        drain()

    worker.start()
    try:
        result = {"rate": timed(engine, count, run)}
        if waiting:
            memory = psutil.Process().memory_info().rss
            park(waiting)
            result["growth"] = (psutil.Process().memory_info().rss - memory) / 1e6
            result["rate_beside"] = timed(engine, count, run)
        with engine.connect() as connection:
            counts = operations.counts(connection, most=sys.maxsize)["bench"]
        assert (counts["completed"], counts["running"]) == ((count + WARM_UP) * (1 + bool(waiting)), waiting)
        return result
    finally:
        app.stop()
        worker.join()


CONTESTANTS = {"sagabox": run_sagabox, "dbos": run_dbos}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url", help="a PostgreSQL server, on which scratch databases are made and dropped")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--waiting", type=int, default=100_000, help="0 leaves that measurement out")
    parser.add_argument("--only", choices=CONTESTANTS, help="one run in this process, printed as JSON")
    options = parser.parse_args()
    if options.only:
        with scratch(options.url) as engine:
            print(json.dumps(CONTESTANTS[options.only](engine, options.count, options.waiting)))
        return

    def apart(name: str, waiting: int = 0) -> Any:
        arguments = [options.url, f"--only={name}", f"--count={options.count}", f"--waiting={waiting}"]
        command = [sys.executable, "-m", "benchmarks.sagas", *arguments]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])

    rounds = [[apart(name)["rate"] for name in CONTESTANTS] for _ in range(options.rounds)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"Three local steps: sagabox {ours:,.0f}/s, DBOS {theirs:,.0f}/s, {ours / theirs:.1f} times")
    if options.waiting:
        found = apart("sagabox", options.waiting)
        print(
            f"Beside {options.waiting:,} that wait: {found['rate_beside'] / found['rate']:.0%} of the rate "
            f"without them, and {found['growth']:+.1f} MB of memory"
        )


if __name__ == "__main__":
    main()

"""Whether a relay on PostgreSQL stays flat: over backlogs, beside waiting messages, and over time.

python -m benchmarks.scale backlog|waiting|snapshot|sagas|soak [--scale 0.1]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from benchmarks import sagas
from benchmarks.trials import SPAWN, isolated, medians, scratch, settle_down, write_backlog
from relay import Relay
from tests.faults.servers import database_server

COLUMNS = "lane, part, id, topic, key, content_type, body"
SIZES = (
    "SELECT sum(pg_table_size(oid)) / 1e6, sum(pg_indexes_size(oid)) / 1e6 FROM pg_class "
    "WHERE relkind = 'r' AND starts_with(relname, 'sagabox_')"
)


def _generate(
    engine: sa.Engine, count: int, table: str = "messages", key: str = "order:", **more: str
) -> None:
    """Rows of 256 bytes over 1,000 keys, made on the server because five million would take long."""
    values = (
        f"'outbox', mod(mod(n, 1000), 64), gen_random_uuid(), 'order.placed', '{key}' || mod(n, 1000), "
        "'application/json', repeat(md5(n::text), 8)::bytea"
    )
    with engine.begin() as connection:
        connection.exec_driver_sql(
            f"INSERT INTO sagabox_{table} ({', '.join([COLUMNS, *more])}) "
            f"SELECT {', '.join([values, *more.values()])} FROM generate_series(1, {count}) n"
        )


_RELAY = """
import re, sys, time
from outbox import Broker
from relay import Relay

class Nothing(Broker):
    async def publish(self, messages):
        pass

started = time.perf_counter()
Relay(sys.argv[1], broker=Nothing()).run(until_idle=True)
print(time.perf_counter() - started, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def _drain(url: str, engine: sa.Engine, count: int) -> dict[str, float]:
    """In a process that imports nothing else, so that its memory is the relay's."""
    settle_down(engine)
    seconds, kilobytes = map(float, subprocess.check_output([sys.executable, "-c", _RELAY, url]).split())
    return {"µs a message": seconds / count * 1e6, "peak MB": kilobytes / 1000}


def backlog(count: int) -> dict[str, float]:
    with scratch() as (url, engine):
        _generate(engine, count)
        return _drain(url, engine, count)


def beside(state: str, waiting: int, count: int) -> dict[str, float]:
    with scratch() as (url, engine):
        if state == "delayed":
            _generate(engine, waiting, "parked", state="'delayed'", due_at="4e9 + n")
        elif state == "held":
            state_of = "CASE WHEN n <= 1000 THEN 'dead' ELSE 'held' END"
            _generate(
                engine,
                waiting,
                "parked",
                "stuck:",
                state=state_of,
                seq="n - 1e8",
                holds="'stuck:' || mod(n, 1000)",
            )
        _generate(engine, count)
        return _drain(url, engine, count)


def _write_steadily(url: str, rate: int, seconds: float) -> None:
    engine, started = sa.create_engine(url), time.monotonic()
    for turn in range(int(seconds * 10)):
        time.sleep(max(0, started + turn / 10 - time.monotonic()))
        write_backlog(engine, rate // 10)


def soak(seconds: float, rate: int, *, snapshot: bool) -> None:
    """Steady load to a `batch=` handler, with short retention. Prints ten readings, then a burst's rate."""
    with scratch() as (url, engine), engine.connect() as holder:
        handled = [0]
        app = Relay(url, keep_history=20, dedupe_for=40)

        @app.handler("order.placed", group="orders", batch=1000)
        async def count(messages: Any) -> None:
            handled[0] += len(messages)

        def burst() -> float:
            with engine.begin() as connection:
                connection.exec_driver_sql("CHECKPOINT")
            goal = handled[0] + 200_000
            _generate(engine, 200_000)
            started = time.perf_counter()
            while handled[0] < goal:
                time.sleep(0.005)
            return 200_000 / (time.perf_counter() - started)

        relay = threading.Thread(target=app.run)
        relay.start()
        if snapshot:
            holder.execution_options(isolation_level="REPEATABLE READ").exec_driver_sql(
                "SELECT 1 FROM pg_class"
            )
        writer = SPAWN.Process(
            target=_write_steadily, args=(engine.url.render_as_string(False), rate, seconds)
        )
        writer.start()
        for tenth in range(1, 11):
            before, cpu = handled[0], time.process_time()
            time.sleep(seconds / 10)
            with engine.connect() as connection:
                tables, indexes = connection.exec_driver_sql(SIZES).one()
            print(
                f"{tenth * seconds / 10:5.0f} s: {(handled[0] - before) / seconds * 10:,.0f} a second, "
                f"{(time.process_time() - cpu) / seconds * 1000:.0f}% of a core, "
                f"tables {tables:,.0f} MB, indexes {indexes:,.0f} MB",
                flush=True,
            )
        writer.join()
        print(f"A backlog then drains at {burst():,.0f} a second.", flush=True)
        if snapshot:
            holder.rollback()
            settle_down(engine)
            print(f"With the snapshot closed and the tables vacuumed: {burst():,.0f} a second.")
        app.stop()
        relay.join()


def under_snapshot(count: int, *, snapshot: bool) -> float:
    with scratch() as (url, engine), engine.connect() as holder:
        _generate(engine, count)
        if snapshot:
            holder.execution_options(isolation_level="REPEATABLE READ").exec_driver_sql(
                "SELECT 1 FROM pg_class"
            )
        return 1e6 / _drain(url, engine, count)["µs a message"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["backlog", "waiting", "snapshot", "sagas", "soak"])
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--hold-snapshot", action="store_true", help="throughout the soak")
    options = parser.parse_args()
    million = int(1_000_000 * options.scale)
    if options.what == "soak":
        # On a server of its own, which is sure to have autovacuum on.
        with tempfile.TemporaryDirectory() as logs, database_server("postgres", Path(logs)) as server:
            os.environ["SAGABOX_TEST_POSTGRES"] = server.url
            isolated(partial(soak, 1200 * options.scale, 1000, snapshot=options.hold_snapshot))
        return
    trials: dict[str, Any] = {
        "backlog": {f"{n:,}:": partial(backlog, n) for n in (million // 20, million // 2, million * 5)},
        "waiting": {f"{s}:": partial(beside, s, million, million // 5) for s in ("none", "held", "delayed")},
        "snapshot": {f"snapshot {s}:": partial(under_snapshot, million, snapshot=s) for s in (False, True)},
        "sagas": {"100,000 waiting:": partial(sagas.beside_waiting, 2000, million // 10)},
    }[options.what]
    for name, figure in medians(trials, options.rounds).items():
        print(f"{name} {figure:,.1f}")


if __name__ == "__main__":
    main()

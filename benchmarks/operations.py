"""How fast operators get answers from a database in trouble, and what a mass redrive costs live traffic.

    python -m benchmarks.operations [--database postgres] [--scale 0.1] [--plans]

One group has a million pending messages and 100,000 dead letters that hold their keys, and the history has a
million sent. Bodies are 256 bytes. The tables are freshly loaded, with no statistics gathered and no vacuum.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from outbox import Message, migrate, publish, tables
from outbox.database import Database
from outbox.message import new_id
from outbox.store import history, registry
from outbox.store.statements import execute, insert
from relay import Operations, Relay
from tests.support.databases import scratch_database, with_driver
from tests.support.servers import wait_until

BODY = b'"' + b"x" * 254 + b'"'
TRACEBACK = '  File "/srv/shop/billing.py", line 41, in invoice\n    charge(order)\n' * 12
SENT_AT_ONCE = 200


def load(database: Database, scale: float) -> str:
    """Returns the id of the oldest sent message, which a search finds last."""
    pending, dead = int(1_000_000 * scale), int(100_000 * scale)
    thousand = sa.Table("thousand", sa.MetaData(), sa.Column("n", sa.Integer()))
    with database.store.connect() as connection:
        thousand.create(connection)
        insert(connection, thousand, [{"n": n} for n in range(1000)])
    high, low = thousand.alias(), thousand.alias()
    n = high.c.n * 1000 + low.c.n

    def fill(table: sa.Table, count: int, key: Any, **columns: Any) -> None:
        values = {
            "lane": sa.literal("billing"),
            "id": sa.literal(f"01a2d64f-139d-7ebd-ae3f-{table.name[8]}-") + sa.cast(n, sa.String()),
            "topic": sa.literal("order.paid"),
            "key": sa.literal("orders:") + sa.cast(key, sa.String()),
            "part": key % 64,
            "content_type": sa.literal("application/json"),
            "body": sa.literal(BODY, sa.LargeBinary()),
        } | columns
        if table is tables.parked:
            values["holds"] = values["key"]
        rows = sa.select(*values.values()).select_from(high.join(low, sa.true())).where(n < count)
        for start in range(0, count // 1000 + 1, 100):
            with database.transaction(timeout=600) as connection:
                piece = rows.where(high.c.n.between(start, start + 99))
                execute(connection, sa.insert(table).from_select(list(values), piece))

    cause = sa.literal("TimeoutError: no answer from shard ") + sa.cast(n % 20, sa.String())
    state = {"state": sa.literal("dead"), "reason": sa.literal("failed"), "error": sa.literal(TRACEBACK)}
    fill(tables.parked, dead, n, seq=n - dead, cause=cause, **state)
    fill(tables.messages, pending, n * 7 % (5 * dead))

    oldest = ""
    for start in range(0, pending, 50 * SENT_AT_ONCE):
        with database.transaction() as connection:
            for first in range(start, min(start + 50 * SENT_AT_ONCE, pending), SENT_AT_ONCE):
                numbers = range(first, first + SENT_AT_ONCE)
                batch = [Message[Any](new_id(), "order.paid", f"orders:{each}", BODY) for each in numbers]
                history.record(connection, "outbox", "sent", batch)
                oldest = oldest or batch[0].id
    with database.transaction() as connection:
        registry.subscribe(connection, {"billing": ["order.*"], "live": ["live.*"]})
        for lane in ("outbox", "billing", "live"):
            times = range(int(time.time()), int(time.time() - 86400 * scale), -5)
            rows = [{"lane": lane, "at": at, "delivered": 50, "failed": 1} for at in times]
            insert(connection, tables.tallies, rows)
    return oldest


def readings(ops: Operations, oldest: str) -> dict[str, Callable[[], object]]:
    middle = ops.count_dead().up_to // 2
    return {
        "status": ops.status,
        "throughput, an hour": ops.throughput,
        "throughput, a day": lambda: ops.throughput(window="1d", step="15m"),
        "dead letters, first page": ops.dead_letters,
        "dead letters, middle page": lambda: ops.dead_letters(before=middle),
        "dead letters by pattern": lambda: ops.dead_letters(group="billing", topic="order.*"),
        "dead letters by id, none": lambda: ops.dead_letters(id="absent"),
        "dead letters by cause": ops.dead_causes,
        "one dead letter": lambda: ops.dead_letter(ops.dead_letters(limit=1, before=middle).letters[0].ref),
        "search by topic, a page": lambda: ops.search(topic="order.*"),
        "search by id, a page": lambda: ops.search(oldest),
        "doctor": ops.doctor,
    }


def search_to_the_end(ops: Operations, text: str) -> None:
    page = ops.search(text)
    while page.next and not page.messages:
        page = ops.search(text, after=page.next)
    assert page.messages


@contextmanager
def pages(ops: Operations, oldest: str) -> Iterator[dict[str, Callable[[], object]]]:
    import httpx

    from relay.dashboard import running

    ref = ops.dead_letters(limit=1).letters[0].ref
    paths = [
        "/",
        "/lane?name=billing",
        "/relays",
        "/dead",
        "/dead?group=billing",
        f"/dead/letter?ref={ref}",
        "/dead/confirm?do=redrive&group=billing",
        f"/search?text={oldest}",
        "/sagas",
    ]
    with (
        running(ops, port=0) as link,
        httpx.Client(follow_redirects=True, trust_env=False, timeout=60) as client,
    ):
        home = client.get(link).raise_for_status().url
        yield {f"page {p[:26]}": lambda p=p: client.get(home.join(p)).raise_for_status() for p in paths}  # type: ignore[misc]


def seconds_for(work: Callable[[], object], runs: int = 3) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(runs))


def serve(url: str, handled: Any, pings: Any) -> None:
    app = Relay(url)

    @app.handler("order.*", group="billing", batch=500)
    async def bill(messages: list[Message[str]]) -> None:
        handled.value += sum("-p-" in message.id for message in messages)

    @app.handler("live.*", group="live")
    async def ping(message: Message[float]) -> None:
        pings.put(time.time() - message.payload)

    app.run()


def redrive_beside_traffic(ops: Operations, url: str) -> dict[str, float]:
    """A relay drains the backlog meanwhile, and a writer commits 50 messages a second to another group."""
    context = multiprocessing.get_context("spawn")
    handled, pings = context.Value("q", 0), context.Queue()
    relay = context.Process(target=serve, args=(url, handled, pings))
    engine, commits, done = sa.create_engine(with_driver(url)), list[float](), threading.Event()

    def commit() -> None:
        with engine.begin() as connection:
            publish(connection, "live.ping", time.time())

    def write() -> None:
        while not done.wait(0.02):
            commits.append(seconds_for(commit, runs=1))

    writer, total = threading.Thread(target=write), ops.count_dead().total
    relay.start()
    try:
        wait_until(lambda: ops.status().relays, timeout=120)
        writer.start()
        started = time.perf_counter()
        assert ops.redrive(all=True) == total
        marked = time.perf_counter() - started
        done.set()
        writer.join()
        wait_until(lambda: handled.value >= total, timeout=1800)
        delivered = time.perf_counter() - started
        latencies = [pings.get(timeout=120) for _ in commits]
    finally:
        done.set()
        relay.terminate()
        relay.join()
        engine.dispose()
    return {
        "redrive all": marked,
        "until all of them are handled": delivered,
        "live commit, median": statistics.median(commits or [0]),
        "live commit, worst": max(commits, default=0),
        "live delivery, median": statistics.median(latencies or [0]),
        "live delivery, worst": max(latencies, default=0),
    }


def print_plans(ops: Operations, work: Callable[[], object]) -> None:
    statements: dict[str, Any] = {}

    def note(connection: Any, cursor: Any, statement: str, parameters: Any, *_: Any) -> None:
        if statement.startswith("SELECT") and any(f"sagabox_{n}" in statement for n in ("mes", "par", "his")):
            statements[statement] = parameters

    sa.event.listen(ops.database.store, "before_cursor_execute", note)
    work()
    sa.event.remove(ops.database.store, "before_cursor_execute", note)
    explain = "EXPLAIN QUERY PLAN" if ops.database.dialect.name == "sqlite" else "EXPLAIN"
    with ops.database.store.connect() as connection:
        for statement, parameters in statements.items():
            print("   ", " ".join(statement.replace("sagabox_", "").split())[-200:])
            for row in connection.exec_driver_sql(f"{explain} {statement}", parameters):
                print("       ", *row)


def measure(url: str, scale: float, *, plans: bool = False) -> Iterator[tuple[str, float]]:
    migrate(url)
    with Operations(url) as ops:
        oldest = load(ops.database, scale)
        for name, work in readings(ops, oldest).items():
            yield name, seconds_for(work)
            if plans:
                print_plans(ops, work)
        yield "search by id, to the end", seconds_for(lambda: search_to_the_end(ops, oldest), runs=1)
        command = [sys.executable, "-m", "relay", "status", "--database", url]
        yield (
            "relay status, with start-up",
            seconds_for(lambda: subprocess.run(command, capture_output=True, check=True)),
        )
        with pages(ops, oldest) as requests:
            for name, work in requests.items():
                yield name, seconds_for(work)
        yield from redrive_beside_traffic(ops, url).items()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--database", choices=["sqlite", "postgres", "mysql"], default="postgres")
    parser.add_argument("--scale", type=float, default=1.0, help="from 0.001 to 1")
    parser.add_argument("--plans", action="store_true", help="print each query's plan")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, scratch_database(options.database, Path(folder)) as url:
        for name, taken in measure(url, options.scale, plans=options.plans):
            print(f"{name:<34}{taken * 1000:>10,.0f} ms", flush=True)


if __name__ == "__main__":
    main()

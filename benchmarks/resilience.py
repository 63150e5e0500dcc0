"""How a relay behaves when things go wrong.

    python -m benchmarks.resilience [--database postgres] [--scale 0.1] [SCENARIO ...]

Each scenario gets a database of its own on the test server, and returns its figures. The tests run the same
functions at a small size.
"""

import argparse
import asyncio
import bisect
import logging
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import psutil
import redis
import sqlalchemy as sa
from sqlalchemy.orm import Session

from outbox import Broker, Message, migrate, publish, tables
from outbox.database import Database
from outbox.resilience import Cache, RateLimit, Retry
from relay import Relay
from tests.support.databases import scratch_database
from tests.support.servers import server_url, unique_name

Figures = dict[str, Any]


def broker_outage(url: str, *, seconds: float = 60, messages: int = 20_000) -> Figures:
    """With one attempt each, any attempt that the outage cost would leave a dead letter."""
    probes: list[float] = []
    stored: list[Message] = []
    drained: list[float] = []

    class Outage(Broker):
        async def publish(self, batch: Sequence[Message]) -> None:
            now = time.monotonic()
            if not probes or now < probes[0] + seconds:
                probes.append(now)
                raise ConnectionError("down")
            stored.extend(batch)
            drained.append(now)

    write(url, "order.placed", range(messages), keys=messages // 20)
    asyncio.run(
        run_until(Relay(url, broker=Outage(), retry=Retry(attempts=1)), lambda: len(stored) >= messages)
    )
    by_key = defaultdict(list)
    for message in stored:
        by_key[message.key].append(message.payload)
    return {
        "probes a second": len(probes) / seconds,
        "probes in the busiest second": busiest(probes, 1),
        "seconds to notice the recovery": drained[0] - probes[0] - seconds,
        "delivered": len({message.id for message in stored}),
        "attempts spent": sum(message.attempt - 1 for message in stored) + count(url, tables.parked),
        "keys out of order": sum(numbers != sorted(numbers) for numbers in by_key.values()),
    }


def hung_dependency(url: str, *, messages: int = 5000, rounds: int = 5) -> Figures:
    """One group's rate, with a neighbour that is idle and with one whose every call hangs. Interleaved."""

    def rate(hung: bool) -> float:
        app, release, topic = Relay(url), threading.Event(), unique_name()
        handled: list[float] = []
        stuck: list[None] = []

        @app.handler(f"{topic}.order", group=f"{topic}-healthy")
        def healthy(session: Session, message: Message) -> None:
            handled.append(time.monotonic())

        def hang(message: Message) -> None:
            stuck.append(None)
            release.wait()

        app.handler(f"{topic}.mail", group=f"{topic}-hung", timeout=2)(hang)

        async def run() -> None:
            async with app.running():
                try:
                    if hung:
                        await asyncio.to_thread(write, url, f"{topic}.mail", range(messages))
                        await until(lambda: stuck)
                    await asyncio.to_thread(write, url, f"{topic}.order", range(messages))
                    await until(lambda: len(handled) >= messages)
                finally:
                    release.set()

        asyncio.run(run())
        return (len(handled) - 1) / (handled[-1] - handled[0])

    alone, beside = zip(*((rate(False), rate(True)) for _ in range(rounds)), strict=True)
    return {
        "messages a second, alone": statistics.median(alone),
        "messages a second, beside the hung group": statistics.median(beside),
        "share kept": statistics.median(b / a for a, b in zip(alone, beside, strict=True)),
    }


def shared_limit(url: str, *, seconds: float = 30, backlog: int = 100_000, rate: int = 30) -> Figures:
    """Three processes and a long backlog, measured from when the last of them has joined in."""
    spawn = multiprocessing.get_context("spawn")
    calls: Any = spawn.Queue()
    write(url, "chat.send", range(backlog))
    times, workers, attempts = list[float](), set[int](), Counter[int]()
    with processes(3, _limited_worker, url, rate, calls):
        while not times or times[-1] < times[0] + seconds:
            at, worker, attempt = calls.get(timeout=60)
            workers.add(worker)
            attempts[attempt] += 1
            if len(workers) == 3:
                times.append(at)
        parked = count(url, tables.parked)
    return {
        "calls a second": (len(times) - 1) / (max(times) - min(times)),
        "calls in the busiest second": busiest(times, 1),
        "attempts spent": attempts.total() - attempts[1],
        "sent back to the database": parked,
    }


def _limited_worker(stop: Any, url: str, rate: int, calls: Any) -> None:
    app, me = Relay(url), psutil.Process().pid
    calls.cancel_join_thread()

    @app.handler("chat.send", group="chat", policy=RateLimit(rate, shared="chat"))
    def send(message: Message) -> None:
        calls.put((time.monotonic(), me, message.attempt))

    asyncio.run(run_until(app, stop.is_set, timeout=3600))


def mass_failure(url: str, *, messages: int = 1000, initial: float = 10) -> Figures:
    """Every first attempt fails, inside two more levels of three attempts each."""
    app, calls, misses = Relay(url), Counter[str](), list[None]()
    retried: dict[str, float] = {}
    thrice = Retry(attempts=3, initial=0)

    @Cache("1h")
    async def settings() -> None:
        misses.append(None)
        await asyncio.sleep(0.1)

    @thrice
    @thrice
    async def dependency(message: Message) -> None:
        calls[message.id] += 1
        if message.attempt == 1:
            raise ConnectionError("down")

    @app.handler("job.due", group="jobs", retry=Retry(attempts=3, initial=initial), concurrency=100)
    async def job(message: Message) -> None:
        await settings()
        await dependency(message)
        retried[message.id] = time.monotonic()

    write(url, "job.due", range(messages))
    asyncio.run(run_until(app, lambda: len(retried) == messages))
    times = list(retried.values())
    return {
        "seconds from the first retry to the last": max(times) - min(times),
        "share of retries in the busiest tenth of the backoff": busiest(times, initial / 10) / messages,
        "most failed calls for one message": max(calls.values()) - 1,
        "calls behind the cache": len(misses),
    }


def fast_producer(url: str, *, seconds: float = 60, rate: int = 500, ingest_limit: int = 10_000) -> Figures:
    """Redis gets ten times the `rate` that the worker handles, in messages of 1 kB."""
    prefix, client = unique_name(), redis.Redis.from_url(server_url("redis"))
    stream, body = f"{prefix}.job", b'"' + b"x" * 1000 + b'"'
    handled: Any = multiprocessing.get_context("spawn").Value("q", 0)
    memory, waiting, produced = [], [], 0
    broker = f"{server_url('redis')}?prefix={prefix}"
    try:
        with processes(1, _slow_worker, url, broker, rate, ingest_limit, handled) as [worker]:
            asyncio.run(until(lambda: client.exists(stream) and client.xinfo_groups(stream)))
            started = time.monotonic()
            while (elapsed := time.monotonic() - started) < seconds:
                with client.pipeline(transaction=False) as pipeline:
                    while produced < elapsed * rate * 10:
                        produced += 1
                        pipeline.xadd(stream, {"data": body, "ce-id": produced, "ce-type": "job.due"})
                    pipeline.execute()
                memory.append(psutil.Process(worker.pid).memory_info().rss / 1e6)
                waiting.append(count(url, tables.messages))
                time.sleep(0.2)
            lag = client.xinfo_groups(stream)[0]["lag"]
            done = handled.value
    finally:
        for key in client.scan_iter(f"{prefix}*"):
            client.delete(key)
        client.close()
    return {
        "produced": produced,
        "handled": done,
        "waiting in the broker": lag,
        "most waiting in the database": max(waiting),
        "MB after the first quarter": memory[len(memory) // 4],
        "MB at the end": memory[-1],
    }


def _slow_worker(stop: Any, url: str, broker: str, rate: int, ingest_limit: int, handled: Any) -> None:
    app = Relay(url, broker=broker, ingest_limit=ingest_limit)

    @app.handler("job.due", group="jobs", policy=RateLimit(rate))
    async def job(message: Message) -> None:
        handled.value += 1

    asyncio.run(run_until(app, stop.is_set, timeout=3600))


def write(url: str, topic: str, payloads: Iterable[int], *, keys: int = 0) -> None:
    with closing(Database(url)) as database, database.transaction() as connection:
        for payload in payloads:
            publish(connection, topic, payload, key=str(payload % keys) if keys else None)


def count(url: str, table: sa.Table) -> int:
    with closing(Database(url)) as database, database.store.connect() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table)) or 0


def busiest(times: Iterable[float], window: float) -> int:
    """The most of `times` that fall within any one window."""
    ordered = sorted(times)
    return max(bisect.bisect_left(ordered, start + window) - index for index, start in enumerate(ordered))


async def until(condition: Callable[[], object], timeout: float = 150) -> None:
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.02)


async def run_until(app: Relay, condition: Callable[[], object], timeout: float = 150) -> None:
    async with app.running():
        await until(condition, timeout)


@contextmanager
def processes(number: int, work: Callable[..., None], *arguments: object) -> Iterator[list[Any]]:
    spawn = multiprocessing.get_context("spawn")
    stop = spawn.Event()
    workers = [spawn.Process(target=work, args=(stop, *arguments), daemon=True) for _ in range(number)]
    for worker in workers:
        worker.start()
    try:
        yield workers
    finally:
        stop.set()
        for worker in workers:
            worker.join(30)
            worker.kill()


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (broker_outage, hung_dependency, shared_limit, mass_failure, fast_producer)
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure how a relay behaves when things go wrong.")
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"any of {', '.join(SCENARIOS)}")
    parser.add_argument("--database", choices=["postgres", "mysql", "sqlite"], default="postgres")
    parser.add_argument("--scale", type=float, default=1, help="multiplies durations and sizes")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(unknown)}")
    logging.basicConfig(level=logging.CRITICAL)
    for name in options.scenarios or SCENARIOS:
        scenario: Any = SCENARIOS[name]
        sizes = {
            option: max(1, round(size * options.scale)) if option not in ("rate", "ingest_limit") else size
            for option, size in scenario.__kwdefaults__.items()
        }
        print(name, *(f"{option}={size}" for option, size in sizes.items()), flush=True)
        with tempfile.TemporaryDirectory() as folder, scratch_database(options.database, Path(folder)) as url:
            migrate(url)
            for label, figure in scenario(url, **sizes).items():
                print(f"  {label:55}{round(figure, 2):>12,}", flush=True)


if __name__ == "__main__":
    main()

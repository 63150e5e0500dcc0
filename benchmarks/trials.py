"""What every measurement needs: a process and a database of its own, a backlog, and a stopwatch."""

import asyncio
import gc
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from outbox import Broker, migrate, publish
from tests.support.databases import scratch_database, with_driver

Trial = Callable[[], Any]
SPAWN = multiprocessing.get_context("spawn")


class Nothing(Broker):
    """Takes one message of a key at a time, like most brokers."""

    def __init__(self) -> None:
        self.count = 0

    async def publish(self, messages: Any) -> None:
        self.count += len(messages)


def payload(number: int, size: int = 256) -> dict[str, Any]:
    """About `size` bytes of JSON that compresses no better than real data."""
    return {"n": number, "pad": random.randbytes(max(size - 20, 0) // 2).hex()}


@contextmanager
def scratch(kind: str = "postgres", *, migrated: bool = True) -> Iterator[tuple[str, sa.Engine]]:
    with tempfile.TemporaryDirectory() as folder, scratch_database(kind, Path(folder)) as url:
        if migrated:
            migrate(url)
        engine = sa.create_engine(with_driver(url), pool_size=8)
        try:
            yield url, engine
        finally:
            engine.dispose()


def write_backlog(
    engine: sa.Engine,
    count: int,
    *,
    keys: int | None = 1000,
    size: int = 256,
    topics: Sequence[str] = ("order.placed",),
) -> None:
    """Each message gets one of `keys` keys at random. With `keys=count` all differ."""
    chance, step = random.Random(1), max(1, min(1000, 4_000_000 // size))
    for start in range(0, count, step):
        with Session(engine) as session, session.begin():
            for number in range(start, min(start + step, count)):
                key = keys and f"order:{number if keys == count else chance.randrange(keys)}"
                for topic in topics:
                    publish(session, topic, payload(number, size), key=key)


def settle_down(engine: sa.Engine) -> None:
    """Leave no vacuum or checkpoint to fall into the timed part."""
    if engine.name == "postgresql":
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql("VACUUM ANALYZE")
            connection.exec_driver_sql("CHECKPOINT")


async def until_drained(engine: sa.Engine, handled_all: Callable[[], bool], rows_left: str) -> None:
    """Done means that the table says so. It is left alone until it could be empty."""

    def any_left() -> bool:
        with engine.connect() as connection:
            return connection.exec_driver_sql(f"SELECT 1 FROM {rows_left} LIMIT 1").first() is not None

    deadline = time.monotonic() + 600
    while not handled_all() or await asyncio.to_thread(any_left):
        assert time.monotonic() < deadline, "the drain did not end"
        await asyncio.sleep(0.005)


def isolated(trial: Trial) -> Any:
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(_undisturbed, trial).result()


def _undisturbed(trial: Trial) -> Any:
    gc.freeze()  # or a sweep over all that the benchmarks import falls on one contestant, by chance
    return trial()


def medians(trials: Mapping[str, Trial], rounds: int) -> dict[str, float]:
    """Run the trials in turn, so that drift meets them alike. A trial may return several figures."""
    samples: dict[str, list[float]] = {}
    for _ in range(rounds):
        for name, trial in trials.items():
            result = isolated(trial)
            for part, figure in result.items() if isinstance(result, dict) else [("", result)]:
                samples.setdefault(f"{name} {part}".strip(), []).append(figure)
    return {name: statistics.median(figures) for name, figures in samples.items()}

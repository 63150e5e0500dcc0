"""Milliseconds from the start of a commit until a worker in another process has the message."""

import asyncio
import json
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

import psutil
import sqlalchemy as sa
import uvloop
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from benchmarks.peers import ASYNCPG
from benchmarks.trials import SPAWN, payload, scratch
from outbox import Broker, publish
from relay import Relay
from tests.support.databases import with_driver

WARM_UP = 50
Send = Callable[[int], Awaitable[float]]


def _our_worker(url: str, arrivals: Any, statements: Any) -> None:
    class Stamping(Broker):
        async def publish(self, messages: Any) -> None:
            now = time.monotonic()  # one clock for all processes
            for message in messages:
                arrivals[message.payload["n"]] = now

    app = Relay(url, broker=Stamping())
    if statements is not None:

        @sa.event.listens_for(app.database.store, "before_cursor_execute")
        def count(*_: Any) -> None:
            statements.value += 1

    app.run()


def _pgqueuer_worker(url: str, arrivals: Any, _: None) -> None:
    import asyncpg
    from pgqueuer import AsyncpgDriver, Queries, QueueManager

    async def work() -> None:
        manager = QueueManager(Queries(AsyncpgDriver(await asyncpg.connect(url))))

        @manager.entrypoint("placed")
        async def handle(job: Any) -> None:
            now = time.monotonic()
            arrivals[json.loads(job.payload)["n"]] = now

        await manager.run(batch_size=10)

    uvloop.run(work())


def _our_sender(url: str) -> tuple[Send, Callable[[], Awaitable[None]]]:
    engine = create_async_engine(with_driver(url, ASYNCPG))

    async def send(number: int) -> float:
        committing = []
        async with AsyncSession(engine) as session, session.begin():
            publish(session, "order.placed", payload(number), key=number)
            # After the INSERT, as for the peer.
            connection = await session.connection()
            sa.event.listen(
                connection.sync_connection, "commit", lambda _: committing.append(time.monotonic())
            )
        return committing[0]

    return send, engine.dispose


async def _pace(send: Send, arrivals: Any, first: int, count: int, gap: float) -> list[float]:
    started, sent = time.monotonic(), {}
    for turn in range(count):
        await asyncio.sleep(started + turn * gap - time.monotonic())
        sent[first + turn] = await send(first + turn)
    while not all(arrivals[number] for number in sent):
        assert time.monotonic() - started < count * gap + 60, "messages are missing"
        await asyncio.sleep(0.05)
    return [(arrivals[number] - at) * 1000 for number, at in sent.items()]


def at_100_a_second(count: int, who: str) -> dict[str, float]:
    async def measure(url: str) -> list[float]:
        if who == "ours":
            send, close = _our_sender(url)
        else:
            import asyncpg
            from pgqueuer import AsyncpgDriver, Queries

            connection = await asyncpg.connect(url)
            queries, close = Queries(AsyncpgDriver(connection)), connection.close
            await queries.install()

            async def send(number: int) -> float:
                async with connection.transaction():
                    await queries.enqueue("placed", json.dumps(payload(number)).encode())
                    return time.monotonic()

        arrivals = SPAWN.RawArray("d", WARM_UP + count)
        work = _our_worker if who == "ours" else _pgqueuer_worker
        worker = SPAWN.Process(target=work, args=(url, arrivals, None), daemon=True)
        worker.start()
        try:
            await _pace(send, arrivals, 0, WARM_UP, 0.05)
            return await _pace(send, arrivals, WARM_UP, count, 0.01)
        finally:
            worker.kill()
            await close()

    with scratch(migrated=who == "ours") as (url, _):
        delays = uvloop.run(measure(url))
    return {"p50": statistics.median(delays), "p99": statistics.quantiles(delays, n=100)[-1]}


def idle(seconds: float) -> dict[str, float]:
    async def measure(url: str) -> dict[str, float]:
        arrivals, statements = SPAWN.RawArray("d", 8), SPAWN.RawValue("i", 0)
        worker = SPAWN.Process(target=_our_worker, args=(url, arrivals, statements), daemon=True)
        worker.start()
        send, close = _our_sender(url)
        try:
            await _pace(send, arrivals, 0, 3, 1)
            await asyncio.sleep(2)
            process = psutil.Process(worker.pid)
            cpu, before = sum(process.cpu_times()[:2]), statements.value
            await asyncio.sleep(seconds)
            return {
                "cpu": (sum(process.cpu_times()[:2]) - cpu) / seconds * 100,
                "queries": (statements.value - before) / seconds,
                "first": statistics.median(await _pace(send, arrivals, 3, 5, 1.1)),
            }
        finally:
            worker.kill()
            await close()

    with scratch() as (url, _):
        return uvloop.run(measure(url))

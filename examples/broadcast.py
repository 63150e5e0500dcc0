"""Send one announcement to many recipients at a fixed rate, through an API that pushes back.

    python -m examples.broadcast [--recipients 100000] [--rate 500] [--database URL]

The API is a mock on loopback. It answers 429 above its quota and now and then without cause, 503 now and
then, and 403 for recipients who have blocked the sender. Needs the `http` extra.
"""

import argparse
import asyncio
import logging
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypedDict

import aiohttp
import sqlalchemy as sa
from aiohttp import web
from sqlalchemy.orm import Session

from outbox import Message, Reject, RetryLater, migrate, publish
from outbox.resilience import Breaker, Policy, RateLimit, Retry
from relay import Relay


class Announcement(TypedDict):
    to: int
    text: str


def announce(engine: sa.Engine, recipients: int) -> None:
    """One transaction: everyone gets the announcement, or nobody does."""
    with Session(engine) as session, session.begin():
        for recipient in range(recipients):
            publish(session, "announcement.due", Announcement(to=recipient, text="We open at nine."))


def sender(engine: sa.Engine, http: aiohttp.ClientSession, rate: float) -> Relay:
    app = Relay(engine)
    chat = Policy(
        rate_limit=RateLimit(rate, shared="chat"),  # However many workers run.
        breaker=Breaker(failures=20),
        retry=Retry(attempts=8, initial=0.2),
        timeout=10,
    )

    @app.handler("announcement.due", group="chat", policy=chat, concurrency=100)
    async def send(message: Message[Announcement]) -> None:
        # Delivery is at least once, so the API gets an id by which to drop a repeat.
        headers = {"Idempotency-Key": message.id}
        async with http.post("/send", json=message.payload, headers=headers) as response:
            if response.status == 429:
                raise RetryLater(response.headers["Retry-After"])  # Spends no attempt.
            if response.status == 403:
                raise Reject("the recipient has blocked us")  # A dead letter at once.
            response.raise_for_status()  # Anything else is retried.

    return app


class ChatApi:
    """The mock."""

    def __init__(self, quota: float) -> None:
        self.quota = quota
        self.delivered: Counter[int] = Counter()
        self.blocked: Counter[int] = Counter()
        self.statuses: Counter[int] = Counter()
        self.per_second: Counter[int] = Counter()

    async def send(self, request: web.Request) -> web.Response:
        status = self._answer((await request.json())["to"])
        self.statuses[status] += 1
        return web.Response(status=status, headers={"Retry-After": "1"} if status == 429 else None)

    def _answer(self, recipient: int) -> int:
        second, number = int(time.monotonic()), self.statuses.total() + 1
        self.per_second[second] += 1
        if self.per_second[second] > self.quota or number % 97 == 0:
            return 429
        if number % 149 == 0:
            return 503
        if recipient % 200 == 7:
            self.blocked[recipient] += 1
            return 403
        self.delivered[recipient] += 1
        return 200

    def unanswered(self, recipients: int) -> int:
        return recipients - len(self.delivered) - len(self.blocked)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        application = web.Application()
        application.router.add_post("/send", self.send)
        runner = web.AppRunner(application, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()


async def broadcast(database: str, recipients: int, rate: float) -> ChatApi:
    engine, api = sa.create_engine(database), ChatApi(quota=rate * 1.1)
    migrate(engine)
    announce(engine, recipients)
    async with api.serving() as url, aiohttp.ClientSession(url) as http, sender(engine, http, rate).running():
        while api.unanswered(recipients) > 0:
            await asyncio.sleep(0.1)
    engine.dispose()
    return api


def main() -> None:
    parser = argparse.ArgumentParser(description="Broadcast at a fixed rate to a local mock.")
    parser.add_argument("--recipients", type=int, default=100_000)
    parser.add_argument("--rate", type=float, default=500, help="messages a second")
    parser.add_argument("--database", help="SQLAlchemy URL of an empty database; by default a temporary one")
    options = parser.parse_args()
    logging.basicConfig(level=logging.CRITICAL)  # Each 403 and 503 would make a line.
    print(f"Sending to {options.recipients:,} recipients at {options.rate:g} a second")
    with tempfile.TemporaryDirectory() as folder:
        database = options.database or f"sqlite:///{folder}/broadcast.db"
        api = asyncio.run(broadcast(database, options.recipients, options.rate))
    print(f"Delivered: {len(api.delivered):,} (repeats: {api.delivered.total() - len(api.delivered)})")
    print(f"Blocked, now dead letters: {len(api.blocked):,}")
    print(f"Tried again: {api.statuses[429]:,} after a 429, {api.statuses[503]:,} after a 503")
    print(f"Busiest of {len(api.per_second)} seconds: {max(api.per_second.values(), default=0):,} requests")


if __name__ == "__main__":
    main()

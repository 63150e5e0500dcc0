"""Money between three processes and three databases, through Redis, while the processes are killed."""

import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
import redis
import sqlalchemy as sa

import outbox
from outbox.tables import parked
from saga import operations
from tests.sagas.transfers import CLOSED, accounts, service, transfer
from tests.support.databases import scratch_database, with_driver
from tests.support.servers import server_url, unique_name, wait_until

ROLES = ("hub", "west", "east")
TRANSFERS, ACCOUNTS, AIMED_KILLS = 1000, 20, 2


@pytest.fixture
def broker():
    url, prefix = server_url("redis"), unique_name()
    yield f"{url}?prefix={prefix}"
    with redis.Redis.from_url(url) as client:
        for key in client.scan_iter(f"{prefix}*"):
            client.delete(key)


@pytest.mark.timeout(700)
def test_every_balance_is_exact(broker, tmp_path):
    rng = random.Random(1)
    orders = [
        {"from": rng.randrange(ACCOUNTS), "to": rng.randrange(ACCOUNTS), "amount": rng.randint(1, 999)}
        for _ in range(TRANSFERS)
    ]
    with ExitStack() as stack:
        urls = {role: stack.enter_context(scratch_database("postgres", tmp_path)) for role in ROLES}
        engines = {
            role: sa.create_engine(with_driver(url), poolclass=sa.NullPool) for role, url in urls.items()
        }
        for role, engine in engines.items():
            outbox.migrate(engine)
            service(role, urls[role], broker).run(until_idle=True)  # subscribes
            with engine.begin() as connection:
                accounts.create(connection)
                connection.execute(accounts.insert(), [{"id": n, "balance": 0} for n in range(ACCOUNTS)])
        with engines["hub"].begin() as connection:
            for order in orders:
                transfer.start(connection, order)

        processes, deaths = {}, Counter()
        hub = stack.enter_context(engines["hub"].connect().execution_options(isolation_level="AUTOCOMMIT"))
        stack.callback(lambda: [(process.kill(), process.wait()) for process in processes.values()])
        unaimed = dict(zip((300, 500, 700), ROLES, strict=True))

        def supervise():
            time.sleep(0.1)
            counts = operations.counts(hub)["transfer"]
            ended = counts["completed"] + counts["compensated"]
            for role in ROLES:
                if role in processes and processes[role].poll() is not None:
                    assert processes.pop(role).returncode == -signal.SIGKILL
                    deaths[role] += 1
                if role not in processes:
                    arguments = [role, urls[role], broker, str(max(0, AIMED_KILLS - deaths[role]))]
                    command = [sys.executable, "-m", "tests.sagas.transfers", *arguments]
                    processes[role] = subprocess.Popen(command, cwd=Path(__file__).parents[2])
            if unaimed and ended >= min(unaimed):
                processes[unaimed.pop(min(unaimed))].kill()
            return ended == TRANSFERS and counts

        counts = wait_until(supervise, timeout=600)
        expected = {role: dict.fromkeys(range(ACCOUNTS), 0) for role in ROLES}
        for order in orders:
            if order["to"] != CLOSED:
                expected["west"][order["from"]] -= order["amount"]
                expected["east"][order["to"]] += order["amount"]
        for role, engine in engines.items():
            with engine.connect() as connection:
                assert dict(connection.execute(sa.select(accounts)).all()) == expected[role]
                assert connection.scalars(sa.select(parked.c.cause).filter_by(state="dead")).all() == []
    assert counts["compensated"] == sum(order["to"] == CLOSED for order in orders) > 0
    assert all(deaths[role] >= AIMED_KILLS for role in ROLES)

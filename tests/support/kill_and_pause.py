"""Four writers and three relay processes, with faults aimed at a handler's commit.

`run(url, folder, broker=...)` passes if each committed message had exactly one effect, in order for its key.
"""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import sqlalchemy as sa
from sqlalchemy.orm import Session

from outbox import Retry, publish
from relay import Relay
from tests.support.commits import around_commits
from tests.support.databases import with_driver

LEASE = 1.5
KEYS = 12
FAULTS = ["kill_before_commit", "kill_after_commit", "pause"] * 2

metadata = sa.MetaData()
counters = sa.Table(
    "counters",
    metadata,
    sa.Column("name", sa.String(20), primary_key=True),
    sa.Column("written", sa.Integer, default=0),
)
effects = sa.Table(
    "effects",
    metadata,
    sa.Column("place", sa.Integer, primary_key=True),
    sa.Column("name", sa.String(20)),
    sa.Column("number", sa.Integer),
)


def run(url, folder, *, broker=None, group="ledger", relay_url=None, messages=300, timeout=120):
    engine = sa.create_engine(with_driver(url), connect_args={"timeout": 60} if "sqlite" in url else {})
    metadata.create_all(engine)
    with engine.begin() as connection:
        connection.execute(counters.insert(), [{"name": f"key{n}"} for n in range(KEYS)])
    command = [sys.executable, "-m", __name__, relay_url or url, str(folder), group, broker or ""]
    relays = [_start(command) for _ in range(3)]
    paused_at = {}
    try:
        with ThreadPoolExecutor(4) as pool:
            writers = [pool.submit(_write, engine, seed, messages // 4) for seed in range(4)]
            deadline = time.monotonic() + timeout
            while paused_at or not (all(writer.done() for writer in writers) and _drained(engine)):
                assert time.monotonic() < deadline, "the relays did not finish"
                time.sleep(0.1)
                for place, relay in enumerate(relays):
                    if relay.poll() is not None:
                        assert relay.returncode == -signal.SIGKILL
                        relays[place] = _start(command)
                    elif relay.status() == psutil.STATUS_STOPPED:
                        paused_at.setdefault(relay, time.monotonic())
                        if time.monotonic() - paused_at[relay] > 2 * LEASE:
                            relay.resume()
                            del paused_at[relay]
            for writer in writers:
                writer.result()
        for relay in relays:  # and lets a resumed one try its stale commit
            relay.terminate()
        for relay in relays:
            relay.wait(60)
        _check(engine, folder)
    finally:
        for relay in relays:
            if relay.poll() is None:
                relay.kill()
                relay.wait()
        engine.dispose()


def _start(command):
    return psutil.Popen(command, cwd=Path(__file__).parents[2], stdin=subprocess.DEVNULL)


def _write(engine, seed, count):
    chance = random.Random(seed)
    faults = {count * (place + 1) // 3 - 1: fault for place, fault in enumerate(FAULTS[seed::4])}
    for turn in range(count):
        name = f"key{chance.randrange(KEYS)}"
        mine = counters.c.name == name
        with Session(engine) as session:
            session.execute(counters.update().where(mine).values(written=counters.c.written + 1))
            number = session.scalar(sa.select(counters.c.written).where(mine))
            keep = turn in faults or chance.random() > 0.15
            payload = {
                "number": number if keep else -1,
                "fault": faults.get(turn),
                "fails": chance.random() < 0.1,
            }
            publish(session, "ledger.posted", payload, key=name)
            session.commit() if keep else session.rollback()
        time.sleep(0.02)


def _drained(engine):
    with engine.connect() as connection:
        written = connection.scalar(sa.select(sa.func.sum(counters.c.written)))
        return connection.scalar(sa.select(sa.func.count()).select_from(effects)) >= written


def _check(engine, folder):
    with engine.connect() as connection:
        expected = {name: list(range(1, n + 1)) for name, n in connection.execute(counters.select()) if n}
        found = defaultdict(list)
        for _, name, number in connection.execute(effects.select().order_by(effects.c.place)):
            found[name].append(number)
    assert found == expected
    assert sorted(path.suffix[1:] for path in Path(folder).glob("fault-*")) == sorted(FAULTS)


def _serve(url, folder, group, broker):
    app = Relay(url, broker=broker or None, lease=LEASE, retry=Retry(initial=0.05, maximum=0.2))
    pending = threading.local()

    def commit_with_fault(commit, *args):
        fault = pending.__dict__.pop("fault", None)
        if fault == "kill_before_commit":
            os.kill(os.getpid(), signal.SIGKILL)
        commit(*args)
        if fault == "kill_after_commit":
            os.kill(os.getpid(), signal.SIGKILL)

    around_commits(commit_with_fault)

    @app.handler("ledger.posted", group=group)
    def post(session, message):
        session.execute(effects.insert().values(name=message.key, number=message.payload["number"]))
        if message.payload["fails"] and message.attempt == 1:
            raise RuntimeError("failing on purpose")
        fault = message.payload["fault"]
        marker = Path(folder, f"fault-{message.id}.{fault}")
        if fault and not marker.exists():
            marker.touch()
            pending.fault = fault
            if fault == "pause":
                os.kill(os.getpid(), signal.SIGSTOP)

    app.run()


if __name__ == "__main__":
    _serve(*sys.argv[1:])

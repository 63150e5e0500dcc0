"""How long a relay's keys stand still after it is killed or told to stop, under steady traffic."""

import json
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from sqlalchemy.orm import Session

import outbox
from relay import Relay
from relay.operations import Operations
from tests.faults.actors import processes
from tests.faults.records import engine_for, note
from tests.faults.servers import cleaning_up, database_server
from tests.support.servers import wait_until

DEFAULT_LEASE = 10
_KEYS = [f"key{number}" for number in range(200)]  # enough to fall in nearly every partition


def main(database, seed):
    print(f"Two relays on {database}, a lease of {DEFAULT_LEASE} s, {len(_KEYS)} keys written every 0.1 s.")
    print("Seconds from the signal until the other relay has handled every key's next message:")
    found, missed = measure(database, lease=DEFAULT_LEASE, rounds=5, seed=seed), False
    for number, limit in ((signal.SIGKILL, DEFAULT_LEASE + 2), (signal.SIGTERM, 1)):
        times = found[number]
        print(
            f"  {number.name}: median {statistics.median(times):.2f}, worst {max(times):.2f}, limit {limit}"
        )
        missed |= max(times) > limit
    return int(missed)


def measure(database, *, lease, rounds, seed=1):
    chance, found = random.Random(seed), {signal.SIGKILL: [], signal.SIGTERM: []}
    with cleaning_up() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sagabox-handover-")))
        url = f"sqlite:///{folder}/shop.db"
        if database != "sqlite":
            url = stack.enter_context(database_server(database, folder)).create("shop")
        outbox.migrate(url)
        with Operations(url) as desk:
            desk.subscribe("clock", "clock.ticked")
        (folder / "handled.jsonl").touch()
        journal = _Journal(stack.enter_context((folder / "handled.jsonl").open()))
        survivor = _start(stack, url, folder, lease)
        stack.enter_context(_Traffic(url))
        wait_until(lambda: journal.all_handled(survivor.pid, since=0), 120)
        for number in [*found] * rounds:
            victim = _start(stack, url, folder, lease)
            wait_until(lambda: journal.keys_of(victim.pid) > len(_KEYS) / 3, 120)  # noqa: B023
            time.sleep(chance.uniform(0.5, 0.5 + lease / 4))  # anywhere between two renewals
            signalled = time.monotonic()
            psutil.Process(victim.pid).send_signal(number)
            flowing = wait_until(lambda: journal.all_handled(survivor.pid, since=signalled), 120)  # noqa: B023
            found[number].append(flowing - signalled)
            victim.join(60)
    return found


class _Journal:
    def __init__(self, file):
        self._file, self._rest, self._batches = file, "", []

    def _read(self):
        *lines, self._rest = (self._rest + self._file.read()).split("\n")
        self._batches = self._batches[-2000:] + [json.loads(line) for line in lines]
        return self._batches

    def keys_of(self, pid):
        return len({key for by, _, batch in self._read() if by == pid for key, _ in batch})

    def all_handled(self, pid, *, since):
        """When this relay had handled, for every key, a message that was written after `since`."""
        waiting = set(_KEYS)
        for by, at, batch in self._read():
            if by == pid and at > since:
                waiting -= {key for key, written in batch if written > since}
                if not waiting:
                    return at
        return None


class _Traffic(threading.Thread):
    def __init__(self, url):
        super().__init__(daemon=True)
        self._engine, self._stopping = engine_for(url), threading.Event()

    def __enter__(self):
        self.start()

    def __exit__(self, *_):
        self._stopping.set()
        self.join()
        self._engine.dispose()

    def run(self):
        while not self._stopping.wait(0.1):
            with Session(self._engine) as session, session.begin():
                for key in _KEYS:
                    outbox.publish(session, "clock.ticked", time.monotonic(), key=key)


def _start(stack, url, folder, lease):
    process = processes.Process(target=_serve, args=[url, folder, lease], daemon=True)
    process.start()
    stack.callback(process.join)
    stack.callback(process.kill)
    return process


def _serve(url, folder, lease):
    sys.stderr = (folder / "relays.log").open("a")
    app, pid = Relay(url, lease=lease), psutil.Process().pid

    @app.handler("clock.ticked", group="clock", batch=500)
    def tick(messages):
        note(folder, "handled", pid, time.monotonic(), [(each.key, each.payload) for each in messages])

    app.run()

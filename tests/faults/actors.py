"""The processes that faults are aimed at. One that ends is started again, as a supervisor would."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.faults import services, tripwires
from tests.faults.records import note
from tests.faults.writers import Writer

_COULD_NOT_START = 3

# Forked from a process that has done the imports, so that hundreds of restarts cost little.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    [__name__, "psycopg", "pymysql", "relay.brokers.redis", "relay.brokers.rabbitmq"]
)


@dataclass(frozen=True)
class Setup:
    """What each process is told about the run."""

    folder: Path
    seed: int
    lease: float
    singles: float
    longest_run: int
    trouble: float
    horizon: float
    only_saga: tuple[str, str] | None
    without: str | None


class Actor:
    def __init__(self, setup, role, name, database, broker=None, *, links=(), wanted=True):
        self.role, self.name, self.links, self.wanted = role, name, links, wanted
        self.quota = processes.RawArray("q", 4)
        self.process = None
        self._setup, self._urls = setup, (database, broker)
        self._lives = 0
        self._not_before = 0.0
        self._orders = None

    def supervise(self):
        if self.process and (code := self.process.exitcode) is not None:
            if code not in (0, _COULD_NOT_START, -signal.SIGKILL, -signal.SIGTERM):
                note(self._setup.folder, "alarms", "process failed", f"{self.name} exited with {code}")
            self.kill()
            self._not_before = time.monotonic() + 0.3
        if self.wanted and not self.process and time.monotonic() >= self._not_before:
            self._lives += 1
            theirs, self._orders = processes.Pipe(duplex=False)
            arguments = (
                self._setup,
                self.role,
                f"{self.name}.{self._lives}",
                *self._urls,
                self.quota,
                theirs,
            )
            process = processes.Process(target=_live, args=arguments, daemon=True)
            process.start()
            self.process = process
            theirs.close()

    def tell(self, *order):
        with suppress(OSError):
            self._orders.send(order)

    def signal(self, number):
        if self.process and self.process.exitcode is None:
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    @property
    def is_frozen(self):
        with suppress(psutil.Error):
            return bool(self.process) and psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        return False

    def kill(self):
        if self.process:
            self.signal(signal.SIGKILL)
            self.process.join()
            self.process.close()
            self._orders.close()
            self.process = None


def _live(setup, role, name, database, broker, quota, orders):
    log = (setup.folder / f"{name.partition('.')[0]}.log").open("a")
    os.dup2(log.fileno(), 2)
    handler = logging.StreamHandler(log)
    handler.addFilter(lambda record: setattr(record, "at", time.monotonic()) or True)
    logging.basicConfig(level="INFO", handlers=[handler], format=f"%(at).3f {name} %(process)d %(message)s")
    tripwires.install(setup.folder)
    if setup.without:
        tripwires.switch_off(setup.without)
    threading.Thread(target=_obey, args=[orders], daemon=True).start()
    if role == "writer":
        Writer(setup, database, name, quota, services.booking(setup.folder)).run()
    app, started = getattr(services, role)(setup, database, broker), []

    async def has_started(worker):
        started.append(True)

    app.sidecars.append(has_started)
    try:
        app.run()
    except Exception as error:
        if started:
            raise
        logging.warning("Could not start: %.200r", error)
        sys.exit(_COULD_NOT_START)


def _obey(orders):
    with suppress(EOFError):
        while True:
            tripwires.obey(*orders.recv())
    os._exit(0)  # the harness is gone

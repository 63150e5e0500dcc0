"""Private database servers on loopback, with durable settings, that can be crashed and restarted."""

import os
import shutil
import signal
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import sqlalchemy as sa

from tests.support.databases import with_driver
from tests.support.own_servers import OwnServer, program
from tests.support.servers import free_port, wait_until

_LONG_WAIT = 120


class DatabaseServer(OwnServer):
    def start(self):
        super().start()
        wait_until(self._answers, _LONG_WAIT)

    def kill(self):
        """PostgreSQL's children each lead a process group, and a crash must take them all at once."""
        if self._process is None:
            return
        self.pause()
        children = []
        with suppress(psutil.Error):
            children = psutil.Process(self._process.pid).children(recursive=True)
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        super().kill()
        wait_until(lambda: all(map(_has_ended, children)))

    def _connect(self):
        engine = sa.create_engine(with_driver(self.url), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        return engine.connect()

    def run(self, statement):
        with self._connect() as connection:
            result = connection.execute(sa.text(statement))
            return result.all() if result.returns_rows else None

    def create(self, name):
        self.run(f"CREATE DATABASE {name}")
        return sa.make_url(self.url).set(database=name).render_as_string()

    def _answers(self):
        with suppress(sa.exc.DBAPIError):
            return self.run("SELECT 1")


class Postgres(DatabaseServer):
    def kill_connections(self):
        self.run(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )

    def __exit__(self, *_):
        if self._process is not None:
            self._signal(signal.SIGQUIT)  # unlike SIGKILL, it frees the shared memory
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
        self.kill()


class MariaDB(DatabaseServer):
    def kill_connections(self):
        others = "SELECT id FROM information_schema.processlist WHERE db <> 'mysql'"
        with self._connect() as connection:
            for (number,) in connection.exec_driver_sql(others).all():
                with suppress(sa.exc.DBAPIError):  # it has ended by itself
                    connection.exec_driver_sql(f"KILL {number}")


def _has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True


@contextmanager
def cleaning_up():
    """A stack that unwinds on SIGTERM too, which would otherwise leave the servers running."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield stack


@contextmanager
def database_server(kind, folder):
    """Start "postgres" or "mysql", logging to `folder`. The data is elsewhere, and goes with the server."""
    with tempfile.TemporaryDirectory(prefix="sagabox-data-") as home:
        make = _postgres if kind == "postgres" else _mariadb
        with make(Path(home), free_port(), folder) as server:
            yield server


def _postgres(home, port, folder):
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
    programs = debian[-1] if debian else Path(program("initdb")).resolve().parent
    as_user = []
    if os.geteuid() == 0:  # which PostgreSQL refuses
        shutil.chown(home, "nobody")
        as_user = [program("setpriv"), "--reuid=nobody", "--regid=65534", "--clear-groups"]
    create = [programs / "initdb", "-D", home, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync"]
    subprocess.run([*as_user, *create, "--no-locale"], check=True, capture_output=True, cwd=home)
    settings = [
        "listen_addresses=127.0.0.1",
        "unix_socket_directories=",
        "max_connections=400",
        "dynamic_shared_memory_type=mmap",
        "checkpoint_timeout=30s",  # keeps recovery short
    ]
    command = [*as_user, programs / "postgres", "-D", home, "-p", port, *(f"--{each}" for each in settings)]
    return Postgres(command, port, f"postgresql://postgres@127.0.0.1:{port}/postgres", folder)


def _mariadb(home, port, folder):
    common = ["--no-defaults", f"--datadir={home}", *(["--user=root"] if os.geteuid() == 0 else [])]
    create = [program("mariadb-install-db"), *common, "--auth-root-authentication-method=normal"]
    subprocess.run([*create, "--skip-test-db"], check=True, capture_output=True)
    address = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={home}/socket"]
    command = [program("mariadbd"), *common, *address, "--max-connections=400"]
    return MariaDB(command, port, f"mysql://root@127.0.0.1:{port}/mysql", folder)

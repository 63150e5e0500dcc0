"""One run: private servers, a workload under faults, a calm in which it must all finish, and a verdict."""

import math
import pickle
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path

import sqlalchemy as sa

import outbox
from relay.operations import Operations
from tests.faults import checker, evidence, services
from tests.faults.actors import Actor, Setup
from tests.faults.nemesis import Nemesis
from tests.faults.operators import Operator
from tests.faults.proxy import Proxy
from tests.faults.records import accounts, engine_for, metadata, note, notes
from tests.faults.servers import cleaning_up, database_server
from tests.faults.writers import ACCOUNTS
from tests.support.own_servers import own_server

_WRITERS = 3
_MOST_READY, _MOST_LIVE_SAGAS = 20_000, 200
_PATIENCE = 60
"""Seconds without faults and without progress, after which what is missing counts as lost."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    database: str
    broker: str
    messages: int
    sagas: int
    faults: int
    seconds: float
    """How long the workload and the faults are spread over. A busy machine takes longer."""
    cut_short: float = math.inf
    """Seconds after which to stop writing, and judge what has been written."""
    seed: int = 1
    lease: float = 1.5
    singles: float = 0.25
    """The share of writes that go to the handlers of one message at a time."""
    longest_run: int = 80
    """The most messages in one write for the batch handler."""
    trouble: float = 0.03
    """The share of writes with a message that fails or is repeated."""
    horizon: float = 120
    """For how long ids, ended sagas and barriers are kept. It must outlast any outage and backlog."""
    only_faults: list[tuple[str, str, str]] | None = None
    """Action, process and point of the only faults to deal."""
    only_saga: tuple[str, str] | None = None
    without: str | None = None
    """A safeguard to switch off."""


@dataclass
class Outcome:
    plan: Plan
    seconds: float
    history: checker.History
    faults: list
    operator: Counter
    violations: list[checker.Violation]
    folder: Path

    @property
    def messages(self):
        return sum(write[4] for write in self.history.writes)


def run(plan, folder=None, *, keep=False):
    """The logs, the journals and the history stay in a new folder if a promise was broken."""
    started, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="sagabox-faults-", dir=folder))
    with cleaning_up() as stack:
        history = _Run(plan, folder, stack).perform()
    violations, operator = checker.check(history), Counter(action for action, _ in notes(folder, "operator"))
    faults = notes(folder, "faults")
    if violations:
        (folder / "history.pickle").write_bytes(pickle.dumps(history))
        (folder / "violations.txt").write_text("".join(f"{kind}: {detail}\n" for kind, detail in violations))
    elif not keep:
        shutil.rmtree(folder)
    return Outcome(plan, time.monotonic() - started, history, faults, operator, violations, folder)


class _Run:
    def __init__(self, plan, folder, stack):
        self.plan, self.folder, self.stack = plan, folder, stack
        self.setup = Setup(folder, *(getattr(plan, field.name) for field in fields(Setup)[1:]))
        self.database = self.broker = None
        if plan.database != "sqlite":
            self.database = stack.enter_context(database_server(plan.database, folder))
        if plan.broker != "database":
            self.broker = stack.enter_context(own_server(plan.broker, folder))
        # Two services can have a database each only if a broker joins them.
        self.urls = [self._create(name) for name in ["shop", "courier"][: 2 if self.broker else 1]]
        self.engines = [engine_for(url) for url in self.urls]
        self._prepare()
        self.writers = [self._actor("writer", f"w{number}") for number in range(_WRITERS)]
        self.relays = [self._actor(role, f"{role}{n}") for role in ("shop", "courier") for n in range(2)]
        self.relays.append(self._actor("shop", "spare", wanted=False))
        self.actors = self.relays + self.writers
        self.nemesis = Nemesis(self.setup, self.actors, self.database, self.broker, plan.only_faults)
        if plan.only_faults:  # an aimed freeze lasts until the takeover, however busy the machine is
            self.nemesis.may_thaw = lambda: evidence.all_leases_live(self.engines)
        stack.callback(self.nemesis.close)
        self.operator = stack.enter_context(Operator(self.setup, self.urls))

    def _create(self, name):
        return self.database.create(name) if self.database else f"sqlite:///{self.folder / name}.db"

    def _prepare(self):
        for url, engine in zip(self.urls, self.engines, strict=True):
            self.stack.callback(engine.dispose)
            outbox.migrate(url)
            metadata.create_all(engine)
        with self.engines[0].begin() as connection:
            connection.execute(accounts.insert(), [{"name": n} for names in ACCOUNTS.values() for n in names])
        for service, url in ((services.shop, self.urls[0]), (services.courier, self.urls[-1])):
            app = service(self.setup, url, self.broker and self.broker.url)
            Operations(app).subscribe()
            app.database.close()
        if self.broker:
            evidence.tap(self.broker.url)

    def _actor(self, role, name, **options):
        urls, links = [self.urls[-1 if role == "courier" else 0], self.broker and self.broker.url], []
        for place, server in enumerate([self.database, role != "writer" and self.broker]):
            if server and not name.endswith("0"):  # a proxy is dear, so one of each role goes without
                links.append(self.stack.enter_context(Proxy(server.port)))
                urls[place] = urls[place].replace(f":{server.port}", f":{links[-1].port}")
        actor = Actor(self.setup, role, name, *urls, links=links, **options)
        self.stack.callback(actor.kill)
        return actor

    def perform(self):
        self._storm()
        self.operator.cancels = False
        for writer in self.writers:
            writer.wanted = False
            writer.kill()
        self._calm()
        self._stop_relays()
        return evidence.gather(self.folder, self.engines, self.broker and self.broker.url)

    def _tick(self):
        time.sleep(0.05)
        self.nemesis.tend()
        for actor in self.actors:
            actor.supervise()

    def _storm(self):
        plan, started = self.plan, time.monotonic()
        shares = [-(-total // _WRITERS) for total in (plan.messages, plan.sagas)]
        pause = 0.85 * plan.seconds / max(plan.faults, 1)  # some faults that are armed never spring
        next_fault = next_look = struck = 0
        while struck < plan.faults or any(w.quota[2 + n] < shares[n] for w in self.writers for n in (0, 1)):
            self._tick()
            elapsed = time.monotonic() - started
            if elapsed > plan.cut_short:
                break
            if elapsed > 4 * plan.seconds + 5 * _PATIENCE:
                return self._alarm("The workload and the faults did not finish in time.")
            if elapsed >= next_look:
                next_look, struck = elapsed + 0.25, len(notes(self.folder, "faults"))
                # Past its share the workload trickles on, so that the last faults have something to hit.
                due = min(elapsed / plan.seconds, 0.9 + 0.1 * elapsed / plan.seconds)
                self._allow([share * due for share in shares])
            # Faults keep pace with the work, or on a busy machine they would leave it no time.
            written = min(sum(w.quota[2 + n] + 1 for w in self.writers) / (shares[n] + 1) for n in (0, 1))
            if elapsed >= next_fault and struck <= plan.faults * (written / _WRITERS + 0.1):
                next_fault = elapsed + pause
                self.nemesis.strike()
        return None

    def _allow(self, amounts):
        with suppress(sa.exc.DBAPIError):
            ready, live_sagas = evidence.backlog(self.engines)
            written = [sum(writer.quota[n] for writer in self.writers) for n in (2, 3)]
            note(self.folder, "timeline", time.monotonic(), "written", written, "waiting", ready, live_sagas)
            for writer in self.writers:
                for n, room in enumerate([_MOST_READY - ready, _MOST_LIVE_SAGAS - live_sagas]):
                    writer.quota[n] = int(min(amounts[n], writer.quota[2 + n] + room // _WRITERS))

    def _calm(self):
        """No relay is restarted to help, so one that a fault has wedged shows as loss."""
        last, changed_at, deadline = None, time.monotonic(), time.monotonic() + 7 * _PATIENCE
        while time.monotonic() < min(changed_at + _PATIENCE, deadline):
            for _ in range(5):
                self._tick()
            with suppress(sa.exc.DBAPIError):
                done, state = evidence.progress(self.engines)
                note(self.folder, "timeline", time.monotonic(), "calm", done, state)
                if state != last or not self.nemesis.is_calm:
                    last, changed_at = state, time.monotonic()
                elif done and time.monotonic() - changed_at > 2 * self.plan.lease and self._all_ended():
                    return

    def _all_ended(self):
        """What is in a broker is in no table, so ask the checker whether anything is still missing."""
        if not self.broker:
            return True
        found = checker.check(evidence.gather(self.folder, self.engines, None))
        return not any(violation.kind in ("lost", "half done") for violation in found)

    def _stop_relays(self):
        for relay in self.relays:
            relay.wanted = False
            relay.signal(signal.SIGTERM)
        deadline = time.monotonic() + _PATIENCE
        while running := [relay.name for relay in self.relays if relay.process]:
            if time.monotonic() > deadline:
                return self._alarm(f"{running} did not stop after SIGTERM.")
            self._tick()
        return None

    def _alarm(self, detail):
        note(self.folder, "alarms", "stalled", detail)

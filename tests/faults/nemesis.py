"""The faults. They are dealt from a shuffled deck, so that even a short run meets every kind."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import sqlalchemy as sa

from tests.faults.records import note
from tests.faults.tripwires import AFTER, BEFORE, CRASH_AT, FREEZE, FREEZE_AT

_SHOP_COMMITS = ["handler", "batch handler", "step", "undo", "settle", "park", "unpark", "retention"]


class Nemesis:
    """A fault is noted when it happens, so one that was armed and never sprang is not counted."""

    def __init__(self, setup, actors, database, broker, only=None):
        self._setup, self._actors, self._database, self._broker = setup, actors, database, broker
        self._chance = random.Random(setup.seed)
        self._cures = []
        self._thaws = {}
        self._restarts = {}
        self._threads = ThreadPoolExecutor(2)
        self._faults = self._all_faults() if only is None else [partial(self._arm_one, *aim) for aim in only]
        self.may_thaw = lambda: True
        self._deck, self._aims = [], {}

    def _all_faults(self):
        signals = (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP)
        faults = [partial(self._signal, who, number) for who in ("relay", "writer") for number in signals]
        faults += [
            partial(self._aim, action) for action in (BEFORE, AFTER) * 3 + (FREEZE, FREEZE_AT, CRASH_AT)
        ]
        faults += [partial(self._skew, "relay"), partial(self._skew, "writer"), self._join_or_leave]
        if self._database:
            faults += [partial(self._restart, "database crash", self._database), self._kill_connections]
            faults += [partial(self._lose_answer, who) for who in ("relay", "relay", "writer")]
            faults += [partial(self._break_link, how) for how in ("cut", "slow", "stalled", "half-open")]
        if self._broker:
            faults += [partial(self._restart, "broker crash", self._broker)]
            faults += [partial(self._break_link, None)]
        return faults

    def strike(self):
        if self._faults:
            self._deck = self._deck or self._chance.sample(self._faults, len(self._faults))
            fault = self._deck.pop()
            if fault() is False:  # not possible just now
                self._deck.insert(0, fault)

    def tend(self):
        """End the faults whose time is up."""
        now = time.monotonic()
        for cure in [cure for cure in self._cures if cure[0] <= now]:
            self._cures.remove(cure)
            cure[1]()
        for actor in self._actors:
            if not actor.is_frozen:
                self._thaws.pop(actor, None)
            elif actor not in self._thaws:
                self._thaws[actor] = now + self._setup.lease * self._chance.uniform(1.2, 2.5)
            elif now >= self._thaws[actor] and (self.may_thaw() or now > self._thaws[actor] + 60):
                actor.signal(signal.SIGCONT)
        for server, restart in list(self._restarts.items()):
            if restart.done():
                self._restarts.pop(server).result()

    @property
    def is_calm(self):
        return not (self._cures or self._thaws or self._restarts)

    def close(self):
        self._threads.shutdown()

    def _note(self, kind, detail=""):
        note(self._setup.folder, "faults", kind, detail, time.monotonic())

    def _for_a_while(self, cure):
        self._cures.append((time.monotonic() + self._setup.lease * self._chance.uniform(0.3, 2.5), cure))

    def _living(self, who):
        roles = ("shop", "courier") if who == "relay" else (who,)
        living = [a for a in self._actors if a.role in roles and a.wanted and a.process and not a.is_frozen]
        return self._chance.sample(living, len(living))

    def _linked(self, who):
        return [actor for actor in self._living(who) if actor.links]

    def _signal(self, who, number):
        for actor in self._living(who):
            actor.signal(number)
            return self._note(f"{number.name} of a {who}", actor.name)
        return False

    def _aim(self, action):
        if action in (CRASH_AT, FREEZE_AT):
            points = ["call", "renewal", "handler", *(["publish"] * 2 if self._broker else [])]
            aims = [("shop", point) for point in points]
        else:
            aims = [("shop", point) for point in [*_SHOP_COMMITS, "ingest" if self._broker else "fan-out"]]
            aims += [("writer", "write"), ("courier", "command"), ("relay", "choreography")]
        self._aims[action] = self._aims.get(action) or self._chance.sample(aims, len(aims))
        return self._arm(action, *self._aims[action].pop())

    def _arm(self, action, who, point):
        for actor in self._living(who):
            return actor.tell(action, point)
        return False

    def _arm_one(self, action, name, point):
        for actor in self._actors:
            if actor.name == name and actor.process and not actor.is_frozen:
                actor.tell(action, point)

    def _skew(self, who):
        for actor in self._living(who):
            actor.tell("skew", self._chance.choice([-600, 600]))
            return self._note("clock off by ten minutes", actor.name)
        return False

    def _join_or_leave(self):
        spare = next(actor for actor in self._actors if actor.name == "spare")
        spare.wanted = not spare.wanted
        spare.signal(signal.SIGTERM)
        self._note("relay joins" if spare.wanted else "relay leaves")

    def _restart(self, kind, server):
        def crash():
            server.kill()
            server.start()

        if server in self._restarts:
            return False
        self._restarts[server] = self._threads.submit(crash)
        return self._note(kind)

    def _kill_connections(self):
        if self._database not in self._restarts:
            with suppress(sa.exc.DBAPIError):
                self._database.kill_connections()
                return self._note("connections killed")
        return False

    def _lose_answer(self, who):
        for actor in self._linked(who):
            actor.links[0].on_lost_answer = partial(self._note, "commit's answer lost", actor.name)
            return None
        return False

    def _break_link(self, how):
        """To the database; or, with no `how`, in any way to the broker."""
        for actor in self._linked("relay"):
            link, server = (actor.links[0], "database") if how else (actor.links[-1], "broker")
            half_open = partial(link.half_open, server_knows=self._chance.random() < 0.5)
            ways = {"cut": link.cut, "slow": link.slow, "stalled": link.stall, "half-open": half_open}
            how = how or self._chance.choice(list(ways))
            ways[how]()
            self._for_a_while(link.heal)
            return self._note(f"{how} link", f"{actor.name} to the {server}")
        return False

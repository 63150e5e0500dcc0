"""Business transactions. Each commits its own record of what it published, or rolls back with it."""

import itertools
import random
import time

import sqlalchemy as sa
from sqlalchemy.orm import Session

from outbox import publish
from tests.faults.records import accounts, engine_for, orders, writes
from tests.faults.services import transfer
from tests.faults.tripwires import reach

ACCOUNTS = {
    "bulk.posted": [f"b{number}" for number in range(150)],
    "ledger.single": [f"s{number}" for number in range(50)],
}
_KINDS = ["local"] * 8 + ["remote", "choreographed"]
_FATES = {
    "local": {"plain": 70, "refused": 15, "flaky": 5, "slow": 5, "waits": 5},
    "remote": {"plain": 65, "refused": 10, "declined": 10, "flaky": 10, "slow": 3, "silent": 2},
    "choreographed": {"plain": 60, "refused": 20, "declined": 10, "flaky": 10},
}


class Writer:
    """`quota` is shared with the harness: messages and sagas allowed so far, and then those written."""

    def __init__(self, setup, database, name, quota, booking):
        self._setup, self._quota = setup, quota
        self._engine = engine_for(database)
        self._chance = random.Random(f"{setup.seed} {name}")
        self._tokens = (f"{name}-{number}" for number in itertools.count())
        self._sagas = {"local": transfer, "remote": booking}

    def run(self):
        quota = self._quota
        while True:
            # Sagas first: their transactions are small, and would otherwise fall behind.
            work = [self._post] * (quota[2] < quota[0]) + [self._start] * (quota[3] < quota[1]) * 10
            if not work:
                time.sleep(0.02)
                continue
            try:
                self._transact(self._chance.choice(work))
            except (sa.exc.DBAPIError, sa.exc.PendingRollbackError):
                time.sleep(0.1)  # whether it committed is for its own rows to say

    def _transact(self, work):
        chance, kept = self._chance, 0
        with self._engine.connect() if chance.random() < 0.25 else Session(self._engine) as session:
            # In one order, so that writers wait for each other's accounts and do not deadlock.
            for account in sorted(self._account() for _ in range(chance.randint(1, 4))):
                savepoint = session.begin_nested() if chance.random() < 0.2 else None
                count = work(session, *account)
                if savepoint and chance.random() < 0.5:
                    savepoint.rollback()
                    continue
                if savepoint:
                    savepoint.commit()
                kept += count
            if chance.random() < 0.02:
                time.sleep(chance.uniform(0, 0.4))  # so that lower numbers commit after higher ones
            if chance.random() < 0.1:
                return session.rollback()
            reach("write")
            session.commit()
        self._quota[2 if work == self._post else 3] += kept
        return None

    def _account(self):
        topic = "ledger.single" if self._chance.random() < self._setup.singles else "bulk.posted"
        return topic, self._chance.choice(ACCOUNTS[topic])

    def _post(self, session, topic, account):
        chance, token = self._chance, next(self._tokens)
        if chance.random() < 0.02:
            return self._post_later(session, token)
        size = chance.randint(1, self._setup.longest_run if topic == "bulk.posted" else 4)
        mine = accounts.c.name == account
        session.execute(accounts.update().where(mine).values(written=accounts.c.written + size))
        first = session.scalar(sa.select(accounts.c.written).where(mine)) - size + 1
        odd, fate = first + chance.randrange(size), None
        if chance.random() < self._setup.trouble:
            fate = chance.choice(["flaky", "flaky", "poison", "junk", "repeated"])
        row = {"token": token, "topic": topic, "account": account, "first": first, "size": size}
        session.execute(writes.insert().inline(), row | {"junk": odd if fate == "junk" else None})
        for number in range(first, first + size):
            payload = {"entry": [account, number, token]}
            if number != odd or fate is None:
                publish(session, topic, payload, key=account)
                continue
            for _ in range(2 if fate == "repeated" else 1):
                publish(session, topic, payload | {"fate": fate}, key=account, id=token)
        return size

    def _post_later(self, session, token):
        row = {"token": token, "topic": "ledger.later", "account": "", "first": 1, "size": 1}
        session.execute(writes.insert().inline(), row)
        delay = self._chance.uniform(0.1, 2)
        publish(
            session, "ledger.later", {"entry": ["", 1, token], "due": time.monotonic() + delay}, delay=delay
        )
        return 1

    def _start(self, session, *_):
        chance, id = self._chance, next(self._tokens)
        kind = chance.choice(_KINDS)
        [fate] = chance.choices(list(_FATES[kind]), list(_FATES[kind].values()))
        kind, fate = self._setup.only_saga or (kind, fate)
        if self._engine.name == "sqlite" and kind == "remote" and fate in ("slow", "silent"):
            fate = "plain"  # a participant that sleeps would hold the file's only write lock
        session.execute(orders.insert().inline(), {"id": id, "kind": kind, "fate": fate})
        if kind == "choreographed":
            publish(session, "order.placed", {"fate": fate}, key=id)
            return 1
        for _ in range(2 if chance.random() < 0.05 else 1):
            self._sagas[kind].start(session, {"fate": fate}, id=id)
        if fate == "waits":
            transfer.signal(session, id, "approved")
        return 1

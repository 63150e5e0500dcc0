"""People at work during the faults: they mend and redrive dead letters, discard junk, and cancel sagas."""

import random
import threading
from contextlib import suppress

import sqlalchemy as sa

from outbox import SagaboxError
from relay.operations import Operations
from saga import operations as saga_operations
from tests.faults.records import note, orders


class Operator(threading.Thread):
    def __init__(self, setup, urls):
        super().__init__(daemon=True)
        self.cancels = setup.only_saga is None
        self._folder, self._chance = setup.folder, random.Random(setup.seed)
        self._desks = [Operations(url) for url in urls]
        self._stopping = threading.Event()
        (self._folder / "mended").mkdir()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self.join(30)
        for desk in self._desks:
            desk.close()

    def run(self):
        while not self._stopping.wait(0.3):
            with suppress(SagaboxError, sa.exc.DBAPIError):  # the database is down, or the saga has ended
                for desk in self._desks:
                    for letter in desk.dead_letters(limit=200).letters:
                        self._resolve(desk, letter)
                if self.cancels:
                    self._cancel(self._desks[0])

    def _resolve(self, desk, letter):
        on_purpose = letter.cause.split()[-1] if letter.reason == "rejected" else None
        if on_purpose == "junk":
            if desk.discard(ref=letter.ref):
                note(self._folder, "operator", "discarded", letter.id)
            return
        if on_purpose == "poison":
            (self._folder / "mended" / letter.id).touch()
        elif letter.reason != "crashed":  # which a message that is running at three crashes in a row is
            note(self._folder, "alarms", "blamed", f"{letter.id} in {letter.lane}: {letter.cause}")
        if desk.redrive(ref=letter.ref):
            note(self._folder, "operator", f"redriven ({letter.reason})", letter.id)

    def _cancel(self, desk):
        recent = sa.select(orders.c.kind, orders.c.id).where(orders.c.kind != "choreographed")
        with desk.database.transaction() as connection:
            if found := connection.execute(recent.order_by(orders.c.place.desc()).limit(8)).all():
                kind, id = self._chance.choice(found)
                saga_operations.cancel(connection, kind, id, by="the harness")
                note(self._folder, "operator", "cancelled", id)  # before the commit, which may be in doubt

"""Driving a relay from a test, and looking at what it did."""

import threading
from contextlib import contextmanager

import sqlalchemy as sa
from sqlalchemy.orm import Session

from outbox import Broker, publish, tables
from outbox.store import history
from outbox.store.rows import message_of


class Recorder(Broker):
    """Stores what it is given, unless `refuse(message)` returns an exception."""

    kind = "recorder"

    def __init__(self, refuse=lambda message: None):
        self.stored = []
        self.batches = []
        self.refuse = refuse

    async def publish(self, messages):
        self.batches.append(list(messages))
        failures = {message.id: error for message in messages if (error := self.refuse(message))}
        self.stored += [message for message in messages if message.id not in failures]
        return failures

    def payloads(self, key=None):
        return [message.payload for message in self.stored if key in (None, message.key)]


@contextmanager
def in_background(app):
    failures = []

    def run():
        try:
            app.run()
        except BaseException as error:
            failures.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield app
    finally:
        while thread.is_alive() and not app.is_running:
            thread.join(0.01)
        app.stop()
        thread.join(60)
        assert not thread.is_alive()
        assert failures == []


def send(engine, *payloads, topic="order.placed", **options):
    with Session(engine) as session, session.begin():
        return [publish(session, topic, payload, **options) for payload in payloads]


def send_keyed(engine, pairs, topic="order.placed"):
    with Session(engine) as session, session.begin():
        for key, payload in pairs:
            publish(session, topic, payload, key=key)


def rows(engine, table, *order):
    with engine.connect() as connection:
        return connection.execute(sa.select(table).order_by(*order)).all()


def ready(engine):
    return [message_of(row) for row in rows(engine, tables.messages, tables.messages.c.seq)]


def parked(engine, state=None):
    return [row for row in rows(engine, tables.parked, tables.parked.c.ref) if state in (None, row.state)]


def recorded(engine, outcome):
    batches = rows(engine, tables.history, tables.history.c.ref)
    return [message for row in batches if row.outcome == outcome for message in history.unpack(row.messages)]


def make_due(engine):
    with engine.begin() as connection:
        connection.execute(tables.parked.update().where(tables.parked.c.due_at.is_not(None)).values(due_at=0))

from contextlib import ExitStack, contextmanager

import pytest
import sqlalchemy as sa

from outbox import Retry
from outbox.tables import parked
from relay import Relay
from tests.support.relays import in_background
from tests.support.servers import wait_until

QUICK = Retry(attempts=3, initial=0.001, maximum=0.001)

metadata = sa.MetaData()
effects = sa.Table(
    "effects",
    metadata,
    sa.Column("n", sa.Integer, primary_key=True),
    sa.Column("id", sa.String(255)),
    sa.Column("what", sa.String(255)),
)

two_databases = pytest.mark.parametrize("kind", ["sqlite", "postgres"])
one_database = pytest.mark.parametrize("kind", ["postgres"])
servers = pytest.mark.parametrize("kind", ["postgres", "mysql"])


def write(session, id, what):
    return session.execute(effects.insert().values(id=id, what=what))


def writes(name, result=None):
    """A local step's function that leaves a row."""

    def step(ctx):
        write(ctx.session, ctx.id, name)
        return result

    step.__name__ = name
    return step


def raises(error, name="fail"):
    def step(ctx):
        raise error

    step.__name__ = name
    return step


class World:
    """One service's database."""

    def __init__(self, url, engine):
        self.url, self.engine = url, engine
        metadata.create_all(engine)

    def relay(self, *sagas, **options):
        return Relay(self.url, sagas=sagas, **{"retry": QUICK, "poll": 0.02} | options)

    def do(self, operation, *args, **kwargs):
        with self.engine.begin() as connection:
            return operation(connection, *args, **kwargs)

    def start(self, saga, data=None, id="1"):
        self.do(saga.start, {} if data is None else data, id=id)

    def effects(self, id="1"):
        query = sa.select(effects.c.what).filter_by(id=id).order_by(effects.c.n)
        return self.do(lambda connection: connection.scalars(query).all())

    def dead(self):
        query = sa.select(parked.c.cause).filter_by(state="dead")
        return self.do(lambda connection: connection.scalars(query).all())

    def fire_timers(self):
        """Make every delayed message due, as if its time had come."""
        self.do(
            lambda connection: connection.execute(parked.update().filter_by(state="delayed").values(due_at=0))
        )

    def until(self, saga, wanted, id="1"):
        """The instance, once it has this status or this event in its history."""

        def reached():
            found = saga.get(self.engine, id)
            past = found and wanted not in ("stuck", "compensating") and wanted in story(found, steps=False)
            return found if found and (found.status == wanted or past) else None

        try:
            return wait_until(reached)
        except AssertionError:
            found = saga.get(self.engine, id)
            raise AssertionError(f"never {wanted}: {found} {found and found.history} {self.dead()}") from None

    def finish(self, saga, data=None, app=None, id="1"):
        self.start(saga, data, id)
        with running(app or self.relay(saga)):
            return saga.wait(self.engine, id)


def story(instance, steps=True):
    return [f"{e.event} {e.step}" if steps and e.step else e.event for e in instance.history]


@contextmanager
def running(*apps):
    with ExitStack() as stack:
        for app in apps:
            stack.enter_context(in_background(app))
        yield


@pytest.fixture
def world(url, engine):
    return World(url, engine)

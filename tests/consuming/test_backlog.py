"""With a backlog, handlers follow each other on one thread and one connection. None may notice."""

import threading

import pytest
import sqlalchemy as sa

from outbox import Retry, UsageError, publish
from relay import Relay
from tests.support.databases import with_driver
from tests.support.relays import in_background, parked, recorded, send
from tests.support.servers import wait_until
from tests.writing.models import Order

ONCE = Retry(attempts=1)
BACKLOG = range(60)


@pytest.fixture(params=["url", "engine"])
def app(request, url):
    given = sa.create_engine(with_driver(url))
    yield Relay(url if request.param == "url" else given, retry=ONCE, concurrency=2, fire_and_forget=["echo"])
    given.dispose()


def test_a_failure_rolls_back_only_its_own_rows_and_messages(app, engine, effects):
    @app.handler("order.placed", group="billing")
    def bill(session, message):
        assert not session.info.get("used") and not session.identity_map
        session.info["used"] = True
        session.add(Order(status=str(message.payload)))
        publish(session, "echo", message.payload)
        session.commit()
        assert message.payload % 7

    send(engine, *BACKLOG)
    app.run(until_idle=True)
    good = [number for number in BACKLOG if number % 7]
    assert sorted(effects()) == good
    assert sorted(m.payload for m in recorded(engine, "sent") if m.topic == "echo") == good
    assert len(parked(engine, "dead")) == len(BACKLOG) - len(good)


def test_a_hung_handler_holds_up_no_other_and_cannot_commit_after_its_timeout(app, engine, effects):
    release, ended, others_done = threading.Event(), threading.Event(), []

    @app.handler("order.placed", group="billing", timeout=3)
    def bill(session, message):
        if message.payload == 3:
            wait_until(lambda: len(effects()) == len(BACKLOG) - 1)
            others_done.append(not parked(engine))
            release.wait(30)
            ended.set()
        session.add(Order(status=str(message.payload)))

    send(engine, *BACKLOG)
    with in_background(app):
        [dead] = wait_until(lambda: parked(engine, "dead"))
        release.set()
        ended.wait(30)
        wait_until(lambda: not app.worker.lanes["billing"]._threads.busy)
    assert "Timed out after 3 s" in dead.cause and others_done == [True]
    assert sorted(effects()) == [number for number in BACKLOG if number != 3]


def test_a_session_that_outlives_its_handler_cannot_write_in_another_transaction(app, engine, effects):
    kept, refusals = threading.local(), []

    @app.handler("order.placed", group="billing")
    def bill(session, message):
        for _ in range(2 * hasattr(kept, "session")):
            with pytest.raises(UsageError, match="ended with its handler"):
                kept.session.execute(sa.insert(Order).values(status="-1"))
            kept.session.rollback()
            refusals.append(None)
        kept.session = session
        session.add(Order(status=str(message.payload)))

    send(engine, *BACKLOG)
    app.run(until_idle=True)
    assert refusals and sorted(effects()) == list(BACKLOG)


def test_nothing_more_starts_after_a_stop(app, engine):
    handled = []

    @app.handler("order.placed", group="billing", concurrency=1)
    def bill(message):
        handled.append(message.payload)
        if message.payload == 3:
            app.stop()
            wait_until(lambda: not app.worker.lanes["billing"].serving)

    send(engine, *BACKLOG)
    app.run()
    assert handled == [0, 1, 2, 3]


def test_the_options_that_a_handler_gives_its_connection_end_with_it(app, engine):
    inherited = []

    @app.handler("order.placed", group="billing")
    def bill(session, message):
        connection = session.connection()
        inherited.append(connection.get_execution_options().get("tenant"))
        connection.execution_options(tenant=message.payload)

    send(engine, *BACKLOG)
    app.run(until_idle=True)
    assert set(inherited) == {None}


@pytest.mark.parametrize("kind", ["postgres"])
def test_an_isolation_level_ends_with_its_handler(url, engine):
    app, levels = Relay(url, concurrency=1), {}

    @app.handler("order.placed", group="billing")
    def bill(session, message):
        if message.payload == 3:
            session.execute(sa.text("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"))
        levels[message.payload] = session.scalar(sa.text("SHOW transaction_isolation"))

    send(engine, *BACKLOG)
    app.run(until_idle=True)
    assert [number for number in BACKLOG if levels[number] != "read committed"] == [3]


@pytest.mark.parametrize("kind", ["postgres"])
def test_the_applications_pool_can_reset_a_connection_after_every_handler(engine):
    app, inherited = Relay(engine), []
    sa.event.listen(engine, "checkin", lambda _, entry: entry.info.pop("tenant", None))

    @app.handler("order.placed", group="billing")
    def bill(session, message):
        inherited.append(session.connection().info.setdefault("tenant", message.payload) != message.payload)

    send(engine, *BACKLOG)
    app.run(until_idle=True)
    assert len(inherited) == len(BACKLOG) and not any(inherited)

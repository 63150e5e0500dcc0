import asyncio
import socket
import time
from dataclasses import dataclass
from decimal import Decimal

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from outbox import ConfigurationError, Reject, Retry, RetryLater, UsageError, publish
from outbox.resilience import Breaker, Policy, RateLimit
from relay import Operations, Relay
from relay.testing import Harness
from saga import Command, Saga, Sleep, Step
from tests.kit.shop import PRODUCTION, metadata, note, noted, noting


def send(harness, topic, payload=None, **options):
    with harness.session() as session:
        publish(session, topic, payload, **options)


def noting_app(**options):
    app = Relay(PRODUCTION, **options)

    @app.handler("note.#", group="notes")
    def write(session, message):
        note(session, message.payload)

    return app


def test_nothing_runs_before_drain_and_drain_follows_a_chain():
    app = noting_app()

    @app.handler("count.down", group="counter")
    def count(session, message):
        if message.payload:
            publish(session, "count.down", message.payload - 1)
        else:
            publish(session, "note.end", "0")

    with Harness(app, metadata=metadata) as harness:
        harness.drain()
        send(harness, "count.down", 3)
        time.sleep(0.05)  # time for a worker that is wrongly awake
        assert [each.state for each in harness.pending()] == ["ready"]
        assert len(harness.published()) == 1
        harness.drain()
        assert [message.payload for message in harness.published("count.*")] == [3, 2, 1, 0]
        assert noted(harness) == ["0"]
        assert harness.pending() == []


def test_it_never_connects_to_the_declared_database_or_brokers():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        address = f"127.0.0.1:{server.getsockname()[1]}"
        app = Relay(
            f"postgresql://u:p@{address}/shop",
            broker=f"amqp://u:p@{address}/",
            routes={"audit.*": f"redis://{address}"},
            schema="messaging",
        )
        app.handler("order.paid", group="billing")(lambda session, message: note(session, "paid"))
        declared = app.database, app.routing, app.settings, app.middleware

        with Harness(app, metadata=metadata) as harness:
            send(harness, "order.paid")
            send(harness, "audit.seen")
            harness.drain()
            assert noted(harness) == ["paid"]
            assert harness.dead() == []
            for driver in ("postgresql+psycopg", "postgresql+psycopg2"):
                with pytest.raises(UsageError, match="real database"):
                    sa.create_engine(f"{driver}://u:p@{address}/shop?connect_timeout=2").connect()
            with pytest.raises(UsageError, match="drain"):
                app.run(until_idle=True)

        with pytest.raises(UsageError, match="closed"):
            harness.published()
        with pytest.raises(BlockingIOError):
            server.accept()
    assert (app.database, app.routing, app.settings, app.middleware) == declared
    assert not app.is_running


def test_the_declared_engine_is_fenced_off_until_the_harness_closes(tmp_path):
    real = sa.create_engine(f"sqlite:///{tmp_path}/real.db")
    metadata.create_all(real)
    with Harness(Relay(real)), pytest.raises(UsageError, match="real database"), Session(real) as session:
        note(session, "oops")
    with real.begin() as connection:
        assert note(connection, "fine").inserted_primary_key == (1,)
    real.dispose()


def test_a_database_that_is_passed_is_used_and_gets_its_timers_back(empty_url):
    app = noting_app()
    with Harness(app, database=empty_url, metadata=metadata) as harness:
        assert harness.engine().url.database == sa.make_url(empty_url).database
        send(harness, "note.it", "soon", delay="1h")
        send(harness, "note.it", "later", delay="3h")
        harness.advance("1h")
        assert noted(harness) == ["soon"]
    with Harness(app, database=empty_url) as harness:
        harness.advance("119m")
        assert noted(harness) == ["soon"]
        harness.advance("1m")
        assert noted(harness) == ["soon", "later"]


def test_advance_fires_chained_timers_in_due_order():
    naps = Saga("naps", steps=[Sleep("1h"), Step(noting("1h")), Sleep("2h"), Step(noting("3h"))])
    with Harness(noting_app(sagas=[naps]), metadata=metadata) as harness:
        with harness.session() as session:
            naps.start(session, {})
        for delay in ("4h", "2h", "30m"):
            send(harness, "note.it", delay, delay=delay)
        harness.advance("3h")
        assert noted(harness) == ["30m", "1h", "2h", "3h"]
        assert [round(each.due_in) for each in harness.pending()] == [3600]


def test_retries_wait_for_advance_however_short_and_end_in_a_dead_letter():
    app, attempts = Relay(PRODUCTION), []

    @app.handler("job", group="jobs", retry=Retry(attempts=4, initial=0.01))
    def fail(message):
        attempts.append(message.attempt)
        raise OSError("disk full")

    with Harness(app) as harness:
        send(harness, "job", {"n": 1})
        harness.drain()
        time.sleep(0.05)
        harness.drain()
        assert attempts == [1]
        harness.advance(0.03)
        assert attempts == [1, 2, 3]
        harness.advance("1m")
        [letter] = harness.dead()
        assert (letter.group, letter.message.payload, letter.cause) == (
            "jobs",
            {"n": 1},
            "OSError: disk full",
        )
        Operations(app).redrive(group="jobs")
        harness.drain()
        assert attempts == [1, 2, 3, 4, 1]


def test_limits_and_breakers_do_not_make_a_test_wait():
    app, attempts = Relay(PRODUCTION), []
    policy = Policy(rate_limit=RateLimit(1, per="1h"), breaker=Breaker(failures=1, reset_after="1h"))

    @app.handler("job", group="jobs", policy=policy)
    def fail(message):
        attempts.append(message.attempt)
        raise OSError

    with Harness(app) as harness:
        send(harness, "job")
        harness.advance(3)
    assert attempts == [1, 2, 3]
    assert policy.breaker.state == "closed"


def test_messages_expire_as_time_passes():
    app, seen = Relay(PRODUCTION), []

    @app.handler("offer", group="offers")
    def postpone(message):
        seen.append(message.id)
        raise RetryLater(600)

    with Harness(app) as harness:
        send(harness, "offer", expires="15m")
        harness.advance("1h")
        assert (len(seen), harness.pending(), harness.dead()) == (2, [], [])


def test_services_talk_and_a_command_is_not_run_after_its_deadline():
    order = Saga("order", steps=[Command("stock.reserve", timeout="1m")])
    orders, stock = Relay(PRODUCTION, sagas=[order]), Relay(PRODUCTION)

    @stock.command("stock.reserve", retry=Retry(initial="2m"))
    def reserve(session, message):
        if message.payload["busy"] and message.attempt == 1:
            raise OSError
        note(session, message.key)

    with Harness(orders, stock, metadata=metadata) as harness:
        with harness.session(orders) as session:
            order.start(session, {"busy": False}, id="quick")
            order.start(session, {"busy": True}, id="slow")
        harness.advance("5m")
        assert [order.get(harness.engine(), id).status for id in ("quick", "slow")] == [
            "completed",
            "compensated",
        ]
        assert (noted(harness, orders), noted(harness, stock)) == ([], ["quick"])


@dataclass
class Paid:
    total: Decimal


def test_failures_list_what_was_there():
    app = Relay(PRODUCTION)

    @app.handler("order.*", group="billing")
    def refuse(message):
        raise Reject("no such customer")

    with Harness(app) as harness:
        send(harness, "order.paid", Paid(Decimal("9.50")), key=7)
        send(harness, "mail.sent")
        harness.drain()
        assert harness.assert_published("order.paid", Paid(Decimal("9.50")), key=7).key == "7"
        assert repr(harness.published("order.payed")) == "[] (published: 1 order.paid, 1 mail.sent)"
        with pytest.raises(AssertionError, match=r"(?s)found 0.*order.paid \(key '7'\).*9\.50.*mail.sent"):
            harness.assert_published("order.paid", {"total": "1.00"})
        assert sorted(letter.reason for letter in harness.dead()) == ["rejected", "unrouted"]
        assert "is dead in billing of the app (no such customer)" in harness.describe()


def test_endless_work_fails_the_test_and_names_the_message():
    app = Relay(PRODUCTION)
    app.handler("ping", group="echo")(lambda session, message: publish(session, "ping", None))
    with Harness(app, timeout=0.3) as harness:
        send(harness, "ping")
        with pytest.raises(AssertionError, match=r"(?s)still work after 0.3 s.*ping"):
            harness.drain()


@pytest.mark.anyio
@pytest.mark.parametrize("own_loop", [True, False])
async def test_from_an_async_test(own_loop):
    app, loops = Relay(PRODUCTION), []

    @app.handler("note.it", group="notes")
    async def write(session, message):
        loops.append(asyncio.get_running_loop())
        await note(session, message.payload)

    async def scenario(harness):
        async with app.running(), AsyncSession(harness.async_engine()) as session, session.begin():
            publish(session, "note.it", "now")
            publish(session, "note.it", "later", delay="1d")
        await harness.drain_async()
        assert noted(harness) == ["now"]
        await harness.advance_async("1d")
        assert noted(harness) == ["now", "later"]

    if own_loop:
        async with Harness(app, metadata=metadata) as harness:
            await scenario(harness)
            with pytest.raises(UsageError, match="drain_async"):
                harness.drain()
    else:
        with Harness(app, metadata=metadata) as harness:
            await scenario(harness)
            harness.drain()
    assert [loop is asyncio.get_running_loop() for loop in loops] == [own_loop] * 2


def test_mistakes_are_named_and_leave_the_app_as_it_was():
    app, other = Relay(PRODUCTION), Relay(PRODUCTION)
    declared = app.database
    with pytest.raises(ConfigurationError, match="one or more Relay"):
        Harness([app])
    with pytest.raises(ConfigurationError, match=r"Base\.metadata"):
        Harness(app, metadata=object)
    with pytest.raises(ConfigurationError, match="apps themselves"):
        Harness(app, database={"app": "sqlite:///x.db"})
    with pytest.raises(ConfigurationError, match="in-memory"):
        Harness(app, other, database={other: "sqlite://"})
    assert app.database is declared
    with Harness(app) as harness:
        with pytest.raises(UsageError, match="in a harness already"):
            Harness(app)
        with pytest.raises(UsageError, match="not in this harness"):
            harness.engine(other)
        with pytest.raises(ConfigurationError, match="zero or more"):
            harness.advance(-1)

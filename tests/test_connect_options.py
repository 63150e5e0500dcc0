"""The engine of the other kind connects as the application's does, or not at all."""

import ssl
import sys

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from outbox import ConfigurationError, migrate
from outbox.connect_options import carried_options
from outbox.database import Database
from relay import Relay
from saga import Saga, Step
from tests.support.databases import DRIVERS, with_driver
from tests.support.relays import ready, send

AWKWARD = "a b\\c 'd'"


def given_engine(url, driver, **options):
    create = create_async_engine if "async" in driver else sa.create_engine
    return create(with_driver(url, dict.fromkeys(DRIVERS, driver)), poolclass=sa.NullPool, **options)


def as_sync(engine):
    return getattr(engine, "sync_engine", engine)


def answers(given, engine, query):
    """What the query gives in a `def` handler and in an `async def` one."""
    app, seen = Relay(given), []

    @app.handler("order.placed", group="def")
    def ask(session, message):
        seen.append(session.scalar(sa.text(query)))

    @app.handler("order.placed", group="async")
    async def ask_async(session, message):
        seen.append(await session.scalar(sa.text(query)))

    send(engine, 1)
    app.run(until_idle=True)
    return seen


@pytest.mark.parametrize(
    ("kind", "driver", "connect_args"),
    [
        (
            "postgres",
            "asyncpg",
            {"server_settings": {"app.x": AWKWARD, "application_name": "shop"}, "statement_cache_size": 0},
        ),
        ("postgres", "psycopg2", {"options": r"-c app.x=a\ b\\c\ 'd'"}),
        ("postgres", "psycopg", {"options": r"-c app.x=a\ b\\c\ 'd'", "prepare_threshold": 1}),
        ("mysql", "pymysql", {"init_command": r"SET @x = 'a b\\c ''d'''", "read_timeout": 60}),
        ("mysql", "asyncmy", {"init_command": r"SET @x = 'a b\\c ''d'''"}),
    ],
)
def test_session_settings_reach_both_kinds_of_handler(kind, url, engine, driver, connect_args):
    query = "SELECT current_setting('app.x', true)" if kind == "postgres" else "SELECT @x"
    assert answers(given_engine(url, driver, connect_args=connect_args), engine, query) == [AWKWARD] * 2


@pytest.mark.parametrize(
    ("kind", "driver"), [("postgres", "asyncpg"), ("postgres", "psycopg2"), ("mysql", "asyncmy")]
)
def test_a_hook_that_supplies_the_login_is_asked_for_each_connection(url, engine, driver):
    real, calls = sa.make_url(url), []
    given = given_engine(real.set(username="nobody_at_all"), driver)

    @sa.event.listens_for(as_sync(given), "do_connect")
    def log_in(dialect, record, cargs, cparams):
        calls.append(1)
        cparams["user"] = real.username

    assert answers(given, engine, "SELECT 7") == [7, 7]
    database, before = Database(given), len(calls)
    with database.store.connect(), database.store.connect():
        assert len(calls) - before >= 2
    database.close()


@pytest.mark.parametrize(
    ("kind", "driver", "tls"),
    [
        ("postgres", "asyncpg", "verify-full"),
        ("postgres", "asyncpg", True),
        ("mysql", "asyncmy", True),
        ("mysql", "asyncmy", ssl.create_default_context()),
    ],
)
def test_an_engine_that_verifies_its_server_never_leads_to_a_connection_that_does_not(url, driver, tls):
    with pytest.raises(sa.exc.OperationalError, match=r"(?i)ssl|certificate"):
        migrate(given_engine(url, driver, connect_args={"ssl": tls}))


def test_a_context_that_only_encrypts_is_carried():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    given = given_engine("postgresql://127.0.0.1/app", "asyncpg", connect_args={"ssl": context})
    assert carried_options(given.sync_engine, Database(given).dialect) == {"sslmode": "require"}


@pytest.mark.parametrize(
    ("kind", "driver", "options", "says"),
    [
        ("postgres", "asyncpg", {"connect_args": {"ssl": ssl.create_default_context()}}, "PGSSLROOTCERT"),
        ("postgres", "asyncpg", {"connect_args": {"password": lambda: "hunter2"}}, "'password'"),
        ("postgres", "asyncpg", {"connect_args": {"dsn": "postgres://u:hunter2@127.0.0.1/d"}}, "'dsn'"),
        ("postgres", "asyncpg", {"async_creator": print}, "creator"),
        ("mysql", "asyncmy", {"connect_args": {"ssl": {"check_hostname": True}}}, "SSLContext"),
        ("mysql", "asyncmy", {"connect_args": {"password_creator": print}}, "'password_creator'"),
    ],
)
def test_what_cannot_be_carried_is_refused(url, driver, options, says):
    with pytest.raises(ConfigurationError, match=says) as raised:
        Relay(given_engine(url, driver, **options)).run(until_idle=True)
    assert "hunter2" not in str(raised.value)


@pytest.mark.filterwarnings("ignore:coroutine 'connect' was never awaited")
@pytest.mark.parametrize(("kind", "driver"), [("postgres", "asyncpg"), ("postgres", "psycopg")])
def test_a_hook_that_connects_is_refused_and_spends_no_attempt(url, engine, driver):
    given = given_engine(url, driver)
    sa.event.listen(as_sync(given), "do_connect", lambda dialect, _, a, kw: dialect.connect(*a, **kw))
    with pytest.raises(ConfigurationError, match="Let it only set `cparams`"):
        answers(given, engine, "SELECT 1")
    assert [message.attempt for message in ready(engine)] == [1]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_creator_serves_while_no_async_engine_is_needed(url, engine):
    given = sa.create_engine(url, creator=engine.pool._creator)
    app, seen = Relay(given), []

    @app.handler("order.placed", group="def")
    def note(session, message):
        seen.append(message.payload)

    @app.handler("order.placed", group="async")
    async def note_async(message):
        seen.append(message.payload)

    send(engine, 1)
    app.run(until_idle=True)
    assert seen == [1, 1]
    given.dispose()


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_missing_async_driver_stops_the_start_for_a_saga_too(url, engine, monkeypatch):
    async def pack(ctx): ...

    monkeypatch.setitem(sys.modules, "aiosqlite", None)
    app = Relay(url, sagas=[Saga("shipping", dict, steps=[Step(pack)])])
    with pytest.raises(ConfigurationError, match="not installed"):
        app.run(until_idle=True)

"""Databases as users name them: URLs, engines, drivers and poolers."""

import asyncio
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from outbox import ConfigurationError, Retry, migrate, publish
from outbox.database import Database
from outbox.store import reading
from outbox.store.dialects import dialect_named, libpq
from relay import Relay
from tests.support import kill_and_pause
from tests.support.databases import DRIVERS, with_driver
from tests.support.relays import Recorder, in_background, ready, rows, send
from tests.support.servers import free_port, is_listening, missing, wait_until
from tests.writing.models import Order


@pytest.mark.parametrize(
    ("typed", "used"),
    [
        ("postgres://u:p@h/d", "postgresql+psycopg://u:***@h/d"),
        (" PostgreSQL+psycopg2://u@h:6432/d\n", "postgresql+psycopg://u@h:6432/d"),
        ("postgresql+asyncpg://u@h/d?ssl=require", "postgresql+psycopg://u@h/d?sslmode=require"),
        ("mariadb+aiomysql://u@h/d", "mysql+pymysql://u@h/d?charset=utf8mb4"),
        ("sqlite+aiosqlite:///app.db", "sqlite+pysqlite:///app.db"),
    ],
)
def test_urls_as_people_have_them(typed, used):
    assert str(Database(typed).store.url) == used


@pytest.mark.parametrize(
    ("typed", "says"),
    [
        ("app.db", "such as postgresql://"),
        ("postgresql://u:hunter2@h:port/d", "such as postgresql://"),
        ("postgresql://u:hunter2@x@h/d", "%40"),
        ("oracle://u:hunter2@h/d", "not supported"),
        ("sqlite://app.db", "three slashes"),
        ("sqlite://", "Use a file"),
        (None, "Engine or a URL"),
    ],
)
def test_a_bad_url_names_the_remedy_and_not_the_password(typed, says):
    with pytest.raises(ConfigurationError, match=says) as raised:
        Relay(typed)
    assert "hunter2" not in str(raised.value)


def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ConfigurationError, match=r"sagabox\[postgres\]"):
        migrate("postgresql://127.0.0.1/app")


def test_an_unreachable_database_is_named_at_start():
    app = Relay(f"postgresql://u:hunter2@127.0.0.1:{free_port()}/app")
    with pytest.raises(ConfigurationError, match="server is running") as raised:
        app.run()
    assert "hunter2" not in str(raised.value)


def test_an_option_that_the_mysql_driver_lacks_is_named():
    with pytest.raises(ConfigurationError, match="no option 'sslmode'"):
        migrate(f"mysql://root@127.0.0.1:{free_port()}/app?sslmode=require")


def test_an_autocommit_engine_is_refused():
    engine = sa.create_engine("sqlite:///app.db")
    for autocommit in (
        engine.execution_options(isolation_level="AUTOCOMMIT"),
        sa.create_engine("sqlite:///app.db", isolation_level="AUTOCOMMIT"),
    ):
        with pytest.raises(ConfigurationError, match="AUTOCOMMIT"):
            Relay(autocommit)


@pytest.mark.parametrize(
    ("kind", "create", "driver"),
    [
        ("sqlite", sa.create_engine, "pysqlite"),
        ("sqlite", create_async_engine, "aiosqlite"),
        ("postgres", sa.create_engine, "psycopg"),
        ("postgres", sa.create_engine, "psycopg2"),
        ("postgres", create_async_engine, "psycopg"),
        ("postgres", create_async_engine, "asyncpg"),
        ("mysql", sa.create_engine, "pymysql"),
        ("mysql", create_async_engine, "asyncmy"),
    ],
)
def test_the_applications_own_engine_serves_both_kinds_of_handler(url, engine, create, driver):
    given = create(with_driver(url, dict.fromkeys(DRIVERS, driver)))
    Order.__table__.create(engine)
    app = Relay(given, retry=Retry(initial=0))

    def store(session, message):
        session.add(Order(status=f"{message.key} {len(message.payload)}"))
        session.flush()
        assert message.attempt > 1

    async def store_async(session, message):
        await session.run_sync(store, message)

    app.handler("order.placed", group="def")(store)
    app.handler("order.placed", group="async")(store_async)
    send(given if create is sa.create_engine else engine, b"", b"\xff" * 9000, key="a")
    app.run(until_idle=True)
    assert sorted(row.status for row in rows(engine, Order.__table__)) == ["a 0", "a 0", "a 9000", "a 9000"]
    getattr(given, "sync_engine", given).dispose()


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_writer_in_another_process_wakes_the_relay_without_polling(url):
    script = (
        "import sys, outbox, sqlalchemy\n"
        "with sqlalchemy.create_engine(sys.argv[1]).begin() as c: outbox.publish(c, 'a', 1)"
    )
    with in_background(Relay(url, broker=(broker := Recorder()), poll=3600, lease=3600)):
        subprocess.run([sys.executable, "-c", script, with_driver(url).render_as_string(False)], check=True)
        wait_until(broker.payloads)


@pytest.mark.parametrize("kind", ["postgres"])
@pytest.mark.parametrize("breaks", [False, True])
def test_signalling_never_leaves_a_connection_in_autocommit(engine, monkeypatch, breaks):
    def failing(driver_connection, lanes):
        driver_connection.autocommit = True
        raise OSError

    if breaks:
        monkeypatch.setattr(dialect_named("postgresql"), "signal", failing)
    send(engine, 1)
    with engine.connect() as connection:
        publish(connection, "a", "rolled back")
    assert [message.payload for message in ready(engine)] == [1]


@pytest.mark.parametrize("kind", ["postgres"])
def test_pgbouncer_in_transaction_mode_with_default_settings(url, tmp_path):
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin") or missing(
        "install pgbouncer"
    )
    server, port = sa.make_url(url), free_port()
    password = f"password={server.password}" if server.password else ""
    (tmp_path / "pgbouncer.ini").write_text(
        f"[databases]\n* = host={server.host} port={server.port or 5432} user={server.username} {password}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 10\n"
    )
    as_user = ["-u", "nobody"] if os.geteuid() == 0 else []
    with subprocess.Popen([program, "-q", *as_user, tmp_path / "pgbouncer.ini"]) as pooler:
        try:
            wait_until(lambda: is_listening("127.0.0.1", port))
            pooled = server.set(host="127.0.0.1", port=port).render_as_string(hide_password=False)
            kill_and_pause.run(url, tmp_path, relay_url=pooled)
        finally:
            pooler.terminate()


def test_importing_outbox_loads_no_broker_client_cli_or_web_library():
    script = "import sys, outbox; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded & {"relay", "saga", "redis", "aio_pika", "typer", "rich", "starlette", "psycopg"}


@pytest.mark.parametrize("style", ["def", "async def"])
def test_the_relays_own_engine_has_real_transactions(url, engine, style):
    database = Relay(url).database
    Order.__table__.create(engine)

    def abandon(connection):
        publish(connection, "order.placed", "before any other statement")
        connection.execute(Order.__table__.insert().values(status="new"))
        publish(connection, "order.placed", "after one")
        connection.rollback()

    async def abandon_async():
        async with database.async_engine.connect() as connection:
            await connection.run_sync(abandon)
        await database.aclose()

    if style == "def":
        with database.engine.connect() as connection:
            abandon(connection)
        database.close()
    else:
        asyncio.run(abandon_async())
    assert not rows(engine, Order.__table__) and not ready(engine)


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_handler_that_drops_prepared_statements_has_each_effect_once(url, engine):
    Order.__table__.create(engine)
    app = Relay(url, retry=Retry(attempts=1), concurrency=1)

    @app.handler("order.placed", group="forgetful")
    def store(session, message):
        session.execute(sa.text("DEALLOCATE ALL"))
        session.add(Order(status=str(message.payload)))

    send(engine, *range(5), key="a")
    app.run(until_idle=True)
    assert [row.status for row in rows(engine, Order.__table__)] == list("01234")


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_plan_made_for_an_empty_queue_is_not_kept_for_a_full_one(url, engine, monkeypatch):
    database, scans = Database(url), "SELECT pg_stat_get_xact_tuples_returned('sagabox_messages'::regclass)"
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.exec_driver_sql("VACUUM ANALYZE")
    monkeypatch.setattr(libpq, "_SLOW_SECONDS", 600)
    with database.store.connect() as connection:
        connection.exec_driver_sql("SET plan_cache_mode = force_generic_plan")
        read = partial(reading.read, connection, "outbox", [*range(64)], above=0, skip=[], only=[], source="")
        assert read(limit=10).ready == []
        send(engine, *range(5000))
        monkeypatch.setattr(libpq, "_SLOW_SECONDS", 0)
        read(limit=10)
        connection.exec_driver_sql("BEGIN")
        before = connection.exec_driver_sql(scans).scalar()
        assert len(read(limit=10).ready) == 10
        assert connection.exec_driver_sql(scans).scalar() - before < 100
    database.close()

import getpass
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from outbox import publish, tables
from outbox.store import health
from relay import Relay
from relay.operations import Operations
from tests.operations.support import lane, on_sqlite
from tests.support.own_servers import OwnServer, own_server, program
from tests.support.relays import Recorder, in_background
from tests.support.servers import free_port, unique_name, wait_until


def said(source, check, *levels, **options):
    """What the doctor says of one check, with the remedies."""
    ops = Operations(source)
    try:
        findings = [each for each in ops.doctor(**options) if each.check == check]
    finally:
        ops.database.close()
    assert all(each.remedy for each in findings if each.level != "ok")
    return "\n".join(
        f"{each.text} {each.remedy}" for each in findings if each.level in (levels or ["problem"])
    )


def run(engine, *statements):
    with engine.begin() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement.replace("%", "%%"))


def test_a_healthy_system_has_no_finding_of_its_own(shop, ops):
    with in_background(shop.app):
        wait_until(lambda: ops.status().relays and lane(ops).served)
        levels = {each.check: each.level for each in ops.doctor(long_transaction="1d")}
    del levels["durability"]  # the test server's business
    assert levels == dict.fromkeys(
        ["database", "transactions", "permissions", "schema", "routes", "lanes"], "ok"
    )


def test_missing_and_old_tables(url, engine):
    with engine.begin() as connection:
        connection.execute(sa.update(tables.version).values(version=0))
    assert "at version 0" in (text := said(url, "schema")) and "relay migrate" in text
    run(engine, "DROP TABLE sagabox_version", "DROP TABLE sagabox_messages")
    assert "missing" in said(url, "schema")


def test_an_unreachable_database_is_a_finding():
    text = said(f"mysql://app:hunter2@127.0.0.1:{free_port()}/shop", "database")
    assert "server is running" in text and "hunter2" not in text


@on_sqlite
def test_redis_without_persistence_and_then_unreachable(url, tmp_path):
    with own_server("redis", tmp_path, config="appendonly no") as server:
        assert "appendonly yes" in said(Relay(url, broker=server.url), "broker")
    text = said(Relay(url, broker=server.url.replace("//", "//:hunter2@")), "broker")
    assert "redis broker cannot be used" in text and "hunter2" not in text


@on_sqlite
def test_groups_that_nobody_serves_or_that_differ_from_the_code(shop, ops, url):
    assert "relay subscribe" in said(shop.app, "groups", "warning")
    shop.kill(1)
    ops.subscribe("billing", "mail.*")
    ops.pause("billing")
    assert "relay unsubscribe --group billing" in said(url, "groups")
    assert "--topic 'mail.*'" in said(shop.app, "groups", "warning")
    assert "relay resume billing" in said(url, "lanes", "warning")
    assert "relay dead list" in said(url, "dead letters", "warning")
    assert "--reroute" in said(Relay(url, broker=Recorder()), "routes")


def test_a_long_open_transaction(url, engine, kind, monkeypatch):
    monkeypatch.setattr(health, "_SQLITE_PATIENCE_MS", 50)
    with engine.begin() as connection:
        publish(connection, "order.paid", 1)
        remedy = "stop the process"
        if kind == "postgres":
            remedy = f"pg_terminate_backend({connection.scalar(sa.text('SELECT pg_backend_pid()'))})"
        elif kind == "mysql":
            remedy = f"KILL {connection.scalar(sa.text('SELECT CONNECTION_ID()'))}"
        assert wait_until(lambda: remedy in said(url, "transactions", "warning", long_transaction="10ms"))
    assert remedy not in said(url, "transactions", "warning", long_transaction="10ms")


@contextmanager
def reader(url, engine):
    """The URL of a user who may only read."""
    name, database = unique_name(), engine.url.database
    if engine.name == "sqlite":
        yield f"sqlite:///file:{database}?mode=ro&uri=true"
        return
    if engine.name == "mysql":
        who = f"{name}@'127.0.0.1'"
        run(engine, f"CREATE USER {who} IDENTIFIED BY 'x'", f"GRANT SELECT ON {database}.* TO {who}")
        drop = [f"DROP USER {who}"]
    else:
        run(
            engine,
            f"CREATE USER {name} PASSWORD 'x'",
            f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {name}",
        )
        drop = [f"DROP OWNED BY {name}", f"DROP USER {name}"]
    try:
        yield sa.make_url(url).set(username=name, password="x")
    finally:
        run(engine, *drop)


def test_a_user_who_may_only_read(shop, url, engine):
    shop.kill(1)
    with reader(url, engine) as limited:
        assert "GRANT INSERT, UPDATE, DELETE on" in said(limited, "permissions")
        assert said(Relay(limited), "routes", "ok")
        with Operations(limited) as ops:
            assert ops.status().dead == ops.dead_letters().total == 1


@pytest.mark.parametrize("kind", ["postgres"])
def test_unsafe_postgresql_settings(url, engine):
    run(
        engine,
        f"ALTER DATABASE {engine.url.database} SET synchronous_commit = off",
        "ALTER TABLE sagabox_messages ALTER seq SET CACHE 10",
    )
    assert "synchronous_commit = on" in (text := said(url, "durability")) and "SET CACHE 1" in text


@on_sqlite
def test_sqlite_without_its_write_ahead_log(url, engine):
    run(engine, "PRAGMA journal_mode = DELETE")
    assert "journal_mode = WAL" in said(url, "durability")


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_pooler(url, tmp_path):
    direct, port = sa.make_url(url), free_port()
    login = f"user={direct.username}" + (f" password={direct.password}" if direct.password else "")
    (tmp_path / "pooler.ini").write_text(
        f"[databases]\n* = host={direct.host} port={direct.port} {login}\n"
        "[pgbouncer]\nlisten_addr = 127.0.0.1\n"
        f"listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\n"
    )
    user = ["-u", "nobody"] if getpass.getuser() == "root" else []
    with OwnServer([program("pgbouncer"), *user, "pooler.ini"], port, None, tmp_path):
        assert "connect the relay directly" in said(direct.set(host="127.0.0.1", port=port), "pooler", "note")
    assert not said(url, "pooler", "note")

import io
import sqlite3
import subprocess
import sys

import pytest
import sqlalchemy as sa
from alembic.autogenerate import produce_migrations
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy.orm import Session

import outbox
from outbox import ConfigurationError, SchemaError, migrate, publish, tables
from outbox.schema import LATEST, migration_sql
from relay import Relay
from tests.support.databases import scratch_database, with_driver
from tests.support.relays import Recorder, send
from tests.writing.models import Order


def layout(url):
    engine = sa.create_engine(with_driver(url), poolclass=sa.NullPool)
    inspector = sa.inspect(engine)
    return {
        table: (
            [
                (column["name"], str(column["type"]), column["nullable"])
                for column in inspector.get_columns(table)
            ],
            sorted(index["name"] for index in inspector.get_indexes(table)),
        )
        for table in inspector.get_table_names()
    }


def test_the_revisions_add_up_to_the_tables_that_queries_use(url):
    found = {table: {name for name, _, _ in columns} for table, (columns, _) in layout(url).items()}
    for table in tables.metadata.tables.values():
        assert found[table.name] == set(table.columns.keys())
    assert migrate(url) == LATEST


def test_eight_processes_migrate_at_once(empty_url, kind, tmp_path):
    script = "import sys, outbox; print(flush=True); input(); print(outbox.migrate(sys.argv[1]))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen([sys.executable, "-c", script, empty_url], **pipes) for _ in range(8)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    assert sorted(racer.communicate()[0].strip() for racer in racers) == ["0"] + [str(LATEST)] * 7
    with scratch_database(kind, tmp_path) as fresh:
        migrate(fresh)
        assert layout(empty_url) == layout(fresh)


def test_the_applications_autogenerate_leaves_our_tables_alone(engine):
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE obsolete (n INTEGER)")
        proposed = produce_migrations(MigrationContext.configure(connection), sa.MetaData()).upgrade_ops
    assert [op.table_name for op in proposed.ops] == ["obsolete"]


def test_the_applications_own_revision_can_create_the_tables(empty_url):
    engine = sa.create_engine(with_driver(empty_url), poolclass=sa.NullPool)
    for _ in range(2):
        with engine.begin() as connection:
            outbox.upgrade(Operations(MigrationContext.configure(connection)), to=1)
    assert migrate(empty_url) == 1


def test_the_applications_offline_revision_prints_them():
    output = io.StringIO()
    options = {"as_sql": True, "output_buffer": output, "literal_binds": True}
    outbox.upgrade(Operations(MigrationContext.configure(dialect_name="postgresql", opts=options)), to=1)
    assert "CREATE TABLE sagabox_messages" in output.getvalue()


def test_the_printed_sql_makes_the_same_schema(empty_url, kind, tmp_path):
    engine = sa.create_engine(with_driver(empty_url), poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        flavour = "mariadb://" if getattr(connection.dialect, "is_mariadb", False) else empty_url
        for statement in filter(str.strip, migration_sql(flavour).split(";\n")):
            connection.exec_driver_sql(statement)
    assert migrate(empty_url) == LATEST
    with scratch_database(kind, tmp_path) as fresh:
        migrate(fresh)
        assert layout(empty_url) == layout(fresh)


def test_an_in_memory_engine_can_be_migrated_for_writing():
    engine = sa.create_engine("sqlite://")
    migrate(engine)
    send(engine, 1)
    with engine.connect() as connection:
        assert connection.scalar(sa.select(tables.messages.c.body)) == b"1"


@pytest.mark.parametrize("kind", ["postgres"])
@pytest.mark.parametrize(
    "options", [{"sagabox_schema": "Post Box"}, {"schema_translate_map": {None: "tenant"}}]
)
def test_tables_in_another_schema(empty_url, options):
    engine = sa.create_engine(with_driver(empty_url), poolclass=sa.NullPool, execution_options=options)
    migrate(engine)
    Order.__table__.create(engine)
    with Session(engine) as session, session.begin():
        publish(session, "order.placed", 1, key="k")
        publish(session, "order.placed", 2, key="k")
    app = Relay(engine, retry=outbox.Retry(initial=0))

    @app.handler("order.placed", group="orders")
    def store(session, message):
        assert message.attempt > 1
        session.add(Order(id=message.payload))

    app.run(until_idle=True)
    with Session(engine) as session:
        assert session.scalars(sa.select(Order.id).order_by(Order.id)).all() == [1, 2]
    assert list(layout(empty_url)) == (["orders"] if "sagabox_schema" in options else [])


@pytest.mark.parametrize(
    ("version", "says"), [(None, "relay migrate"), (0, "relay migrate"), (99, "Upgrade sagabox")]
)
def test_a_relay_refuses_another_version(tmp_path, version, says):
    url = f"sqlite:///{tmp_path}/app.db"
    if version is not None:
        migrate(url)
        with sqlite3.connect(tmp_path / "app.db") as connection:
            connection.execute("UPDATE sagabox_version SET version = ?", [version])
    with pytest.raises(SchemaError, match=says):
        Relay(url, broker=Recorder()).run(until_idle=True)


def test_sqlite_has_no_schemas(tmp_path):
    with pytest.raises(ConfigurationError, match="no schemas"):
        migrate(f"sqlite:///{tmp_path}/app.db", schema="box")

"""What each database server can tell about its own fitness for an outbox."""

from collections.abc import Iterator
from typing import NamedTuple

import sqlalchemy as sa

from outbox.store.dialects.base import Fault
from outbox.store.statements import dialect_of, execute, fault_of, full_name
from outbox.tables import messages, metadata, version

_SQLITE_PATIENCE_MS = 3000
_LOSES_COMMITS = "a power cut can lose or damage commits"


class Risk(NamedTuple):
    text: str
    remedy: str


class OpenTransaction(NamedTuple):
    who: str
    age: float
    remedy: str


def denied(connection: sa.Connection) -> dict[str, list[str]]:
    """The statements that the server refuses on each table. They are tried on no rows."""
    refused: dict[str, list[str]] = {}
    for table in metadata.tables.values():
        nothing = sa.select(table).where(sa.false())
        trials: dict[str, sa.Executable] = {"SELECT": nothing}
        if table is not version:
            trials["INSERT"] = sa.insert(table).from_select(list(table.columns), nothing)
            trials["UPDATE"] = sa.update(table).values({list(table.columns)[-1]: None}).where(sa.false())
            trials["DELETE"] = sa.delete(table).where(sa.false())
        for verb, statement in trials.items():
            try:
                execute(connection, statement).close()
            except sa.exc.DBAPIError as error:
                if error.connection_invalidated:
                    raise
                refused.setdefault(table.name, []).append(verb)
    return refused


def risks(connection: sa.Connection) -> list[Risk]:
    checks = {"postgresql": _postgresql_risks, "mysql": _mysql_risks, "sqlite": _sqlite_risks}
    return list(checks[dialect_of(connection).name](connection))


def _postgresql_risks(connection: sa.Connection) -> Iterator[Risk]:
    for name, harm in {
        "fsync": _LOSES_COMMITS,
        "full_page_writes": _LOSES_COMMITS,
        "synchronous_commit": "a crash can undo a commit whose message has been sent",
        "autovacuum": "the lanes' tables grow and slow down",
    }.items():
        if connection.scalar(sa.select(sa.func.current_setting(name))) == "off":
            yield Risk(f"{name} is off, so {harm}.", f"Set {name} = on, for the server, database and role.")
    table = full_name(connection, messages)
    cached = (
        "SELECT seqcache FROM pg_sequence WHERE seqrelid = pg_get_serial_sequence(:table, 'seq')::regclass"
    )
    if (connection.scalar(sa.text(cached), {"table": table}) or 1) > 1:
        yield Risk(
            "The sequence of the messages is cached, so their numbers are out of order.",
            f"Run: ALTER TABLE {table} ALTER seq SET CACHE 1",
        )


def _mysql_risks(connection: sa.Connection) -> Iterator[Risk]:
    flush, logs, sync, log_format, packet = connection.exec_driver_sql(
        "SELECT @@innodb_flush_log_at_trx_commit, @@log_bin, @@sync_binlog, @@binlog_format, "
        "@@max_allowed_packet"
    ).one()
    if flush not in (1, 3):
        yield Risk(
            f"innodb_flush_log_at_trx_commit is {flush}, so {_LOSES_COMMITS}.",
            "Set innodb_flush_log_at_trx_commit = 1.",
        )
    if logs and sync != 1:
        yield Risk(f"sync_binlog is {sync}, so a replica can miss commits.", "Set sync_binlog = 1.")
    if logs and log_format == "STATEMENT":
        yield Risk("binlog_format is STATEMENT, which forbids READ COMMITTED.", "Set binlog_format = ROW.")
    if packet < 16 * 2**20:
        yield Risk(
            f"max_allowed_packet is {packet:,} bytes, which a batch of messages can exceed.",
            "Set max_allowed_packet to 16M or more.",
        )


def _sqlite_risks(connection: sa.Connection) -> Iterator[Risk]:
    mode = connection.exec_driver_sql("PRAGMA journal_mode").scalar()
    if mode != "wal":
        yield Risk(
            f"journal_mode is {mode}, so the relay's reads block the application's writes.",
            "Run: PRAGMA journal_mode = WAL",
        )
    if connection.exec_driver_sql("PRAGMA synchronous").scalar_one() < 2:
        yield Risk(
            f"synchronous is below FULL, so {_LOSES_COMMITS}.", "Connect with PRAGMA synchronous = FULL."
        )


def open_transactions(connection: sa.Connection, older_than: float) -> list[OpenTransaction]:
    """The oldest few that this user may see. SQLite can only tell that a writer does not let go."""
    name = dialect_of(connection).name
    if name == "sqlite":
        return _sqlite_writer(connection)
    query = sa.text(_POSTGRESQL_OPEN if name == "postgresql" else _MYSQL_OPEN)
    return [
        OpenTransaction(who, float(age), remedy)
        for who, age, remedy in connection.execute(query, {"age": older_than})
    ]


def sees_all_transactions(connection: sa.Connection) -> bool:
    if connection.dialect.name != "postgresql":
        return True  # MySQL refuses the question instead
    return bool(connection.exec_driver_sql("SELECT pg_has_role('pg_read_all_stats', 'USAGE')").scalar())


_POSTGRESQL_OPEN = """
SELECT * FROM (
    SELECT format('Backend %s (user %s, application %L, %s)', pid, usename, application_name, state) AS who,
        date_part('epoch', clock_timestamp() - xact_start) AS age,
        format('SELECT pg_terminate_backend(%s)', pid) AS remedy
    FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()
    UNION ALL
    SELECT format('The prepared transaction %L', gid), date_part('epoch', clock_timestamp() - prepared),
        format('COMMIT PREPARED %L, or ROLLBACK PREPARED', gid)
    FROM pg_prepared_xacts WHERE database = current_database()
) AS open WHERE age > :age ORDER BY age DESC LIMIT 5
"""
# The server shows the start in the system's time zone, whatever the session's is.
_MYSQL_OPEN = """
SELECT * FROM (
    SELECT CONCAT('Connection ', p.id, ' (user ', p.user, ', database ', COALESCE(p.db, 'none'), ')') AS who,
        TIMESTAMPDIFF(SECOND, t.trx_started, CONVERT_TZ(UTC_TIMESTAMP(), '+00:00', 'SYSTEM')) AS age,
        CONCAT('KILL ', p.id) AS remedy
    FROM information_schema.innodb_trx t JOIN information_schema.processlist p ON p.id = t.trx_mysql_thread_id
    WHERE p.id <> CONNECTION_ID()
) AS opened WHERE age > :age ORDER BY age DESC LIMIT 5
"""


def _sqlite_writer(connection: sa.Connection) -> list[OpenTransaction]:
    patience = connection.exec_driver_sql("PRAGMA busy_timeout").scalar_one()
    connection.exec_driver_sql(f"PRAGMA busy_timeout = {_SQLITE_PATIENCE_MS}").close()
    try:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        connection.exec_driver_sql("ROLLBACK")
    except sa.exc.DBAPIError as error:
        if fault_of(error, dialect_of(connection)) is not Fault.CONFLICT:
            raise
        return [
            OpenTransaction("A writer", _SQLITE_PATIENCE_MS / 1000, "stop the process that has the file open")
        ]
    finally:
        connection.exec_driver_sql(f"PRAGMA busy_timeout = {patience}").close()
    return []

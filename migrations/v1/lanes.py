"""Lanes, their history, and the relays that serve them."""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations

from .columns import BLOB, SERIAL, TABLE_OPTIONS, TEXT, TIME, Name

_NOW = {
    "postgresql": "date_part('epoch', statement_timestamp())",
    "sqlite": "((julianday('now') - 2440587.5) * 86400.0)",
}
_MYSQL_NOW = "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6)"
_RANDOM_HEX = {"postgresql": "md5(gen_random_uuid()::text)", "sqlite": "lower(hex(randomblob(16)))"}
_MYSQL_RANDOM_HEX = "LEFT(SHA2(CONCAT(UUID(), RAND()), 256), 32)"


def _required(name: str, kind: Any, default: str | None = None) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=sa.text(default) if default else None)


def _message_columns(now: str) -> list[sa.Column[Any]]:
    return [
        _required("created_at", TIME, now),
        sa.Column("lifetime", sa.Double()),
        _required("attempt", sa.Integer(), "1"),
        _required("part", sa.SmallInteger()),
        _required("lane", Name()),
        _required("id", Name()),
        _required("topic", Name()),
        sa.Column("key", Name()),
        sa.Column("source", Name()),
        _required("content_type", Name()),
        sa.Column("headers", TEXT),
        _required("body", BLOB),
    ]


def create(op: Operations, schema: str | None) -> None:
    dialect = op.get_context().dialect
    postgresql = dialect.name == "postgresql"
    now = _NOW.get(dialect.name, _MYSQL_NOW)

    def table(name: str, *items: Any, **options: Any) -> sa.Table:
        return op.create_table(f"sagabox_{name}", *items, schema=schema, **TABLE_OPTIONS, **options)

    def index(name: str, on: sa.Table, columns: list[str], where: str | None = None) -> None:
        only = sa.text(where) if where else None
        op.create_index(
            f"{on.name}_{name}", on.name, columns, schema=schema, postgresql_where=only, sqlite_where=only
        )

    def serial(name: str) -> sa.Column[Any]:
        # A cached sequence would hand out numbers out of order.
        return sa.Column(name, SERIAL, *([sa.Identity(cache=1)] if postgresql else []), nullable=False)

    messages = table(
        "messages",
        serial("seq"),
        _required("crashes", sa.SmallInteger(), "0"),
        *_message_columns(now),
        # One index on PostgreSQL. The others can only generate a key that leads its index.
        sa.PrimaryKeyConstraint(*(["lane", "seq"] if postgresql else ["seq"])),
        sqlite_autoincrement=True,
    )
    if not postgresql:
        index("lane", messages, ["lane", "seq"])

    parked = table(
        "parked",
        serial("ref"),
        sa.Column("seq", sa.BigInteger()),
        sa.Column("due_at", TIME),
        _required("parked_at", TIME, now),
        _required("state", Name(16)),
        sa.Column("holds", Name()),
        sa.Column("reason", Name(32)),
        sa.Column("cause", Name()),
        sa.Column("error", TEXT),
        *_message_columns(now),
        sa.PrimaryKeyConstraint("ref"),
        sa.CheckConstraint(
            "state IN ('delayed', 'retrying', 'held', 'dead', 'discarded')", name="sagabox_parked_state"
        ),
        sa.CheckConstraint("holds IS NULL OR seq IS NOT NULL", name="sagabox_parked_holder_has_a_place"),
        sa.CheckConstraint(
            "due_at IS NOT NULL OR state IN ('held', 'dead')", name="sagabox_parked_comes_due"
        ),
        sqlite_autoincrement=True,
    )
    index("due", parked, ["lane", "due_at", "ref"], "due_at IS NOT NULL")
    index("holds", parked, ["lane", "holds", "seq"], "holds IS NOT NULL")
    index("dead", parked, ["state", "ref"], "state = 'dead'")
    if not postgresql:  # which counts these quickly without it
        index("census", parked, ["state", "lane", "reason", "cause", "parked_at", "due_at", "created_at"])

    history = table(
        "history",
        serial("ref"),
        _required("at", TIME, now),
        _required("size", sa.Integer()),
        _required("lane", Name()),
        _required("outcome", Name(16)),
        _required("terms", BLOB),
        _required("messages", BLOB),
        sa.PrimaryKeyConstraint("ref"),
        sqlite_autoincrement=True,
    )
    index("at", history, ["at"])

    seen = table(
        "seen",
        _required("scope", sa.BigInteger()),
        _required("at", TIME, now),
        _required("id", Name()),
        sa.PrimaryKeyConstraint("id", "scope"),
    )
    index("at", seen, ["at"])

    table(
        "lanes",
        sa.Column("name", Name(), primary_key=True),
        sa.Column("paused", sa.Boolean(), nullable=False, server_default=sa.false()),
    )
    table(
        "subscriptions",
        sa.Column("lane", Name(), primary_key=True),
        sa.Column("pattern", Name(), primary_key=True),
    )
    table(
        "relays",
        sa.Column("id", Name(), primary_key=True),
        _required("started_at", TIME, now),
        _required("expires_at", TIME),
        _required("profile", TEXT),
    )
    table(
        "leases",
        sa.Column("duty", Name(512), primary_key=True),
        sa.Column("part", sa.SmallInteger(), primary_key=True, autoincrement=False),
        sa.Column("owner", Name()),
        _required("epoch", sa.BigInteger(), "0"),
    )
    tallies = table(
        "tallies",
        serial("ref"),
        _required("at", TIME, now),
        _required("lane", Name()),
        _required("delivered", sa.Integer()),
        _required("failed", sa.Integer()),
        sa.PrimaryKeyConstraint("ref"),
    )
    index("at", tallies, ["at"])
    settings = table("settings", sa.Column("name", Name(), primary_key=True), _required("value", TEXT))
    random_hex = sa.literal_column(_RANDOM_HEX.get(dialect.name, _MYSQL_RANDOM_HEX), sa.Text())
    op.execute(settings.insert().values(name=sa.literal_column("'database_id'"), value=random_hex))

    if postgresql:
        name = dialect.identifier_preparer.format_table
        # Queues churn: vacuum by count, not by share. Truncating would lock writers out.
        for hot in (messages, parked):
            op.execute(
                sa.DDL(  # type: ignore[no-untyped-call]
                    f"ALTER TABLE {name(hot)} SET (autovacuum_vacuum_scale_factor = 0.01, "
                    "autovacuum_vacuum_threshold = 1000, vacuum_truncate = false)"
                )
            )
        # Compressing a batch costs more than writing it.
        op.execute(
            sa.DDL(  # type: ignore[no-untyped-call]
                f"ALTER TABLE {name(history)} "
                "ALTER terms SET STORAGE EXTERNAL, ALTER messages SET STORAGE EXTERNAL"
            )
        )

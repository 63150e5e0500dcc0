"""Saga definitions and instances, attempts of calls, and the participants' barrier."""

import sqlalchemy as sa
from alembic.operations import Operations

from .columns import BLOB, TABLE_OPTIONS, TEXT, TIME, Name


def create(op: Operations, schema: str | None) -> None:
    op.create_table(
        "sagabox_saga_definitions",
        sa.Column("saga", Name(), primary_key=True),
        sa.Column("fingerprint", Name(16), primary_key=True),
        sa.Column("shape", TEXT, nullable=False),
        sa.Column("stored_at", TIME, nullable=False),
        schema=schema,
        **TABLE_OPTIONS,
    )
    op.create_table(
        "sagabox_sagas",
        sa.Column("saga", Name(), primary_key=True),
        sa.Column("id", Name(), primary_key=True),
        sa.Column("fingerprint", Name(16), nullable=False),
        sa.Column("status", Name(16), nullable=False),
        sa.Column("revision", sa.Integer(), nullable=False),
        sa.Column("pages", sa.Integer(), nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("updated_at", TIME, nullable=False),
        sa.Column("last_message", Name(), nullable=False),
        sa.Column("error", TEXT),
        sa.Column("data", TEXT, nullable=False),
        sa.Column("journal", BLOB, nullable=False),
        schema=schema,
        **TABLE_OPTIONS,
    )
    op.create_index(
        "sagabox_sagas_by_status", "sagabox_sagas", ["status", "saga", "created_at"], schema=schema
    )
    op.create_table(
        "sagabox_saga_pages",
        sa.Column("saga", Name(), primary_key=True),
        sa.Column("id", Name(), primary_key=True),
        sa.Column("page", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("journal", BLOB, nullable=False),
        schema=schema,
        **TABLE_OPTIONS,
    )
    op.create_table(
        "sagabox_saga_attempts",
        sa.Column("message", Name(), primary_key=True),
        schema=schema,
        **TABLE_OPTIONS,
    )
    op.create_table(
        "sagabox_saga_cancels",
        sa.Column("saga", Name(), primary_key=True),
        sa.Column("id", Name(), primary_key=True),
        sa.Column("message", Name(36), primary_key=True),
        sa.Column("reason", TEXT, nullable=False),
        schema=schema,
        **TABLE_OPTIONS,
    )
    op.create_table(
        "sagabox_barriers",
        sa.Column("command", Name(), primary_key=True),
        sa.Column("outcome", Name(16), nullable=False),
        sa.Column("reply", TEXT, nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        schema=schema,
        **TABLE_OPTIONS,
    )
    op.create_index("sagabox_barriers_by_age", "sagabox_barriers", ["created_at"], schema=schema)

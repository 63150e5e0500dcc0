"""The token buckets of shared rate limits."""

import sqlalchemy as sa
from alembic.operations import Operations

from .columns import TABLE_OPTIONS, TIME, Name


def create(op: Operations, schema: str | None) -> None:
    op.create_table(
        "sagabox_limits",
        sa.Column("name", Name(), primary_key=True),
        sa.Column("tokens", sa.Double(), nullable=False),
        sa.Column("counted_at", TIME, nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        schema=schema,
        **TABLE_OPTIONS,
    )

"""Revision 1: all tables."""

from alembic.operations import Operations

from . import lanes, limits, sagas


def upgrade(op: Operations, schema: str | None) -> None:
    for part in (lanes, sagas, limits):
        part.create(op, schema)

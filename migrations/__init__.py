"""The schema's revisions, installed as `outbox.migrations`. A released revision never changes."""

from collections.abc import Callable

from alembic.operations import Operations

from . import v1

REVISIONS: dict[int, Callable[[Operations, str | None], None]] = {1: v1.upgrade}

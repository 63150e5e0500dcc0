"""Patching the product from a test's side, and every way in which it commits."""

from functools import wraps

import sqlalchemy as sa
from sqlalchemy.engine.default import DefaultDialect

from outbox.store.dialects.libpq import Wire


def wrap(owner, name, around):
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs)))


def around_commits(around):
    """For the rest of the process, each commit is `around(commit, *args)`."""

    def if_it_commits(original, *args, **kwargs):
        if any(isinstance(text, str) and text.startswith("COMMIT") for text in args):
            return around(original, *args, **kwargs)
        return original(*args, **kwargs)

    wrap(DefaultDialect, "do_commit", around)
    wrap(Wire, "send", if_it_commits)
    wrap(sa.Connection, "exec_driver_sql", if_it_commits)

"""What a run writes down: the application's own tables, and journals for what has no database."""

import json
import os

import sqlalchemy as sa

from tests.support.databases import with_driver

metadata = sa.MetaData()


def _table(name, **columns):
    place = sa.Column("place", sa.Integer, primary_key=True)
    return sa.Table(name, metadata, place, *(sa.Column(column, kind) for column, kind in columns.items()))


NAME = sa.String(60)

accounts = sa.Table(
    "accounts",
    metadata,
    sa.Column("name", NAME, primary_key=True),
    sa.Column("written", sa.Integer, default=0),
)
writes = _table(
    "writes", token=NAME, topic=NAME, account=NAME, first=sa.Integer, size=sa.Integer, junk=sa.Integer
)
"""A run of numbered messages, committed with them. No handler ever accepts the one numbered `junk`."""
effects = _table("effects", handler=NAME, size=sa.Integer, entries=sa.Text)
"""A handler's transaction, with the account, number and token of each of its messages."""
orders = _table("orders", id=NAME, kind=NAME, fate=NAME)
"""A saga, committed with its start."""
steps = _table("steps", id=NAME, step=NAME)

GROUPS = {
    "bulk.posted": ["bulk"],  # a stream of its own, or on Redis every group would read through it
    "ledger.single": ["single", "mirror"],
    "ledger.later": ["later"],
}
"""The transactional handlers of each topic. The last topic is delayed, and so has no order."""
WATCHED = "ledger.single"
"""A handler outside any transaction gets this one too."""


def engine_for(url):
    patience = {"timeout": 60} if url.startswith("sqlite") else {}
    return sa.create_engine(with_driver(url), connect_args=patience, pool_pre_ping=True)


def note(folder, journal, *entry):
    """One write, so that lines from several processes do not mix, and survive a SIGKILL."""
    file = os.open(folder / f"{journal}.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    try:
        os.write(file, f"{json.dumps(entry)}\n".encode())
    finally:
        os.close(file)


def notes(folder, journal):
    path = folder / f"{journal}.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]

"""A table for the kit's tests to write to."""

import atexit
import socket

import sqlalchemy as sa

_reserved = socket.socket()
_reserved.bind(("127.0.0.1", 0))
atexit.register(_reserved.close)

PRODUCTION = f"postgresql://shop:secret@127.0.0.1:{_reserved.getsockname()[1]}/shop"
"""The port is ours and does not listen, so a test that reached for it would fail."""

metadata = sa.MetaData()
notes = sa.Table(
    "notes", metadata, sa.Column("n", sa.Integer, primary_key=True), sa.Column("text", sa.String(100))
)


def note(session, text):
    return session.execute(notes.insert().values(text=text))


def noted(harness, app=None):
    with harness.session(app) as session:
        return session.scalars(sa.select(notes.c.text).order_by(notes.c.n)).all()


def noting(text):
    def step(ctx):
        note(ctx.session, text)

    step.__name__ = text
    return step

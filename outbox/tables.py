"""The tables as queries see them. Their DDL is in the migrations. Times are seconds since the epoch."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, MetaData, Table, Text

PREFIX = "sagabox_"

metadata = MetaData()


def table(table_name: str, /, **columns: Any) -> Table:
    return Table(PREFIX + table_name, metadata, *(Column(name, kind) for name, kind in columns.items()))


MESSAGE_COLUMNS = {
    "part": Integer,
    "id": Text,
    "topic": Text,
    "key": Text,
    "body": LargeBinary,
    "headers": Text,
    "content_type": Text,
    "source": Text,  # NULL: this service
    "created_at": Double,
    "lifetime": Double,
    "attempt": Integer,
}

messages = table("messages", lane=Text, seq=BigInteger, crashes=Integer, **MESSAGE_COLUMNS)
"""Messages that are ready to deliver, in the order of `seq`."""

parked = table(
    "parked",
    ref=BigInteger,
    lane=Text,
    state=Text,
    due_at=Double,
    parked_at=Double,
    holds=Text,  # the key whose later messages wait behind this one
    seq=BigInteger,
    reason=Text,
    cause=Text,
    error=Text,
    **MESSAGE_COLUMNS,
)
"""Messages that wait: delayed, retrying, held behind another, dead, or discarded and not yet swept."""

history = table(
    "history",
    ref=BigInteger,
    lane=Text,
    outcome=Text,
    at=Double,
    size=Integer,
    terms=LargeBinary,
    messages=LargeBinary,
)
"""Sent, expired and discarded messages, a row for each batch."""

seen = table("seen", id=Text, scope=BigInteger, at=Double)
lanes = table("lanes", name=Text, paused=Boolean)
subscriptions = table("subscriptions", lane=Text, pattern=Text)
relays = table("relays", id=Text, started_at=Double, expires_at=Double, profile=Text)
leases = table("leases", duty=Text, part=Integer, owner=Text, epoch=BigInteger)
tallies = table("tallies", ref=BigInteger, lane=Text, at=Double, delivered=Integer, failed=Integer)
settings = table("settings", name=Text, value=Text)
version = table("version", version=Integer)

"""The saga tables as queries see them. Their DDL is in the migrations."""

from sqlalchemy import Double, Integer, LargeBinary, Text

from outbox.tables import table

definitions = table("saga_definitions", saga=Text, fingerprint=Text, shape=Text, stored_at=Double)

instances = table(
    "sagas",
    saga=Text,
    id=Text,
    fingerprint=Text,
    status=Text,
    revision=Integer,
    pages=Integer,
    created_at=Double,
    updated_at=Double,
    last_message=Text,  # its event is applied, though the message may not be settled yet
    error=Text,
    data=Text,
    journal=LargeBinary,  # the patches since the last page, as lines of JSON
)

pages = table("saga_pages", saga=Text, id=Text, page=Integer, journal=LargeBinary)
"""The older part of a long journal. A page never changes."""

attempts = table("saga_attempts", message=Text)
"""Attempts of calls that have begun and have no recorded outcome."""

cancels = table("saga_cancels", saga=Text, id=Text, message=Text, reason=Text)
"""Cancels that are queued, for a worker that is running steps and has yet to read their messages."""

barriers = table("barriers", command=Text, outcome=Text, reply=Text, created_at=Double)
"""What a participant did about each command."""

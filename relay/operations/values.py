"""Between what operators type or read, and what the tables hold."""

import base64
import re
from datetime import datetime
from typing import Any

from outbox.durations import Duration, seconds
from outbox.errors import ConfigurationError
from outbox.message import MAX_NAME_LENGTH, Message, storable
from outbox.topics import check_pattern
from relay.operations.results import Content

HIGHEST = 2**62
"""Above any `ref` or sequence number, and within what every database can compare."""

Moment = datetime | Duration
"""A time with its zone, or how long ago."""


def as_stored(text: object) -> str:
    """Text that any database can compare. What could not have been stored then fits nothing."""
    return storable(str(text), MAX_NAME_LENGTH + 1)


def is_pattern(topic: str) -> bool:
    return not {"*", "#"}.isdisjoint(topic.split("."))


def fixed_start(pattern: str) -> str:
    """What every topic that fits the pattern starts with."""
    return re.split(r"\.?[*#]", check_pattern(pattern))[0]


def content_of(message: Message[Any]) -> Content:
    body = bytes(message.body)
    try:
        text = body.decode()
    except UnicodeDecodeError:
        text = None
    return Content(
        payload=base64.b64encode(body).decode() if text is None else text,
        encoding="base64" if text is None else "text",
        size=len(body),
        content_type=message.content_type,
        headers=dict(message.headers),
        source=message.source or None,
    )


def timestamp(value: Moment, name: str, now: float) -> float:
    if isinstance(value, str) and re.match(r"\s*\d{4}-\d", value):
        try:
            value = datetime.fromisoformat(re.sub(r" ?(UTC|Z)$", "+00:00", value.strip().upper()))
        except ValueError:
            raise ConfigurationError(
                f"{name} must be a time such as 2031-05-17T14:30Z, or how long ago, such as 2h; "
                f"got {value!r:.60}."
            ) from None
    if not isinstance(value, datetime):
        return now - seconds(value.strip().removesuffix("ago") if isinstance(value, str) else value, name)
    if value.utcoffset() is None:
        raise ConfigurationError(
            f"{name} has no time zone, so it could mean several moments. "
            f"Write {value.isoformat()}Z for UTC, or add an offset such as +02:00."
        )
    return value.timestamp()

"""A message as a row of a lane."""

import zlib
from collections.abc import Mapping
from typing import Any

import msgspec
import sqlalchemy as sa

from outbox.message import NO_HEADERS, Message

OUTBOX = "outbox"
PARTITIONS = 64
BEFORE_ALL = -(2**62)
"""Lower than any sequence number. Rerouting gives messages negative ones."""


class Stored(Message[Any], gc=False):
    """A message with its place in a lane."""

    seq: int = 0
    part: int = 0
    crashes: int = 0


def partition(key: str | None, message_id: str) -> int:
    return zlib.crc32((key or message_id).encode()) % PARTITIONS


def dump_headers(headers: Mapping[str, str] | None) -> str | None:
    return msgspec.json.encode(dict(headers)).decode() if headers else None


def load_headers(text: str | None) -> Mapping[str, str]:
    return msgspec.json.decode(text, type=dict[str, str]) if text else NO_HEADERS


def row_of(lane: str, message: Message[Any]) -> dict[str, Any]:
    return {
        "lane": lane,
        "part": partition(message.key, message.id),
        "id": message.id,
        "topic": message.topic,
        "key": message.key,
        "body": message.body,
        "headers": dump_headers(message.headers),
        "content_type": message.content_type,
        "source": message.source,
        "created_at": message.timestamp,
        "lifetime": message.lifetime,
    }


def message_of(row: sa.Row[Any], own_source: str = "") -> Message[Any]:
    """The message in a whole row of the `messages` or `parked` table."""
    return Message(
        row.id,
        row.topic,
        row.key,
        row.body,
        load_headers(row.headers),
        row.content_type,
        own_source if row.source is None else row.source,
        row.created_at,
        row.lifetime,
        row.attempt,
    )

"""A message between the call that made it and its INSERT."""

import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from outbox import codec
from outbox.durations import Duration, seconds
from outbox.errors import ConfigurationError, InvalidMessage
from outbox.message import Key, check_headers, check_name, new_id
from outbox.store.appending import append, schedule
from outbox.store.rows import OUTBOX, dump_headers, partition
from outbox.topics import check_topic

header_sources: list[Callable[[Mapping[str, Any], Mapping[str, str]], Mapping[str, str]]] = []
"""Each is given a new message's row and headers, and returns more headers, such as the current trace's."""

_check_topic = lru_cache(maxsize=4096)(check_topic)


class Draft:
    """Checks everything that it is given at once, so that a mistake raises where it was made."""

    __slots__ = ("at", "delay", "max_size", "row")

    def __init__(
        self,
        topic: str,
        *,
        key: Key | None = None,
        headers: Mapping[str, str] | None = None,
        id: Key | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        expires: Duration | datetime | None = None,
        max_size: int = codec.MAX_SIZE,
        lane: str = OUTBOX,
    ) -> None:
        if headers is not None:
            headers = check_headers(headers)
        self.max_size = max_size
        self.delay = self.at = lifetime = None
        if delay is not None or at is not None or expires is not None:
            self.delay, self.at, lifetime = _timing(delay, at, expires)
        self.row: dict[str, Any] = {
            "lane": lane,
            "id": new_id() if id is None else check_name(id, "id"),
            "topic": str.__str__(_check_topic(topic)) if isinstance(topic, str) else check_topic(topic),
            "key": None if key is None else check_name(key, "key"),
            "headers": None,
            "lifetime": lifetime,
            "body": None,
            "content_type": None,
            "part": None,
        }
        for source in header_sources:
            headers = {**source(self.row, headers or {}), **(headers or {})}
        if headers:
            self.row["headers"] = dump_headers(headers)

    @property
    def id(self) -> str:
        return self.row["id"]  # type: ignore[no-any-return]

    def fill(self, payload: object) -> None:
        self.row["body"], self.row["content_type"] = codec.encode(payload, max_size=self.max_size)

    @property
    def is_plain(self) -> bool:
        """Plain drafts share one INSERT. Any other is asked to `insert` itself."""
        return not self.delay and self.at is None

    def insert(self, connection: sa.Connection) -> None:
        schedule(connection, self.row, delay=self.delay, at=self.at)


def write(connection: sa.Connection, drafts: Sequence[Draft]) -> None:
    ready = []
    for draft in drafts:
        row = draft.row
        row["part"] = partition(row["key"], row["id"])
        if draft.is_plain:
            ready.append(row)
        else:
            draft.insert(connection)
    append(connection, ready)


def _timing(
    delay: Duration | None, at: datetime | None, expires: Duration | datetime | None
) -> tuple[float | None, float | None, float | None]:
    if delay is not None and at is not None:
        raise InvalidMessage("Give delay= or at=, not both.")
    try:
        wait = None if delay is None else seconds(delay, "delay", zero=True)
        moment = None if at is None else _moment(at, "at")
        if isinstance(expires, datetime):
            lifetime: float | None = _moment(expires, "expires") - time.time()
        else:
            lifetime = None if expires is None else seconds(expires, "expires")
    except ConfigurationError as error:
        raise InvalidMessage(str(error)) from None
    due_in = wait if moment is None else moment - time.time()
    if lifetime is not None and due_in and lifetime <= due_in:
        raise InvalidMessage("The message would expire before it is due. expires= counts from now: raise it.")
    return wait, moment, lifetime


def _moment(value: datetime, name: str) -> float:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise InvalidMessage(
            f"{name}= must be a datetime with a time zone, such as datetime.now(UTC); got {value!r:.80}."
        )
    return value.timestamp()

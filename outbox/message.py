"""The message, as handlers and broker adapters see it, and the rules for its fields."""

import os
import re
import time
from collections.abc import Mapping
from datetime import datetime
from types import MappingProxyType
from typing import Any, Generic, cast
from uuid import UUID

import msgspec
from typing_extensions import TypeVar

from outbox import codec
from outbox.durations import moment
from outbox.errors import InvalidMessage

T = TypeVar("T", default=Any)
Key = str | int | UUID

MAX_NAME_LENGTH = 255
MAX_HEADER_BYTES = 8192
NO_HEADERS: Mapping[str, str] = MappingProxyType({})

_HEADER_NAME = re.compile(r"(?!ce[-_]|content-type$)[a-z0-9][a-z0-9_.-]{0,99}", re.IGNORECASE | re.ASCII)
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_UNDECODED: Any = object()


class _Decodable(msgspec.Struct, eq=False, kw_only=True):
    payload_type: Any = msgspec.field(default=Any)
    _payload: Any = _UNDECODED


class Message(_Decodable, Generic[T]):
    """One event or command. `Message[Order]` in a handler's signature decodes `payload` to `Order`."""

    id: str
    topic: str
    key: str | None = None
    body: bytes = b""
    headers: Mapping[str, str] = NO_HEADERS
    content_type: str = codec.JSON
    source: str = ""
    """The name of the service that wrote it."""
    timestamp: float = msgspec.field(default_factory=time.time)
    """`created_at`, in seconds since the epoch."""
    lifetime: float | None = None
    """Seconds after `timestamp` at which it expires."""
    attempt: int = 1

    @property
    def payload(self) -> T:
        if self._payload is _UNDECODED:
            self._payload = codec.decode(self.body, self.content_type, self.payload_type)
        return cast(T, self._payload)

    @property
    def created_at(self) -> datetime:
        return moment(self.timestamp)

    def typed(self, payload_type: Any) -> "Message[Any]":
        """A copy whose payload is decoded afresh, so that no attempt sees what another changed."""
        return msgspec.structs.replace(self, payload_type=payload_type, _payload=_UNDECODED)

    def __repr__(self) -> str:
        # Without the body, which must not reach logs.
        return f"Message(id={self.id!r}, topic={self.topic!r}, key={self.key!r}, attempt={self.attempt})"


def new_id() -> str:
    """A version 7 UUID. Ids that grow with time keep the dedupe index cheap to extend."""
    clock, noise = f"{time.time_ns() // 1_000_000:012x}", os.urandom(9).hex()
    return f"{clock[:8]}-{clock[8:]}-7{noise[:3]}-a{noise[3:6]}-{noise[6:]}"


def check_name(value: Key, what: str) -> str:
    """Return a key or id as text that every database stores exactly."""
    if not isinstance(value, str):
        if not isinstance(value, int | UUID) or isinstance(value, bool):
            raise InvalidMessage(f"The {what} must be text, an int or a UUID; got {type(value).__name__}.")
        value = str(value)
    if not 0 < len(value) <= MAX_NAME_LENGTH:
        raise InvalidMessage(
            f"The {what} has {len(value)} characters. Use 1 to {MAX_NAME_LENGTH}; hash a longer one."
        )
    if _UNSTORABLE.search(value):
        raise InvalidMessage(f"The {what} {value!r} holds NUL or invalid Unicode. Remove or escape it.")
    return str.__str__(value)  # the text of a str enum, not its name


def is_header_name(name: object) -> bool:
    return isinstance(name, str) and _HEADER_NAME.fullmatch(name) is not None


def check_headers(headers: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise InvalidMessage(f"headers must be a dict of text to text; got {type(headers).__name__}.")
    size = 0
    for name, value in headers.items():
        if not is_header_name(name):
            raise InvalidMessage(
                f"The header name {name!r:.80} is not legal. Use up to 100 letters, digits, '_', '.' and "
                "'-'; 'content-type' and names that start with 'ce-' belong to the envelope."
            )
        if not isinstance(value, str) or _UNSTORABLE.search(value):
            raise InvalidMessage(f"The header {name!r} must be text without NUL. Convert it with str().")
        size += len(name) + len(value.encode())
    if size > MAX_HEADER_BYTES:
        raise InvalidMessage(
            f"The headers take {size:,} bytes and the limit is {MAX_HEADER_BYTES:,}. "
            "Move the data to the payload."
        )
    return dict(headers)


def storable(text: str, limit: int) -> str:
    """Text from outside, cut and cleaned so that every database takes it."""
    return _UNSTORABLE.sub("\ufffd", text[:limit])

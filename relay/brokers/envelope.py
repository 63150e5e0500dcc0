"""A message as a CloudEvent in binary mode: attributes in headers, and the bare payload as the body."""

import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, unquote

from msgspec import to_builtins  # writes RFC 3339 several times as fast as isoformat

from outbox import codec
from outbox.message import MAX_NAME_LENGTH, NO_HEADERS, Message
from relay.brokers.names import digest

_PLAIN = "".join(chr(code) for code in range(0x21, 0x7F) if chr(code) not in '"%')
_is_plain = re.compile(f"[{re.escape(_PLAIN)}]*").fullmatch
_ATTRIBUTES = ("specversion", "id", "source", "type", "time", "partitionkey", "expirytime")
_LAST_MOMENT = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class Envelope:
    """One transport's spelling of the headers.

    `reserved` matches the header names that the transport acts on or adds. A user's header of such a
    name travels with its first letter percent-encoded. `escaped` is for transports whose header values
    are lines of ASCII.
    """

    def __init__(
        self,
        prefix: str = "ce-",
        *,
        content_type: str = "content-type",
        reserved: str = "(?!)",
        escaped: bool = False,
        other_prefixes: tuple[str, ...] = (),
    ) -> None:
        self._names = tuple(prefix + attribute for attribute in _ATTRIBUTES)
        self._content_type = content_type
        self._prefixes = tuple(start.lower() for start in (prefix, *other_prefixes, "ce-", "ce_"))
        self._is_reserved = re.compile(reserved).fullmatch
        self._escaped = escaped
        self._attributes = dict(zip(self._names, _ATTRIBUTES, strict=True))
        self._attributes[content_type] = self._attributes["content-type"] = "datacontenttype"

    def headers(self, message: Message[Any]) -> dict[str, str]:
        version, id_, source, type_, time_, key, expiry = self._names
        escaped = self._escaped
        headers = {
            version: "1.0",
            id_: escape(message.id) if escaped else message.id,
            source: (escape(message.source) if escaped else message.source) or "sagabox",
            type_: message.topic,
            time_: to_builtins(datetime.fromtimestamp(message.timestamp, UTC)),
            self._content_type: message.content_type,
        }
        if message.key is not None:
            headers[key] = escape(message.key) if escaped else message.key
        if message.lifetime is not None:
            headers[expiry] = to_builtins(datetime.fromtimestamp(message.timestamp + message.lifetime, UTC))
        for name, value in message.headers.items() if message.headers else ():
            if self._is_reserved(name) or name.lower().startswith(self._prefixes):
                name = f"%{ord(name[0]):02X}{name[1:]}"
            headers[name] = _escape_inside(value) if escaped else value
        return headers

    def message(
        self,
        headers: Mapping[str, str],
        body: bytes,
        *,
        id: str,
        topic: str,
        key: str | None = None,
        timestamp: float | None = None,
    ) -> Message[Any]:
        """Never raises. The keywords are what the broker knows, and stand in for missing attributes."""
        found: dict[str, str] = {}
        others: dict[str, str] = {}
        for name, value in headers.items():
            if attribute := self._attributes.get(name) or self._attribute(name):
                found[attribute] = _unescape(value) if self._escaped else value
            elif not self._is_reserved(name):
                others[_unescape(name)] = value
        found.pop("specversion", None)
        event_id, source = found.pop("id", ""), found.pop("source", "")
        if event_id and self._escaped:
            others = {name: _unescape(value) for name, value in others.items()}
        created = _moment(found.pop("time", ""))
        if created is None:
            created = timestamp if timestamp and 0 < timestamp < _LAST_MOMENT else time.time()
        expiry = _moment(found.pop("expirytime", ""))
        topic, key = found.pop("type", "") or topic, found.pop("partitionkey", key) or None
        content_type = found.pop("datacontenttype", "") or codec.JSON
        return Message(
            event_id or (id if len(id) <= MAX_NAME_LENGTH else digest(id)),
            topic,
            key,
            body,
            (found | others) or NO_HEADERS,  # what is left in `found` are extension attributes
            content_type,
            source,
            created,
            None if expiry is None else round(expiry - created, 6),
        )

    def _attribute(self, name: str) -> str | None:
        name = name.lower()
        if name == "content-type":
            return "datacontenttype"
        return next((name[len(start) :] for start in self._prefixes if name.startswith(start)), None)


def text(value: object) -> str:
    """A foreign header as text. Bytes that are not UTF-8 stay distinct."""
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)


def escape(value: str) -> str:
    """Percent-encode as the HTTP and NATS bindings of CloudEvents require."""
    return value if _is_plain(value) else quote(value, safe=_PLAIN)


def _escape_inside(value: str) -> str:
    """As `escape`, but keep what a plain header can hold, for readers that do not decode."""
    return quote(value, safe=_PLAIN + ('" ' if value == value.strip() else '"'))


def _unescape(value: str) -> str:
    return unquote(value, errors="backslashreplace") if "%" in value else value


def _moment(value: str) -> float | None:
    if not value:
        return None
    try:
        moment = datetime.fromisoformat(value.upper())
        seconds = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        return None
    return seconds if 0 <= seconds < _LAST_MOMENT else None

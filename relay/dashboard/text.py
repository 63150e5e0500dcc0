"""Values as a person reads them."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
from markupsafe import Markup

from relay.operations import Content
from relay.words import escaped, span

_MOST_CHARACTERS = 100_000
_DEEPEST = 100
_TONES = {
    "good": ("flowing", "sent", "done", "completed"),
    "active": ("ready", "running", "started", "waiting", "signal", "operator retry", "operator skip"),
    "warn": ("paused", "behind", "retrying", "held", "compensating", "failed", "undo failed", "cancel"),
    "bad": (
        "breaker open",
        "unserved",
        "dead",
        "stuck",
        "rejected",
        "unknown",
        "timed out",
        "undo timed out",
    ),
    "undone": ("undone", "compensated"),
}


def visible(value: object) -> object:
    """Every expression of every template goes through this, before it is escaped."""
    if value is None:
        return ""
    if not isinstance(value, str):
        return value
    shown = escaped(value, keep="\t\n")
    return Markup(shown) if isinstance(value, Markup) else shown


def tone(word: str) -> str:
    """The colour of a state or event."""
    return next((name for name, words in _TONES.items() if word in words), "muted")


def number(value: float) -> str:
    return f"{value:,.0f}"


def rate(per_second: float) -> str:
    if per_second >= 10 or not per_second:
        return number(per_second)
    return f"{per_second:.1f}" if per_second >= 0.1 else "<0.1"


def timestamp(moment: datetime | float) -> float:
    return moment.timestamp() if isinstance(moment, datetime) else moment


def relative(moment: datetime | float, now: datetime | float) -> str:
    age = timestamp(now) - timestamp(moment)
    if abs(age) < 1:
        return "just now"
    return f"{span(age)} ago" if age > 0 else f"in {span(-age)}"


def clock(moment: datetime | float, pattern: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return datetime.fromtimestamp(timestamp(moment), UTC).strftime(pattern)


class Shown(NamedTuple):
    text: str
    left_out: int


def _body(raw: bytes, most: int = _MOST_CHARACTERS) -> Shown:
    """JSON indented with its numbers untouched, and other text as it is."""
    if len(raw) <= most and _depth(raw) <= _DEEPEST:  # indenting grows with the depth squared
        with suppress(msgspec.DecodeError, RecursionError):
            raw = msgspec.json.format(raw, indent=2)
    text = raw.decode(errors="backslashreplace")
    return Shown(text[:most], max(len(text) - most, 0))


def payload(content: Content, most: int = _MOST_CHARACTERS) -> Shown:
    return _body(content.payload.encode(), most)


def plain(data: object) -> Shown:
    return _body(msgspec.json.encode(data))


def _depth(raw: bytes) -> int:
    depth = deepest = 0
    for bracket in re.findall(rb"[][{}]", raw):
        depth += 1 if bracket in b"[{" else -1
        deepest = max(deepest, depth)
    return deepest

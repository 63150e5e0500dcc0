"""Durations as people write them: seconds, a timedelta, or text such as "1h30m"."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from outbox.errors import ConfigurationError

Duration = float | timedelta | str

LONGEST = 100 * 365 * 86400

_UNITS = {
    name: size
    for size, names in {
        0.001: "ms msec msecs millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = re.compile(rf"({_NUMBER}) *([a-z]+)(?:, | *)")


def seconds(value: Duration, name: str, *, zero: bool = False) -> float:
    """Return `value` in seconds, or raise an error that names the option."""
    amount: float | None = None
    if isinstance(value, timedelta):
        amount = value.total_seconds()
    elif isinstance(value, str):
        amount = _parse(value.strip().lower())
    elif isinstance(value, int | float) and not isinstance(value, bool):
        amount = value
    elif isinstance(value, Decimal) and value.is_finite():
        amount = float(value)
    if amount is None:
        raise ConfigurationError(
            f"{name} must be seconds, a timedelta, or text such as '500ms', '30s', '5m', '1h30m' or '7d'; "
            f"got {value!r:.60}."
        )
    if not (0 < amount <= LONGEST or (zero and amount == 0)):
        least = "zero or more" if zero else "more than zero"
        raise ConfigurationError(f"{name} must be {least}, and at most 100 years; got {value!r:.60}.")
    return float(amount)


def _parse(text: str) -> float | None:
    if not 0 < len(text) <= 100:
        return None
    if re.fullmatch(f"-?{_NUMBER}", text):
        return float(text)
    terms = _TERM.findall(text)
    if _TERM.sub("", text) or any(unit not in _UNITS for _, unit in terms):
        return None
    return sum(float(number) * _UNITS[unit] for number, unit in terms)


def moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)

"""Checks of the options that several policies take."""

from collections.abc import Callable, Collection
from typing import Any

from outbox.errors import ConfigurationError
from outbox.resilience.calls import is_async

Errors = type[Exception] | Collection[type[Exception]] | Callable[[Exception], bool]


def whole_number(value: int, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ConfigurationError(f"{name} must be a whole number, 1 or more; got {value!r:.60}.")
    return value


def error_filter(on: Errors, name: str) -> Callable[[Exception], bool]:
    if callable(on) and not isinstance(on, type) and not is_async(on):
        return on
    kinds: Any = tuple(on) if isinstance(on, Collection) else getattr(on, "__args__", (on,))  # A | B
    if not kinds or not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise ConfigurationError(
            f"{name} must be an exception class, a tuple of them, or a `def` that takes the error and "
            f"returns a bool; got {on!r:.60}."
        )
    return lambda error: isinstance(error, kinds)

"""A saga's data, results and items, as JSON text and back."""

import datetime
import typing
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from outbox import codec
from outbox.errors import InvalidMessage, UsageError
from outbox.outcomes import Reject

MAX_ITEMS = 10_000

_SCALARS = (Decimal, UUID, bytes, datetime.datetime, datetime.date, datetime.time, datetime.timedelta)


def dump(value: object, what: str) -> str:
    if value is None:
        return "null"
    try:
        body = codec.to_json(value)
    except InvalidMessage as error:
        raise InvalidMessage(str(error).replace("The payload", what, 1)) from None
    if len(body) > codec.MAX_SIZE:
        raise InvalidMessage(
            f"{what} is {len(body):,} bytes and the limit is {codec.MAX_SIZE:,}. "
            "Store the data elsewhere and pass a reference."
        )
    return body.decode()


def load(text: str, into: Any, what: str) -> Any:
    """Stored text that does not fit its type is a bug to fix and retry, never a step's own refusal."""
    try:
        if into is bytes:
            return msgspec.json.decode(text, type=bytes)
        return codec.decode(text.encode(), into=into)
    except (Reject, msgspec.ValidationError) as error:
        raise UsageError(f"{str(error).replace('The payload', what, 1)}. Correct it or its type.") from None


class Items:
    """Keeps the type of a ForEach's items, which usually come from a lambda with no annotation.

    Each is stored with the name of its class. The name is only ever looked up among the types that the
    saga's own annotations mention, so nothing in the database decides what is imported.
    """

    def __init__(self, annotations: Iterable[Any]) -> None:
        self._classes: dict[str, type] = {}
        for annotation in (*annotations, *_SCALARS):
            self._collect(annotation)

    def _collect(self, annotation: Any) -> None:
        for argument in typing.get_args(annotation):
            self._collect(argument)
        kind = typing.get_origin(annotation) or annotation
        if not isinstance(kind, type) or kind in self._classes.values():
            return
        if kind.__module__ not in ("builtins", "typing", "types", "collections.abc") or kind is bytes:
            self._classes.setdefault(kind.__qualname__, kind)
            if hasattr(kind, "model_fields"):
                fields = [field.annotation for field in kind.model_fields.values()]
            else:
                fields = list(typing.get_type_hints(kind).values())
            for field in fields:
                self._collect(field)

    def dump(self, items: Any, step: str) -> tuple[str, ...]:
        what = f"An item of {step}"
        if not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping):
            raise InvalidMessage(f"The items of {step} must be a list; got {type(items).__name__}.")
        stored: list[str] = []
        size = 0
        for item in items:
            stored.append(text := dump(self._tag(item), what))
            size += len(text)
            if len(stored) > MAX_ITEMS or size > 10 * codec.MAX_SIZE:
                raise InvalidMessage(
                    f"{step} has more than {MAX_ITEMS:,} items, or 10 MB of them. Make each item a batch of "
                    "ids, or start a saga for each."
                )
        return tuple(stored)

    def _tag(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (str, int, float, bool):
            return value
        if self._classes.get(kind.__qualname__) is kind:
            return [kind.__qualname__, value]
        if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
            return ["tuple" if isinstance(value, tuple) else "list", [self._tag(part) for part in value]]
        if isinstance(value, dict):
            return ["dict", [self._tag(pair) for pair in value.items()]]
        raise InvalidMessage(
            f"A ForEach cannot restore an item of type {kind.__name__}. Annotate its function, as in "
            f"`def items(ctx) -> list[{kind.__name__}]`, or return plain values."
        )

    def load(self, text: str) -> Any:
        return self._untag(msgspec.json.decode(text))

    def _untag(self, stored: Any) -> Any:
        if not isinstance(stored, list):
            return stored
        name, value = stored
        if container := {"list": list, "tuple": tuple, "dict": dict}.get(name):
            return container(map(self._untag, value))
        if name not in self._classes:
            raise UsageError(f"An item was stored as {name}, which this saga no longer names. Restore it.")
        return load(msgspec.json.encode(value).decode(), self._classes[name], "The item")

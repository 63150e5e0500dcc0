"""Payloads to bytes and back. JSON or raw bytes; never pickle."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec

from outbox.errors import InvalidMessage
from outbox.outcomes import Reject

JSON = "application/json"
BINARY = "application/octet-stream"
MAX_SIZE = 1_000_000

_CONTAINERS = (dict, list, tuple)


def encode(payload: object, *, max_size: int = MAX_SIZE) -> tuple[bytes, str]:
    """Return the body and its content type."""
    if isinstance(payload, bytes | bytearray | memoryview):
        if (size := memoryview(payload).nbytes) <= max_size:
            return bytes(payload), BINARY
    elif (size := _least_size(payload, max_size)) <= max_size:
        body = to_json(payload)
        if (size := len(body)) <= max_size:
            return body, JSON
    raise InvalidMessage(
        f"The payload is at least {size:,} bytes, or contains itself, and the limit is {max_size:,}. Store "
        "the data elsewhere and send a reference, or pass a larger max_size= if your broker allows it."
    )


def _least_size(payload: object, limit: int) -> int:
    """A lower bound that stops past `limit`. The encoder cannot stop, and shared parts multiply in it."""
    size, todo = 0, [payload]
    for value in todo:
        kind = type(value)
        if kind is str or kind is bytes:
            size += len(value)  # type: ignore[arg-type]
        elif isinstance(value, _CONTAINERS):
            size += 2 * len(value)
            if size > limit:
                break
            todo += value.values() if isinstance(value, dict) else value
    return size


def to_json(value: object) -> bytes:
    try:
        body = _encoder.encode(value)
        if b"null" in body:  # msgspec writes NaN and infinity as null, which would change the value unseen
            _refuse_non_finite(msgspec.to_builtins(value, enc_hook=_dump_model))
    except RecursionError:
        raise InvalidMessage("The payload is nested too deeply, or contains itself. Flatten it.") from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        reason = "it holds text that is not valid Unicode" if isinstance(error, UnicodeError) else error
        raise InvalidMessage(
            f"The payload cannot be encoded: {reason}. Use JSON-like values, a dataclass, a msgspec struct, "
            "a Pydantic model or bytes."
        ) from None
    return body


def decode(body: bytes, content_type: str = JSON, into: Any = Any) -> Any:
    """Decode `body` into the type `into`. A body that does not fit raises `Reject`."""
    if into is bytes or (into is Any and "json" not in content_type.lower()):
        return body
    try:
        return decoder(into)(body)
    except RecursionError:
        raise Reject("The payload is nested too deeply.") from None
    except (ValueError, msgspec.DecodeError) as error:
        expected = "JSON" if into is Any else getattr(into, "__name__", into)
        raise Reject(f"The payload does not fit {expected}: {_without_values(error)}") from None


@lru_cache(maxsize=1024)
def decoder(into: Any) -> Callable[[bytes], Any]:
    from_json: Callable[[bytes], Any] | None = getattr(into, "model_validate_json", None)
    return from_json or msgspec.json.Decoder(into, dec_hook=_load_model).decode


def _dump_model(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"{type(value).__name__} has no JSON form")
    return value.model_dump(mode="json", by_alias=True)


def _load_model(model: Any, value: Any) -> Any:
    if model is object:
        return value
    if not hasattr(model, "model_validate_json"):
        raise TypeError(f"{model.__name__} has no JSON form")
    return model.model_validate_json(msgspec.json.encode(value))


def _refuse_non_finite(value: object) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON has no {value}")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _refuse_non_finite(item)


def _without_values(error: Exception) -> str:
    """Pydantic quotes the input in its errors, and errors reach the logs."""
    if not hasattr(error, "errors"):
        return str(error)
    return "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())


_encoder = msgspec.json.Encoder(enc_hook=_dump_model)

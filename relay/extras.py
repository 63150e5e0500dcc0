"""Names whose libraries come with an extra, and so are imported on first use."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from outbox.errors import ConfigurationError


@contextmanager
def needing(extra: str, what: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"{what} needs the module {error.name!r}. Run: pip install 'sagabox[{extra}]'"
        ) from error


def optional(module: str, name: str, extra: str) -> Any:
    with needing(extra, name):
        return getattr(import_module(module), name)

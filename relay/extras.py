"""Names whose libraries come with an extra, and so are imported on first use."""

from importlib import import_module
from typing import Any

from outbox.errors import ConfigurationError


def optional(module: str, name: str, extra: str) -> Any:
    try:
        return getattr(import_module(module), name)
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"{name} needs the module {error.name!r}. Run: pip install 'sagabox[{extra}]'"
        ) from error

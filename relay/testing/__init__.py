"""Test handlers and sagas on the real engine, with no servers and no waiting."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relay.testing.contents import Waiting
    from relay.testing.exploring import explore
    from relay.testing.harness import Harness
    from relay.testing.stories import ExplorationFailed, Run

__all__ = ["ExplorationFailed", "Harness", "Run", "Waiting", "explore"]

_HOMES = {
    "ExplorationFailed": "stories",
    "Harness": "harness",
    "Run": "stories",
    "Waiting": "contents",
    "explore": "exploring",
}


def __getattr__(name: str) -> Any:
    # On first use, since every start of pytest imports this package for its plugin.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

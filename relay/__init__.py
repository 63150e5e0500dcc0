"""The worker: it sends the outbox to brokers, and runs handlers and sagas."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relay.app import Relay
    from relay.operations import Operations
    from relay.routing import Route

__all__ = ["Operations", "Relay", "Route"]

_HOMES = {"Operations": "relay.operations", "Relay": "relay.app", "Route": "relay.routing"}


def __getattr__(name: str) -> Any:
    # On first use, so that `relay --help` and the pytest plugin need not load SQLAlchemy.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

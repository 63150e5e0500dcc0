"""The worker: it sends the outbox to brokers, and runs handlers and sagas."""

from relay.app import Relay
from relay.routing import Route

__all__ = ["Relay", "Route"]

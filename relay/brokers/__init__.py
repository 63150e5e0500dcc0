"""Broker adapters, chosen by URL. A client library is imported only when its adapter is asked for."""

from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from outbox.broker import Broker
from outbox.errors import ConfigurationError
from relay.brokers.urls import scheme_of
from relay.extras import optional

if TYPE_CHECKING:
    from relay.brokers.kafka import KafkaBroker
    from relay.brokers.nats import NatsBroker
    from relay.brokers.rabbitmq import RabbitMQBroker
    from relay.brokers.redis import RedisBroker
    from relay.brokers.sns import SnsBroker
    from relay.brokers.sqs import SqsBroker
    from relay.brokers.webhook import WebhookBroker

__all__ = [
    "KafkaBroker",
    "NatsBroker",
    "RabbitMQBroker",
    "RedisBroker",
    "SnsBroker",
    "SqsBroker",
    "WebhookBroker",
    "from_url",
]

ENTRY_POINT_GROUP = "sagabox.brokers"

# Class name: its module, its extra and its URL schemes.
_ADAPTERS = {
    "RedisBroker": ("redis", "redis", ("redis", "rediss")),
    "RabbitMQBroker": ("rabbitmq", "rabbitmq", ("amqp", "amqps")),
    "KafkaBroker": ("kafka", "kafka", ("kafka", "kafkas")),
    "NatsBroker": ("nats", "nats", ("nats", "nats+tls", "tls")),
    "SqsBroker": ("sqs", "aws", ("sqs",)),
    "SnsBroker": ("sns", "aws", ("sns",)),
    "WebhookBroker": ("webhook", "http", ("http", "https")),
}
_SCHEMES = {scheme: name for name, (_, _, schemes) in _ADAPTERS.items() for scheme in schemes}


def from_url(url: str) -> Broker:
    """Make the adapter that the URL's scheme names. This opens no connection."""
    scheme = scheme_of(url)
    if scheme in _SCHEMES:
        make = __getattr__(_SCHEMES[scheme])
    else:
        plugins = {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
        if scheme not in plugins:
            known = ", ".join(f"{name}://" for name in sorted({*_SCHEMES, *plugins}))
            raise ConfigurationError(
                f"No broker adapter serves {scheme}:// URLs. Use one of {known}, or name no broker to "
                "use the database as the broker."
            )
        make = plugins[scheme].load()
    broker: Broker = make(scheme + url.strip()[len(scheme) :])
    return broker


def __getattr__(name: str) -> Any:
    if name not in _ADAPTERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, extra, _ = _ADAPTERS[name]
    return optional(f"{__name__}.{module}", name, extra)

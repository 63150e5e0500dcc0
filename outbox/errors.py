"""The exceptions that sagabox raises."""


class SagaboxError(Exception):
    """The root of our exceptions. The text names the cause and the remedy."""


class ConfigurationError(SagaboxError, ValueError):
    """An option, URL or declaration cannot work."""


class InvalidMessage(SagaboxError, ValueError):
    """A topic, key, id, header or payload cannot be stored or sent."""


class SchemaError(SagaboxError):
    """The tables are missing, or belong to another version."""


class UsageError(SagaboxError):
    """A call would break a guarantee."""


class Backlogged(SagaboxError):
    """The outbox is further behind than the writer accepts."""

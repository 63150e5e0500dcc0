"""The contract of a broker adapter. An adapter only translates: order, retry and dedupe are the relay's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from outbox.message import Message


class Consumer(ABC):
    """One group's reading position. The relay keeps one open for a group, under a lease.

    It starts with what earlier consumers left unacknowledged. The predecessor may only be paused, and
    may receive once more before it learns that it lost the lease: that must not reorder this one.
    """

    @abstractmethod
    async def receive(self, limit: int, wait: float) -> Sequence[Message[Any]]:
        """Up to `limit` messages, in stream order. After `wait` seconds with none, returns none.

        That must mean that nothing waits in the broker, since `until_idle` relies on it.
        Topics that the group did not ask for may be among them. Raising closes this consumer.
        """

    @abstractmethod
    async def acknowledge(self) -> None:
        """Everything received so far is committed to the database. Called after each non-empty batch."""


class Broker(ABC):
    """Only `publish` is required. Every method runs on the relay's event loop, and may overlap others."""

    stops_key_on_failure = False
    """True if a failure stops the rest of its key. A batch may then hold several messages of one key."""

    ordered = True
    """False if consumers may get one key's messages in another order than they were published."""

    batch_size = 1000
    """The most messages in one call of `publish`."""

    @property
    def kind(self) -> str:
        """The name under which the database records where its outbox goes."""
        return type(self).__name__

    @abstractmethod
    async def publish(self, messages: Sequence[Message[Any]]) -> Mapping[str, Exception] | None:
        """Return None when all are durably stored, else the failures by message id.

        `Reject` is permanent, `Unrouted` means that nobody would get it, `RetryLater` spends no attempt,
        and any other exception spends one. Raising means an outage with unknown outcome, and spends none.
        A call that takes too long is cancelled.
        """

    async def open(self) -> None:  # noqa: B027
        """Connect. Called until it succeeds, before any other method; later reconnects are the adapter's."""

    async def close(self) -> None:  # noqa: B027
        """Disconnect. `open` may be called again, on another event loop."""

    async def subscribe(self, group: str, patterns: Sequence[str]) -> None:  # noqa: B027
        """Make the broker keep these topics for the group from now on. Idempotent; it only ever adds."""

    async def unsubscribe(self, group: str, patterns: Sequence[str], kept: Sequence[str]) -> None:  # noqa: B027
        """Stop keeping `patterns` for the group, which still wants `kept`. With none kept, forget it."""

    def consume(self, group: str, patterns: Sequence[str]) -> AbstractAsyncContextManager[Consumer]:
        """Open the group's consumer, after `subscribe`. Leave it out if the broker only publishes."""
        raise NotImplementedError

    async def diagnose(self) -> Sequence[str]:
        """Server settings that put messages at risk, each as a sentence with its remedy."""
        return ()

    @property
    def can_consume(self) -> bool:
        return type(self).consume is not Broker.consume

"""The two places where a test can watch a saga and break it: calls of the user's functions, and commits."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from relay.delivery.target import call


class Site(NamedTuple):
    saga: str
    """Empty in a participant."""
    id: str
    step: str
    """A step's path, or "" for a commit that only applies an event."""
    stage: str
    """A `saga.state.Stage`; or, for commits, also "event", and "begin" before an attempt of a call."""
    kind: str
    """"local" in a transaction, "call" outside one, or "participant"."""


class Probe:
    """Does nothing. Put a subclass in `app.sagas.probe`. Its methods run on threads and on the event loop."""

    def around_call(self, site: Site) -> AbstractContextManager[None]:
        """Raise on entry for a failure before the function's effect, or on exit for one after it."""
        return nullcontext()

    def before_commit(self, site: Site) -> None:
        """Raise `Conflict` here or in `after_commit` to act as a crash: the message is delivered again."""

    def after_commit(self, site: Site) -> None:
        pass

    def call(
        self, site: Site, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        with self.around_call(site):
            return call(function, args, kwargs, f"A function of {site.step}")

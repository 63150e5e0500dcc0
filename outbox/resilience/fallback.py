"""A second-best answer, never a silent one."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from outbox.errors import ConfigurationError, UsageError
from outbox.outcomes import Reject, RetryLater
from outbox.resilience.calls import Call, Guard, Proceed, is_async
from outbox.resilience.errors import Refused
from outbox.resilience.events import log, record
from outbox.resilience.options import Errors, error_filter


def can_be_masked(error: Exception) -> bool:
    """A `Reject` is an answer, a plain `RetryLater` a request, and our own errors are bugs to fix."""
    return isinstance(error, Refused) or not isinstance(
        error, Reject | RetryLater | ConfigurationError | UsageError
    )


class Fallback(Guard):
    """When the call fails or is refused, return `alternative`, with a log line and a count.

    A callable gets the same arguments, and the exception too if it has a parameter named `error`.
    `on` narrows the failures that it covers. `Reject` and a plain `RetryLater` always pass.
    """

    def __init__(self, alternative: object, *, on: Errors = Exception, name: str | None = None) -> None:
        self.alternative = alternative
        self.name = name
        self._matches = error_filter(on, "Fallback's on")
        self._wants_error = callable(alternative) and "error" in _parameters(alternative)

    def __repr__(self) -> str:
        return f"Fallback({getattr(self.alternative, '__qualname__', '...')})"

    def _check(self, name: str, blocking: bool) -> None:
        if blocking and is_async(self.alternative):
            raise ConfigurationError(f"{name} is a `def`, so its fallback must be a `def` too.")

    def _covers(self, error: Exception) -> bool:
        return can_be_masked(error) and (isinstance(error, Refused) or self._matches(error))

    def _stand_in(self, error: Exception, name: str) -> Callable[..., Any]:
        name = self.name or name
        # Only the class: the text of an error may hold a payload or a password.
        log.warning("%s failed with %s, so its fallback answers", name, type(error).__name__)
        record("fallback", name)
        alternative = self.alternative
        if not callable(alternative):
            return lambda *args, **kwargs: alternative
        return functools.partial(alternative, error=error) if self._wants_error else alternative

    async def _run(self, call: Call, proceed: Proceed) -> Any:
        try:
            return await proceed()
        except Exception as error:
            if not self._covers(error):
                raise
            result = self._stand_in(error, call.name)(*call.args, **call.kwargs)
            return await result if not call.blocking and inspect.isawaitable(result) else result


def _parameters(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # Some builtins have no signature.
        return []

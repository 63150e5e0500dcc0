"""A user's function, with the policy that it runs under."""

import inspect
import sys
import typing
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from outbox.durations import Duration
from outbox.errors import ConfigurationError
from outbox.message import Message
from outbox.resilience import Guard, Retry
from outbox.resilience.calls import is_async
from outbox.resilience.gate import Gate, Role

Function = Callable[..., Any]


class Action:
    def __init__(
        self,
        function: Function,
        *,
        name: str,
        role: Role = "step",
        transactional: bool = True,
        takes: tuple[str, ...] = ("ctx",),
        policy: Guard | None = None,
        retry: Retry | None = None,
        timeout: Duration | None = None,
    ) -> None:
        check_function(function, name, takes)
        self.function = function
        self.is_async = is_async(function)
        self.gate = Gate(
            policy,
            name=name,
            role=role,
            function=function,
            transactional=transactional,
            retry=retry,
            timeout=timeout,
        )

    @cached_property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)

    @cached_property
    def returns(self) -> Any:
        return annotation(self.function, "return")

    @cached_property
    def payload_type(self) -> Any:
        """The `T` of a function that takes a session and a `Message[T]`."""
        return next(iter(typing.get_args(annotation(self.function, self.parameters[1]))), Any)

    def extras(self, **offered: Callable[[], Any]) -> dict[str, Any]:
        """The optional arguments that the function asks for by name."""
        return {name: value() for name, value in offered.items() if name in self.parameters[2:]}


def check_function(function: object, what: str, takes: tuple[str, ...]) -> None:
    """`takes` names up to two positional arguments, and then any that the function may ask for by name."""
    if not callable(function) or isinstance(function, type):
        raise ConfigurationError(f"{what} must be a function, not called yet; got {function!r:.60}.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigurationError(f"{what} is a generator, whose body would never run. Return a value.")
    signature = inspect.signature(function)
    extras = {name: None for name in takes[2:] if name in signature.parameters}
    try:
        signature.bind(*takes[:2], **extras)
    except TypeError:
        raise ConfigurationError(
            f"{what} must take ({', '.join(takes[:2])}); it takes {signature}."
        ) from None


def name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def annotation(function: Any, parameter: str) -> Any:
    """One annotation, resolved alone: the others may name things that only a type checker imports."""
    signature = inspect.signature(function)
    written = (
        signature.return_annotation if parameter == "return" else signature.parameters[parameter].annotation
    )
    if written is signature.empty:
        return Any
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function)
    scope = {"Message": Message} | (
        getattr(function, "__globals__", None) or vars(sys.modules[type(function).__module__])
    )
    holder = type("Holder", (), {"__annotations__": {"value": written}})
    try:
        return typing.get_type_hints(holder, scope, scope)["value"]
    except NameError as error:
        raise ConfigurationError(
            f"The annotation {written!r} of {name_of(function)} cannot be resolved: {error}. "
            "Define or import that type at the top of its module."
        ) from None

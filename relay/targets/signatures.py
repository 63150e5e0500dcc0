"""What a handler's signature asks for."""

import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from outbox import codec
from outbox.errors import ConfigurationError
from outbox.message import Message
from outbox.resilience.calls import is_async
from saga import actions


@dataclass(frozen=True, slots=True)
class Signature:
    name: str
    is_async: bool
    session_at: int | None
    """The position of the session among the two arguments, if it takes one."""
    payload_type: Any
    wants_list: bool

    def arguments(self, session: object, message: object) -> tuple[object, object]:
        return (session, message) if self.session_at == 0 else (message, session)


def read_signature(function: Callable[..., Any]) -> Signature:
    name = actions.name_of(function)
    parameters = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and (parameter.default is parameter.empty or parameter.name == "session")
    ]
    generates = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    if generates or len(parameters) not in (1, 2) or any(p.kind is p.KEYWORD_ONLY for p in parameters):
        raise ConfigurationError(f"The handler {name} must be a function of (session, message) or (message).")
    if [parameter.name for parameter in parameters] == ["session"]:
        raise ConfigurationError(f"The handler {name} takes no message. Write {name}(session, message).")
    session_at = None
    if len(parameters) == 2:
        session_at = int(parameters[1].name == "session")
        _check_session(name, is_async(function), parameters.pop(session_at).annotation)

    annotation = actions.annotation(function, parameters[0].name)
    wants_list = typing.get_origin(annotation) not in (None, Message) and bool(typing.get_args(annotation))
    if wants_list:
        annotation = typing.get_args(annotation)[0]
    if annotation not in (Any, Message, list) and typing.get_origin(annotation) is not Message:
        shown = getattr(annotation, "__name__", annotation)
        raise ConfigurationError(f"The handler {name} is given a Message. Annotate it as Message[{shown}].")
    payload_type = next(iter(typing.get_args(annotation)), Any)
    try:
        codec.decoder(payload_type)
    except (TypeError, NameError) as error:
        raise ConfigurationError(f"The payload type of {name} cannot be decoded from JSON: {error}") from None
    return Signature(name, is_async(function), session_at, payload_type, wants_list or annotation is list)


def _check_session(name: str, asynchronous: bool, annotation: object) -> None:
    given, other = (AsyncSession, Session) if asynchronous else (Session, AsyncSession)
    if annotation in (other, other.__name__):
        raise ConfigurationError(
            f"The handler {name} is given {given.__name__}, not {other.__name__}: "
            "`def` goes with Session, and `async def` with AsyncSession."
        )

"""The other service's side of a `Command`: handlers that answer, behind a barrier."""

from collections.abc import Callable
from functools import update_wrapper
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, ParamSpec, TypeVar

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from outbox.durations import Duration
from outbox.errors import ConfigurationError
from outbox.message import Message
from outbox.outcomes import Reject
from outbox.resilience import Guard, Retry, deadline
from outbox.resilience.gate import refuse_fake_success
from outbox.writing.publish import enlist
from relay.sagas.probe import Site
from saga import barrier, values, wire
from saga.actions import Action, name_of
from saga.steps import declared_topic

if TYPE_CHECKING:
    from relay.app import Relay

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

_FORGOTTEN = "The command is older than this service's records, which have been pruned."


class Participant(Generic[P, R]):
    """What `@app.command` makes of a function. It can still be called as before."""

    def __init__(self, app: "Relay", function: Callable[P, R], action: Action) -> None:
        update_wrapper(self, function)
        self._app, self._function, self._action = app, function, action

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def undo(
        self,
        topic: str,
        *,
        group: str | None = None,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        concurrency: int | None = None,
        policy: Guard | None = None,
    ) -> Callable[[F], F]:
        """Run the decorated function at most once, and only if the command had its effect.

        It gets the command's payload, and what the command returned if it has a parameter named `result`.
        """

        def register(function: F) -> F:
            action = Action(
                function, name=name_of(function), role="undo", takes=("session", "message", "result")
            )
            options = {"retry": retry, "timeout": timeout, "concurrency": concurrency, "policy": policy}
            _Answerer(self._app, action, undoes=self._action).register(topic, group, options)
            return function

        _check_topic(topic, "@book.undo('courier.cancel')")
        return register


def command(
    app: "Relay", topic: str, group: str | None, options: dict[str, Any]
) -> Callable[[Callable[P, R]], Participant[P, R]]:
    def register(function: Callable[P, R]) -> Participant[P, R]:
        action = Action(function, name=name_of(function), takes=("session", "message"))
        _Answerer(app, action, undoes=None).register(topic, group, options)
        return Participant(app, function, action)

    _check_topic(topic, "@app.command('courier.book')")
    return register


def _check_topic(topic: str, example: str) -> None:
    if callable(topic):
        raise ConfigurationError(f"Name the topic, as in {example}.")
    declared_topic(topic, "A command's topic")


class _Case(NamedTuple):
    request: wire.Request
    seen: barrier.Barrier
    site: Site

    @property
    def time_left(self) -> float | None:
        return None if self.request.deadline is None else self.request.deadline - self.seen.now


class _Answerer:
    def __init__(self, app: "Relay", action: Action, undoes: Action | None) -> None:
        self._app, self._action, self._undoes = app, action, undoes

    def register(self, topic: str, group: str | None, options: dict[str, Any]) -> None:
        action = self._action
        refuse_fake_success(options["policy"], f"The command {topic!r}", action.function)
        self._payload_type = action.payload_type
        # A group for each topic lets an undo pass its command, and a dead letter must not hold back a resend.
        handler = self._app.handler(topic, group=group or f"command.{topic}", on_dead="continue", **options)
        handler(self._answer_async if action.is_async else self._answer)

    def _answer(self, session: Session, message: Message[Any]) -> None:
        if case := self._open(session, message):
            try:
                with session.begin_nested(), deadline(case.time_left):
                    arguments = self._arguments(session, message, case)
                    answer = self._app.sagas.probe.call(case.site, self._action.function, *arguments)
            except Reject as refusal:
                return self._refuse(session, case, refusal)
            self._accept(session, case, answer)
        return None

    async def _answer_async(self, session: AsyncSession, message: Message[Any]) -> None:
        if case := await session.run_sync(self._open, message):
            try:
                async with session.begin_nested():
                    with deadline(case.time_left):
                        arguments = self._arguments(session, message, case)
                        answer = await self._app.sagas.probe.call_async(
                            case.site, self._action.function, *arguments
                        )
            except Reject as refusal:
                return await session.run_sync(self._refuse, case, refusal)
            await session.run_sync(self._accept, case, answer)
        return None

    def _arguments(
        self, session: object, message: Message[Any], case: _Case
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        typed = message.typed(self._payload_type)
        if self._payload_type is not Any:
            typed.payload  # noqa: B018 - one that does not fit is rejected before the function runs
        if (undoes := self._undoes) is None:
            return (session, typed), {}
        extras = self._action.extras(
            result=lambda: values.load(case.seen.reply, undoes.returns, "The result")
        )
        return (session, typed), extras

    def _open(self, session: Session, message: Message[Any]) -> _Case | None:
        """Answer at once if the barrier says that the function must not run."""
        request = wire.Request.of(message)
        seen = barrier.look_up(session.connection(), request.command)
        case = _Case(
            request, seen, Site("", request.id, request.step, "undo" if self._undoes else "do", "participant")
        )
        forgotten = seen.outcome is None and request.sent_at is not None and request.sent_at < seen.horizon
        if self._undoes:
            if seen.outcome == "done":
                return case
            if seen.outcome is None and not forgotten:
                barrier.record(session.connection(), request.command, seen, "undone", "null")
            answer = ("undo-rejected", wire.refusal(_FORGOTTEN)) if forgotten else ("undone", "null")
        elif seen.outcome == "undone":
            answer = ("rejected", wire.refusal("The command has been undone."))
        elif seen.outcome is not None:
            answer = (seen.outcome, seen.reply)
        elif forgotten or (case.time_left is not None and case.time_left <= 0):
            # Nothing is recorded: a resend with a later deadline may still run.
            answer = (
                "expired",
                wire.refusal(_FORGOTTEN if forgotten else "The command's deadline had passed."),
            )
        else:
            return case
        enlist(session, request.reply(*answer))
        return None

    def _accept(self, session: Session, case: _Case, answer: object) -> None:
        if self._undoes:
            self._conclude(session, case, "undone", "null")
        else:
            self._conclude(
                session, case, "done", values.dump(answer, f"The result of {self._action.gate.name}")
            )

    def _refuse(self, session: Session, case: _Case, refusal: Reject) -> None:
        if self._undoes:
            enlist(session, case.request.reply("undo-rejected", wire.refusal(refusal)))
        else:
            self._conclude(session, case, "rejected", wire.refusal(refusal))

    def _conclude(self, session: Session, case: _Case, outcome: str, body: str) -> None:
        barrier.record(session.connection(), case.request.command, case.seen, outcome, body)
        enlist(session, case.request.reply(outcome, body))

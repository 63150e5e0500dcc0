"""The other service's side of a `Command`: handlers that answer, behind a barrier."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, ParamSpec, TypeVar

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from outbox.durations import Duration
from outbox.errors import ConfigurationError
from outbox.message import Message
from outbox.outcomes import Reject
from outbox.resilience import Guard, Retry, deadline
from outbox.resilience.gate import refuse_fake_success
from outbox.writing.draft import write
from outbox.writing.publish import enlist
from relay.delivery.target import Delivery
from relay.delivery.transactions import as_given
from relay.sagas.probe import Site
from relay.settings import check_group
from relay.targets.handler import HandlerTarget
from relay.targets.signatures import read_signature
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
            action = _action(function, ("result",), {"retry": retry, "timeout": timeout, "policy": policy})
            _Answerer(self._app, action, undoes=self._action).register(topic, group, concurrency)
            return function

        _check_topic(topic, "@book.undo('courier.cancel')")
        return register


def command(
    app: "Relay", topic: str, group: str | None, concurrency: int | None, options: dict[str, Any]
) -> Callable[[Callable[P, R]], Participant[P, R]]:
    def register(function: Callable[P, R]) -> Participant[P, R]:
        action = _action(function, (), options)
        _Answerer(app, action, undoes=None).register(topic, group, concurrency)
        return Participant(app, function, action)

    _check_topic(topic, "@app.command('courier.book')")
    return register


def _action(function: Callable[..., Any], extras: tuple[str, ...], options: dict[str, Any]) -> Action:
    return Action(
        function, name=name_of(function), role="handler", takes=("session", "message", *extras), **options
    )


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


class _Refusal(Reject):
    """Carries a `Reject` out of the function's transaction, which must roll back, to one that answers."""

    def __init__(self, case: _Case, reason: Reject) -> None:
        super().__init__(str(reason))
        self.case = case


class _Answerer(HandlerTarget):
    def __init__(self, app: "Relay", action: Action, undoes: Action | None) -> None:
        self._app, self._action, self._undoes = app, action, undoes
        self._payload_type = action.payload_type
        gate, answer = action.gate, self._answer_async if action.is_async else self._answer
        refuse_fake_success(gate.policy, f"The participant {gate.name!r}")
        gate.function = answer
        super().__init__(
            read_signature(answer), gate, batch=None, timeout=gate.timeout or app.settings.timeout
        )

    def register(self, topic: str, group: str | None, concurrency: int | None) -> None:
        # A group for each topic lets an undo pass its command, and a dead letter must not hold back a resend.
        self._app.settings.apply(
            self, retry=self._action.gate.retry, concurrency=concurrency, on_dead="continue"
        )
        self._app.add_target(check_group(group or f"command.{topic}"), [topic], self)

    async def deliver(self, delivery: Delivery) -> None:
        try:
            await super().deliver(delivery)
        except _Refusal as refusal:
            await delivery.transact(partial(self._refuse, delivery, refusal))

    def _answer(self, session: Session, message: Message[Any]) -> None:
        if case := self._open(session, message):
            with _running(case):
                arguments = self._arguments(as_given(session), message, case)
                answer = self._app.sagas.probe.call(case.site, self._action.function, *arguments)
            self._accept(session, case, answer)

    async def _answer_async(self, session: AsyncSession, message: Message[Any]) -> None:
        await session.run_sync(self._answer, message)

    def _arguments(
        self, session: object, message: Message[Any], case: _Case
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        typed = message.typed(self._payload_type)
        typed.key = case.request.id  # on the wire it is the command's id, so that one saga's commands overlap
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
        outcome, body = "undone", "null"
        if not self._undoes:
            outcome, body = "done", values.dump(answer, f"The result of {self._action.gate.name}")
        session.commit()  # which only flushes: the barrier's row is locked last, and briefly
        barrier.record(session.connection(), case.request.command, case.seen, outcome, body)
        enlist(session, case.request.reply(outcome, body))

    def _refuse(self, delivery: Delivery, refusal: _Refusal, connection: sa.Connection) -> None:
        request, body = refusal.case.request, wire.refusal(refusal)
        if not self._undoes:
            barrier.record(connection, request.command, refusal.case.seen, "rejected", body)
        write(connection, [request.reply("undo-rejected" if self._undoes else "rejected", body)])
        delivery.settle(connection)


@contextmanager
def _running(case: _Case) -> Iterator[None]:
    try:
        with deadline(case.time_left):
            yield
    except Reject as reason:
        raise _Refusal(case, reason) from reason

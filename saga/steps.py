"""The kinds of step that a saga is declared with."""

import re
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from msgspec.structs import replace

from outbox.durations import Duration, seconds
from outbox.errors import ConfigurationError, InvalidMessage
from outbox.resilience import Guard, Policy, Retry
from outbox.resilience.gate import Gate, refuse_fake_success
from outbox.resilience.options import whole_number
from outbox.topics import check_topic
from saga.actions import Action, Function, name_of
from saga.events import TOPIC_PREFIX
from saga.shape import Kind, Node
from saga.state import Stage

REPLY_TIMEOUT = 3600.0

_NAME = re.compile(r"[\w<][\w<> .:/-]{0,99}(?<! )")

Branch: TypeAlias = "BaseStep | Sequence[Branch]"


class BaseStep:
    """A node of the saga's shape, and the functions to run at each of its stages."""

    def __init__(self, kind: Kind, name: str | None, when: Function | None, retry: Retry | None) -> None:
        self.node = Node(kind, "" if name is None else check_step_name(name), conditional=when is not None)
        self.label = name or type(self).__name__
        self.actions: dict[Stage, Action] = {}
        self.branches: Sequence[Branch] = ()
        self.own_timeout: float | None = None
        self._retry = Policy(retry=retry).retry
        self._returns: Any = Any
        self._helper(Stage.WHEN, when, "when")

    @property
    def returns(self) -> Any:
        return self.actions[Stage.DO].returns if Stage.DO in self.actions else self._returns

    def _helper(self, stage: Stage, function: Function | None, option: str, **options: Any) -> None:
        if function is not None:
            options = {"retry": self._retry} | options
            self.actions[stage] = Action(function, name=f"{option}= of {self.label}", **options)

    def _reconcile(self, function: Function | None, timeout: float | None) -> None:
        if function is not None and not self.node.pivot:
            raise ConfigurationError(
                f"{self.label} has reconcile= but is not the pivot. Pass pivot=True, or give it an undo=, "
                "which also runs when the outcome is unknown."
            )
        self._helper(
            Stage.RECONCILE, function, "reconcile", role="pivot", transactional=False, timeout=timeout
        )
        self.node = replace(self.node, reconciles=function is not None)


class Step(BaseStep):
    """Local work. Its writes to `ctx.session` commit together with the saga's state."""

    _kind = Kind.STEP

    def __init__(
        self,
        function: Function,
        *,
        undo: Function | None = None,
        pivot: bool = False,
        timeout: Duration | None = None,
        undo_timeout: Duration | None = None,
        retry: Retry | None = None,
        undo_retry: Retry | None = None,
        policy: Guard | None = None,
        undo_policy: Guard | None = None,
        when: Function | None = None,
        name: str | None = None,
    ) -> None:
        name = name_of(function) if name is None else name
        super().__init__(self._kind, name, when, retry or Policy.of(policy).retry)
        local = self._kind is Kind.STEP
        self.actions[Stage.DO] = action = Action(
            function,
            name=name,
            role="pivot" if pivot else "step",
            transactional=local,
            policy=policy,
            retry=retry,
            timeout=timeout,
        )
        if undo is not None:
            self.actions[Stage.UNDO] = Action(
                undo,
                name=f"undo= of {name}",
                role="undo",
                transactional=local,
                policy=undo_policy,
                retry=undo_retry,
                timeout=undo_timeout,
            )
        self.own_timeout = action.gate.timeout
        self.node = replace(self.node, undo=undo and name_of(undo), pivot=pivot, timeout=self.own_timeout)


class Call(Step):
    """Work on the outside world, with no transaction open. Pass `ctx.idempotency_key` along.

    `timeout` bounds each attempt. `settle` is the longest that an undo or `reconcile` waits for an
    attempt that timed out or crashed, and may still be running.
    """

    _kind = Kind.CALL

    def __init__(
        self,
        function: Function,
        *,
        undo: Function | None = None,
        pivot: bool = False,
        reconcile: Function | None = None,
        settle: Duration = 60,
        timeout: Duration | None = None,
        undo_timeout: Duration | None = None,
        retry: Retry | None = None,
        undo_retry: Retry | None = None,
        policy: Guard | None = None,
        undo_policy: Guard | None = None,
        when: Function | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(
            function,
            undo=undo,
            pivot=pivot,
            timeout=timeout,
            undo_timeout=undo_timeout,
            retry=retry,
            undo_retry=undo_retry,
            policy=policy,
            undo_policy=undo_policy,
            when=when,
            name=name,
        )
        self.node = replace(self.node, settle=seconds(settle, f"settle= of {self.label}", zero=True))
        self._reconcile(reconcile, None)


class Command(BaseStep):
    """Work that another service does, and answers. See `Relay.command` for its side.

    Without `payload` it sends the saga's data, or the item inside a `ForEach`. Delivery is reliable, so it
    is sent once; with `retry` it is sent again after each `timeout`, up to that many attempts.
    """

    def __init__(
        self,
        topic: str,
        *,
        undo: str | None = None,
        payload: Function | None = None,
        returns: Any = Any,
        pivot: bool = False,
        reconcile: Function | None = None,
        timeout: Duration | None = None,
        undo_timeout: Duration = REPLY_TIMEOUT,
        retry: Retry | None = None,
        undo_retry: Retry | None = None,
        policy: Guard | None = None,
        when: Function | None = None,
        name: str | None = None,
    ) -> None:
        name = declared_topic(topic, "A Command's topic") if name is None else name
        refuse_fake_success(policy, f"The command {name!r}")
        gate = Gate(policy, name=name, role="step", retry=retry, timeout=timeout)
        super().__init__(Kind.COMMAND, name, when, gate.retry)
        if undo == topic:
            raise ConfigurationError(f"The command {topic!r} is its own undo. Give the undo another topic.")
        if gate.waits and payload is None:
            raise ConfigurationError(f"The policy of {name!r} guards its payload= function. Give it one.")
        parts = gate.policy
        guards = Policy(bulkhead=parts.bulkhead, breaker=parts.breaker, rate_limit=parts.rate_limit)
        self._helper(Stage.PREPARE, payload, "payload", policy=guards)
        self._returns, self.own_timeout = returns, gate.timeout
        undo_retry = Policy(retry=undo_retry).retry
        self.node = replace(
            self.node,
            topic=declared_topic(topic, "A Command's topic"),
            undo=None if undo is None else declared_topic(undo, f"undo= of {name}"),
            prepared=payload is not None,
            pivot=pivot,
            timeout=gate.timeout or REPLY_TIMEOUT,
            undo_timeout=seconds(undo_timeout, f"undo_timeout= of {name}"),
            sends=gate.retry.attempts if gate.retry else 1,
            undo_sends=undo_retry.attempts if undo_retry else 1,
        )
        self._reconcile(reconcile, None)


class WaitFor(BaseStep):
    """Wait for a signal, whose payload is the result.

    `on_timeout` is "reject", "continue" (with the result None), or a function that returns the result.
    """

    def __init__(
        self,
        signal: str,
        *,
        timeout: Duration | None = None,
        on_timeout: Literal["reject", "continue"] | Function = "reject",
        returns: Any = Any,
        retry: Retry | None = None,
        when: Function | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(Kind.WAIT, signal if name is None else name, when, retry)
        if callable(on_timeout):
            self._helper(Stage.TIMEOUT, on_timeout, "on_timeout")
        elif on_timeout not in ("reject", "continue"):
            raise ConfigurationError(
                f"on_timeout= of {self.label} must be 'reject', 'continue' or a function; "
                f"got {on_timeout!r:.60}."
            )
        if on_timeout != "reject" and timeout is None:
            raise ConfigurationError(f"{self.label} has on_timeout= but no timeout=. Give it one.")
        self._returns = returns
        self.own_timeout = None if timeout is None else seconds(timeout, f"timeout= of {self.label}")
        self.node = replace(
            self.node,
            topic=check_step_name(signal),
            timeout=self.own_timeout,
            on_timeout="function" if callable(on_timeout) else on_timeout,
        )


class Sleep(BaseStep):
    """Pause for a duration, or for the one that a function of `ctx` returns."""

    def __init__(
        self,
        duration: Duration | Function,
        *,
        retry: Retry | None = None,
        when: Function | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(Kind.SLEEP, name, when, retry)
        if callable(duration):
            self._helper(Stage.PREPARE, duration, "duration")
        else:
            self.own_timeout = seconds(duration, "Sleep's duration", zero=True)
        self.node = replace(self.node, prepared=callable(duration), timeout=self.own_timeout)


class Parallel(BaseStep):
    """Run branches at the same time, and go on when all are done. A list is a sequence."""

    def __init__(
        self,
        *branches: Branch,
        retry: Retry | None = None,
        when: Function | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(Kind.PARALLEL, name, when, retry)
        if not branches:
            raise ConfigurationError("Parallel needs at least one branch.")
        self.branches = branches


class ForEach(BaseStep):
    """Run `body` once for each of `items(ctx)`, which is `ctx.item` there; at most `limit` at a time."""

    def __init__(
        self,
        items: Function,
        body: Branch,
        *,
        limit: int | None = None,
        retry: Retry | None = None,
        when: Function | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(Kind.EACH, name, when, retry)
        self.actions[Stage.PREPARE] = Action(items, name=f"The items of {self.label}", retry=retry)
        self.branches = [body]
        limit = None if limit is None else whole_number(limit, "ForEach's limit")
        self.node = replace(self.node, prepared=True, limit=limit)


def check_step_name(name: str) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ConfigurationError(
            f"The step or signal name {name!r:.120} is not legal. Use up to 100 letters, digits, spaces "
            "and '_.:/-', starting with a letter or digit; a step takes name=."
        )
    return str.__str__(name)


def declared_topic(topic: str, what: str) -> str:
    if str(topic).startswith(TOPIC_PREFIX):
        raise ConfigurationError(f"{what}: topics under {TOPIC_PREFIX!r} are reserved. Pick another.")
    try:
        return str.__str__(check_topic(topic))
    except InvalidMessage as error:
        raise ConfigurationError(f"{what}: {error}") from None

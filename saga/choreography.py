"""`Choreography`: one service's part in a saga that has no coordinator."""

from collections.abc import Sequence
from typing import Any

from outbox import codec
from outbox.durations import Duration, seconds
from outbox.errors import ConfigurationError
from outbox.message import Message
from outbox.resilience import Guard, Retry
from outbox.resilience.options import whole_number
from saga import flow_machine, values
from saga.actions import Action, Function, name_of
from saga.events import Done, Effect, Event
from saga.program import Program, check_program_name, check_retry
from saga.shape import Kind, Node, Shape
from saga.state import Envelope, Job, Stage, State
from saga.steps import check_step_name, declared_topic
from saga.store import Record

Topics = str | Sequence[str]


class On:
    """When `topic` comes, run `function(session, message)` once for the flow, and emit what it returns.

    If it raises `Reject` or runs out of retries, its writes roll back and `rejects` is emitted. When one of
    `undo_on` comes, `undo(session, message)` gets the same message; it may also ask for `result`, what the
    function returned, and `cause`, the event that triggered it.
    """

    def __init__(
        self,
        topic: str,
        function: Function,
        *,
        emits: str | None = None,
        rejects: str | None = None,
        undo: Function | None = None,
        undo_on: Topics = (),
        timeout: Duration | None = None,
        retry: Retry | None = None,
        undo_retry: Retry | None = None,
        policy: Guard | None = None,
        undo_policy: Guard | None = None,
        name: str | None = None,
    ) -> None:
        name = check_step_name(name_of(function) if name is None else name)
        takes = ("session", "message")
        self.actions = {
            Stage.DO: Action(function, name=name, takes=takes, policy=policy, retry=retry, timeout=timeout)
        }
        if undo is not None:
            self.actions[Stage.UNDO] = Action(
                undo,
                name=f"undo= of {name}",
                role="undo",
                takes=(*takes, "result", "cause"),
                policy=undo_policy,
                retry=undo_retry,
            )
        self.node = Node(
            Kind.ON,
            name,
            topic=declared_topic(topic, f"The topic of {name}"),
            emits=None if emits is None else declared_topic(emits, f"emits= of {name}"),
            rejects=None if rejects is None else declared_topic(rejects, f"rejects= of {name}"),
            undo=undo and name_of(undo),
            undo_on=_topics(undo_on, f"undo_on= of {name}"),
        )
        if undo is not None and not undo_on:
            raise ConfigurationError(f"{name} has an undo that would never run. Name its events in undo_on=.")
        if topic in self.node.undo_on or (emits is not None and emits in (rejects, *self.node.undo_on)):
            raise ConfigurationError(
                f"{name} uses one topic for both success and failure. Give each its own."
            )


class Expect:
    """`topic` must come `within` some time `after` another event. Else emit `otherwise`, or be stuck."""

    def __init__(
        self,
        topic: str,
        *,
        after: str,
        within: Duration,
        otherwise: str | None = None,
        name: str | None = None,
    ) -> None:
        self.actions: dict[Stage, Action] = {}
        self.node = Node(
            Kind.EXPECT,
            topic=declared_topic(topic, "An Expect's topic"),
            name=check_step_name(topic if name is None else name),
            after=declared_topic(after, f"after= of {topic}"),
            timeout=seconds(within, f"within= of {topic}"),
            rejects=None if otherwise is None else declared_topic(otherwise, f"otherwise= of {topic}"),
        )
        if topic in (after, otherwise):
            raise ConfigurationError(f"Expect({topic!r}) names its own topic again. Use another event there.")


class Choreography(Program[None]):
    """Give it to `Relay(sagas=[...])`. Each flow is named by the key of its events.

    A flow fails on any topic in an `undo_on`, `rejects`, `otherwise` or `failed_by`. It completes on one of
    `completed_by`, or without that once every step is done.
    """

    def __init__(
        self,
        name: str,
        *,
        service: str,
        steps: Sequence[On | Expect],
        completed_by: Topics = (),
        failed_by: Topics = (),
        retry: Retry | None = None,
        concurrency: int | None = None,
    ) -> None:
        self.name = check_program_name(name, "The choreography name")
        self.service = check_program_name(service, "The service name")
        if len(name + service) > 90:
            raise ConfigurationError("A choreography's name and service may have 90 characters together.")
        self.retry = check_retry(retry)
        self.concurrency = None if concurrency is None else whole_number(concurrency, "concurrency")
        if not (isinstance(steps, Sequence) and steps and all(isinstance(s, On | Expect) for s in steps)):
            raise ConfigurationError(f"The steps of {name} must be a list of On(...) and Expect(...).")
        self.steps: dict[str, On | Expect] = {}
        failures = set(_topics(failed_by, "failed_by="))
        for step in steps:
            if self.steps.setdefault(step.node.name, step) is not step or steps.count(step) > 1:
                raise ConfigurationError(f"{name} has two steps named {step.node.name!r}. Give one a name=.")
            failures.update(topic for topic in (*step.node.undo_on, step.node.rejects) if topic)
        successes = _topics(completed_by, "completed_by=")
        if both := failures.intersection(successes):
            raise ConfigurationError(f"{min(both)!r} both completes and fails {name}. Keep one meaning.")
        self.shape = Shape(
            f"{name}/{service}",
            1,
            Node(Kind.PARALLEL, "(flow)", tuple(step.node for step in steps)),
            choreographed=True,
            completed_by=successes,
            failed_by=tuple(sorted(failures)),
        )

    def __repr__(self) -> str:
        return f"Choreography({self.name!r}, service={self.service!r})"

    # For the worker

    def advance(self, state: State, event: Event, now: float) -> tuple[State, list[Effect]]:
        return flow_machine.advance(self.shape, state, event, now)

    def actions(self) -> list[Action]:
        return [action for step in self.steps.values() for action in step.actions.values()]

    def action(self, state: State, job: Job) -> Action:
        return self.steps[job.path].actions[job.cell.stage]

    def arguments(self, record: Record, job: Job, session: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        action, cell = self.action(record.state, job), job.cell
        message = _opened(cell.message, record.id, cell.failures + 1).typed(action.payload_type)
        if action.payload_type is not Any:
            message.payload  # noqa: B018 - one that does not fit rejects, even if the function never reads it
        extras = action.extras(
            result=lambda: self.load_result(job.path, cell.result or "null"),
            cause=lambda: _opened(cell.cause, record.id, 1),
        )
        return (session, message), extras

    def done(self, job: Job, value: Any) -> Done:
        if job.cell.stage is Stage.UNDO:
            return Done(job.path, job.cell.turn)
        raw = Envelope(*codec.encode(value)) if isinstance(value, bytes) else None
        return Done(job.path, job.cell.turn, values.dump(value, f"The result of {job.path}"), message=raw)

    def load_result(self, step: str, text: str) -> Any:
        if text == "null":
            return None
        return values.load(text, self.steps[step].actions[Stage.DO].returns, f"The result of {step}")


def _opened(kept: Envelope | None, key: str, attempt: int) -> Message[Any]:
    assert kept is not None
    return Message(
        kept.id,
        kept.topic,
        key,
        kept.body,
        kept.headers,
        kept.content_type,
        kept.source,
        kept.timestamp,
        None,
        attempt,
    )


def _topics(topics: Topics, what: str) -> tuple[str, ...]:
    return tuple(declared_topic(topic, what) for topic in ([topics] if isinstance(topics, str) else topics))

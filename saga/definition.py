"""`Saga`: an orchestrated saga's definition, and the calls that start and steer its instances."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

from outbox import codec
from outbox.durations import Duration, seconds
from outbox.errors import ConfigurationError, InvalidMessage, UsageError
from outbox.message import Key, check_name, new_id, storable
from outbox.resilience import Retry
from outbox.resilience.options import whole_number
from outbox.writing.publish import Writer
from saga import machine, queue, values
from saga.actions import Action, Function
from saga.builder import Builder
from saga.context import Context
from saga.events import Cancel, Done, Effect, Event, Signal, Start
from saga.program import Program, check_program_name, check_retry
from saga.shape import END, Kind, Shape
from saga.state import Envelope, Job, Stage, State, Status, split_path
from saga.steps import Branch, check_step_name
from saga.store import Record

T = TypeVar("T")


class Saga(Program[T]):
    """Steps that either all happen or are undone in reverse. Give it to `Relay(sagas=[...])` to run it.

    Raise `version` whenever steps are added, removed, renamed or moved, and keep the old definition in the
    relay until its instances have ended. `retry` is the default for its steps and end hooks.
    """

    def __init__(
        self,
        name: str,
        data_type: type[T] = dict,  # type: ignore[assignment]
        *,
        steps: Sequence[Branch],
        version: int = 1,
        deadline: Duration | None = None,
        on_completed: Function | None = None,
        on_compensated: Function | None = None,
        retry: Retry | None = None,
        concurrency: int | None = None,
    ) -> None:
        self.name = check_program_name(name, "The saga name")
        self.version = whole_number(version, f"The version of {name}")
        self.data_type = data_type
        self.retry = check_retry(retry)
        self.concurrency = None if concurrency is None else whole_number(concurrency, "concurrency")
        if isinstance(data_type, Sequence):
            raise ConfigurationError("Saga's second argument is the type of its data. Pass steps=[...].")
        limit = None if deadline is None else seconds(deadline, f"The deadline of {name}")
        builder = Builder(name, limit)
        root = builder.build(steps)
        self.steps = builder.steps
        hooks = {"on_completed": on_completed, "on_compensated": on_compensated}
        self._hooks = {
            option: Action(hook, name=f"{option}= of {name}")
            for option, hook in hooks.items()
            if hook is not None
        }
        self.shape = Shape(
            self.name, version, root, limit, on_completed is not None, on_compensated is not None
        )

    def __repr__(self) -> str:
        return f"Saga({self.name!r}, version={self.version})"

    def start(self, session: Writer, data: T, *, id: Key | None = None, model: type | None = None) -> str:
        """Start an instance if the transaction commits, unless its id has been used. Returns the id."""
        nonce, text = new_id(), values.dump(data, f"The data of {self.name}")
        id = nonce if id is None else check_name(id, "id")
        self._check_fits("", text)
        queue.post(session, self.name, id, Start(self.version, text, nonce), model=model)
        return id

    def signal(
        self, session: Writer, id: Key, name: str, payload: object = None, *, model: type | None = None
    ) -> None:
        """End one `WaitFor(name)`, now or when it is reached, if the session's transaction commits."""
        text = values.dump(payload, f"The payload of the signal {name!r:.100}")
        for node in self.shape.nodes.values():
            if node.kind is Kind.WAIT and node.topic == name:
                self._check_fits(node.name, text)
        queue.post(session, self.name, check_name(id, "id"), Signal(check_step_name(name), text), model=model)

    def cancel(
        self, session: Writer, id: Key, *, reason: str | None = None, model: type | None = None
    ) -> None:
        """Compensate, unless the pivot is passed, if the session's transaction commits."""
        event = Cancel() if reason is None else Cancel(f"cancelled: {storable(str(reason), 500)}")
        queue.post(session, self.name, check_name(id, "id"), event, model=model)

    def _check_fits(self, step: str, text: str) -> None:
        try:
            self.load_result(step, text)
        except UsageError as error:
            raise InvalidMessage(str(error)) from None

    # For the worker

    @cached_property
    def items(self) -> values.Items:
        sources = [step.actions[Stage.PREPARE] for step in self.steps.values() if step.node.kind is Kind.EACH]
        results = [step.returns for step in self.steps.values()]
        return values.Items([*(source.returns for source in sources), self.data_type, *results])

    def advance(self, state: State, event: Event, now: float) -> tuple[State, list[Effect]]:
        return machine.advance(self.shape, state, event, now)

    def actions(self) -> list[Action]:
        return [
            *(action for step in self.steps.values() for action in step.actions.values()),
            *self._hooks.values(),
        ]

    def action(self, state: State, job: Job) -> Action:
        if job.path == END:
            return self._hooks["on_completed" if state.head.status == Status.RUNNING else "on_compensated"]
        return self.steps[split_path(job.path)[0]].actions[job.cell.stage]

    def arguments(self, record: Record, job: Job, session: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (Context(self, record.id, record.data, record.state, job.path, session),), {}

    def done(self, job: Job, value: Any) -> Done:
        path, turn, stage = job.path, job.cell.turn, job.cell.stage
        if stage is Stage.UNDO or path == END:
            return Done(path, turn)
        if stage is Stage.WHEN:
            return Done(path, turn, "true" if value else "false")
        if stage is not Stage.PREPARE:
            return Done(path, turn, values.dump(value, f"The result of {path}"))
        match self.shape.nodes[split_path(path)[0]].kind:
            case Kind.EACH:
                return Done(path, turn, items=self.items.dump(value, path))
            case Kind.SLEEP:
                return Done(path, turn, repr(_length_of_sleep(value, path)))
        return Done(path, turn, message=Envelope(*codec.encode(value)))

    def payload(self, record: Record, path: str) -> Envelope:
        """What a command carries, and its undo after it."""
        if prepared := record.state.cells[path].message:
            return prepared
        if split_path(path)[1]:
            return Envelope(
                *codec.encode(Context(self, record.id, record.data, record.state, path, None).item)
            )
        return Envelope(record.data.encode())

    def load_result(self, step: str, text: str) -> Any:
        if not step:
            return values.load(text, self.data_type, f"The data of {self.name}")
        # None also stands for a wait that timed out, and for a step that an operator skipped.
        return (
            None if text == "null" else values.load(text, self.steps[step].returns, f"The result of {step}")
        )


def _length_of_sleep(value: Any, path: str) -> float:
    """A length that was worked out from a moment which has passed is no wait at all."""
    amount = value.total_seconds() if hasattr(value, "total_seconds") else value
    overdue = isinstance(amount, int | float) and amount < 0
    return 0.0 if overdue else seconds(value, f"The duration of {path}", zero=True)

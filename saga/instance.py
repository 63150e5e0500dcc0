"""An instance as callers and operators see it."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeVar

import msgspec
import sqlalchemy as sa

from outbox.durations import moment
from saga import store
from saga.context import Results
from saga.shape import Kind, Shape
from saga.state import ENDED, UNSTARTED, Phase, Stage, State, Status, split_path

T = TypeVar("T")

_OPEN = (Phase.READY, Phase.RUNNING, Phase.WAITING, Phase.RETRYING, Phase.SETTLING, Phase.STUCK)


@dataclass(frozen=True, slots=True)
class Entry:
    """One line of an instance's history."""

    at: datetime
    event: str
    step: str | None = None
    detail: str | None = None


@dataclass(frozen=True, slots=True)
class StepState:
    """A step that the instance has reached. Inside a ForEach its path has the index: `wrap[3]`."""

    path: str
    kind: Kind
    phase: Phase
    stage: Stage
    failures: int
    error: str | None


@dataclass(frozen=True, repr=False)
class Instance(Generic[T]):
    saga: str
    id: str
    version: int
    status: Status
    data: T
    results: dict[str, Any]
    error: str | None
    history: list[Entry]
    steps: list[StepState]
    created_at: datetime
    updated_at: datetime
    shape: Shape

    def __repr__(self) -> str:
        # Without the data and results, which must not reach logs.
        return f"Instance({self.saga!r}, {self.id!r}, status='{self.status}', error={self.error!r})"

    @property
    def ended(self) -> bool:
        return self.status in ENDED

    @property
    def current(self) -> list[StepState]:
        """The steps that it is waiting on or stuck at."""
        return [step for step in self.steps if step.phase in _OPEN]


def plain(name: str, text: str) -> Any:
    return msgspec.json.decode(text)


def read(
    connection: sa.Connection,
    row: sa.Row[Any],
    shape: Shape | None = None,
    load: Callable[[str, str], Any] = plain,
) -> Instance[Any]:
    """`load(step, text)` decodes a result, or the data if the step is ""."""
    if shape is None or shape.fingerprint != row.fingerprint:
        shape = store.shape_of(connection, row.saga, row.fingerprint)
    state, history = State(), []
    for patch in store.patches_of(connection, row):
        state.apply(patch)
        history += [Entry(moment(patch.at), note.event, note.step, note.detail) for note in patch.notes]
    steps = []
    for path, cell in state.cells.items():
        if not path.startswith("#"):
            node = shape.nodes.get(split_path(path)[0])
            kind = node.kind if node else Kind.ON  # a flow may have met a later release's step
            steps.append(StepState(path, kind, cell.phase, cell.stage, cell.failures, cell.error))
    return Instance(
        saga=row.saga,
        id=row.id,
        version=shape.version,
        status=row.status if row.status == UNSTARTED else Status(row.status),
        data=None if row.status == UNSTARTED else load("", row.data),
        results=dict(Results(shape, state, load)),
        error=row.error,
        history=history,
        steps=steps,
        created_at=moment(row.created_at),
        updated_at=moment(row.updated_at),
        shape=shape,
    )

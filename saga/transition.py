"""What both machines do alike: collect one event's changes, retry with backoff, and obey operators."""

from abc import ABC, abstractmethod
from typing import Any

from msgspec.structs import replace

from saga.events import Effect, Event, Failed, Postponed, Resume, Skip, Timer, Wake
from saga.shape import Shape
from saga.state import Cell, Note, Patch, Phase, Stage, State


class Transition(ABC):
    def __init__(self, shape: Shape, state: State, now: float) -> None:
        self.shape, self.now = shape, now
        self.state = state.copy()
        self.cells = self.state.cells
        self.patch = Patch(at=now)
        self.effects: list[Effect] = []

    @abstractmethod
    def hear(self, event: Event) -> None: ...

    @abstractmethod
    def attempt(self, path: str) -> None:
        """Make the next attempt at the cell's stage."""

    @abstractmethod
    def pass_over(self, path: str, event: Skip) -> None:
        """Go on from a stuck step as the operator says."""

    def after(self, event: Event) -> tuple[State, list[Effect]]:
        self.hear(event)
        changed = self.patch.head or self.patch.cells or self.patch.notes
        return self.state, [self.patch, *self.effects] if changed else self.effects

    def put(self, path: str, phase: Phase | None = None, **changes: Any) -> Cell:
        before = self.cells.get(path)
        if before is None:
            assert phase is not None
            cell = Cell(phase, **changes)
        else:
            cell = replace(before, phase=phase or before.phase, **changes)
        self.state.put(path, cell)
        self.patch.cells[path] = cell
        return cell

    def set_head(self, **changes: Any) -> None:
        self.patch.head = self.state.head = replace(self.state.head, **changes)

    def note(self, event: str, step: str | None = None, detail: str | None = None) -> None:
        self.patch.notes.append(Note(event, step, detail))

    def begin(self, path: str, stage: Stage) -> None:
        """Start a stage, with a full budget of attempts."""
        self.put(path, Phase.READY, stage=stage, failures=0)
        self.attempt(path)

    def next_turn(self, path: str, phase: Phase) -> Cell:
        return self.put(path, phase, turn=self.cells[path].turn + 1)

    def wait(self, path: str, phase: Phase, seconds: float | None) -> None:
        turn = self.next_turn(path, phase).turn
        if seconds is not None:
            self.effects.append(Timer(seconds, Wake(path, turn)))

    def is_current(self, path: str, turn: int, *phases: Phase) -> bool:
        cell = self.cells.get(path)
        return cell is not None and cell.turn == turn and cell.phase in phases

    def record_failure(self, event: Failed | Postponed) -> None:
        cell = self.cells[event.path]
        prefix = "" if cell.stage is Stage.DO else f"{cell.stage} "
        if isinstance(event, Failed):
            self.put(event.path, failures=cell.failures + 1, error=event.error)
            self.note(f"{prefix}failed", event.path, f"attempt {cell.failures + 1}: {event.error}")
        elif cell.error != event.reason:  # a long wait on a limit is one line of history
            self.put(event.path, error=event.reason)
            self.note(f"{prefix}postponed", event.path, event.reason)

    def stick(self, path: str, error: str) -> None:
        self.put(path, Phase.STUCK, error=error)
        self.note("stuck", path, error)

    def resume(self, event: Resume) -> None:
        paths = [
            path
            for path, cell in self.cells.items()
            if cell.phase in (Phase.STUCK, Phase.RETRYING) and event.path in (None, path)
        ]
        if not paths:
            self.note("retry ignored", event.path, f"by {event.by}: nothing is stuck or retrying")
        for path in paths:
            self.note("operator retry", path, f"by {event.by}")
            if self.cells[path].phase is Phase.STUCK:
                self.revive(path)
            else:
                self.attempt(path)

    def revive(self, path: str) -> None:
        self.begin(path, self.cells[path].stage)

    def skip(self, event: Skip) -> None:
        if event.path in self.state.index[Phase.STUCK]:
            self.note("operator skip", event.path, f"by {event.by}{', as rejected' * event.rejected}")
            self.pass_over(event.path, event)
        else:
            self.note("skip ignored", event.path, f"by {event.by}: the step is not stuck")

"""What a saga or flow remembers: a head, and a cell for each step that it has reached.

A state is never changed once it is shared. Each change is a `Patch`, and an instance is stored as its
patches in order, so a step writes only what it changed.
"""

import hashlib
import uuid
from enum import StrEnum
from itertools import islice
from typing import NamedTuple

from msgspec import Struct

from outbox import codec


class Status(StrEnum):
    RUNNING = "running"
    COMPENSATING = "compensating"
    COMPLETED = "completed"
    COMPENSATED = "compensated"
    STUCK = "stuck"


UNSTARTED = "unstarted"
"""In place of a status, for an id that has had a signal or a cancel but no start."""

_LOOKAHEAD = 16

ENDED = (Status.COMPLETED, Status.COMPENSATED)
AT_REST = (*ENDED, Status.STUCK)
LIVE = (Status.RUNNING, Status.COMPENSATING, Status.STUCK)


class Stage(StrEnum):
    """Which part of a step is under way."""

    WHEN = "when"
    PREPARE = "prepare"  # a ForEach's items, a Command's payload or a Sleep's length
    GATE = "gate"  # the last look for a cancel, before the point of no return
    DO = "do"
    TIMEOUT = "timeout"
    RECONCILE = "reconcile"
    UNDO = "undo"


class Phase(StrEnum):
    READY = "ready"  # for the worker to run in a transaction
    RUNNING = "running"  # a Call or Command is out
    WAITING = "waiting"  # for a signal, an event or a timer
    RETRYING = "retrying"
    SETTLING = "settling"  # until abandoned attempts have ended
    OPEN = "open"  # a Parallel or ForEach with branches under way
    STUCK = "stuck"
    DONE = "done"
    SKIPPED = "skipped"
    REJECTED = "rejected"
    UNKNOWN = "unknown"
    DROPPED = "dropped"  # stopped before it had any effect
    UNDONE = "undone"
    KEPT = "kept"  # a signal that no wait has taken
    VALUE = "value"  # not a step: an item, a used signal or a mark


class Envelope(Struct, frozen=True, omit_defaults=True):
    """A message that is needed again later, for a resend or an undo."""

    body: bytes
    content_type: str = codec.JSON
    id: str = ""
    topic: str = ""
    headers: dict[str, str] = {}
    source: str = ""
    timestamp: float = 0


class Cell(Struct, frozen=True, omit_defaults=True):
    phase: Phase
    stage: Stage = Stage.DO
    turn: int = 0
    """Grows with each attempt and wait. An outcome or timer of an earlier turn is stale."""
    failures: int = 0
    result: str | None = None
    """JSON text."""
    error: str | None = None
    doubt: bool = False
    """Some attempt may have had its effect."""
    abandoned: tuple[int, ...] = ()
    """The turns of attempts that may still be running."""
    undo_due: bool = False
    round: int = 0
    """Grows when an operator retries a step that was refused, which then needs a new idempotency key."""
    message: Envelope | None = None
    cause: Envelope | None = None
    sent_at: float = 0
    seconds: float | None = None
    size: int = 0
    next: int = 0
    open: int = 0


class Head(Struct, frozen=True, omit_defaults=True):
    status: str = UNSTARTED
    nonce: str = ""
    started_at: float = 0
    pivot_dispatched: bool = False
    forward_only: bool = False
    abort: str | None = None
    """Why it should compensate as soon as it may."""
    error: str | None = None
    ending: str | None = None
    """Of a flow: the topic that ended it."""


class Note(Struct, frozen=True, array_like=True, omit_defaults=True):
    event: str
    step: str | None = None
    detail: str | None = None


class Patch(Struct, omit_defaults=True):
    head: Head | None = None
    cells: dict[str, Cell] = {}
    notes: list[Note] = []
    at: float = 0


class Job(NamedTuple):
    """A function that the worker should run now."""

    path: str
    cell: Cell


class State:
    __slots__ = ("cells", "head", "index")

    def __init__(self) -> None:
        self.head = Head()
        self.cells: dict[str, Cell] = {}
        # Ordered sets of paths, so that no event has to search a large instance.
        self.index: dict[Phase, dict[str, None]] = {Phase.READY: {}, Phase.STUCK: {}, Phase.KEPT: {}}

    def copy(self) -> "State":
        twin = State.__new__(State)
        twin.head, twin.cells = self.head, self.cells.copy()
        twin.index = {phase: paths.copy() for phase, paths in self.index.items()}
        return twin

    def put(self, path: str, cell: Cell) -> None:
        before = self.cells.get(path)
        if before is not None and before.phase in self.index:
            del self.index[before.phase][path]
        if cell.phase in self.index:
            self.index[cell.phase][path] = None
        self.cells[path] = cell

    def apply(self, patch: Patch) -> None:
        self.head = patch.head or self.head
        for path, cell in patch.cells.items():
            self.put(path, cell)

    @property
    def status(self) -> str:
        return Status.STUCK if self.index[Phase.STUCK] else self.head.status

    @property
    def error(self) -> str | None:
        for path in self.index[Phase.STUCK]:
            cell = self.cells[path]
            return f"{'the undo of ' if cell.stage is Stage.UNDO else ''}{path}: {cell.error}"
        return self.head.error

    def next_job(self) -> Job | None:
        """The oldest, but first those that only lead up to a step, so that other branches get under way."""
        jobs = [Job(path, self.cells[path]) for path in islice(self.index[Phase.READY], _LOOKAHEAD)]
        return min(jobs, key=lambda job: job.cell.stage in (Stage.DO, Stage.UNDO), default=None)

    def idempotency_key(self, path: str) -> str:
        """The same for every attempt of a step and for its undo. A UUID, which any service accepts."""
        digest = hashlib.sha256(f"{self.head.nonce}/{path}/{self.cells[path].round}".encode()).digest()
        return str(uuid.UUID(bytes=digest[:16], version=4))


Position = tuple[int, ...]
"""The index of the item in each enclosing ForEach."""


def path_of(name: str, position: Position) -> str:
    return name + "".join(f"[{index}]" for index in position) if position else name


def split_path(path: str) -> tuple[str, Position]:
    name, _, rest = path.partition("[")
    return name, tuple(map(int, rest[:-1].split("]["))) if rest else ()


def item_path(name: str, position: Position) -> str:
    return f"#{path_of(name, position)}"

"""A definition without its code. The machines run on it, and the database keeps it for operators."""

import hashlib
from collections.abc import Iterator
from enum import StrEnum
from functools import cached_property

import msgspec
from msgspec import Struct

END = "(end)"
"""The step that every saga ends with: it runs `on_completed` or `on_compensated`."""


class Kind(StrEnum):
    STEP = "step"
    CALL = "call"
    COMMAND = "command"
    WAIT = "wait"
    SLEEP = "sleep"
    SEQUENCE = "sequence"
    PARALLEL = "parallel"
    EACH = "each"
    ON = "on"
    EXPECT = "expect"


class Node(Struct, frozen=True, omit_defaults=True):
    kind: Kind
    name: str
    children: tuple["Node", ...] = ()
    topic: str | None = None
    """A Command's topic, a WaitFor's signal, or the event of an On or Expect."""
    undo: str | None = None
    conditional: bool = False
    prepared: bool = False
    pivot: bool = False
    reconciles: bool = False
    on_timeout: str = "reject"
    timeout: float | None = None
    undo_timeout: float | None = None
    settle: float = 0
    sends: int = 1
    undo_sends: int = 1
    limit: int | None = None
    emits: str | None = None
    rejects: str | None = None
    undo_on: tuple[str, ...] = ()
    after: str | None = None

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def structure(self) -> object:
        """What a live instance depends on. Timeouts, limits and retries may change under it."""
        undo = self.undo if self.kind is Kind.COMMAND else self.undo is not None
        flags = (self.conditional, self.prepared, self.pivot, self.reconciles, self.on_timeout == "function")
        events = (self.topic, self.emits, self.rejects, self.undo_on, self.after)
        return self.kind, self.name, undo, flags, events, [child.structure() for child in self.children]


class Shape(Struct, frozen=True, omit_defaults=True, dict=True):
    name: str
    version: int
    root: Node
    deadline: float | None = None
    on_completed: bool = False
    on_compensated: bool = False
    choreographed: bool = False
    completed_by: tuple[str, ...] = ()
    failed_by: tuple[str, ...] = ()

    @cached_property
    def fingerprint(self) -> str:
        ends = (self.on_completed, self.on_compensated, self.completed_by, self.failed_by)
        return hashlib.sha256(msgspec.json.encode((self.version, self.root.structure(), ends))).hexdigest()[
            :16
        ]

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return {node.name: node for node in self.root.walk()} | {END: Node(Kind.STEP, END)}

    @cached_property
    def irrevocable_end(self) -> Node | None:
        """A last step with no undo, in a saga with no pivot. Once it is done, nothing may compensate."""
        last = self.root
        while last.kind is Kind.SEQUENCE:
            last = last.children[-1]
        acts = last.kind in (Kind.STEP, Kind.CALL, Kind.COMMAND)
        return last if acts and not last.undo and not any(node.pivot for node in self.root.walk()) else None

    @cached_property
    def parents(self) -> dict[str, tuple[Node, int]]:
        """For each node but the root: its parent, and its place among the children."""
        return {
            child.name: (node, place)
            for node in self.root.walk()
            for place, child in enumerate(node.children)
        }

    @cached_property
    def loops(self) -> dict[str, tuple[str, ...]]:
        """For each node: the ForEach steps around it, outermost first."""
        loops: dict[str, tuple[str, ...]] = {self.root.name: (), END: ()}
        for node in self.root.walk():
            for child in node.children:
                loops[child.name] = loops[node.name] + ((node.name,) if node.kind is Kind.EACH else ())
        return loops

    def can_run(self, began: "Shape") -> bool:
        """Whether an instance that began under another shape is safe under this one."""
        if not (self.choreographed and began.choreographed):
            return self.fingerprint == began.fingerprint
        return all(
            (ours := self.nodes.get(node.name)) and ours.kind is node.kind and (ours.undo or not node.undo)
            for node in began.root.children
        )

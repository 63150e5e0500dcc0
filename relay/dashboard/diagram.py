"""A saga's definition as nested boxes, coloured by how far an instance has come."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from relay.words import span
from saga.instance import StepState
from saga.shape import END, Kind, Node, Shape
from saga.state import Phase, Stage, split_path

_TONES = {
    Phase.STUCK: "stuck",
    Phase.REJECTED: "bad",
    Phase.UNKNOWN: "bad",
    Phase.RETRYING: "warn",
    Phase.UNDONE: "undone",
    Phase.DONE: "good",
    Phase.SKIPPED: "muted",
    Phase.DROPPED: "muted",
}
_PRECEDENCE = ("stuck", "bad", "warn", "active", "undone", "good", "muted")
"""For a step whose items differ."""

_KINDS = {Kind.WAIT: "wait for", Kind.EACH: "for each", Kind.PARALLEL: "in parallel"}


@dataclass(frozen=True, slots=True)
class Box:
    node: Node
    title: str
    notes: list[str]
    tone: str
    state: str
    error: str | None
    children: list["Box"]


def draw(shape: Shape, steps: Iterable[StepState] = ()) -> list[Box]:
    reached: dict[str, list[StepState]] = defaultdict(list)
    for step in steps:
        reached[split_path(step.path)[0]].append(step)
    nodes = list(shape.root.children)
    if shape.on_completed or shape.on_compensated or any(s.phase is Phase.STUCK for s in reached[END]):
        nodes.append(shape.nodes[END])
    return [_box(node, reached) for node in nodes]


def _box(node: Node, reached: Mapping[str, list[StepState]]) -> Box:
    steps = sorted(reached.get(node.name, ()), key=lambda step: _PRECEDENCE.index(_tone(step)))
    states = Counter(map(_state, steps))
    return Box(
        node,
        title="" if node.children and node.name.startswith("(") else node.name,
        notes=_notes(node),
        tone=_tone(steps[0]) if steps else "idle",
        state=", ".join(f"{n:,} {state}" if len(steps) > 1 else state for state, n in states.items()),
        error=steps[0].error if steps and _tone(steps[0]) in ("stuck", "bad", "warn") else None,
        children=[_box(child, reached) for child in node.children],
    )


def _tone(step: StepState) -> str:
    return _TONES.get(step.phase, "active")


def _state(step: StepState) -> str:
    undoing = step.stage is Stage.UNDO and step.phase is not Phase.UNDONE
    return f"undo {step.phase}" if undoing else str(step.phase)


def _notes(node: Node) -> list[str]:
    if node.name == END:
        return ["on_completed or on_compensated"]
    kind = _KINDS.get(node.kind, str(node.kind))
    waits = node.kind in (Kind.WAIT, Kind.SLEEP, Kind.EXPECT)
    notes = [
        f"{kind} {node.topic}" if node.topic and (node.topic != node.name or not node.undo) else kind,
        node.after and f"after {node.after}",
        waits and node.timeout and f"{'' if node.kind is Kind.SLEEP else 'at most '}{span(node.timeout)}",
        node.limit and f"{node.limit} at a time",
        node.conditional and "conditional",
        node.emits and f"emits {node.emits}",
        node.rejects and f"fails with {node.rejects}",
        node.undo and f"undo: {node.undo}{' on ' * bool(node.undo_on)}{', '.join(node.undo_on)}",
    ]
    return [note for note in notes if isinstance(note, str) and note]

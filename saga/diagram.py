"""Mermaid flowcharts of a definition, and of how far an instance has come."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from saga.instance import StepState
from saga.shape import Kind, Node, Shape
from saga.state import Phase, split_path

_STYLES = {
    "stuck": "fill:#fecaca,stroke:#b91c1c,stroke-width:3px,color:#111",
    "active": "fill:#bfdbfe,stroke:#1d4ed8,color:#111",
    "failed": "fill:#fecaca,stroke:#b91c1c,color:#111",
    "undone": "fill:#fde68a,stroke:#b45309,color:#111",
    "done": "fill:#bbf7d0,stroke:#15803d,color:#111",
    "skipped": "fill:#e5e7eb,stroke:#6b7280,color:#111",
}
"""In order of precedence, for a step whose items differ."""

_STYLE_OF = {
    Phase.STUCK: "stuck",
    Phase.REJECTED: "failed",
    Phase.UNKNOWN: "failed",
    Phase.UNDONE: "undone",
    Phase.DONE: "done",
    Phase.SKIPPED: "skipped",
    Phase.DROPPED: "skipped",
}
_BRACKETS = {
    Kind.CALL: "[[]]",
    Kind.COMMAND: "[//]",
    Kind.WAIT: "([])",
    Kind.SLEEP: "([])",
    Kind.EXPECT: "{{}}",
}


def mermaid(shape: Shape, steps: Iterable[StepState] = ()) -> str:
    return _Chart(shape, steps).text()


class _Chart:
    def __init__(self, shape: Shape, steps: Iterable[StepState]) -> None:
        self.shape = shape
        self.lines = ["flowchart TD"]
        self.ids: dict[str, str] = {}
        self.phases: dict[str, Counter[Phase]] = defaultdict(Counter)
        for step in steps:
            self.phases[split_path(step.path)[0]][step.phase] += 1

    def text(self) -> str:
        if self.shape.choreographed:
            self.draw_flow()
        else:
            start = self.box("(start)", "(())", [f"{self.shape.name} v{self.shape.version}"])
            self.link(self.draw(self.shape.root, [start]), self.box("(end)", "(())", ["end"]))
        if self.phases:
            self.lines += [f"classDef {name} {style}" for name, style in _STYLES.items()]
        return "\n    ".join(self.lines) + "\n"

    def box(self, name: str, brackets: str, label: list[str]) -> str:
        if name not in self.ids:
            self.ids[name] = f"n{len(self.ids)}"
            style = ""
            if phases := self.phases.get(name):
                many = phases.total() > 1
                label = [*label, ", ".join(f"{n} {phase}" if many else phase for phase, n in phases.items())]
                styles = {_STYLE_OF.get(phase, "active") for phase in phases}
                style = ":::" + next(style for style in _STYLES if style in styles)
            half, text = len(brackets) // 2, "<br>".join(map(_escaped, label))
            self.lines.append(f'{self.ids[name]}{brackets[:half]}"{text}"{brackets[half:]}{style}')
        return self.ids[name]

    def link(self, sources: list[str], target: str, arrow: str = "-->") -> None:
        self.lines += [f"{source} {arrow} {target}" for source in sources]

    def step(self, node: Node) -> str:
        label = [node.name]
        if node.children:
            label = ["for each" if node.kind is Kind.EACH else "in parallel"]
            label += [node.name] * (not node.name.startswith("(")) + [f"{node.limit} at a time"] * bool(
                node.limit
            )
        elif node.kind in (Kind.WAIT, Kind.EXPECT):
            label = [f"wait for {node.topic}"]
        if node.kind in (Kind.WAIT, Kind.EXPECT, Kind.SLEEP) and node.timeout:
            label.append(f"{node.timeout:.10g} s")
        label += ["only if its condition holds"] * node.conditional + ["pivot"] * node.pivot
        box = self.box(node.name, "{{}}" if node.children else _BRACKETS.get(node.kind, "[]"), label)
        if node.undo:
            self.link([box], self.box(f"(undo {node.name})", "()", [node.undo]), "-. undo .->")
        return box

    def draw(self, node: Node, sources: list[str]) -> list[str]:
        """Draw a node after `sources`, and return the boxes that it ends in."""
        if node.kind is Kind.SEQUENCE:
            for child in node.children:
                sources = self.draw(child, sources)
            return sources
        box = self.step(node)
        self.link(sources, box)
        return [end for child in node.children for end in self.draw(child, [box])] or [box]

    def event(self, topic: str) -> str:
        return self.box(f"(event {topic})", "([])", [topic])

    def draw_flow(self) -> None:
        for node in self.shape.root.children:
            trigger, box = self.event(node.after or node.topic or ""), self.step(node)
            self.link([trigger], box)
            if outcome := node.topic if node.kind is Kind.EXPECT else node.emits:
                self.link([box], self.event(outcome))
            if node.rejects:
                self.link([box], self.event(node.rejects), "-- fails -->")
            self.link([self.event(t) for t in node.undo_on], self.ids.get(f"(undo {node.name})", box), "-.->")
        if self.shape.completed_by:
            self.link([self.event(t) for t in self.shape.completed_by], self.box("(end)", "(())", ["end"]))


def _escaped(text: str) -> str:
    return "".join(c if c.isalnum() or c in " _.,-" else f"#{ord(c)};" for c in text)

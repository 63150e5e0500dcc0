"""From declared steps to a shape, with the checks that need the whole saga."""

from collections.abc import Sequence

from msgspec.structs import replace

from outbox.errors import ConfigurationError
from saga.shape import Kind, Node
from saga.steps import BaseStep, Branch

MAX_DEPTH = 20


class Builder:
    def __init__(self, saga: str, deadline: float | None) -> None:
        self.steps: dict[str, BaseStep] = {}
        self._saga, self._deadline = saga, deadline
        self._pivot: str | None = None
        self._sleeps = 0

    def build(self, branch: Branch, depth: int = 0, inside: str | None = None) -> Node:
        if depth > MAX_DEPTH:
            raise self._error(f"nests steps more than {MAX_DEPTH} deep. Flatten it")
        if isinstance(branch, BaseStep):
            return self._add(branch, depth, inside)
        if not isinstance(branch, Sequence) or isinstance(branch, str | bytes):
            raise self._error(
                f"has {branch!r:.60} among its steps. Wrap a function in Step(...) or Call(...), and a topic "
                "in Command(...)"
            )
        if not branch:
            raise self._error("has an empty list of steps. Give it at least one")
        children = tuple(self.build(step, depth + 1, inside) for step in branch)
        return Node(Kind.SEQUENCE, f"(from {children[0].name})", children)

    def _add(self, step: BaseStep, depth: int, inside: str | None) -> Node:
        children = tuple(self.build(branch, depth + 1, type(step).__name__) for branch in step.branches)
        node = replace(
            step.node, name=step.node.name or self._default_name(step, children), children=children
        )
        if node.name in self.steps:
            raise self._error(f"has two steps named {node.name!r}. Give one of them another name=")
        self.steps[node.name] = step
        if self._pivot is None and self._deadline is not None and (step.own_timeout or 0) > self._deadline:
            raise self._error(
                f"has a deadline of {self._deadline:g} s, but {node.name!r} may take {step.own_timeout:g} s. "
                "Shorten the step's timeout or lengthen the deadline"
            )
        if node.pivot:
            if self._pivot is not None:
                raise self._error(f"has two pivots, {self._pivot!r} and {node.name!r}. Keep one")
            if inside:
                raise self._error(f"has its pivot {node.name!r} inside a {inside}. Move it to the top level")
            self._pivot = node.name
        if node.undo and self._pivot is not None:
            raise self._error(
                f"has an undo on {node.name!r}, which would never run: nothing is undone from the pivot "
                f"{self._pivot!r} on. Remove the undo, or move the step before the pivot"
            )
        return node

    def _default_name(self, step: BaseStep, children: tuple[Node, ...]) -> str:
        if children:
            return f"({step.node.kind} {children[0].name})"
        self._sleeps += 1
        return "sleep" if self._sleeps == 1 else f"sleep {self._sleeps}"

    def _error(self, problem: str) -> ConfigurationError:
        return ConfigurationError(f"The saga {self._saga!r} {problem}.")

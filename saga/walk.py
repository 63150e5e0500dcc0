"""The order of a saga's steps: forward through the tree, and back through it to compensate.

Each move looks only at a node and its parent, so an event costs the same in a large instance as in a
small one. Moves go through a queue, since a thousand of them can follow from one event.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable

from saga.shape import END, Kind, Node, Shape
from saga.state import Phase, Position, Stage, State, Status, path_of, split_path
from saga.transition import Transition

Move = Callable[[Node, Position], None]


class Walk(Transition):
    def __init__(self, shape: Shape, state: State, now: float) -> None:
        super().__init__(shape, state, now)
        self.moves: deque[tuple[Move, Node, Position]] = deque()

    @abstractmethod
    def end(self) -> None: ...

    @property
    def compensating(self) -> bool:
        return self.state.head.status == Status.COMPENSATING

    def locate(self, path: str) -> tuple[Node, Position]:
        name, position = split_path(path)
        return self.shape.nodes[name], position

    def then(self, move: Move, node: Node, position: Position) -> None:
        self.moves.append((move, node, position))

    def make_moves(self) -> None:
        while self.moves:
            move, node, position = self.moves.popleft()
            move(node, position)

    def enter(self, node: Node, position: Position) -> None:
        if node.kind is Kind.SEQUENCE:
            self.then(self.enter, node.children[0], position)
        else:
            self.go_on(node, path_of(node.name, position), after=None)

    def go_on(self, node: Node, path: str, *, after: Stage | None) -> None:
        """Begin the next of the stages that lead up to the step itself."""
        if node.conditional and after is None:
            self.begin(path, Stage.WHEN)
        elif node.prepared and after in (None, Stage.WHEN):
            self.begin(path, Stage.PREPARE)
        elif (node.pivot or node is self.shape.irrevocable_end) and after is not Stage.GATE:
            self.begin(path, Stage.GATE)
        else:
            if node.pivot:
                self.set_head(pivot_dispatched=True)
            self.begin(path, Stage.DO)

    def fan_out(self, node: Node, position: Position) -> None:
        path = path_of(node.name, position)
        size = len(node.children) if node.kind is Kind.PARALLEL else self.cells[path].size
        self.put(path, Phase.OPEN, size=size, next=0, open=0)
        self._fill(node, position)

    def _fill(self, node: Node, position: Position) -> None:
        """Start as many branches as the limit allows: from the first, or from the last when undoing."""
        path = path_of(node.name, position)
        cell = self.cells[path]
        undoing = cell.stage is Stage.UNDO
        left = range(cell.next - 1, -1, -1) if undoing else range(cell.next, cell.size)
        if not left and not cell.open:
            self.put(path, Phase.UNDONE if undoing else Phase.DONE)
            self.then(self.unwound if undoing else self.finished, node, position)
            return
        batch = left if node.limit is None else left[: max(0, node.limit - cell.open)]
        self.put(path, next=cell.next + len(batch) * left.step, open=cell.open + len(batch))
        move = self.unwind if undoing else self.enter
        for index in batch:
            if node.kind is Kind.EACH:
                self.then(move, node.children[0], (*position, index))
            else:
                self.then(move, node.children[index], position)

    def _close_branch(self, node: Node, position: Position) -> None:
        position = position[:-1] if node.kind is Kind.EACH else position
        path = path_of(node.name, position)
        self.put(path, open=self.cells[path].open - 1)
        self._fill(node, position)

    def finished(self, node: Node, position: Position) -> None:
        if node.name == END:
            return self.end()
        if node is self.shape.root:
            return self.run_end_hook() if self.state.head.forward_only else self.begin(END, Stage.GATE)
        parent, place = self.shape.parents[node.name]
        if parent.kind is not Kind.SEQUENCE:
            return self._close_branch(parent, position)
        if place + 1 < len(parent.children):
            return self.then(self.enter, parent.children[place + 1], position)
        return self.then(self.finished, parent, position)

    def run_end_hook(self) -> None:
        self.set_head(forward_only=True)
        if self.shape.on_compensated if self.compensating else self.shape.on_completed:
            self.begin(END, Stage.DO)
        else:
            self.end()

    def unwind(self, node: Node, position: Position) -> None:
        if node.kind is Kind.SEQUENCE:
            return self.then(self.unwind, node.children[-1], position)
        path = path_of(node.name, position)
        cell = self.cells.get(path)
        if cell is None:
            self.then(self.unwound, node, position)
        elif node.children and cell.phase in (Phase.OPEN, Phase.DONE):
            self.put(path, Phase.OPEN, stage=Stage.UNDO, open=0)
            self._fill(node, position)
        elif cell.phase is Phase.RUNNING:
            self.put(path, undo_due=True)  # its outcome brings us back here
        elif node.undo and cell.phase in (Phase.DONE, Phase.UNKNOWN):
            self.begin(path, Stage.UNDO)
        else:
            self.then(self.unwound, node, position)
        return None

    def unwound(self, node: Node, position: Position) -> None:
        if node is self.shape.root:
            return self.run_end_hook()
        parent, place = self.shape.parents[node.name]
        if parent.kind is not Kind.SEQUENCE:
            return self._close_branch(parent, position)
        if place:
            return self.then(self.unwind, parent.children[place - 1], position)
        return self.then(self.unwound, parent, position)

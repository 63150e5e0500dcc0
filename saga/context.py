"""What a step's function sees of its saga."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from outbox.errors import UsageError
from saga.shape import END, Kind, Node, Shape
from saga.state import Phase, Position, State, item_path, path_of, split_path

if TYPE_CHECKING:
    from saga.definition import Saga

T = TypeVar("T")

_ABSENT: Any = object()


class _Unavailable(UsageError, AttributeError):
    pass


class Context(Generic[T]):
    def __init__(self, saga: "Saga[T]", id: str, data: str, state: State, path: str, session: Any) -> None:
        self.id = id
        self.saga = saga.name
        self.step, self._position = split_path(path)
        self._definition, self._data, self._state, self._path = saga, data, state, path
        self._session = session

    def __repr__(self) -> str:
        return f"Context(saga={self.saga!r}, id={self.id!r}, step={self._path!r}, attempt={self.attempt})"

    @cached_property
    def data(self) -> T:
        """The input. Each function gets its own copy, so a change to it is not kept: return a result."""
        return cast(T, self._definition.load_result("", self._data))

    @property
    def session(self) -> Any:
        """A `Session`, or an `AsyncSession` in an `async def`. It commits with the saga's state."""
        if self._session is None:
            raise _Unavailable(f"{self.step} runs outside any transaction. Do database work in a Step.")
        return self._session

    @cached_property
    def results(self) -> Mapping[str, Any]:
        """What each step that is done returned, by its name."""
        saga = self._definition
        return Results(saga.shape, self._state, saga.load_result, self._path)

    @property
    def result(self) -> Any:
        """In an undo: what its step returned, or None if that is unknown."""
        return self.results.get(self.step)

    @property
    def attempt(self) -> int:
        return self._state.cells[self._path].failures + 1

    @property
    def idempotency_key(self) -> str:
        return self._state.idempotency_key(self._path)

    @property
    def error(self) -> str | None:
        """Why the saga compensates, if it does."""
        return self._state.head.error

    @property
    def index(self) -> int:
        if not self._position:
            raise _Unavailable(f"{self.step} is not inside a ForEach, so it has no item.")
        return self._position[-1]

    @cached_property
    def item(self) -> Any:
        position = (*self._position[:-1], self.index)
        loop = self._definition.shape.loops[self.step][-1]
        return self._definition.items.load(self._state.cells[item_path(loop, position)].result or "null")


class Results(Mapping[str, Any]):
    """Results as seen from one step: in a ForEach, those of its own item; outside, a list of all."""

    def __init__(self, shape: Shape, state: State, load: Callable[[str, str], Any], path: str = END) -> None:
        self._shape, self._cells, self._load = shape, state.cells, load
        name, position = split_path(path)
        self._indexes = dict(zip(shape.loops[name], position, strict=True))

    def __getitem__(self, name: str) -> Any:
        node = self._shape.nodes.get(name)
        value = _ABSENT
        if node is not None and node.kind not in (Kind.SLEEP, Kind.EXPECT) and not name.startswith("("):
            value = self._across(node, self._shape.loops[name], ())
        if value is _ABSENT:
            raise KeyError(name)
        return value

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._shape.nodes if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _across(self, node: Node, loops: tuple[str, ...], position: Position) -> Any:
        if not loops:
            return self._of(node, position)
        if loops[0] in self._indexes:
            return self._across(node, loops[1:], (*position, self._indexes[loops[0]]))
        return self._each(loops[0], position, lambda inner: self._across(node, loops[1:], inner))

    def _each(self, loop: str, position: Position, value_at: Callable[[Position], Any]) -> Any:
        cell = self._cells.get(path_of(loop, position))
        if cell is None or cell.phase not in (Phase.OPEN, Phase.DONE, Phase.UNDONE):
            return _ABSENT
        return [_or_none(value_at((*position, index))) for index in range(cell.size)]

    def _of(self, node: Node, position: Position) -> Any:
        if node.kind is Kind.SEQUENCE:
            return self._of(node.children[-1], position)
        if node.kind is Kind.EACH:
            return self._each(node.name, position, lambda inner: self._of(node.children[0], inner))
        cell = self._cells.get(path_of(node.name, position))
        if node.kind is Kind.PARALLEL and cell and cell.size:
            return [_or_none(self._of(child, position)) for child in node.children]
        return _ABSENT if cell is None or cell.result is None else self._load(node.name, cell.result)


def _or_none(value: Any) -> Any:
    return None if value is _ABSENT else value

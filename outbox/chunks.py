"""Cutting a batch to what one statement or request can carry."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def chunks(items: Iterable[T], size_of: Callable[[T], int], *, size: int, count: int) -> Iterator[list[T]]:
    """Runs of at most `count` items and `size` bytes. A larger item goes alone."""
    chunk: list[T] = []
    total = 0
    for item in items:
        item_size = size_of(item)
        if chunk and (total + item_size > size or len(chunk) == count):
            yield chunk
            chunk, total = [], 0
        chunk.append(item)
        total += item_size
    if chunk:
        yield chunk

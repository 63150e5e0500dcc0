"""Printing. Whatever passes through here shows as text: no markup is read and no control code is sent."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import msgspec
import typer
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from relay.cli.common import Refused
from relay.words import escaped

_PIPE_WIDTH = 10_000


def plain(value: object, style: str = "", *, lines: bool = False) -> Text:
    """Any value as text. With `lines`, its line breaks are kept."""
    return Text(escaped("" if value is None else str(value), keep="\n" * lines), style)


def console(*, stderr: bool = False) -> Console:
    """Into a pipe or a file, lines are never wrapped or cut."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _PIPE_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def say(text: object = "", style: str = "", *, stderr: bool = False) -> None:
    console(stderr=stderr).print(text if isinstance(text, Text) else plain(text, style), soft_wrap=True)


def show(renderable: RenderableType) -> None:
    console().print(renderable)


def print_json(value: object, *, indent: int | None = 2) -> None:
    """ASCII only, so that no terminal acts on it."""
    print(json.dumps(msgspec.to_builtins(value), indent=indent), flush=True)


class Listing(Table):
    """A table whose cells are plain text. A heading that starts with '>' is aligned right."""

    def __init__(self, *headings: str) -> None:
        columns = [
            Column(name.lstrip(">"), justify="right" if name.startswith(">") else "left", overflow="fold")
            for name in headings
        ]
        super().__init__(*columns, box=None, pad_edge=False, header_style="bold", show_header=any(headings))

    def add(self, *cells: object) -> None:
        self.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in cells))


def show_entries(listing: Listing) -> None:
    """As a table if that fits. Otherwise a few lines for each row, so that no id is broken in two."""
    screen = console()
    if screen.measure(listing, options=screen.options.update_width(_PIPE_WIDTH)).maximum <= screen.width:
        screen.print(listing)
        return
    headings = [str(column.header).lower() for column in listing.columns[1:-1]]
    for first, *middle, last in zip(*(map(str, column.cells) for column in listing.columns), strict=True):
        say(first, "bold")
        say("  " + ", ".join(f"{name} {cell}" for name, cell in zip(headings, middle, strict=True) if cell))
        if last:
            say(f"  {last}")


def confirm(question: str, *, yes: bool, final: bool = True) -> None:
    """Go on only with consent. What is not `final` needs none where nobody is at a terminal."""
    if yes or not (final or sys.stdin.isatty()):
        return
    try:
        agreed = typer.confirm(plain(question).plain, err=True)
    except typer.Abort:
        say(stderr=True)
        raise Refused(
            "Nothing was changed, since nobody answered. Pass --yes to go on without asking."
        ) from None
    if not agreed:
        say("Nothing was changed.", stderr=True)
        raise typer.Exit(1)


@contextmanager
def progress_bar(label: str, total: int | None = None) -> Iterator[Callable[[int, int | None], None]]:
    """Yields a callback for what is done and the total. Only a terminal sees the bar."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    errors = console(stderr=True)
    columns = label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done, known: bar.update(task, completed=done, total=known)


def when(time: datetime | None) -> str:
    return "" if time is None else f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"

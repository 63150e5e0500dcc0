"""Comparisons as table rows and as a chart."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import ClassVar

_LEFT, _WIDTH, _LINE = 400, 360, 24


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    ours: float
    peer: str
    theirs: float
    target: float | None

    HEADER: ClassVar[str] = (
        "| Work | sagabox | Peer | Theirs | Times as fast | Aim |\n|---|--:|---|--:|--:|---|"
    )

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs if self.unit == "/s" else self.theirs / self.ours

    @property
    def missed(self) -> bool:
        return self.target is not None and round(self.ratio, 2) < self.target

    def __str__(self) -> str:
        ours, theirs = (f"{value:,.{2 * (value < 100)}f}{self.unit}" for value in (self.ours, self.theirs))
        aim = f"{self.target:g}{', **missed**' * self.missed}" if self.target else ""
        return f"| {self.work} | {ours} | {self.peer} | {theirs} | {self.ratio:.2f} | {aim} |"


def chart(rows: Sequence[Row]) -> str:
    scale, height = _WIDTH / max(max(row.ratio, row.target or 0) for row in rows), _LINE * (len(rows) + 2)
    marks = ['<text x="12" y="22">Times as fast as the peer. A tick is the aim; orange missed it.</text>']
    for place, row in enumerate(rows):
        top, length = _LINE * (place + 1.5), row.ratio * scale
        name = escape(f"{row.work}: {row.peer}")
        label_at = _LEFT + max(length, (row.target or 0) * scale) + 8
        marks += [
            f'<text x="{_LEFT - 8}" y="{top + 13}" text-anchor="end">{name}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{length:.0f}" height="17" '
            f'fill="{"#d9822b" if row.missed else "#2b6cb0"}"/>',
            f'<text x="{label_at:.0f}" y="{top + 13}">{row.ratio:.2f}</text>',
        ]
        if row.target:
            marks.append(f'<rect x="{_LEFT + row.target * scale:.0f}" y="{top - 2}" width="2" height="21"/>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_LEFT + _WIDTH + 60} {height}" '
        'font-family="sans-serif" font-size="13">\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(marks)
        + "\n</svg>\n"
    )

"""Numbers and users' text as the command line, the dashboard and the log show them."""

import re

# Control codes, line separators, what reorders or hides its neighbours, and what cannot be encoded.
_UNSEEN = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]"
)
_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))


def escaped(text: str, *, keep: str = "") -> str:
    """With every character that a reader would not see, or a terminal would act on, spelt out."""
    return _UNSEEN.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def span(seconds: float) -> str:
    size, unit = next(((size, unit) for size, unit in _UNITS if seconds >= 2 * size), (1, "s"))
    return f"{seconds // size:,.0f}\xa0{unit}" if seconds >= 1 else "<1\xa0s"

"""Topics are dotted words. In a pattern, `*` is one word and `#` is any number of words."""

import re
from collections.abc import Iterable
from functools import lru_cache

from outbox.errors import ConfigurationError, InvalidMessage

MAX_LENGTH = 200

_WORD = r"[A-Za-z0-9_-]+"
_TOPIC = re.compile(rf"{_WORD}(?:\.{_WORD})*")
_PATTERN = re.compile(rf"(?:{_WORD}|[*#])(?:\.(?:{_WORD}|[*#]))*")
_RULE = f"dotted words of letters, digits, '_' and '-', at most {MAX_LENGTH} characters"


def is_topic(text: object) -> bool:
    return isinstance(text, str) and len(text) <= MAX_LENGTH and _TOPIC.fullmatch(text) is not None


def check_topic(topic: str) -> str:
    if not is_topic(topic):
        raise InvalidMessage(f"The topic {topic!r:.80} is not legal. Use {_RULE}, such as 'order.paid'.")
    return topic


def check_pattern(pattern: str) -> str:
    if not (isinstance(pattern, str) and len(pattern) <= MAX_LENGTH and _PATTERN.fullmatch(pattern)):
        raise ConfigurationError(
            f"The topic pattern {pattern!r:.80} is not legal. Use {_RULE}, where a whole word may be "
            "'*' (one word) or '#' (any number of words), such as 'order.*'."
        )
    return pattern


def stream_of(topic: str) -> str:
    """The first word, which picks the stream, so that related topics stay in order."""
    return topic.partition(".")[0]


@lru_cache(maxsize=8192)
def overlap(first: str, second: str) -> bool:
    """Whether some topic fits both patterns."""
    return _walk(first, second, both_ways=True)


@lru_cache(maxsize=8192)
def matches(pattern: str, topic: str) -> bool:
    """Whether `topic` fits `pattern`. Given a second pattern: whether all of its topics do."""
    return _walk(pattern, topic, both_ways=False)


def matches_any(patterns: Iterable[str], topic: str) -> bool:
    return any(matches(pattern, topic) for pattern in patterns)


def _walk(first: str, second: str, *, both_ways: bool) -> bool:
    # A search over pairs of positions, since a regular expression backtracks badly on "#.#.#".
    left, right = [*first.split("."), ""], [*second.split("."), ""]
    todo, seen = [(0, 0)], set()
    while todo:
        i, j = position = todo.pop()
        if position in seen or i == len(left) or j == len(right):
            continue
        seen.add(position)
        ours, theirs = left[i], right[j]
        if not ours and not theirs:
            return True
        if ours == "#" or (both_ways and theirs == "#"):
            todo += [(i + 1, j), (i, j + 1)]
        elif ours and theirs not in ("", "#") and (ours in ("*", theirs) or (both_ways and theirs == "*")):
            todo.append((i + 1, j + 1))
    return False

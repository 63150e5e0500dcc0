"""Which stream a topic goes to, and what things are called on the broker."""

import hashlib
import re
from collections.abc import Iterable, Mapping

from outbox.errors import ConfigurationError
from outbox.topics import stream_of
from relay.brokers.urls import Options

_WORD = re.compile(r"[A-Za-z0-9_-]+")
_WILDCARDS = frozenset("*#")


class Streams:
    """Maps a topic's first word to a stream: the user's own if mapped, else `<prefix>.<word>`."""

    def __init__(
        self, options: Options, prefix: str, mapped: Mapping[str, str] | None, *, legal: str = r"[^\x00]+"
    ) -> None:
        self.prefix = options.text("prefix", prefix)
        self.mapped = options.mapping("stream", mapped)
        if not _WORD.fullmatch(self.prefix) or len(self.prefix) > 40:
            raise ConfigurationError(
                f"The prefix must be 1 to 40 letters, digits, '_' and '-'; got {self.prefix!r:.60}."
            )
        for word, name in self.mapped.items():
            if not _WORD.fullmatch(word):
                raise ConfigurationError(
                    f"streams= maps a topic's first word, such as 'order', to a name; got {word!r:.60}."
                )
            if not re.fullmatch(legal, name):
                raise ConfigurationError(f"The stream name {name!r:.60} is not legal here. Match {legal}.")

    def name(self, word: str) -> str:
        return self.mapped.get(word) or f"{self.prefix}.{word}"

    def words_in(self, names: Iterable[str]) -> set[str]:
        """The words of those names that follow our naming."""
        start = f"{self.prefix}."
        words = (name.removeprefix(start) for name in names if name.startswith(start))
        return set(filter(_WORD.fullmatch, words))

    def words(self, patterns: Iterable[str], discovered: Iterable[str] = ()) -> list[str]:
        """The first words that the patterns need. A wildcard needs every known one."""
        words = {stream_of(pattern) for pattern in patterns}
        if words & _WILDCARDS:
            words = (words - _WILDCARDS) | {*self.mapped, *discovered}
        return sorted(words)

    def needed(self, patterns: Iterable[str], discovered: Iterable[str] = ()) -> dict[str, str]:
        """The streams that the patterns need, each with the topic that its foreign messages get."""
        return {self.name(word): word for word in reversed(self.words(patterns, discovered))}


def needs_discovery(patterns: Iterable[str]) -> bool:
    return any(stream_of(pattern) in _WILDCARDS for pattern in patterns)


def safe_name(text: str, limit: int) -> str:
    """`text` if it is one short word, else a word that is as unique."""
    if len(text) <= limit and _WORD.fullmatch(text):
        return text
    return f"{'_'.join(_WORD.findall(text))[: limit - 17]}-{digest(text)[:16]}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()

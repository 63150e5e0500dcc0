"""A relay's options, checked."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from outbox.errors import ConfigurationError
from outbox.resilience import Retry
from outbox.resilience.options import whole_number
from outbox.store.rows import OUTBOX
from relay.delivery.target import Target

OnDead = Literal["hold", "continue"]

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    name: str | None
    retry: Retry
    concurrency: int
    timeout: float
    dead_holds_key: bool
    fire_and_forget: Sequence[str]
    lease: float
    poll: float
    send_timeout: float
    grace: float
    keep_history: float
    dedupe_for: float
    ingest_limit: int

    def __post_init__(self) -> None:
        if not isinstance(self.retry, Retry):
            raise ConfigurationError(
                f"retry must be a Retry, such as Retry(attempts=5); got {self.retry!r:.60}."
            )
        if self.dedupe_for <= self.keep_history:
            raise ConfigurationError(
                f"dedupe_for ({self.dedupe_for:g} s) must exceed keep_history ({self.keep_history:g} s), "
                "or a replayed message could be handled twice. Raise the one or lower the other."
            )

    def apply(
        self,
        target: Target,
        *,
        retry: Retry | None,
        concurrency: int | None = None,
        on_dead: str | None = None,
    ) -> None:
        """Give a target its own options, or these defaults."""
        target.retry = retry or self.retry
        target.concurrency = (
            self.concurrency if concurrency is None else whole_number(concurrency, "concurrency")
        )
        target.dead_holds_key = self.dead_holds_key if on_dead is None else dead_holds_key(on_dead)


def check_label(name: str, what: str) -> str:
    """A name that every broker accepts for a service or group."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigurationError(
            f"{what} must be 1 to 100 letters, digits, '_', '.' and '-', such as 'billing'; got {name!r:.60}."
        )
    return name


def check_group(group: str) -> str:
    if group == OUTBOX:
        raise ConfigurationError(f"The group name {OUTBOX!r} belongs to the outbox itself. Pick another.")
    return check_label(group, "A group's name")


def dead_holds_key(on_dead: str) -> bool:
    choice = str(on_dead).strip().lower()
    if choice not in ("hold", "continue"):
        raise ConfigurationError(f"on_dead must be 'hold' or 'continue'; got {on_dead!r:.60}.")
    return choice == "hold"

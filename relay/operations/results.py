"""What operations return. Text fields hold users' text as it is: escape it wherever you show it."""

from datetime import datetime
from typing import Literal

from msgspec import Struct


class LaneStatus(Struct, kw_only=True):
    name: str
    ready: int = 0
    retrying: int = 0
    delayed: int = 0
    held: int = 0
    dead: int = 0
    oldest_age: float | None = None
    """Seconds for which the oldest pending message has waited."""
    rate: float = 0.0
    """Deliveries per second over the last minute."""
    failure_rate: float = 0.0
    paused: bool = False
    served: bool = False
    """Whether a live relay works on it."""
    trouble: str | None = None
    """Why its target or its source cannot be reached, while a breaker is open."""
    patterns: list[str] = []
    """Its subscriptions, if it is a consumer group."""

    @property
    def pending(self) -> int:
        return self.ready + self.retrying

    @property
    def needs_attention(self) -> bool:
        stalled = not self.served and self.pending + self.held > 0
        return stalled or self.dead > 0 or self.trouble is not None


class RelayStatus(Struct, kw_only=True):
    id: str
    host: str
    pid: int
    started_at: datetime
    expires_in: float
    """Seconds until its leases run out, unless it renews them."""
    leases: dict[str, int]
    """How many partitions it holds of each lane (which has 64) or other duty (which has one)."""
    breakers: dict[str, str]
    """The lanes and ingests that it cannot work, each with the last error."""


class Status(Struct, kw_only=True):
    pending: int
    held: int
    dead: int
    delayed: int
    oldest_age: float | None
    exact: bool
    """False if some messages far back in a long lane may be held, and count as pending."""
    at: datetime
    """The database's clock."""
    destination: str | None
    """Where the outbox goes, once a relay has run."""
    lanes: list[LaneStatus]
    relays: list[RelayStatus]


class Series(Struct, kw_only=True):
    lane: str
    delivered: list[int]
    failed: list[int]


class Throughput(Struct, kw_only=True):
    start: datetime
    step: float
    """Each number counts the messages of this many seconds. The last step ends now."""
    points: int
    lanes: list[Series]
    """Only those that had traffic."""


class Content(Struct, kw_only=True):
    payload: str
    encoding: Literal["text", "base64"]
    """Base64 if the body is not UTF-8."""
    size: int
    content_type: str
    headers: dict[str, str]
    source: str | None
    """The service that wrote it. None is this one."""


class DeadLetter(Struct, kw_only=True):
    ref: int
    """Names this one letter, while `id` is shared by every group's copy."""
    id: str
    group: str
    """Its lane."""
    topic: str
    key: str | None
    reason: str
    cause: str
    """The error in one line."""
    attempts: int
    created_at: datetime
    died_at: datetime
    holds_key: bool
    holds_back: int
    """How many later messages of its key wait for it."""


class DeadLetterDetail(DeadLetter, kw_only=True):
    error: str
    """With its traceback."""
    content: Content


class DeadCount(Struct, kw_only=True):
    total: int
    up_to: int
    """Pass it as a filter to leave out letters that die after this count."""


class DeadPage(DeadCount, kw_only=True):
    letters: list[DeadLetter]
    """Newest first."""
    next: int | None
    """Pass it as `before` for the next page."""


class Cause(Struct, kw_only=True):
    group: str
    reason: str
    cause: str
    total: int
    first_at: datetime
    last_at: datetime
    latest_ref: int


class Found(Struct, kw_only=True):
    id: str
    topic: str
    key: str | None
    lane: str
    state: str
    """ready, held, retrying, delayed, dead, discarded, sent or expired."""
    created_at: datetime
    since: datetime | None = None
    """When it was parked, or left its lane."""
    due_at: datetime | None = None
    ref: int | None = None
    """If it is a dead letter."""
    cause: str | None = None
    content: Content


class SearchPage(Struct, kw_only=True):
    messages: list[Found]
    """Parked, then ready, then the history; each newest first."""
    next: str | None
    """Pass it as `after` to go on. A page may be short, or empty, while there is more to search."""


class Replayed(Struct, kw_only=True):
    matched: int = 0
    replayed: int = 0
    skipped: int = 0
    """Those that the group had been given already, or that had expired or had no subscriber at the broker."""


class Unsubscribed(Struct, kw_only=True):
    group: str
    removed: list[str]
    kept: list[str]
    brokers: list[str]
    """The kinds of those that stop keeping these topics for the group."""
    waiting: int
    """Messages still in the group's lane."""
    discarded: int = 0


class Finding(Struct):
    check: str
    level: Literal["ok", "note", "warning", "problem"]
    text: str
    remedy: str | None = None

"""What a machine hears, and what it asks the worker to do. Results and payloads are JSON text."""

from typing import Literal

import msgspec
from msgspec import Struct

from saga.state import Envelope, Patch


class _Event(Struct, frozen=True, tag=str.lower, omit_defaults=True):
    pass


class Start(_Event, frozen=True):
    version: int
    data: str
    nonce: str = ""
    at: float = 0
    """When it was written. Time in the queue counts towards the deadline."""


class Signal(_Event, frozen=True):
    name: str
    payload: str = "null"


class Cancel(_Event, frozen=True):
    reason: str = "cancelled"


class Deadline(_Event, frozen=True):
    pass


class Proceed(_Event, frozen=True):
    """Changes nothing. It brings the worker back to an instance that has jobs ready."""


class Done(_Event, frozen=True):
    path: str
    turn: int
    result: str = "null"
    items: tuple[str, ...] = ()
    message: Envelope | None = None
    lingers: bool = False
    """A fallback answered for an attempt that may still be running."""


class Rejected(_Event, frozen=True):
    path: str
    turn: int
    error: str


class Failed(_Event, frozen=True):
    path: str
    turn: int
    error: str
    retry_in: float | None = None
    """None when the attempts have run out."""
    lingers: bool = False
    """The attempt was abandoned and may still be running."""


class Postponed(_Event, frozen=True):
    """The attempt had no effect, and does not count."""

    path: str
    turn: int
    reason: str
    retry_in: float


class Settled(_Event, frozen=True):
    """An abandoned attempt has ended, with a result if it succeeded, or is no longer waited for."""

    path: str
    turn: int
    result: str | None = None


class Wake(_Event, frozen=True):
    path: str
    turn: int


class Reply(_Event, frozen=True):
    path: str
    command: str
    outcome: Literal["done", "rejected", "expired", "undone", "undo-rejected", "unreadable"]
    body: str = "null"
    """The result, or the reason for any other outcome."""


class Heard(_Event, frozen=True):
    """An event of a choreography."""

    message: Envelope


class Resume(_Event, frozen=True):
    by: str
    path: str | None = None


class Skip(_Event, frozen=True):
    by: str
    path: str
    result: str = "null"
    rejected: bool = False


Outcome = Done | Rejected | Failed | Postponed
Event = (
    Start | Signal | Cancel | Deadline | Proceed | Outcome | Settled | Wake | Reply | Heard | Resume | Skip
)


class Timer(Struct, frozen=True):
    delay: float
    event: Event


class Invoke(Struct, frozen=True):
    """Run one attempt of a function outside any transaction."""

    path: str
    turn: int


class Send(Struct, frozen=True):
    path: str
    undo: bool


class Emit(Struct, frozen=True):
    topic: str
    message: Envelope


Effect = Patch | Timer | Invoke | Send | Emit

TOPIC_PREFIX = "sagabox."

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(Event).decode


def topic_of(event: Event | type[Event]) -> str:
    """The topic of an event in its saga's own lane. No broker ever sees it."""
    return f"{TOPIC_PREFIX}{event.__struct_config__.tag}"

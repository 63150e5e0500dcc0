"""Commands and replies between services. docs/sagas.md describes the format for other languages."""

import math
from typing import Any, NamedTuple, get_args, get_type_hints

import msgspec

from outbox import codec
from outbox.message import Message, storable
from outbox.outcomes import Reject
from outbox.topics import is_topic
from outbox.writing.draft import Draft
from saga.events import Reply
from saga.queue import filled
from saga.state import Envelope

ID = "saga-id"
STEP = "saga-step"
COMMAND = "saga-command"
REPLY_TO = "saga-reply-to"
SENT_AT = "saga-sent-at"
DEADLINE = "saga-deadline"
OUTCOME = "saga-outcome"

MAX_REASON = 1000

_OUTCOMES = get_args(get_type_hints(Reply)["outcome"])


class Request(NamedTuple):
    """The headers of a command or of its undo."""

    id: str
    step: str
    command: str
    reply_to: str
    sent_at: float | None
    deadline: float | None

    @classmethod
    def of(cls, message: Message[Any]) -> "Request":
        headers = message.headers
        if not all(0 < len(headers.get(name, "")) <= 255 for name in (ID, STEP, COMMAND, REPLY_TO)):
            raise Reject(
                f"A command needs the headers {ID}, {STEP}, {COMMAND} and {REPLY_TO}. Send it with a saga's "
                "Command step, or take plain events with app.handler."
            )
        if not is_topic(headers[REPLY_TO]):
            raise Reject(f"The header {REPLY_TO} must be a topic.")
        times = (_time(headers.get(name), name) for name in (SENT_AT, DEADLINE))
        return cls(headers[ID], headers[STEP], headers[COMMAND], headers[REPLY_TO], *times)

    def draft(self, topic: str, payload: Envelope) -> Draft:
        headers = {ID: self.id, STEP: self.step, COMMAND: self.command, REPLY_TO: self.reply_to}
        times = {SENT_AT: self.sent_at, DEADLINE: self.deadline}
        headers |= {name: f"{value:.3f}" for name, value in times.items() if value is not None}
        return filled(Draft(topic, key=self.command, headers=headers), payload.body, payload.content_type)

    def reply(self, outcome: str, body: str) -> Draft:
        headers = {STEP: self.step, COMMAND: self.command, OUTCOME: outcome}
        return filled(Draft(self.reply_to, key=self.id, headers=headers), body.encode())


def reply_topic(service: str, saga: str) -> str:
    """The first word picks the broker's stream, so that each service reads only its own replies."""
    return f"reply-{service.replace('.', '-')}.{saga}"


def refusal(reason: object) -> str:
    return codec.to_json({"reason": storable(str(reason), MAX_REASON)}).decode()


def read_reply(message: Message[Any]) -> Reply:
    """Never raises: a reply that made a dead letter would hold back its saga's timers."""
    step, command, outcome = (message.headers.get(name, "") for name in (STEP, COMMAND, OUTCOME))
    try:
        value = msgspec.json.decode(message.body or b"null")
    except (ValueError, msgspec.DecodeError, RecursionError):
        return Reply(step, command, "unreadable", "its body is not JSON")
    outcome = outcome.strip().lower()
    if outcome not in _OUTCOMES:
        return Reply(step, command, "unreadable", f"its {OUTCOME} header is missing or unknown")
    if outcome == "done":
        return Reply(step, command, "done", message.body.decode() or "null")
    reason = value.get("reason") if isinstance(value, dict) else value
    return Reply(step, command, outcome, storable(str(reason or outcome), MAX_REASON))  # type: ignore[arg-type]


def _time(text: str | None, name: str) -> float | None:
    try:
        if text is None or math.isfinite(float(text)):
            return None if text is None else float(text)
    except ValueError:
        pass
    raise Reject(f"The header {name} must be seconds since the epoch.")

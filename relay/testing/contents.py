"""What is in a harness's databases, as values and in words."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from outbox import codec
from outbox.message import Message
from outbox.store.rows import message_of
from outbox.store.statements import execute
from outbox.tables import messages, parked
from relay.testing.clock import Clock
from relay.testing.service import Service
from saga import operations
from saga.instance import Instance
from saga.tables import instances

_MOST_LINES = 20


@dataclass(frozen=True, slots=True)
class Waiting:
    """A message that has not been handled."""

    service: str
    group: str
    """The handler's group, a saga's lane, or "outbox"."""
    state: str
    """ready, delayed, retrying, held or dead."""
    message: Message[Any]
    due_in: float | None = None
    reason: str | None = None
    cause: str | None = None
    """The last error, in one line."""
    error: str | None = field(default=None, repr=False)
    """The same with its traceback."""

    def __str__(self) -> str:
        when = "" if self.due_in is None else f" for {span(self.due_in)}"
        why = f" ({self.cause})" if self.cause else ""
        return f"{name_of(self.message)} is {self.state}{when} in {self.group} of {self.service}{why}"


class Published(list[Message[Any]]):
    """An empty one names the topics that were published instead, for the sake of a failed `assert`."""

    def __init__(self, found: Iterable[Message[Any]], everything: Sequence[Message[Any]]) -> None:
        super().__init__(found)
        self._topics = Counter(message.topic for message in everything)

    def __repr__(self) -> str:
        others = ", ".join(f"{count} {topic}" for topic, count in self._topics.most_common(_MOST_LINES))
        return super().__repr__() if self else f"[] (published: {others or 'nothing'})"


def waiting_in(service: Service, clock: Clock) -> list[Waiting]:
    source = service.app.settings.name or ""
    with service.database.store.connect() as connection:
        ready = execute(connection, sa.select(messages).order_by(messages.c.seq)).all()
        others = execute(connection, sa.select(parked).order_by(parked.c.ref)).all()
    return [Waiting(service.name, row.lane, "ready", message_of(row, source)) for row in ready] + [
        Waiting(
            service.name,
            row.lane,
            row.state,
            message_of(row, source),
            clock.due_in(row),
            row.reason,
            row.cause,
            row.error,
        )
        for row in others
    ]


def statuses_in(service: Service) -> dict[tuple[str, str], str]:
    """By saga and id."""
    query = sa.select(*instances.c["saga", "id", "status"]).order_by(instances.c.created_at)
    with service.database.store.connect() as connection:
        return {(saga, id): status for saga, id, status in execute(connection, query)}


def instance_in(service: Service, saga: str, id: str) -> Instance[Any]:
    """With its data and results in their declared types, if the service has the definition."""
    programs = [program for program in service.app.sagas.programs if program.shape.name == saga]
    newest = max(programs, key=lambda program: program.shape.version, default=None)
    with service.database.engine.connect() as connection:
        return (newest and newest.get(connection, id)) or operations.show(connection, saga, id)


def state_of(instance: Instance[Any]) -> str:
    steps = ", ".join(step.path for step in instance.current)
    where, why = f" at {steps}" if steps else "", f": {instance.error}" if instance.error else ""
    return f"{instance.saga} {instance.id!r} is {instance.status}{where}{why}"


def carries(message: Message[Any], payload: object) -> bool:
    """As it would be encoded, so that a dataclass or a Decimal equals what was published of it."""
    body, content_type = codec.encode(payload)
    return bool(message.payload == codec.decode(body, content_type, Any))


def name_of(message: Message[Any]) -> str:
    return message.topic if message.key is None else f"{message.topic} (key {message.key!r})"


def section(title: str, lines: Sequence[str]) -> str:
    if not lines:
        return f"{title}: none"
    more = [f"and {len(lines) - _MOST_LINES:,} more"] if len(lines) > _MOST_LINES else []
    return "\n  ".join([f"{title}:", *lines[:_MOST_LINES], *more])


def span(seconds: float) -> str:
    size, unit = next(
        (each for each in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= each[0] * 0.999), (1, "s")
    )
    return f"{round(seconds / size, 1):g} {unit}"

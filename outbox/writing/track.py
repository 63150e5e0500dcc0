"""Publishing a model's inserts, updates and deletes."""

from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapper, ORMExecuteState, Session
from sqlalchemy.orm.attributes import instance_state

from outbox.errors import ConfigurationError, UsageError
from outbox.topics import check_topic
from outbox.writing import sessions
from outbox.writing.draft import Draft
from outbox.writing.mixin import OutboxMixin, entry_for

EVENTS = ("created", "updated", "deleted")
NO_EVENTS_OPTION = "outbox_events"


class Track:
    """Publishes `<topic>.created`, `.updated` and `.deleted` with the listed fields, and no others.

    An update is published when a listed field changes, and names those that did under "changed".
    """

    def __init__(self, topic: str, *, fields: Sequence[str], events: Sequence[str] = EVENTS) -> None:
        check_topic(f"{topic}.created")
        if isinstance(fields, str) or not fields or "changed" in fields:
            raise ConfigurationError(
                f"Track's fields must be a list of attribute names other than 'changed'; got {fields!r}."
            )
        self.topic = topic
        self.fields = tuple(fields)
        self.events = {event.lower() for event in ([events] if isinstance(events, str) else events)}
        if not self.events or not self.events <= set(EVENTS):
            raise ConfigurationError(f"Track's events must be some of {list(EVENTS)}; got {events!r}.")

    def __set_name__(self, model: type, name: str) -> None:
        # On first use, so that applications without Track pay nothing on their queries.
        if not sa.event.contains(Session, "do_orm_execute", _refuse_bulk_writes):
            sa.event.listen(Session, "do_orm_execute", _refuse_bulk_writes)
            sa.event.listen(Mapper, "mapper_configured", _watch)

    def _values(self, instance: object) -> dict[str, Any]:
        return {field: getattr(instance, field) for field in self.fields}

    def _inserted(self, mapper: Mapper[Any], connection: sa.Connection, instance: object) -> None:
        self._lead(instance, "created", lambda: self._values(instance))

    def _updating(self, mapper: Mapper[Any], connection: sa.Connection, instance: object) -> None:
        attributes = instance_state(instance).attrs
        if changed := [field for field in self.fields if attributes[field].history.has_changes()]:
            self._lead(instance, "updated", lambda: self._values(instance) | {"changed": changed})

    def _deleting(self, mapper: Mapper[Any], connection: sa.Connection, instance: object) -> None:
        draft = Draft(f"{self.topic}.deleted")
        draft.fill(self._values(instance))
        _buffer(instance).append(entry_for(instance, draft, None))

    def _lead(self, instance: object, event: str, payload: Callable[[], object]) -> None:
        entry = entry_for(instance, Draft(f"{self.topic}.{event}"), payload)
        entry.leads = True
        _buffer(instance).append(entry)


def _buffer(instance: object) -> list[sessions.Entry]:
    session = instance_state(instance).session
    assert session is not None
    return sessions.buffer_of(session)


def _watch(mapper: Mapper[Any], model: type) -> None:
    track = getattr(model, "__outbox__", None)
    if not isinstance(track, Track):
        return
    if not issubclass(model, OutboxMixin):
        raise ConfigurationError(f"{model.__name__} sets __outbox__, so it must inherit from OutboxMixin.")
    columns = mapper.column_attrs.keys()
    if unknown := [field for field in track.fields if field not in columns]:
        raise ConfigurationError(f"Track on {model.__name__} names {unknown}, but its columns are {columns}.")
    listeners = {
        "created": ("after_insert", track._inserted),
        "updated": ("before_update", track._updating),
        "deleted": ("before_delete", track._deleting),
    }
    for event in track.events:
        sa.event.listen(mapper, *listeners[event])


def _refuse_bulk_writes(execution: ORMExecuteState) -> None:
    if execution.is_select or (mapper := execution.bind_mapper) is None:
        return
    kinds = {"created": execution.is_insert, "updated": execution.is_update, "deleted": execution.is_delete}
    for affected in mapper.self_and_descendants:
        track = getattr(affected.class_, "__outbox__", None)
        silenced = execution.execution_options.get(NO_EVENTS_OPTION) is False
        if isinstance(track, Track) and not silenced and any(kinds[event] for event in track.events):
            raise UsageError(
                f"A bulk statement on {affected.class_.__name__} would skip its tracked events. Change the "
                f"objects one by one, or add .execution_options({NO_EVENTS_OPTION}=False) "
                "if no events are wanted."
            )

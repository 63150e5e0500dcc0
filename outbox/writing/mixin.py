"""Events that a model emits about itself."""

from collections.abc import Callable, Mapping
from datetime import datetime
from enum import Enum
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.orm import InstanceState, Session
from sqlalchemy.orm.attributes import instance_state

from outbox import codec
from outbox.durations import Duration
from outbox.message import Key, check_name
from outbox.writing import sessions
from outbox.writing.draft import Draft

if TYPE_CHECKING:
    from outbox.writing.track import Track

_UNATTACHED = "sagabox.unattached"


class OutboxMixin:
    """Gives a mapped class `emit`. Set `__outbox__ = Track(...)` to publish its changes too."""

    __outbox__: ClassVar["Track | None"] = None

    def emit(
        self,
        topic: str,
        payload: object,
        *,
        key: Key | None = None,
        headers: Mapping[str, str] | None = None,
        id: Key | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        expires: Duration | datetime | None = None,
        max_size: int = codec.MAX_SIZE,
    ) -> str:
        """Like `publish`, in the transaction that writes this object, keyed "<table>:<primary key>".

        A callable payload runs after the flush, when generated values exist.
        """
        draft = Draft(
            topic, key=key, headers=headers, id=id, delay=delay, at=at, expires=expires, max_size=max_size
        )
        if not callable(payload):
            draft.fill(payload)
        _send(instance_state(self), draft, payload if callable(payload) else None)
        return draft.id


def entry_for(instance: object, draft: Draft, payload: Callable[[], object] | None) -> sessions.Entry:
    state = instance_state(instance)
    return sessions.Entry(
        draft, state.mapper, instance, partial(_complete, instance, state.session, draft, payload)
    )


def _send(state: InstanceState[Any], draft: Draft, payload: Callable[[], object] | None) -> None:
    if state.session is None:
        state.info.setdefault(_UNATTACHED, []).append((draft, payload))
    else:
        sessions.add(state.session, entry_for(state.obj(), draft, payload))


def _complete(
    instance: object, session: Session | None, draft: Draft, payload: Callable[[], object] | None
) -> bool:
    state = instance_state(instance)
    if state.identity is None or (state.session is not session and state.modified):
        # Expunged with its changes unwritten: the message goes wherever the object goes next.
        _send(state, draft, payload)
        return False
    if payload is not None:
        draft.fill(payload())
    if draft.row["key"] is None:
        parts = (str(part.value if isinstance(part, Enum) else part) for part in state.identity)
        table = state.mapper.base_mapper.local_table.description
        draft.row["key"] = check_name(":".join([table, *parts]), "key")
    return True


def _adopt(source: InstanceState[Any], session: Session, instance: object) -> None:
    # Straight into the buffer: the object is not yet among the session's changes, but will be.
    for draft, payload in source.info.pop(_UNATTACHED, ()):
        sessions.buffer_of(session).append(entry_for(instance, draft, payload))


@sa.event.listens_for(Session, "after_attach")
def _attached(session: Session, instance: object) -> None:
    if isinstance(instance, OutboxMixin):
        _adopt(instance_state(instance), session, instance)


def _carrying_messages(merge: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(merge)
    def merge_with_messages(session: Session, state: InstanceState[Any], *args: Any, **options: Any) -> Any:
        merged = merge(session, state, *args, **options)
        if isinstance(merged, OutboxMixin):
            _adopt(state, session, merged)
        return merged

    return merge_with_messages


# SQLAlchemy has no event for merge(), which copies an object's columns and would leave its messages behind.
Session._merge = _carrying_messages(Session._merge)  # type: ignore[method-assign]

"""An instance in a worker's hands, and the one place where its changes are written."""

import logging
from typing import Any

import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from outbox.writing.draft import Draft, write
from relay.delivery.errors import Conflict
from relay.sagas.calls import order_draft
from saga import Saga, machine, queue, store, wire
from saga.events import Effect, Emit, Event, Invoke, Send, Timer
from saga.program import Program
from saga.state import Patch, split_path
from saga.store import Record

log = logging.getLogger("relay")


class Progress(Struct, frozen=True):
    """A value, so that after a rollback the worker simply goes on from an earlier one."""

    program: Program[Any]
    record: Record
    unsaved: tuple[Effect, ...] = ()
    starts: bool = False

    def hear(self, event: Event, now: float) -> "Progress":
        state, effects = self.program.advance(self.record.state, event, now)
        return Progress(
            self.program, replace(self.record, state=state), (*self.unsaved, *effects), self.starts
        )

    @property
    def has_news(self) -> bool:
        """Whether others wait for what is unsaved, which must then not wait for a local step."""
        return any(isinstance(effect, Invoke | Send | Emit) for effect in self.unsaved)

    @property
    def deadline(self) -> float | None:
        return machine.deadline_of(self.program.shape, self.record.state)

    def save(
        self, connection: sa.Connection, service: str, now: float, *, unless_cancelled: bool = False
    ) -> "Progress":
        patches = [effect for effect in self.unsaved if isinstance(effect, Patch)]
        if not patches:
            return self
        try:
            record = store.save(
                connection, self.record, patches, starts=self.starts, unless_cancelled=unless_cancelled
            )
        except store.Overtaken as error:
            raise Conflict from error
        if len(patches) < len(self.unsaved):
            write(
                connection, [self._draft(e, service, now) for e in self.unsaved if not isinstance(e, Patch)]
            )
        for note in (note for patch in patches for note in patch.notes if note.event == "stuck"):
            log.error("%s %r is stuck at %s. See `relay sagas show`.", record.saga, record.id, note.step)
        return Progress(self.program, record)

    def _draft(self, effect: Timer | Invoke | Send | Emit, service: str, now: float) -> Draft:
        record = self.record
        if isinstance(effect, Timer):
            run = {queue.RUN: record.state.head.nonce}
            return queue.event_draft(record.saga, record.id, effect.event, delay=effect.delay, headers=run)
        if isinstance(effect, Invoke):
            return order_draft(record, effect)
        if isinstance(effect, Emit):
            return queue.filled(
                Draft(effect.topic, key=record.id), effect.message.body, effect.message.content_type
            )
        assert isinstance(self.program, Saga)
        path, state = effect.path, record.state
        node, deadline = self.program.shape.nodes[split_path(path)[0]], None
        # An undo, the pivot and what follows it are wanted however late they run.
        if not (effect.undo or state.head.pivot_dispatched or state.head.forward_only):
            deadline = min(now + (node.timeout or 0), self.deadline or float("inf"))
        reply_to = wire.reply_topic(service, record.saga)
        sent_at = state.cells[path].sent_at
        request = wire.Request(record.id, path, state.idempotency_key(path), reply_to, sent_at, deadline)
        return request.draft(
            (node.undo if effect.undo else node.topic) or "", self.program.payload(record, path)
        )

"""One service's part in a choreography, as a pure function: no I/O, no clock and no user code.

Streams overtake each other, so nothing here depends on the order of events. A failure that comes before an
action leaves a mark that suppresses it, and an expected event that comes early is remembered. The first
ending wins, and one that contradicts it makes the flow stuck.
"""

import msgspec

from saga.events import (
    Done,
    Effect,
    Emit,
    Event,
    Failed,
    Heard,
    Outcome,
    Postponed,
    Rejected,
    Resume,
    Skip,
    Wake,
)
from saga.shape import END, Kind, Node, Shape
from saga.state import UNSTARTED, Envelope, Phase, Stage, State, Status
from saga.transition import Transition

_BUSY = (Phase.READY, Phase.RETRYING, Phase.STUCK)


def advance(definition: Shape, state: State, event: Event, now: float = 0) -> tuple[State, list[Effect]]:
    return _Flow(definition, state, now).after(event)


def topics_of(shape: Shape) -> list[str]:
    """Every topic that the flow listens to."""
    of_steps = [topic for node in shape.root.children for topic in (node.topic, node.after, *node.undo_on)]
    return sorted({topic for topic in (*of_steps, *shape.completed_by, *shape.failed_by) if topic})


class _Flow(Transition):
    def hear(self, event: Event) -> None:
        match event:
            case Heard():
                self.hear_event(event.message)
            case Done() | Rejected() | Failed() | Postponed():
                if self.is_current(event.path, event.turn, Phase.READY):
                    self.hear_outcome(event)
            case Wake():
                if self.is_current(event.path, event.turn, Phase.RETRYING):
                    self.attempt(event.path)
                elif self.is_current(event.path, event.turn, Phase.WAITING):
                    self.expire(self.shape.nodes[event.path])
            case Resume():
                self.resume(event)
            case Skip():
                self.skip(event)
        self.update_status()

    def steps(self, kind: Kind) -> list[Node]:
        return [node for node in self.shape.root.children if node.kind is kind]

    def phase(self, node: Node) -> Phase | None:
        return self.cells[node.name].phase if node.name in self.cells else None

    def attempt(self, path: str) -> None:
        self.next_turn(path, Phase.READY)

    def hear_event(self, message: Envelope) -> None:
        topic = message.topic
        if f"#{topic}" in self.cells:
            self.note("repeat ignored", None, topic)
            return
        if not self.state.head.nonce:
            self.set_head(nonce=f"{self.now}")
        self.put(f"#{topic}", Phase.VALUE)
        self.note("heard", None, topic)
        self.learn(message, failure=topic in self.shape.failed_by)
        for node in self.steps(Kind.ON):
            if node.topic != topic:
                continue
            if node.name in self.cells:
                self.note("suppressed", node.name, self.cells[node.name].error)
            else:
                self.put(node.name, Phase.READY, message=message)

    def learn(self, message: Envelope, *, failure: bool) -> None:
        """Take in that an event happened. Our own come here at once, and maybe again from the broker."""
        topic, head = message.topic, self.state.head
        if f"#known#{topic}" in self.cells:
            return
        self.put(f"#known#{topic}", Phase.VALUE)
        if failure or topic in self.shape.completed_by:
            if head.ending is None:
                self.set_head(ending=topic, error=f"ended by {topic}" if failure else None)
            elif failure != (head.error is not None):
                self.put(END, Phase.STUCK, cause=message)
                self.stick(END, f"{topic} contradicts {head.ending}, which came first")
                return
        for node in self.steps(Kind.EXPECT):
            self.update_expectation(node, topic)
        self.undo_for(message)

    def update_expectation(self, node: Node, topic: str) -> None:
        phase = self.phase(node)
        if topic == node.topic and phase is not Phase.REJECTED:
            self.put(node.name, Phase.DONE, error=None)
        elif self.state.head.ending is not None and self.state.head.error is not None:
            if phase in (Phase.WAITING, Phase.STUCK):
                self.put(node.name, Phase.DROPPED)
        elif topic == node.after and phase is None:
            self.put(node.name, Phase.WAITING)
            self.wait(node.name, Phase.WAITING, node.timeout)
            self.note("waiting", node.name)

    def undo_for(self, cause: Envelope) -> None:
        for node in reversed(self.steps(Kind.ON)):
            if cause.topic not in node.undo_on:
                continue
            cell = self.cells.get(node.name)
            if cell is None or (cell.phase in _BUSY and cell.stage is Stage.DO):
                self.put(node.name, Phase.DROPPED, error=f"{cause.topic} came first")
                if cell:
                    self.note("suppressed", node.name, f"{cause.topic} came first")
            elif cell.phase is Phase.DONE and node.undo:
                self.put(node.name, cause=cause)
                self.begin(node.name, Stage.UNDO)

    def emit(self, topic: str, message: Envelope, *, failure: bool) -> None:
        self.effects.append(Emit(topic, message))
        self.note("emitted", None, topic)
        self.learn(msgspec.structs.replace(message, topic=topic), failure=failure)

    def expire(self, node: Node) -> None:
        error = f"no {node.topic} within {node.timeout or 0:g} seconds"
        if self.state.head.ending is not None:
            self.put(node.name, Phase.DROPPED)
        elif node.rejects is None:
            self.stick(node.name, error)
        else:
            self.reject(node, error)

    def reject(self, node: Node, error: str) -> None:
        self.put(node.name, Phase.REJECTED, error=error)
        self.note("rejected", node.name, error)
        assert node.rejects is not None
        self.emit(node.rejects, Envelope(msgspec.json.encode({"reason": error})), failure=True)

    def hear_outcome(self, event: Outcome) -> None:
        node, undoing = self.shape.nodes[event.path], self.cells[event.path].stage is Stage.UNDO
        if isinstance(event, Done):
            return self.succeed(node, event.result, event.message)
        if not isinstance(event, Rejected):
            self.record_failure(event)
            if event.retry_in is not None:
                return self.wait(node.name, Phase.RETRYING, event.retry_in)
        assert not isinstance(event, Postponed)
        # Without rejects= no other service would learn of it, so someone has to look.
        if undoing or node.rejects is None:
            return self.stick(node.name, event.error)
        return self.reject(node, event.error)

    def succeed(self, node: Node, result: str, message: Envelope | None) -> None:
        if self.cells[node.name].stage is Stage.UNDO:
            self.put(node.name, Phase.UNDONE, error=None)
            self.note("undone", node.name)
            return
        self.put(node.name, Phase.DONE, result=result, error=None)
        self.note("done", node.name)
        if node.emits:
            failure = node.emits in self.shape.failed_by
            self.emit(node.emits, message or Envelope(result.encode()), failure=failure)

    def update_status(self) -> None:
        head, steps = self.state.head, self.shape.root.children
        if head.status == UNSTARTED and not self.cells:
            return
        busy = any(self.phase(node) in _BUSY for node in steps)
        if head.error is not None:
            status = Status.COMPENSATING if busy else Status.COMPENSATED
        elif self.shape.completed_by:
            status = Status.COMPLETED if head.ending and not busy else Status.RUNNING
        else:
            status = Status.COMPLETED if all(self.phase(n) is Phase.DONE for n in steps) else Status.RUNNING
        if status != head.status:
            self.set_head(status=status)
            if status is not Status.RUNNING:
                self.note(status)

    def revive(self, path: str) -> None:
        node = self.shape.nodes[path]
        if path == END:
            self.note("retry ignored", path, "a contradiction cannot be retried: settle it with skip")
        elif node.kind is Kind.EXPECT:
            self.wait(path, Phase.WAITING, node.timeout)
        else:
            super().revive(path)

    def pass_over(self, path: str, event: Skip) -> None:
        node, cell = self.shape.nodes[path], self.cells[path]
        if path == END:
            self.put(END, Phase.SKIPPED, error=None)
        elif not event.rejected or cell.stage is Stage.UNDO:
            self.succeed(node, event.result, None)
        else:
            self.put(path, Phase.REJECTED)
            if self.state.head.ending is None:
                self.set_head(ending=path, error=f"{path}: rejected by {event.by}")

"""The orchestrated saga as a pure function: no I/O, no clock and no user code.

A step ends done, rejected or unknown. Before the pivot, anything but done stops what has not begun, lets
what is in flight end, and undoes in reverse whatever is done or unknown. From the pivot on, the saga goes
forward or is stuck. Events may come late or twice: a cell's turn tells the current from the stale.
"""

from saga.events import (
    Cancel,
    Deadline,
    Done,
    Effect,
    Event,
    Failed,
    Invoke,
    Outcome,
    Postponed,
    Rejected,
    Reply,
    Resume,
    Send,
    Settled,
    Signal,
    Skip,
    Start,
    Timer,
    Wake,
)
from saga.shape import END, Kind, Node, Shape
from saga.state import ENDED, UNSTARTED, Phase, Stage, State, Status, item_path
from saga.walk import Walk

MAX_KEPT_SIGNALS = 10_000
DEADLINE_PASSED = "the deadline passed"

_UNRESOLVED = (Phase.RUNNING, Phase.RETRYING, Phase.SETTLING, Phase.STUCK)


def advance(definition: Shape, state: State, event: Event, now: float = 0) -> tuple[State, list[Effect]]:
    """The state after `event`, and what the worker must commit with it. `state` is left as it was."""
    return _Saga(definition, state, now).after(event)


def deadline_of(definition: Shape, state: State) -> float | None:
    """The time by which the step in hand must end. Undos, the pivot and what follows it have none."""
    head = state.head
    if (
        definition.deadline is None
        or head.status != Status.RUNNING
        or head.pivot_dispatched
        or head.forward_only
    ):
        return None
    return head.started_at + definition.deadline


class _Saga(Walk):
    def hear(self, event: Event) -> None:
        match event:
            case Done() | Rejected() | Failed() | Postponed():
                if self.is_current(event.path, event.turn, Phase.READY, Phase.RUNNING):
                    self.hear_outcome(event)
            case Start():
                self.start(event)
            case Wake():
                if self.is_current(event.path, event.turn, Phase.RETRYING, Phase.WAITING, Phase.RUNNING):
                    self.wake(event.path)
            case Reply():
                self.hear_reply(event)
            case Signal():
                self.hear_signal(event)
            case Settled():
                self.hear_settled(event)
            case Cancel():
                self.abort("cancel", event.reason)
            case Deadline():
                self.hear_deadline()
            case Resume():
                self.resume(event)
            case Skip():
                self.skip(event)
        self.make_moves()

    def start(self, event: Start) -> None:
        if self.state.head.status != UNSTARTED:
            if event.nonce != self.state.head.nonce:
                self.note("start ignored", None, "this id has already been started")
            return
        self.set_head(status=Status.RUNNING, nonce=event.nonce, started_at=event.at)
        self.note("started")
        if self.state.head.abort is not None:
            self.compensate(self.state.head.abort)
            return
        if self.shape.deadline is not None:
            self.effects.append(Timer(max(0, event.at + self.shape.deadline - self.now), Deadline()))
        self.then(self.enter, self.shape.root, ())

    def end(self) -> None:
        status = Status.COMPENSATED if self.compensating else Status.COMPLETED
        if END in self.cells:
            self.put(END, Phase.DONE)
        for path in list(self.state.index[Phase.KEPT]):
            self.put(path, Phase.VALUE, result=None)
            self.note("signal unused", None, path.split("#", 2)[2])
        self.set_head(status=status)
        self.note(status)

    # Attempts

    def attempt(self, path: str) -> None:
        (node, position), cell = self.locate(path), self.cells[path]
        acts = cell.stage in (Stage.DO, Stage.UNDO)
        if cell.stage is Stage.RECONCILE or (acts and node.kind is Kind.CALL):
            if cell.abandoned and cell.stage is not Stage.DO:
                self.next_turn(path, Phase.SETTLING)
            else:
                self.effects.append(Invoke(path, self.next_turn(path, Phase.RUNNING).turn))
                self.note("called" if cell.stage is Stage.DO else f"{cell.stage} called", path)
        elif not acts or node.kind is Kind.STEP:
            self.next_turn(path, Phase.READY)
        elif node.kind is Kind.COMMAND:
            undo = cell.stage is Stage.UNDO
            self.wait(path, Phase.RUNNING, node.undo_timeout if undo else node.timeout)
            self.put(path, sent_at=cell.sent_at or self.now)
            self.effects.append(Send(path, undo))
            self.note("undo sent" if undo else "sent", path, node.undo if undo else node.topic)
        elif node.children:
            self.fan_out(node, position)
        elif node.kind is Kind.SLEEP or not self.take_kept_signal(node, path):
            self.wait(path, Phase.WAITING, cell.seconds if node.prepared else node.timeout)
            self.note("waiting", path)

    def hear_outcome(self, event: Outcome) -> None:
        path = event.path
        (node, _), cell = self.locate(path), self.cells[path]
        if isinstance(event, Done | Failed) and event.lingers and cell.stage is Stage.DO:
            self.put(path, abandoned=(*cell.abandoned, cell.turn))
            self.effects.append(Timer(node.settle, Settled(path, cell.turn)))
        if isinstance(event, Done):
            self.hear_done(node, event)
        elif isinstance(event, Rejected):
            refuted = cell.stage is Stage.RECONCILE
            self.give_up(path, event.error, unknown=cell.doubt and not refuted)
        else:
            self.record_failure(event)
            if isinstance(event, Failed) and node.kind is Kind.CALL and cell.stage is Stage.DO:
                cell = self.put(path, doubt=True)
            stopped = self.compensating and cell.stage is not Stage.UNDO and path != END
            if stopped and not cell.doubt:
                self.conclude(path, Phase.DROPPED)
            elif stopped or event.retry_in is None or self.succeeded_late(path):
                self.give_up(path, self.cells[path].error or "", unknown=cell.doubt)
            else:
                self.wait(path, Phase.RETRYING, event.retry_in)

    def hear_done(self, node: Node, event: Done) -> None:
        path, stage = event.path, self.cells[event.path].stage
        if stage is Stage.UNDO:
            self.undone(path)
        elif stage is Stage.WHEN and event.result != "true":
            self.conclude(path, Phase.SKIPPED)
        elif stage is Stage.GATE and path == END:
            self.run_end_hook()
        elif stage in (Stage.WHEN, Stage.PREPARE, Stage.GATE):
            if stage is Stage.PREPARE:
                seconds = float(event.result) if node.kind is Kind.SLEEP else None
                self.put(path, size=len(event.items), message=event.message, seconds=seconds)
                for index, item in enumerate(event.items):
                    self.put(item_path(node.name, (*self.locate(path)[1], index)), Phase.VALUE, result=item)
            self.go_on(node, path, after=stage)
        else:
            self.conclude(path, Phase.DONE, result=event.result)

    def succeeded_late(self, path: str) -> bool:
        cell = self.cells[path]
        return cell.result is not None and cell.stage is not Stage.UNDO

    def give_up(self, path: str, error: str, *, unknown: bool) -> None:
        """No further attempt will be made at the cell's stage."""
        cell = self.cells[path]
        if self.succeeded_late(path):
            self.conclude(path, Phase.DONE, result=cell.result)
        elif cell.stage is Stage.UNDO or (cell.stage is Stage.RECONCILE and unknown):
            self.stick(path, error)
        else:
            self.conclude(path, Phase.UNKNOWN if unknown else Phase.REJECTED, error=error)

    def conclude(
        self, path: str, phase: Phase, *, result: str | None = None, error: str | None = None
    ) -> None:
        """A step has ended, on the way forward."""
        node, position = self.locate(path)
        head = self.state.head
        cell = self.put(path, phase, result=result, error=error, doubt=phase is Phase.UNKNOWN)
        if path != END:
            self.note(phase, path, error)
        if (
            phase is Phase.DONE
            and node is self.shape.irrevocable_end
            and (cell.undo_due or not self.compensating)
        ):
            if self.compensating:  # no undo has begun, since all wait for this step
                self.note("too late to compensate", path, "the last step is done, and has no undo")
            self.set_head(status=Status.RUNNING, error=None, forward_only=True)
            self.then(self.finished, node, position)
        elif self.compensating and path != END:
            if cell.undo_due:
                self.then(self.unwind, node, position)
        elif phase in (Phase.DONE, Phase.SKIPPED):
            if node.pivot:
                self.set_head(forward_only=True)
            self.then(self.finished, node, position)
        elif phase is Phase.UNKNOWN and node.reconciles:
            self.begin(path, Stage.RECONCILE)
        elif head.forward_only or (phase is Phase.UNKNOWN and node.pivot):
            self.stick(path, f"outcome unknown: {error}" if cell.doubt else error or "")
        else:
            self.compensate(f"{path}: {error}")

    def undone(self, path: str) -> None:
        self.put(path, Phase.UNDONE, error=None)
        self.note("undone", path)
        self.then(self.unwound, *self.locate(path))

    def wake(self, path: str) -> None:
        (node, _), cell = self.locate(path), self.cells[path]
        if cell.phase is Phase.RETRYING:
            self.attempt(path)
        elif node.kind is Kind.SLEEP:
            self.conclude(path, Phase.DONE, result="null")
        elif node.kind is Kind.COMMAND:
            undo = cell.stage is Stage.UNDO
            error = f"no reply within {node.undo_timeout if undo else node.timeout:g} seconds"
            self.put(path, failures=cell.failures + 1, doubt=True)
            self.note("undo timed out" if undo else "timed out", path, error)
            if cell.failures + 1 < (node.undo_sends if undo else 1 if self.compensating else node.sends):
                self.attempt(path)
            else:
                self.give_up(path, error, unknown=True)
        else:
            error = f"no signal within {node.timeout or 0:g} seconds"
            self.note("timed out", path, error)
            if node.on_timeout == "function":
                self.begin(path, Stage.TIMEOUT)
            elif node.on_timeout == "continue":
                self.conclude(path, Phase.DONE, result="null")
            else:
                self.conclude(path, Phase.REJECTED, error=error)

    # News from outside

    def hear_settled(self, event: Settled) -> None:
        path, cell = event.path, self.cells.get(event.path)
        if cell is None or (event.turn not in cell.abandoned and event.result is None):
            return
        cell = self.put(path, abandoned=tuple(turn for turn in cell.abandoned if turn != event.turn))
        if event.result is not None:
            self.note("late result", path)
            if cell.result is None:
                cell = self.put(path, result=event.result)
        if self.succeeded_late(path) and cell.phase in (Phase.RETRYING, Phase.SETTLING, Phase.STUCK):
            self.conclude(path, Phase.DONE, result=cell.result)
        elif cell.phase is Phase.SETTLING and not cell.abandoned:
            self.attempt(path)

    def hear_reply(self, event: Reply) -> None:
        path, cell = event.path, self.cells.get(event.path)
        reason = None if event.outcome in ("done", "undone") else event.body
        summary = f"{event.outcome}: {reason}" if reason else event.outcome
        if cell is None or event.outcome == "unreadable" or event.command != self.state.idempotency_key(path):
            self.note("reply ignored", path if cell else None, summary)
            return
        awaited = cell.phase in _UNRESOLVED and self.locate(path)[0].kind is Kind.COMMAND
        match event.outcome if awaited else None, cell.stage is Stage.UNDO:
            case "done", False:
                self.conclude(path, Phase.DONE, result=event.body)
            case "rejected", False:  # the participant's barrier makes this final, whatever was resent
                self.conclude(path, Phase.REJECTED, error=event.body)
            case "undone", True:
                self.undone(path)
            case "undo-rejected", True:
                self.stick(path, event.body)
            case _:
                self.note("late reply", path, summary)

    def hear_signal(self, event: Signal) -> None:
        if self.state.head.status not in (UNSTARTED, Status.RUNNING):
            self.note("signal unused", None, event.name)
            return
        self.note("signal", None, event.name)
        for path, cell in self.cells.items():
            if cell.phase in (Phase.WAITING, Phase.STUCK) and cell.stage is Stage.DO:
                node, _ = self.locate(path)
                if node.kind is Kind.WAIT and node.topic == event.name:
                    self.conclude(path, Phase.DONE, result=event.payload)
                    return
        if len(self.state.index[Phase.KEPT]) < MAX_KEPT_SIGNALS:
            self.put(f"#{len(self.cells)}#{event.name}", Phase.KEPT, result=event.payload)
        else:
            self.note("signal unused", None, f"{event.name}: {MAX_KEPT_SIGNALS:,} signals are kept already")

    def take_kept_signal(self, node: Node, path: str) -> bool:
        for kept in self.state.index[Phase.KEPT]:
            if kept.split("#", 2)[2] == node.topic:
                payload = self.cells[kept].result
                self.put(kept, Phase.VALUE, result=None)
                self.conclude(path, Phase.DONE, result=payload)
                return True
        return False

    # Turning back

    def hear_deadline(self) -> None:
        head = self.state.head
        if head.status in ENDED or head.forward_only:
            return
        self.abort("deadline", DEADLINE_PASSED)
        if not head.pivot_dispatched:
            for path, cell in list(self.cells.items()):
                in_flight = cell.phase is Phase.RUNNING and cell.stage is Stage.DO
                if in_flight and self.locate(path)[0].kind is Kind.COMMAND:
                    self.conclude(path, Phase.UNKNOWN, error=DEADLINE_PASSED)

    def abort(self, what: str, reason: str) -> None:
        head = self.state.head
        if head.abort == reason:
            return
        if head.status not in (UNSTARTED, Status.RUNNING) or head.forward_only:
            why = "the pivot has been passed" if head.status == Status.RUNNING else f"it is {head.status}"
            self.note(f"{what} ignored", None, why)
            return
        self.set_head(abort=reason)
        if head.pivot_dispatched:
            self.note(f"{what} deferred", None, "it takes effect only if the pivot is rejected")
            return
        self.note(what, None, reason)
        if head.status == Status.RUNNING:
            self.compensate(reason)

    def compensate(self, error: str) -> None:
        self.set_head(status=Status.COMPENSATING, error=error)
        self.note("compensating", None, error)
        for path, cell in list(self.cells.items()):
            if cell.phase in (Phase.READY, Phase.RETRYING, Phase.WAITING):
                phase = self.put(path, Phase.UNKNOWN if cell.doubt else Phase.DROPPED).phase
                if path != END:
                    self.note(phase, path)
        self.then(self.unwind, self.shape.root, ())

    # Operators

    def revive(self, path: str) -> None:
        cell = self.cells[path]
        if cell.stage is Stage.DO and not cell.doubt and self.locate(path)[0].kind is not Kind.STEP:
            self.put(path, round=cell.round + 1, sent_at=0)  # the old key would fetch the old refusal
        super().revive(path)

    def pass_over(self, path: str, event: Skip) -> None:
        if self.cells[path].stage is Stage.UNDO:
            self.undone(path)
        elif event.rejected:
            self.conclude(path, Phase.REJECTED, error=f"rejected by {event.by}")
        else:
            self.conclude(path, Phase.DONE, result=event.result)

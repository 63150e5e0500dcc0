"""The pure machines, over random definitions and random orders of events."""

import itertools
import random
from collections import Counter, defaultdict

import pytest

from outbox import Retry
from saga import (
    Call,
    Choreography,
    Command,
    Expect,
    ForEach,
    On,
    Parallel,
    Saga,
    Sleep,
    Step,
    WaitFor,
    machine,
)
from saga import events as e
from saga.shape import END, Kind
from saga.state import ENDED, Envelope, Patch, Phase, Stage, State, split_path


def nothing(ctx):
    pass


def random_saga(rng):
    names = (f"s{n}" for n in itertools.count())

    def sometimes(value, chance=0.2):
        return value if rng.random() < chance else None

    def leaf(undoable, pivot=False):
        name, undo = next(names), undoable and rng.random() < 0.8
        options = {"name": name, "when": sometimes(nothing)}
        kind = rng.choice(["step", "call", "command"] * 3 + ([] if pivot else ["wait", "sleep"]))
        reconcile = sometimes(nothing, 0.6 * pivot)
        if kind == "step":
            return Step(nothing, undo=nothing if undo else None, pivot=pivot, **options)
        if kind == "call":
            return Call(nothing, undo=nothing if undo else None, pivot=pivot, reconcile=reconcile, **options)
        if kind == "command":
            options |= {"payload": sometimes(nothing), "retry": sometimes(Retry(attempts=2))}
            return Command(
                name, undo=f"un{name}" if undo else None, pivot=pivot, reconcile=reconcile, **options
            )
        if kind == "sleep":
            return Sleep(rng.choice([1, nothing]), **options)
        if rng.random() < 0.5:
            return WaitFor("go", **options)
        return WaitFor("go", timeout=1, on_timeout=rng.choice(["reject", "continue", nothing]), **options)

    def branch(undoable, depth):
        roll = rng.random() if depth < 3 else 1
        several = (branch(undoable, depth + 1) for _ in range(rng.randint(1, 3)))
        if roll < 0.15:
            return Parallel(*several, when=sometimes(nothing))
        if roll < 0.3:
            return ForEach(nothing, next(several), limit=rng.choice([None, 1, 2]), when=sometimes(nothing))
        return list(several) if roll < 0.4 else leaf(undoable)

    steps = [branch(True, 0) for _ in range(rng.randint(1, 3))]
    if rng.random() < 0.5:
        steps += [leaf(False, pivot=True), *(branch(False, 1) for _ in range(rng.randint(0, 2)))]
    hooks = {"on_completed": sometimes(nothing, 0.5), "on_compensated": sometimes(nothing, 0.5)}
    return Saga("random", steps=steps, deadline=sometimes(100), **hooks)


class World:
    """Plays the worker, the services and the operator, and keeps its own record of what really happened."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.shape = random_saga(rng).shape
        self.trouble = rng.choice([0, 0.05, 0.15, 0.4])
        self.state, self.folded = State(), State()
        self.inbox, self.timers, self.clock = [], [], itertools.count()
        self.touched = set()  # steps that had, or may have had, their effect
        self.done, self.undone = Counter(), Counter()
        self.forward_at, self.undo_at = defaultdict(list), defaultdict(list)
        self.lingering, self.barrier, self.answered = set(), {}, set()
        self.hooks = 0

    def bad(self):
        return self.rng.random() < self.trouble

    def node(self, path):
        return self.shape.nodes[split_path(path)[0]]

    def feed(self, event):
        before, cells = self.state, dict(self.state.cells)
        if isinstance(event, e.Settled):
            self.lingering.discard((event.path, event.turn))
        self.state, effects = machine.advance(self.shape, before, event)
        assert before.cells == cells
        for effect in effects:
            if isinstance(effect, Patch):
                self.folded.apply(effect)
                for note in effect.notes:
                    if note.event in ("done", "undone"):
                        (self.done if note.event == "done" else self.undone)[note.step] += 1
                    if note.event == "undone":
                        self.undo_at[note.step].append(next(self.clock))
            elif isinstance(effect, e.Timer):
                self.timers.append(effect.event)
            elif isinstance(effect, e.Invoke):
                self.call(effect.path, effect.turn)
            else:
                self.command(effect.path, effect.undo)

    def failure(self, path, turn, **more):
        again = self.state.cells[path].failures < 2
        return self.rng.choice(
            [e.Rejected(path, turn, "no"), e.Postponed(path, turn, "busy", 1)]
            + [e.Failed(path, turn, "boom", 1 if again else None, **more)] * 2
        )

    def begins(self, path, undo):
        (self.undo_at if undo else self.forward_at)[path].append(next(self.clock))
        assert undo or self.state.head.status == "running"

    def call(self, path, turn):
        stage = self.state.cells[path].stage
        outcome = self.failure(path, turn, lingers=self.bad()) if self.bad() else e.Done(path, turn, "1")
        if stage is not Stage.RECONCILE:
            self.begins(path, stage is Stage.UNDO)
        if stage is not Stage.DO:
            assert not any(path == other for other, _ in self.lingering)
            if stage is Stage.RECONCILE and isinstance(outcome, e.Rejected):
                self.touched.discard(path)
        elif isinstance(outcome, e.Done | e.Failed):
            self.touched.add(path)
            if isinstance(outcome, e.Failed) and outcome.lingers:
                self.lingering.add((path, turn))
        self.inbox.append(outcome)

    def command(self, path, undo):
        self.begins(path, undo)
        key = self.state.idempotency_key(path)
        if undo:
            outcome = "undo-rejected" if self.bad() else "undone"
        else:
            outcome = self.barrier.setdefault(key, "rejected" if self.bad() else "done")
            if outcome == "done":
                self.touched.add(path)
        if not self.bad():
            self.inbox.append(e.Reply(path, key, outcome, "1"))

    def run_job(self):
        path, cell = self.state.next_job()
        node, acts = self.node(path), cell.stage in (Stage.DO, Stage.UNDO)
        if acts and path != END:
            self.begins(path, cell.stage is Stage.UNDO)
        if cell.stage is not Stage.GATE and self.bad():
            return self.feed(self.failure(path, cell.turn))
        self.hooks += acts and path == END
        if cell.stage is Stage.DO and path != END:
            self.touched.add(path)
        result = self.rng.choice(["true", "true", "false"]) if cell.stage is Stage.WHEN else "1"
        items = ("1",) * self.rng.randint(0, 3) * (node.kind is Kind.EACH and cell.stage is Stage.PREPARE)
        return self.feed(e.Done(path, cell.turn, result, items))

    def deliver(self, pool):
        event = pool.pop(self.rng.randrange(len(pool)))
        if isinstance(event, e.Failed) and (event.path, event.turn) in self.lingering and self.bad():
            late = None if self.node(event.path).pivot else self.rng.choice([None, "1"])
            self.inbox.append(e.Settled(event.path, event.turn, late))
        if self.rng.random() < 0.1 and not isinstance(event, e.Signal):
            pool.append(event)  # delivered twice
        self.feed(event)

    def unblock(self):
        """Nothing is queued, so it must be waiting for a person: an operator, or whoever signals."""
        if stuck := list(self.state.index[Phase.STUCK]):
            if self.rng.random() < 0.3:
                self.hooks += stuck[0] == END
                return self.feed(e.Skip("ann", stuck[0]))
            return self.feed(e.Resume("ann"))
        waits = [self.node(path) for path, cell in self.state.cells.items() if cell.phase is Phase.WAITING]
        assert waits and all(node.kind is Kind.WAIT and node.timeout is None for node in waits)
        return self.feed(e.Signal("go"))

    def run(self):
        self.inbox += [e.Start(1, "{}", "nonce"), *[e.Signal("go")] * self.rng.randint(0, 2)]
        self.timers += [e.Cancel()] * self.bad()
        for _ in range(5000):
            if self.timers and self.rng.random() < self.trouble / 2:
                self.deliver(self.timers)
            elif self.state.next_job() and (not self.inbox or self.rng.random() < 0.7):
                self.run_job()
            elif self.inbox or self.timers:
                self.deliver(self.inbox or self.timers)
            elif self.state.status in ENDED:
                return self
            else:
                self.unblock()
        raise AssertionError("the saga never ended")

    def precedes(self, first, second):
        """Whether `second` may begin only after `first` has ended."""

        def lineage(path):
            name, position = split_path(path)
            position, line = list(position), []
            while name in self.shape.parents:
                parent, place = self.shape.parents[name]
                line.append((parent, position.pop() if parent.kind is Kind.EACH else place))
                name = parent.name
            return reversed(line)

        for (parent, one), (_, other) in zip(lineage(first), lineage(second), strict=False):
            if one != other:
                return one < other and (parent.kind is Kind.SEQUENCE or parent.limit == 1)
        return False

    def check(self):
        state = self.state
        assert (self.folded.head, self.folded.cells) == (state.head, state.cells)
        assert max([*self.done.values(), *self.undone.values(), 0]) <= 1
        completed = state.status == "completed"
        assert self.hooks == (self.shape.on_completed if completed else self.shape.on_compensated)
        for first, second in itertools.permutations(self.forward_at, 2):
            if self.precedes(first, second):
                assert max(self.forward_at[first]) < min(self.forward_at[second])
                if first in self.undo_at:
                    assert min(self.undo_at[first]) > max(self.undo_at.get(second) or self.forward_at[second])
        if completed:
            assert not self.undo_at
            assert {cell.phase for cell in state.cells.values()} <= {Phase.DONE, Phase.SKIPPED, Phase.VALUE}
            return
        if last := self.shape.irrevocable_end:
            assert last.name not in state.cells or state.cells[last.name].phase is not Phase.DONE
        assert {path for path in self.touched if self.node(path).undo} <= set(self.undone)
        # Only a command can be undone without having had an effect: its refusal may have come too late.
        assert all(path in self.touched or self.node(path).kind is Kind.COMMAND for path in self.undone)
        for path in self.touched:
            assert not self.node(path).pivot or self.node(path).reconciles


def test_every_saga_ends_and_undoes_exactly_what_it_should():
    endings = Counter()
    for seed in range(2500):
        world = World(seed)
        try:
            world.run().check()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
        endings[world.state.status, bool(world.undone)] += 1
    assert len(endings) == 3 and min(endings.values()) > 200


def test_the_property_notices_a_machine_that_forgets_doubt(monkeypatch):
    give_up = machine._Saga.give_up
    monkeypatch.setattr(
        machine._Saga, "give_up", lambda s, path, error, unknown: give_up(s, path, error, unknown=False)
    )
    with pytest.raises(AssertionError):
        for seed in range(300):
            World(seed).run().check()


def act(session, message):
    pass


BILLING = Choreography(
    "checkout",
    service="billing",
    steps=[
        On(
            "order.placed", act, emits="paid", rejects="unpaid", undo=act, undo_on=["stock.failed", "expired"]
        ),
        Expect("order.shipped", after="order.placed", within=10, otherwise="expired"),
    ],
    completed_by="order.shipped",
)


@pytest.mark.parametrize(
    "others", [["order.shipped"], ["stock.failed"], ["stock.failed", "order.shipped"], []]
)
def test_a_flow_ends_rightly_in_every_order_of_events(others):
    for order in itertools.permutations(["order.placed", "order.placed", "timers", *others]):
        state, timers, net, ran = State(), [], 0, 0
        for topic in (*order, "timers"):
            queue = timers[:] if topic == "timers" else [e.Heard(Envelope(b"{}", topic=topic))]
            while queue or state.next_job():
                if job := state.next_job():
                    net += 1 if job.cell.stage is Stage.DO else -1
                    ran += job.cell.stage is Stage.DO
                state, effects = BILLING.advance(
                    state, e.Done(job.path, job.cell.turn) if job else queue.pop(), 0
                )
                timers += [effect.event for effect in effects if isinstance(effect, e.Timer)]
        expired = order.index("timers") > order.index("order.placed")
        endings = [t for t in order if t in others or (t == "timers" and expired)] or ["timers"]
        shipped_first = endings[0] == "order.shipped"
        contradicted = "stock.failed" in others if shipped_first else "order.shipped" in others
        assert state.status == ("stuck" if contradicted else "completed" if shipped_first else "compensated")
        assert net == shipped_first, order
        if order[0] == "stock.failed":
            assert ran == 0

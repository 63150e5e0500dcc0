"""Races, unknown outcomes, cancels and deploys."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy.orm import Session

from outbox import Reject, Retry
from relay.delivery.errors import Conflict
from relay.sagas import Probe, driver
from saga import Call, Parallel, Saga, Step, WaitFor, operations
from tests.sagas.conftest import one_database, raises, running, servers, story, two_databases, write, writes

ONCE = Retry(attempts=1)


class Pause:
    """Holds a step until the test lets it go."""

    def __init__(self):
        self.reached, self.go = threading.Event(), threading.Event()

    def __call__(self):
        self.reached.set()
        assert self.go.wait(30)

    def __enter__(self):
        assert self.reached.wait(30)

    def __exit__(self, *_):
        self.go.set()


def test_early_signals_are_kept_and_each_ends_one_wait(world):
    saga = Saga("s", steps=[WaitFor("go"), WaitFor("go", name="again"), WaitFor("go", name="last")])
    app = world.relay(saga)
    world.do(saga.signal, "1", "go", "before the start")
    app.run(until_idle=True)
    assert saga.get(world.engine, "1") is None
    assert [found.id for found in world.do(operations.find, status="unstarted")] == ["1"]
    world.do(saga.signal, "1", "go", "before its wait")
    world.do(saga.signal, "1", "typo")
    world.start(saga, {"n": 1})
    app.run(until_idle=True)
    assert [step.path for step in saga.get(world.engine, "1").current] == ["last"]
    for payload in ("on time", "too late"):
        world.do(saga.signal, "1", "go", payload)
    app.run(until_idle=True)
    found = saga.get(world.engine, "1")
    assert (found.data, list(found.results.values())) == (
        {"n": 1},
        ["before the start", "before its wait", "on time"],
    )
    assert [entry.detail for entry in found.history if entry.event == "signal unused"] == ["typo", "go"]


def test_concurrent_starts_make_one_instance_and_break_no_transaction(world):
    saga = Saga("s", steps=[Step(writes("a"))])

    def start(n):
        with Session(world.engine) as session, session.begin():
            saga.start(session, {"n": n}, id="1")
            write(session, "callers", "ok")

    app = world.relay(saga)
    with running(app, world.relay(saga)), ThreadPoolExecutor(8) as pool:
        list(pool.map(start, range(8)))
    app.run(until_idle=True)
    assert (world.effects(), world.effects("callers")) == (["a"], ["ok"] * 8)
    assert story(saga.get(world.engine, "1")).count("start ignored") == 7


@two_databases
def test_a_branch_in_flight_when_another_rejects_is_undone_once_after_it_ends(world):
    pause, log = Pause(), []

    def slow(ctx):
        pause()
        log.append("held")
        return 5

    def refuse(ctx):
        pause.reached.wait(30)
        raise Reject("no")

    branches = Parallel(
        [Call(slow, undo=lambda ctx: log.append(ctx.result)), Step(writes("never"))], Call(refuse)
    )
    saga = Saga("s", steps=[Step(writes("a"), undo=lambda ctx: log.append("una")), branches])
    world.start(saga)
    with running(world.relay(saga)):
        with pause:
            world.until(saga, "compensating")
            assert log == []
        world.until(saga, "compensated")
    assert (log, world.effects()) == (["held", 5, "una"], ["a"])


@two_databases
def test_an_undo_has_its_full_budget_after_the_step_used_all_of_its_own(world):
    attempts = []

    def undo(ctx):
        attempts.append(ctx.attempt)
        if ctx.attempt < 3:
            raise OSError("down")

    found = world.finish(Saga("s", steps=[Call(raises(OSError("down")), undo=undo)]))
    assert (found.status, attempts, story(found).count("failed fail")) == ("compensated", [1, 2, 3], 3)


@two_databases
@pytest.mark.parametrize("step", [Step, Call])
def test_an_undo_that_always_fails_is_stuck_visible_and_resumable(world, step):
    broken = [True]

    def refund(ctx):
        if broken:
            raise OSError("the bank is down")

    steps = [Step(writes("a"), undo=writes("una")), step(lambda ctx: 1, name="pay", undo=refund)]
    saga = Saga("s", steps=[*steps, Step(raises(Reject("no")))])
    found = world.finish(saga)
    assert (found.status, found.error) == ("stuck", "the undo of pay: OSError: the bank is down")
    assert [found.id for found in world.do(operations.find, status="stuck")] == ["1"]
    assert world.effects() == ["a"]
    broken.clear()
    assert world.do(operations.retry, "s", "1", by="ann") == ["pay"]
    world.relay(saga).run(until_idle=True)
    found = saga.get(world.engine, "1")
    assert (found.status, found.error, world.effects()) == ("compensated", "fail: no", ["a", "una"])
    assert [entry.detail for entry in found.history if entry.event == "operator retry"] == ["by ann"]


@two_databases
def test_a_cancel_during_a_call_undoes_it_after_it_ends(world):
    pause, log = Pause(), []
    slow = Call(lambda ctx: log.append(pause()), undo=lambda ctx: log.append("undone"))
    saga = Saga("s", steps=[Step(writes("a"), undo=writes("una")), slow, Step(writes("pivot"), pivot=True)])
    world.start(saga)
    with running(world.relay(saga)):
        with pause:
            world.do(saga.cancel, "1", reason="changed my mind")
            world.until(saga, "compensating")
        assert world.until(saga, "compensated").error == "cancelled: changed my mind"
    assert (log, world.effects()) == ([None, "undone"], ["a", "una"])


@servers  # SQLite has one writer, so nothing can commit during a local step
@pytest.mark.parametrize(
    ("first", "rest"), [([], []), ([Step(lambda ctx: 1)], [Step(writes("p"), pivot=True)])]
)
def test_a_cancel_during_a_local_step_is_seen_before_the_point_of_no_return(world, first, rest, monkeypatch):
    monkeypatch.setattr(driver, "STRAIGHT_ON_SECONDS", 60)
    pause = Pause()

    def slow(ctx):
        write(ctx.session, ctx.id, "slow")
        pause()

    saga = Saga("s", steps=[*first, Step(slow, undo=writes("unslow")), *rest])
    world.start(saga)
    with running(world.relay(saga)):
        with pause:
            world.do(saga.cancel, "1")
        found = saga.wait(world.engine, "1")
    assert (found.status, world.effects()) == ("compensated", ["slow", "unslow"])


@servers
@pytest.mark.parametrize("last", [Step, Call])
@pytest.mark.parametrize(
    ("during", "status", "effects"),
    [("debit", "compensated", ["debit", "refund"]), ("credit", "completed", ["debit"])],
)
def test_a_cancel_never_undoes_the_others_around_a_last_step_with_no_undo(
    world, last, during, status, effects
):
    pause, credits = Pause(), []

    def debit(ctx):
        write(ctx.session, ctx.id, "debit")
        during == "debit" and pause()

    def credit(ctx):
        during == "credit" and pause()
        credits.append(1)

    saga = Saga("s", steps=[Step(debit, undo=writes("refund")), last(credit)])
    world.start(saga)
    with running(world.relay(saga)):
        with pause:
            world.do(saga.cancel, "1")
            if (last, during) == (Call, "credit"):
                world.until(saga, "compensating")
        found = saga.wait(world.engine, "1")
    assert (found.status, world.effects(), len(credits)) == (status, effects, status == "completed")


@one_database
def test_a_cancel_does_not_wait_for_a_retry(world):
    saga = Saga("s", steps=[Step(raises(OSError()), retry=Retry(initial="9w"))])
    world.start(saga)
    with running(world.relay(saga)):
        world.until(saga, "failed")
        world.do(saga.cancel, "1")
        world.until(saga, "compensated")


@two_databases
@pytest.mark.parametrize("refused", [False, True])
def test_a_cancel_during_the_pivot_counts_only_if_the_pivot_is_rejected(world, refused):
    pause = Pause()

    def capture(ctx):
        pause()
        if refused:
            raise Reject("declined")

    saga = Saga(
        "s", steps=[Step(writes("a"), undo=writes("una")), Call(capture, pivot=True), Step(writes("z"))]
    )
    world.start(saga)
    with running(world.relay(saga)):
        with pause:
            world.do(saga.cancel, "1")
            world.until(saga, "cancel deferred")
        saga.wait(world.engine, "1")
    assert world.effects() == ["a", "una" if refused else "z"]


@two_databases
def test_a_call_that_charges_and_times_out_is_undone_though_its_retry_is_refused(world):
    charges = set()

    async def charge(ctx):
        if ctx.attempt > 1:
            raise Reject("duplicate")
        charges.add(ctx.idempotency_key)
        await asyncio.sleep(60)

    step = Call(charge, undo=lambda ctx: charges.remove(ctx.idempotency_key), timeout=0.05)
    found = world.finish(Saga("s", steps=[step]))
    assert (found.status, charges) == ("compensated", set())
    assert {"unknown charge", "undone charge"} <= set(story(found))


@two_databases
@pytest.mark.parametrize("ends", [True, False])
def test_an_undo_waits_for_an_abandoned_attempt_or_for_settle(world, ends):
    pause, undone = Pause(), []
    step = Call(
        lambda ctx: pause() or "late", undo=lambda ctx: undone.append(ctx.result), timeout=0.05, retry=ONCE
    )
    saga = Saga("s", steps=[step])
    world.start(saga)
    with running(world.relay(saga)), pause:
        assert [step.phase for step in world.until(saga, "compensating").current] == ["settling"]
        pause.go.set() if ends else world.fire_timers()
        world.until(saga, "compensated")
    assert undone == ["late" if ends else None]


@one_database
@pytest.mark.parametrize(
    ("reconcile", "status", "effects"),
    [
        (lambda ctx: "paid", "completed", ["a", "z"]),
        (raises(Reject("never happened")), "compensated", ["a", "una"]),
        (raises(OSError("down")), "stuck", ["a"]),
        (None, "stuck", ["a"]),
    ],
)
def test_an_unknown_pivot_is_reconciled_and_never_guessed(world, reconcile, status, effects):
    pivot = Call(raises(ConnectionResetError()), pivot=True, reconcile=reconcile)
    found = world.finish(Saga("s", steps=[Step(writes("a"), undo=writes("una")), pivot, Step(writes("z"))]))
    assert (found.status, world.effects()) == (status, effects)


@one_database
def test_after_the_pivot_a_rejection_is_stuck(world):
    steps = [Step(writes("a"), undo=writes("una")), Step(writes("p"), pivot=True), Step(raises(Reject("no")))]
    assert (world.finish(Saga("s", steps=steps)).status, world.effects()) == ("stuck", ["a", "p"])


@two_databases
def test_a_crash_before_or_after_any_commit_changes_nothing(world):
    class CrashAt(Probe):
        def __init__(self):
            self.points = {}

        def before_commit(self, site):
            self.points[site.id] = self.points.get(site.id, -1) + 1
            if self.points[site.id] == int(site.id):
                raise Conflict

        after_commit = before_commit

    held = set()
    hold = Call(
        lambda ctx: held.add(ctx.idempotency_key),
        undo=lambda ctx: held.discard(ctx.idempotency_key),
        settle=0,
    )
    steps = [
        Step(writes("a"), undo=writes("una")),
        WaitFor("go"),
        Step(writes("b"), undo=writes("unb")),
        hold,
    ]
    saga = Saga("s", steps=[*steps, WaitFor("go", name="again", timeout=0.001)])
    app = world.relay(saga)
    app.sagas.probe = probe = CrashAt()
    for id in range(40):
        world.start(saga, id=id)
        world.do(saga.signal, id, "go")
    with running(app):
        assert {saga.wait(world.engine, id).status for id in range(40)} == {"compensated"}
    assert probe.points["39"] < 39  # so every point was hit by some instance
    assert not held and all(world.effects(str(id)) == ["a", "b", "unb", "una"] for id in range(40))


@two_databases
@pytest.mark.parametrize("grace", [20, 0])
def test_a_worker_that_is_stopped_mid_step_leaves_the_saga_to_another(world, grace):
    pause = Pause()
    slow = Call(lambda ctx: pause() if ctx.attempt == 1 else None, undo=raises(AssertionError()))
    saga = Saga("s", steps=[Step(writes("a"), undo=writes("una")), slow, Step(writes("z"))])
    world.start(saga)
    first = world.relay(saga, grace=grace)
    with running(first):
        assert pause.reached.wait(30)
        if grace:
            threading.Timer(0.2, pause.go.set).start()
    assert saga.get(world.engine, "1").status == "running"
    with running(world.relay(saga)):
        found = saga.wait(world.engine, "1")
    pause.go.set()
    assert (found.status, world.effects()) == ("completed", ["a", "z"])
    assert story(found, steps=False).count("failed") == (0 if grace else 1)


def versions(second):
    def version(number, name):
        steps = [Step(writes(name), undo=writes(f"un{name}")), WaitFor("go"), Step(raises(Reject("no")))]
        return Saga("s", version=number, steps=steps)

    return version(1, "old"), version(second, "new")


@two_databases
@pytest.mark.parametrize("together", [True, False])
def test_each_version_finishes_and_compensates_as_it_began(world, together):
    old, new = versions(2)
    world.start(old, id="1")
    world.relay(old).run(until_idle=True)
    world.start(new, id="2")
    for id in "12":
        world.do(new.signal, id, "go")
    with running(
        *([world.relay(new, old)] if together else [world.relay(new, lease=2), world.relay(old, lease=2)])
    ):
        assert [new.wait(world.engine, id, timeout=60).version for id in "12"] == [1, 2]
    assert (world.effects("1"), world.effects("2")) == (["old", "unold"], ["new", "unnew"])


@two_databases
def test_a_definition_that_changed_without_a_new_version_never_runs_old_instances(world):
    old, changed = versions(1)
    world.start(old)
    world.relay(old).run(until_idle=True)
    assert world.do(operations.check, [old]) == []
    assert "whose steps have changed" in world.do(operations.check, [changed])[0]
    world.do(changed.signal, "1", "go")
    world.relay(changed).run(until_idle=True)
    assert (world.effects(), world.dead()) == (["old"], [])
    assert "No running relay has the definition" in world.do(operations.holdup, old.get(world.engine, "1"))
    with running(world.relay(old)):
        world.until(old, "compensated")


@one_database
@pytest.mark.parametrize("apart", [0.16, 0.28, 0.4])
def test_relays_that_each_lack_a_version_do_not_pass_their_lane_back_and_forth_for_ever(world, apart):
    old, new = versions(2)
    for id, saga in (("1", old), ("2", new)):
        world.start(saga, id=id)
        world.relay(saga).run(until_idle=True)
    with running(world.relay(old, lease=2)):
        time.sleep(apart)  # each then looks for free partitions at its own moment
        with running(world.relay(new, lease=2)):
            time.sleep(0.7)
            for id in "12":
                world.do(new.signal, id, "go")
                time.sleep(apart / 2)
            assert [new.wait(world.engine, id, timeout=15).version for id in "12"] == [1, 2]

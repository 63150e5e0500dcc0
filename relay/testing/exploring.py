"""`explore`: one run of the application's saga for each thing that can go wrong in it."""

import dataclasses
import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession

from outbox.errors import ConfigurationError, UsageError
from outbox.resilience.calls import is_async
from outbox.store import dead_letters
from outbox.store.parking import State
from outbox.store.statements import execute
from outbox.tables import parked
from outbox.topics import matches_any
from relay.testing import contents
from relay.testing.clock import NEVER
from relay.testing.faults import INJECTED, Fault, Kind, Saboteur
from relay.testing.harness import Harness
from relay.testing.service import Service
from relay.testing.snapshot import Snapshot
from relay.testing.stories import ExplorationFailed, Run, Story
from saga import events, queue, shape
from saga.state import ENDED, Status

_MOST_TIMERS = 1000

_AT_COMMITS = (Kind.CANCEL, Kind.CRASH_BEFORE, Kind.CRASH_AFTER)


def explore(
    harness: Harness,
    *,
    start: Callable[[Any], object],
    invariant: Callable[[Run], object],
    allow_stuck: bool = False,
) -> list[Run]:
    """Run a saga once without a fault and once under each, and raise `ExplorationFailed` if any run fails.

    Each run begins from the databases as they are now, and with `start(session)`, which must also reset any
    fakes. It fails if `invariant(run)` raises or returns False, if a message is dead, or if the saga does
    not end. With `allow_stuck`, one that is left for an operator passes, and its invariant is not asked.
    """
    __tracebackhide__ = True
    if not isinstance(harness, Harness) or not callable(start) or not callable(invariant):
        raise ConfigurationError("Call explore(Harness(app), start=function, invariant=function).")
    harness._refuse_own_loop("explore()", "await asyncio.to_thread(explore, harness, ...)")
    _check_participants(harness._open_services())
    harness.drain()
    with ExitStack() as stack:
        runs = _Explorer(harness, start, invariant, allow_stuck, stack).run_all()
    if any(run.problem for run in runs):
        raise ExplorationFailed(runs)
    return runs


def _check_participants(services: Sequence[Service]) -> None:
    """A command that nobody answers only ever times out, and every run would pass without testing a thing."""
    handled = [pattern for each in services for targets in each.app.groups.values() for pattern in targets]
    for program in (program for each in services for program in each.app.sagas.programs):
        commands = [node for node in program.shape.nodes.values() if node.kind is shape.Kind.COMMAND]
        for topic in (topic for node in commands for topic in (node.topic, node.undo)):
            if topic and not matches_any(handled, topic):
                raise UsageError(
                    f"{program.shape.name} sends {topic!r}, which no app in the harness answers. Add that "
                    "service to Harness(...), or a Relay that stands in for it."
                )


class _Explorer:
    def __init__(
        self,
        harness: Harness,
        start: Callable[[Any], object],
        invariant: Callable[[Run], object],
        allow_stuck: bool,
        stack: ExitStack,
    ) -> None:
        self._harness, self._start, self._invariant, self._allow_stuck = (
            harness,
            start,
            invariant,
            allow_stuck,
        )
        self._services = list({each.database.url: each for each in harness._services}.values())
        harness._next_due()  # which pins the timers that are there
        self._snapshots = [Snapshot(service.database) for service in self._services]
        self._now, self._sent = harness._clock.now, dict(harness._crew.sent)
        self._older = {
            (service, *name) for service in self._services for name in contents.statuses_in(service)
        }
        self._older_messages = {each.message.id for each in harness._waiting()}
        log = logging.getLogger("relay")
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)  # it would report every fault
        stack.callback(self._reset)
        stack.callback(setattr, harness._crew, "interceptor", None)
        for service in harness._services:
            stack.callback(setattr, service.app.sagas, "probe", service.app.sagas.probe)

    def run_all(self) -> list[Run]:
        runs: list[Run] = []
        plans: deque[tuple[Fault, ...]] = deque([()])
        known: set[Fault] = set()
        while plans:
            plan = plans.popleft()
            run, offered = self._run(plan)
            runs.append(run)
            if run.problem or len(plan) > 1:
                continue
            # An undo runs only after something has gone wrong, so it gets its faults on top of that one.
            new = [
                fault for fault in offered if fault not in known and not (plan and fault.kind in _AT_COMMITS)
            ]
            known.update(new)
            plans += [(*plan, fault) for fault in sorted(new, key=lambda fault: list(Kind).index(fault.kind))]
        return runs

    def _run(self, plan: Sequence[Fault]) -> tuple[Run, list[Fault]]:
        harness, story = self._harness, Story()
        self._reset()
        saboteur = Saboteur(plan, story, several_services=len(harness._services) > 1)
        harness._crew.interceptor = saboteur.intercept
        for service in harness._services:
            service.app.sagas.probe = saboteur
        self._begin()
        self._play(saboteur, story)
        instances = [contents.instance_in(*name) for name in self._statuses()]
        if not instances and not plan:
            raise UsageError(
                "start started no saga. Call saga.start(session, ...) in it, or publish a choreography's "
                f"first event with a key, and give the saga to Relay(sagas=[...]).\n{harness.describe()}"
            )
        for instance in instances:
            story.tell(contents.state_of(instance))
        run = Run([str(fault) for fault in saboteur.struck], instances, story.lines())
        return dataclasses.replace(run, problem=self._judge(run)), list(saboteur.offered)

    def _reset(self) -> None:
        for snapshot in self._snapshots:
            snapshot.restore()
        self._harness._clock.now, self._harness._crew.sent = self._now, dict(self._sent)

    def _begin(self) -> None:
        harness = self._harness

        async def begin() -> None:
            async with AsyncSession(harness._service(None).database.async_engine) as session:
                await self._start(session)  # type: ignore[misc]
                await session.commit()

        if is_async(self._start):
            harness._call(begin())
        else:
            with harness.session() as session:
                self._start(session)

    def _play(self, saboteur: Saboteur, story: Story) -> None:
        """Let time pass until all is at rest, then let held messages go, and then call an operator, once."""
        harness, mended = self._harness, False
        harness.drain()
        for _ in range(_MOST_TIMERS):
            statuses = self._statuses()
            at_rest = statuses and all(status in (*ENDED, Status.STUCK) for status in statuses.values())
            waits = saboteur.holding is not Kind.OVERTAKEN and (not at_rest or self._messages("retrying"))
            if waits and (due := harness._next_due()) is not None:
                story.wait(due - harness._clock.now)
                harness._move_to(due)
            elif saboteur.holding:
                story.tell("what was held up arrives")
                saboteur.let_go()
                self._deliver_held()
            elif (
                not mended
                and saboteur.struck
                and (Status.STUCK in statuses.values() or self._messages("dead"))
            ):
                story.tell("the fault is mended, and an operator retries what is stuck or dead")
                saboteur.relent()
                mended = True
                self._retry([name for name, status in statuses.items() if status == Status.STUCK])
            else:
                return

    def _deliver_held(self) -> None:
        for service in self._services:
            with service.database.transaction() as connection:
                execute(connection, sa.update(parked).filter_by(due_at=NEVER).values(due_at=0))
        self._harness.drain()

    def _retry(self, stuck: Sequence[tuple[Service, str, str]]) -> None:
        ours = sa.select(parked.c.ref).where(parked.c.state == "dead", parked.c.cause.contains(INJECTED))
        for service in self._services:
            with service.database.transaction() as connection:
                dead_letters.mark(connection, execute(connection, ours).scalars().all(), State.RETRYING)
        for service, saga, id in stuck:
            with service.database.engine.begin() as connection:
                queue.post(connection, saga, id, events.Resume("explore"))
        self._harness.drain()

    def _judge(self, run: Run) -> str | None:
        if dead := self._messages("dead"):
            return f"There is a dead letter: {dead[0]}."
        if unended := [instance for instance in run.instances if not instance.ended]:
            if not any(instance.status == Status.STUCK for instance in unended):
                return "The saga never ends. Send its signals in start, or give what it waits for a timeout."
            return None if self._allow_stuck else "The saga stays stuck."
        try:
            held = self._invariant(run)
            if is_async(self._invariant):
                held = self._harness._call(held)  # type: ignore[arg-type]
        except AssertionError as error:
            return f"The invariant fails: {str(error) or 'an assert is false'}"
        except Exception as error:
            if not run.faults:
                raise
            return f"The invariant raises {error!r:.300}"
        return None if held is None or held else f"The invariant returns {held!r}."

    def _statuses(self) -> dict[tuple[Service, str, str], str]:
        return {
            (service, *name): status
            for service in self._services
            for name, status in contents.statuses_in(service).items()
            if (service, *name) not in self._older
        }

    def _messages(self, state: str) -> list[contents.Waiting]:
        waiting = self._harness._waiting()
        return [
            each for each in waiting if each.state == state and each.message.id not in self._older_messages
        ]

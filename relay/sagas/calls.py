"""Attempts of a `Call`, its undo and `reconcile`: the functions that run with no transaction open.

Each attempt is a message with no key, so attempts overlap. It is recorded before it runs, and the record
goes when its outcome is posted to the instance. A worker that finds the record knows that an earlier one died
in between, and reports the outcome as unknown.
"""

import logging
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from outbox.errors import SagaboxError
from outbox.outcomes import RetryLater
from outbox.resilience.gate import Admission
from outbox.resilience.timeout import ABANDONED
from outbox.writing.draft import Draft, write
from relay.delivery.errors import Outage, summary
from relay.delivery.target import Delivery, Target
from relay.sagas import outcomes
from relay.sagas.probe import Site
from relay.sagas.versions import Versions
from saga import events, machine, queue, store
from saga.events import Done, Failed, Invoke, Outcome, Settled
from saga.state import Job, Phase, Stage, Status
from saga.store import Record

if TYPE_CHECKING:
    from relay.sagas.runtime import Runtime

log = logging.getLogger("relay")


class _Order(msgspec.Struct):
    id: str
    path: str
    turn: int


class WorkerDied(SagaboxError):
    pass


def order_draft(record: Record, invoke: Invoke) -> Draft:
    draft = Draft(f"{events.TOPIC_PREFIX}call", lane=queue.calls_lane_of(record.saga))
    return queue.filled(draft, msgspec.json.encode(_Order(record.id, invoke.path, invoke.turn)))


class CallTarget(Target):
    def __init__(self, runtime: "Runtime", versions: Versions) -> None:
        self.runtime, self.versions = runtime, versions

    async def deliver(self, delivery: Delivery) -> None:
        await _Attempt(self, delivery).run()


class _Attempt:
    def __init__(self, target: CallTarget, delivery: Delivery) -> None:
        self._probe, self._versions, self._delivery = target.runtime.probe, target.versions, delivery
        self._message = delivery.messages[0]
        self._order = msgspec.json.decode(self._message.body, type=_Order)
        self._threads: list[Future[Any]] = []
        self._late: list[Any] = []
        """What an abandoned thread returned."""

    async def run(self) -> None:
        wanted, begun = await self._transact("begin", self._load)
        outcome = await self._outcome(begun) if wanted else None

        def report(connection: sa.Connection) -> None:
            store.end_attempt.count(connection, message=self._message.id)
            if outcome is not None:
                write(connection, [queue.event_draft(self._versions.name, self._order.id, outcome)])
            self._delivery.settle(connection)

        await self._transact(self._job.cell.stage if wanted else "event", report)
        if self._threads and isinstance(outcome, Done | Failed) and outcome.lingers:
            threading.Thread(target=self._report_end, name="relay abandoned call", daemon=True).start()

    async def _transact(self, stage: str, work: Callable[[sa.Connection], Any]) -> Any:
        site = Site(self._versions.name, self._order.id, self._order.path, stage, "call")

        def probed(connection: sa.Connection) -> Any:
            result = work(connection)
            self._probe.before_commit(site)
            return result

        result = await self._delivery.transact(probed)
        self._probe.after_commit(site)
        return result

    def _load(self, connection: sa.Connection) -> tuple[bool, bool]:
        """Whether the instance waits for this attempt, and whether an earlier worker had begun it."""
        order, versions, lane = self._order, self._versions, self._delivery.claim.duty
        self._record = store.load(
            connection, versions.name, order.id, versions.cache, (lane, self._message.seq)
        )
        cell = self._record.state.cells.get(order.path)
        if cell is None or (cell.phase, cell.turn) != (Phase.RUNNING, order.turn):
            return False, False
        self._program, self._job = versions.program_for(self._record), Job(order.path, cell)
        self._action = self._program.action(self._record.state, self._job)
        begun = store.has_begun(connection, self._message.id)
        if not begun and not self._action.gate.waits:
            store.begin_attempt(connection, self._message.id)
        return True, begun

    async def _outcome(self, begun: bool) -> Outcome:
        try:
            if begun:
                raise WorkerDied("The worker stopped during this attempt, so its outcome is unknown.")
            return await self._admit_and_call()
        except outcomes.NOT_THE_STEPS_FAULT:
            raise
        except Exception as error:
            lingers = begun or not all(thread.done() for thread in self._threads) or bool(self._late)
            retry = self._versions.retry(self._program, self._action)
            outcome = outcomes.failure(self._record, self._job, error, retry, lingers=lingers)
            fallback = self._action.gate.fallback(error) if outcomes.is_final(outcome) else None
        if fallback is not None:
            try:
                value = await self._call(fallback, self._versions.timeout(self._action), None)
                return replace(outcomes.done(self._program, self._job, value), lingers=lingers)
            except Exception as error:
                log.warning("The fallback of %s failed too: %s", self._job.path, summary(error))
        return outcome

    async def _admit_and_call(self) -> Done:
        gate, state, cell = self._action.gate, self._record.state, self._job.cell
        if cell.stage is Stage.DO and state.head.status == Status.COMPENSATING:
            raise RetryLater(0, "not called, since the saga compensates")
        timeout = self._versions.timeout(self._action)
        if (deadline := machine.deadline_of(self._program.shape, state)) is not None:
            timeout = min(timeout, deadline - self._delivery.store.now())
            if timeout <= 0:
                raise RetryLater(1, f"not called, since {machine.DEADLINE_PASSED}")
        database = self._delivery.store.database.store
        async with gate.admit(
            attempt=cell.failures + 1, timeout=timeout, database=database, wanted=self._delivery.wanted
        ) as admission:
            try:
                if gate.waits:  # only now, or a shutdown during the wait would leave a doubt
                    await self._transact("begin", lambda db: store.begin_attempt(db, self._message.id))
                value = await self._call(gate.function, timeout, admission)
            except outcomes.NOT_THE_STEPS_FAULT:
                admission.no_verdict()
                raise
        return outcomes.done(self._program, self._job, value)

    async def _call(self, function: Callable[..., Any], timeout: float, admission: Admission | None) -> Any:
        site = Site(self._versions.name, self._order.id, self._order.path, self._job.cell.stage, "call")
        args, kwargs = self._program.arguments(self._record, self._job, None)
        token = ABANDONED.set((*ABANDONED.get(), self._threads))  # threads that a Timeout inside gives up on
        ended: Future[None] = Future()
        returned: list[Any] = []
        try:
            if not self._action.is_async:
                self._threads.append(ended)
                if admission:
                    admission.hold_until(ended)
                    self._late = returned
            await self._delivery.run(
                lambda: returned.append(self._probe.call(site, function, args, kwargs)),
                is_async=self._action.is_async,
                timeout=timeout,
                ended=ended,
            )
            return returned.pop()
        except Outage as error:  # too many threads hang, so the function was not called
            raise RetryLater(1, summary(error)) from None
        finally:
            ABANDONED.reset(token)

    def _report_end(self) -> None:
        """Tell the instance when an abandoned attempt ends. Should this fail, its `settle` timer does."""
        futures.wait(self._threads)
        try:
            succeeded = self._late and self._job.cell.stage is Stage.DO
            result = self._program.done(self._job, self._late[0]).result if succeeded else None
            event = Settled(self._job.path, self._job.cell.turn, result)
            with self._delivery.store.database.transaction() as connection:
                write(connection, [queue.event_draft(self._versions.name, self._order.id, event)])
        except Exception as error:
            log.warning(
                "The end of an abandoned attempt of %s was not recorded: %s", self._job.path, summary(error)
            )

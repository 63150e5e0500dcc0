"""Delivering an event to an instance, and running the local work that follows from it.

Each transaction runs at most one of the user's functions, and commits its writes with the instance's new
state. The message is settled in the last one; if the worker dies before that, the instance knows that it has
heard the message, and only the work goes on. A function that fails is retried by a timer and not by the
lane, so a cancel, a reply or the deadline is never held up behind it.
"""

import copy
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy.orm import Session

from outbox.outcomes import Reject
from outbox.resilience.gate import Admission
from outbox.store.rows import Stored
from outbox.writing.draft import write
from relay.delivery.target import Delivery, Target, within
from relay.sagas import outcomes
from relay.sagas.probe import Site
from relay.sagas.progress import Progress
from relay.sagas.versions import Versions
from saga import events, queue, store
from saga.actions import Action
from saga.events import Cancel, Deadline, Done, Event, Heard, Proceed, Signal, Start
from saga.state import UNSTARTED, Envelope, Job, Stage

if TYPE_CHECKING:
    from relay.sagas.runtime import Runtime

STRAIGHT_ON_SECONDS = 0.5
"""After this long an instance goes back in the queue, behind its own cancel and behind other instances."""

_SLACK = 0.01
"""Steps share a trip to the thread, and its timer, while that lengthens their timeout by under this share."""


class SagaTarget(Target):
    runs_user_code = True

    def __init__(self, runtime: "Runtime", versions: Versions) -> None:
        self.runtime, self.versions = runtime, versions
        local = [action for action in versions.newest.actions() if action.gate.transactional]
        self.opens_async = bool(local) and local[0].is_async

    async def deliver(self, delivery: Delivery) -> None:
        progress, work = None, None
        while not delivery.settled:
            # A copy, so that a thread which timed out cannot make a later trip seem to have settled.
            trip = _Trip(self, own := copy.copy(delivery), progress, work)
            try:
                await trip.run()
                progress, work, delivery.settled = trip.progress, trip.next_work, own.settled
            except outcomes.NOT_THE_STEPS_FAULT:
                raise
            except Exception as error:
                # In one read: a thread that timed out may still be changing the trip.
                if (running := trip.running) is None:
                    raise
                progress, work = self._after_failure(*running, error, delivery.store.now())

    def _after_failure(
        self, progress: Progress, work: "_Work", error: Exception, now: float
    ) -> "tuple[Progress, _Work | None]":
        retry = self.versions.retry(progress.program, work.action)
        outcome = outcomes.failure(progress.record, work.job, error, retry)
        if work.fallback and isinstance(outcome, events.Failed):
            outcome = replace(outcome, retry_in=None)
        elif outcomes.is_final(outcome) and (fallback := work.action.gate.fallback(error)):
            return progress, work._replace(fallback=fallback)
        return progress.hear(outcome, now), None


class _Work(NamedTuple):
    job: Job
    action: Action
    timeout: float
    fallback: Callable[..., Any] | None = None

    @property
    def function(self) -> Callable[..., Any]:
        return self.fallback or self.action.gate.function

    @property
    def waits(self) -> bool:
        return self.action.gate.waits and self.fallback is None


class _Trip:
    """Transactions that follow each other on one thread, or one transaction on the event loop."""

    def __init__(self, target: SagaTarget, delivery: Delivery, progress: Progress | None, work: _Work | None):
        self.progress = progress
        self.next_work = work
        """What the next transaction must run. With None it loads the instance, or only saves it."""
        self.running: tuple[Progress, _Work] | None = None
        """The work that an exception is to be blamed on, and the progress before it."""
        self._runtime, self._versions, self._delivery = target.runtime, target.versions, delivery
        self._probe, self._message = target.runtime.probe, delivery.messages[0]
        self._async = work.action.is_async if work else target.opens_async
        self._timeout = work.timeout if work else target.versions.settings.timeout
        self._slack = self._timeout * _SLACK
        self._began = time.monotonic()
        self._admitted: Admission | None = None

    async def run(self) -> None:
        work = self.next_work
        if work is None or not work.waits:
            return await self._go(None)
        assert self.progress is not None
        self.running = self.progress, work
        async with self._admit(work) as self._admitted:
            self._began = time.monotonic()
            ended: Future[None] | None = None
            if not self._async:
                self._admitted.hold_until(ended := Future())
            try:
                return await self._go(ended)
            except outcomes.NOT_THE_STEPS_FAULT:
                self._admitted.no_verdict()
                raise

    async def _go(self, ended: "Future[None] | None") -> None:
        if self._async:
            await within(self._timeout + self._slack, self._async_transaction())
        else:
            await self._delivery.on_thread(
                self._transactions, timeout=self._timeout + self._slack, ended=ended
            )

    def _admit(self, work: _Work) -> Admission:
        attempt, database = work.job.cell.failures + 1, self._delivery.store.database.store
        return work.action.gate.admit(
            attempt=attempt, timeout=work.timeout, database=database, wanted=self._delivery.wanted
        )

    def _transactions(self) -> None:
        while True:
            with self._delivery.transaction(timeout=self._timeout) as session:
                progress, work = self._open(session)
                value = None
                if work:
                    args, kwargs = progress.program.arguments(progress.record, work.job, session)
                    with self._guard(work):
                        value = self._probe.call(self._site(work), work.function, args, kwargs)
                progress, next_work = self._close(session, progress, work, value)
            self._committed(progress, work, next_work)
            if self._admitted or next_work is None or not self._fits(next_work):
                return

    async def _async_transaction(self) -> None:
        async with self._delivery.async_transaction(timeout=self._timeout) as session:
            progress, work = await session.run_sync(self._open)
            value = None
            if work:
                args, kwargs = progress.program.arguments(progress.record, work.job, session)
                with self._guard(work):
                    value = await self._probe.call_async(self._site(work), work.function, args, kwargs)
            progress, next_work = await session.run_sync(self._close, progress, work, value)
        self._committed(progress, work, next_work)

    def _guard(self, work: _Work) -> Any:
        return nullcontext() if work.action.gate.waits else self._admit(work)

    def _site(self, work: _Work | None) -> Site:
        step, stage = (work.job.path, work.job.cell.stage) if work else ("", "event")
        return Site(self._versions.name, self._message.key or "", step, stage, "local")

    def _fits(self, work: _Work) -> bool:
        in_time = work.timeout == self._timeout and time.monotonic() - self._began < self._slack
        return in_time and work.action.is_async == self._async and not work.waits

    def _open(self, session: Session) -> tuple[Progress, _Work | None]:
        progress, work = self.progress, self.next_work
        if progress is None:
            progress, work = self._find_work(session, self._load(session))
            if work and (progress.has_news or not self._fits(work)):
                work = None
        if work:
            self.running = progress, work
        return progress, work

    def _close(
        self, session: Session, progress: Progress, work: _Work | None, value: Any
    ) -> tuple[Progress, _Work | None]:
        delivery, record = self._delivery, progress.record
        if work:
            done = outcomes.done(progress.program, work.job, value)
            session.commit()  # which only flushes
            progress = progress.hear(done, delivery.store.now())
        progress, next_work = self._find_work(session, progress, stale=work is not None)
        connection = session.connection()
        progress = progress.save(connection, self._runtime.service, delivery.store.now())
        more = progress.record.state.next_job() is not None
        if not more or time.monotonic() - delivery.started > STRAIGHT_ON_SECONDS:
            if more:
                write(connection, [queue.event_draft(record.saga, record.id, Proceed())])
            if self._message.topic == events.topic_of(Cancel):
                queue.clear_cancel(connection, saga=record.saga, id=record.id, message=self._message.id)
            delivery.settle(connection)
            next_work = None
        self._probe.before_commit(self._site(work))
        return progress, next_work

    def _committed(self, progress: Progress, work: _Work | None, next_work: _Work | None) -> None:
        self.running, self.progress, self.next_work = None, progress, next_work
        self._probe.after_commit(self._site(work))

    def _find_work(
        self, session: Session, progress: Progress, *, stale: bool = False
    ) -> tuple[Progress, _Work | None]:
        """Pass the gates and the deadline, and come to the next function to run, if there is one."""
        while job := progress.record.state.next_job():
            record, deadline, now = progress.record, progress.deadline, self._delivery.store.now()
            if deadline is not None and deadline <= now:
                progress = progress.hear(Deadline(), now)
            elif job.cell.stage is not Stage.GATE:
                action = progress.program.action(record.state, job)
                timeout = self._versions.timeout(action)
                return progress, _Work(
                    job, action, timeout if deadline is None else min(timeout, deadline - now)
                )
            elif stale and self._delivery.store.database.dialect.name == "mysql":
                break  # its snapshot may be older than a cancel, so look from a new transaction
            else:
                cancel = queue.queued_cancel(session.connection(), record.saga, record.id)
                progress = progress.hear(cancel or Done(job.path, job.cell.turn), now)
        return progress, None

    def _load(self, session: Session) -> Progress:
        message, delivery, versions = self._message, self._delivery, self._versions
        event = _event_of(message)
        assert message.key is not None
        lane = delivery.claim.duty
        record = store.load_for(
            session.connection(), versions.name, message.key, lane, message, versions.cache
        )
        program, head = versions.program_for(record, event), record.state.head
        unstarted, name = head.status == UNSTARTED, f"{message.seq}:{message.id}"[:255]
        if (
            record.last_message == name
            or (unstarted and not isinstance(event, Start | Signal | Cancel | Heard))
            or message.headers.get(queue.RUN, head.nonce) != head.nonce
        ):
            return Progress(program, record)
        record = replace(record, last_message=name)
        if unstarted:
            data = event.data if isinstance(event, Start) else record.data
            record = replace(record, fingerprint=program.shape.fingerprint, data=data)
        return Progress(program, record, starts=unstarted).hear(event, delivery.store.now())


def _event_of(message: Stored) -> Event:
    if message.key is None:
        raise Reject("An event of a choreography needs a key, which names its flow. Publish it with key=.")
    if not message.topic.startswith(events.TOPIC_PREFIX):
        facts = (message.id, message.topic, dict(message.headers), message.source, message.timestamp)
        return Heard(Envelope(message.body, message.content_type, *facts))
    event: Event = events.decode(message.body)
    return replace(event, at=message.timestamp) if isinstance(event, Start) else event

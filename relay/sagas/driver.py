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
from contextlib import closing, nullcontext, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import Connection
from sqlalchemy.orm import Session

from outbox.outcomes import Reject
from outbox.resilience.gate import Admission
from outbox.store.rows import Stored
from outbox.writing.draft import write
from relay.delivery import transactions
from relay.delivery.errors import Conflict
from relay.delivery.target import Delivery, Target
from relay.delivery.threads import abandoned
from relay.delivery.transactions import Chain
from relay.sagas import outcomes
from relay.sagas.probe import Site
from relay.sagas.progress import Progress
from relay.sagas.versions import Versions
from saga import endings, events, queue, store
from saga.actions import Action
from saga.events import Cancel, Deadline, Done, Event, Heard, Proceed, Signal, Start
from saga.state import AT_REST, UNSTARTED, Envelope, Job, Stage

if TYPE_CHECKING:
    from relay.sagas.runtime import Runtime

STRAIGHT_ON_SECONDS = 0.5
"""After this long an instance goes back in the queue, behind its own cancel and behind other instances."""

_START, _CANCEL = events.topic_of(Start), events.topic_of(Cancel)

_SLACK = 0.01
"""Steps share a trip to the thread, and its timer, while that lengthens their timeout by under this share."""


class SagaTarget(Target):
    runs_user_code = True

    def __init__(self, runtime: "Runtime", versions: Versions) -> None:
        self.runtime, self.versions = runtime, versions
        local = [action for action in versions.newest.actions() if action.gate.transactional]
        self.opens_async = bool(local) and local[0].is_async
        actions = [action for program in versions.programs for action in program.actions()]
        self.needs_async_engine = any(action.is_async and action.gate.transactional for action in actions)

    async def deliver(self, delivery: Delivery) -> None:
        progress, work = None, None
        while True:
            # A copy, so that a thread which timed out cannot make a later stretch seem to have settled.
            stretch = _Stretch(self, own := copy.copy(delivery), progress, work)
            try:
                await stretch.run()
                if stretch.is_last:
                    delivery.settled = own.settled
                    if stretch.progress and (record := stretch.progress.record).state.status in AT_REST:
                        endings.announce(record.saga, record.id)
                    return
                progress, work = stretch.progress, stretch.next_work
            except outcomes.NOT_THE_STEPS_FAULT:
                raise
            except Exception as error:
                # In one read: a thread that timed out may still be changing the stretch.
                if (running := stretch.running) is None:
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


class _Stretch:
    """Transactions that follow each other on one thread, or in one greenlet."""

    def __init__(self, target: SagaTarget, delivery: Delivery, progress: Progress | None, work: _Work | None):
        self.progress = progress
        self.next_work = work
        """What the next transaction must run. With None it loads the instance, or only saves it."""
        self.running: tuple[Progress, _Work] | None = None
        """The work that an exception is to be blamed on, and the progress before it."""
        self.is_last = False
        self._runtime, self._versions, self._delivery = target.runtime, target.versions, delivery
        self._probe, self._message = target.runtime.probe, delivery.messages[0]
        self._async = work.action.is_async if work else target.opens_async
        self._timeout = work.timeout if work else target.versions.settings.timeout
        self._slack = self._timeout * _SLACK
        self._began = time.monotonic()
        self._admitted: Admission | None = None
        self._mysql = delivery.store.database.dialect.name == "mysql"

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
        await self._delivery.run(
            self._transactions, is_async=self._async, timeout=self._timeout + self._slack, ended=ended
        )

    def _admit(self, work: _Work) -> Admission:
        attempt, database = work.job.cell.failures + 1, self._delivery.store.database.store
        return work.action.gate.admit(
            attempt=attempt, timeout=work.timeout, database=database, wanted=self._delivery.wanted
        )

    def _transactions(self) -> None:
        with closing(Chain(self._delivery.store)) as chain:
            self._delivery.chain, chain.goes_on = chain, True
            while chain.goes_on and not abandoned():
                with self._delivery.transaction(timeout=self._timeout, is_async=self._async) as session:
                    progress, work = self._open(session)
                    value = self._call(session, progress, work) if work else None
                    progress, next_work = self._close(session, progress, work, value)
                    chain.goes_on = not self._admitted and next_work is not None and self._fits(next_work)
                self._committed(progress, work, next_work)

    def _call(self, session: Session, progress: Progress, work: _Work) -> Any:
        args, kwargs = progress.program.arguments(progress.record, work.job, transactions.as_given(session))
        with nullcontext() if work.action.gate.waits else self._admit(work):
            return self._probe.call(self._site(work), work.function, args, kwargs)

    def _site(self, work: _Work | None) -> Site:
        step, stage = (work.job.path, work.job.cell.stage) if work else ("", "event")
        return Site(self._versions.name, self._message.key or "", step, stage, "local")

    def _fits(self, work: _Work) -> bool:
        in_time = work.timeout == self._timeout and time.monotonic() - self._began < self._slack
        return in_time and work.action.is_async == self._async and not work.waits

    def _open(self, session: Session) -> tuple[Progress, _Work | None]:
        progress, work = self.progress, self.next_work
        if progress is None:
            connection = transactions.flushed(session)
            progress, work = self._find_work(connection, self._load(connection))
            if work and (progress.has_news or not self._fits(work)):
                work = None
        if work:
            self.running = progress, work
        return progress, work

    def _close(
        self, session: Session, progress: Progress, work: _Work | None, value: Any
    ) -> tuple[Progress, _Work | None]:
        delivery, message, record = self._delivery, self._message, progress.record
        if work:
            done = outcomes.done(progress.program, work.job, value)
            progress = progress.hear(done, delivery.store.now())
        connection = transactions.flushed(session)
        progress, next_work = self._save(connection, progress, stale=work is not None)
        more = progress.record.state.next_job() is not None
        self.is_last = not more or time.monotonic() - delivery.started > STRAIGHT_ON_SECONDS
        if self.is_last:
            if more:
                write(connection, [queue.event_draft(record.saga, record.id, Proceed())])
            if message.topic == _CANCEL:
                queue.clear_cancel(connection, saga=record.saga, id=record.id, message=message.id)
            # A start is harmless however late it comes again, so the lane may settle it later, in bulk.
            if message.topic != _START or message.crashes:
                delivery.settle(connection)
        self._probe.before_commit(self._site(work))
        return progress, None if self.is_last else next_work

    def _save(
        self, connection: Connection, progress: Progress, *, stale: bool
    ) -> tuple[Progress, _Work | None]:
        service, now, job = (
            self._runtime.service,
            self._delivery.store.now(),
            progress.record.state.next_job(),
        )
        at_gate = job is not None and job.cell.stage is Stage.GATE and progress.deadline is None
        if job and at_gate and progress.record.revision and not self._mysql:
            # A cancel is rare, so pass the gate and let the UPDATE itself look for one.
            hoped, work = self._find_work(connection, progress.hear(Done(job.path, job.cell.turn), now))
            with suppress(Conflict):
                return hoped.save(connection, service, now, unless_cancelled=True), work
        progress, work = self._find_work(connection, progress, stale=stale)
        return progress.save(connection, service, now), work

    def _committed(self, progress: Progress, work: _Work | None, next_work: _Work | None) -> None:
        self.running, self.progress, self.next_work = None, progress, next_work
        self._probe.after_commit(self._site(work))

    def _find_work(
        self, connection: Connection, progress: Progress, *, stale: bool = False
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
            elif stale and self._mysql:
                break  # its snapshot may be older than a cancel, so look from a new transaction
            else:
                cancel = queue.queued_cancel(connection, record.saga, record.id)
                progress = progress.hear(cancel or Done(job.path, job.cell.turn), now)
        return progress, None

    def _load(self, connection: Connection) -> Progress:
        message, delivery, versions = self._message, self._delivery, self._versions
        event = _event_of(message)
        assert message.key is not None
        unsettled = None if isinstance(event, Start) else (delivery.claim.duty, message.seq)
        record = store.load(connection, versions.name, message.key, versions.cache, unsettled)
        program, head = versions.program_for(record, event), record.state.head
        unstarted, name = head.status == UNSTARTED, f"{message.seq}:{message.id}"[:255]
        if (
            record.last_message == name
            or (unstarted and not isinstance(event, Start | Signal | Cancel | Heard))
            or message.headers.get(queue.RUN, head.nonce) != head.nonce
        ):
            return Progress(program, record)
        if not isinstance(event, Start):  # which is known by its nonce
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

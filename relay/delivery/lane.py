"""One lane in one relay: workers take batches from the window and hand them to their targets."""

import asyncio
import time
from collections.abc import Sequence, Set
from contextlib import aclosing
from functools import lru_cache

from outbox.resilience import Breaker
from outbox.store.rows import PARTITIONS, Stored
from outbox.store.settling import Claim
from outbox.topics import matches
from relay.delivery import settler, trip
from relay.delivery.aftermath import Aftermath
from relay.delivery.crashes import CrashWatch
from relay.delivery.duty import Duty
from relay.delivery.errors import Unserved
from relay.delivery.membership import Membership
from relay.delivery.reader import Reader
from relay.delivery.store import Store
from relay.delivery.target import Deliver, Delivery, Failures, LanePlan, Middleware, Outcome, Target
from relay.delivery.threads import Threads, as_failure
from relay.delivery.waiting import end
from relay.delivery.window import Window

_LONG_TASK_SECONDS = 1.0
_YIELD_SECONDS = 0.005


class _Missing(Target):
    async def deliver(self, delivery: Delivery) -> None:
        topic = delivery.messages[0].topic
        raise Unserved(
            topic,
            f"No running relay handles {topic!r} in {delivery.claim.duty}. "
            "Deploy a handler for it, or remove the subscription with `relay unsubscribe`.",
        )


def _page_size(target: Target) -> int:
    """Each read has a fixed cost. For handlers a small window matters more: a crash puts it all in doubt."""
    most = 1000 if target.runs_user_code else 3000
    return max(250, target.batch_size, min(target.batch_size * target.concurrency * 4, most))


class Lane(Duty):
    parts = PARTITIONS

    def __init__(
        self,
        plan: LanePlan,
        store: Store,
        membership: Membership,
        *,
        source: str,
        poll: float,
        one_suspect: asyncio.Lock,
        middleware: Sequence[Middleware],
    ) -> None:
        super().__init__(plan.name, plan.capabilities or list(plan.targets))
        self.store, self.membership = store, membership
        self.window = Window()
        self.paused = self._ending = False
        self.delivered = self.failed = self._working = 0
        self._plan = plan
        targets = list(plan.targets.values())
        self._sole_target = plan.targets.get("#")
        self._target_of = lru_cache(maxsize=4096)(self._find_target)
        self._missing = _Missing()
        self._workers = max(target.concurrency for target in targets)
        self._narrower = {
            t: asyncio.Semaphore(t.concurrency) for t in targets if t.concurrency < self._workers
        }
        self._breaker = targets[0].breaker or Breaker(failures=3, reset_after=0.25, name=plan.name)
        self._keeps_history = targets[0].keeps_history
        self.page = max(_page_size(target) for target in targets)
        self._threads = Threads(plan.name)
        self._crashes = CrashWatch(one_suspect, 3 * self.page)
        self._call: Deliver = self._call_target
        for wrap in middleware:
            self._call = wrap(self._call)
        self._aftermath = Aftermath(self, self._breaker)
        self.reader = Reader(self, page=self.page, poll=poll, source=source)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self.reader.run())
                group.create_task(
                    settler.settle(self, keeps_history=self._keeps_history, plenty=self.page // 2)
                )
                workers = [group.create_task(self._work()) for _ in range(self._workers)]
                try:
                    await asyncio.Event().wait()
                finally:
                    self._ending = True
                    await end(workers)
        finally:
            self._threads.close()

    def wake(self) -> None:
        self.window.may_have_ready = True
        self.window.to_read.set()

    def set_paused(self, paused: bool) -> None:
        if paused != self.paused:
            self.paused = paused
            self.window.forget_queued()

    def assign(self, claim: Claim, serving: Set[int]) -> None:
        super().assign(claim, serving)
        self.window.forget_queued()

    def inherit(self) -> None:
        self._crashes.start()

    def watch(self, page: list[Stored], *, more: bool) -> None:
        self._crashes.note(page, more=more)

    def resume(self) -> None:
        self.window.to_run.set()

    def busy(self) -> Set[int]:
        return {message.part for message in self.window.messages.values()}

    def lingering(self) -> Set[int]:
        long_ago = time.monotonic() - _LONG_TASK_SECONDS
        return {m.part for each in self.window.running if each.started < long_ago for m in each.messages}

    @property
    def has_idle_workers(self) -> bool:
        return self._working < self._workers

    def _find_target(self, topic: str) -> Target:
        return next(
            (t for pattern, t in self._plan.targets.items() if matches(pattern, topic)), self._missing
        )

    async def _work(self) -> None:
        window, breaker = self.window, self._breaker
        yielded_at = 0.0
        while not self._ending:
            now = time.monotonic()
            if not window.queue or now >= self.membership.valid_until:
                if window.may_have_ready:
                    window.to_read.set()
                window.to_run.clear()
                await window.to_run.wait()
            elif now - yielded_at > _YIELD_SECONDS:
                await asyncio.sleep(0)  # a target that never waits must not keep the loop from the leases
                yielded_at = time.monotonic()
            elif pause := breaker.wait():
                await asyncio.sleep(pause)
            elif delivery := self._take():
                await self._deliver(delivery, self._take_company(delivery))
            else:
                breaker.abandoned()

    def _take(self) -> Delivery | None:
        window, queue = self.window, self.window.queue
        batch = queue.take_piece() if queue.pieces else None
        target = self._sole_target or self._target_of((batch or queue.ready)[0].topic)
        if batch is None:
            fits = None if self._sole_target else lambda message: self._target_of(message.topic) is target
            batch = queue.take(target.batch_size, runs=target.takes_runs, fits=fits)
        if mortal := [message for message in batch if message.lifetime is not None]:
            now = self.store.now()
            if expired := {m.seq for m in mortal if m.timestamp + (m.lifetime or 0) <= now}:
                window.expired += [message for message in batch if message.seq in expired]
                window.to_settle.set()
                keys = {message.key for message in batch}
                batch = [message for message in batch if message.seq not in expired]
                queue.release(keys - {message.key for message in batch})
        if queue:
            window.to_run.set()
        return (
            Delivery(batch, target, self.claim, self.store, self._threads, self._may_start) if batch else None
        )

    def _may_start(self, delivery: Delivery) -> bool:
        if self.paused or time.monotonic() >= self.membership.valid_until:
            return False
        now, epochs = self.store.now(), self.claim.epochs
        return all(
            m.part in self.serving
            and epochs.get(m.part) == delivery.claim.epochs.get(m.part)
            and (m.lifetime is None or m.timestamp + m.lifetime > now)
            for m in delivery.messages
        )

    def _take_company(self, first: Delivery) -> list[Delivery]:
        """More for the same trip to a thread, if there is plenty for the other workers too."""
        ready, target = self.window.queue.ready, first.target
        most = min(len(ready) // self._workers, trip.MOST_DELIVERIES - 1)
        if not (most and target.shares_trips) or target in self._narrower:
            return []
        troubled = self._threads.busy >= self._workers or self._breaker.state != "closed"
        if troubled or self._crashes.covers(first.messages):
            return []
        company: list[Delivery] = []
        for _ in range(most):
            batch = [message := ready[0]]
            if self._target_of(message.topic) is not target or self._crashes.covers(batch):
                break
            ready.popleft()
            company.append(Delivery(batch, target, self.claim, self.store, self._threads, self._may_start))
        return company

    async def _deliver(self, first: Delivery, company: list[Delivery]) -> None:
        generation = self.window.generation
        self.window.running.update([first, *company])
        self._working += 1
        try:
            if company:
                async with aclosing(trip.Trip([first, *company], self._call).outcomes()) as outcomes:
                    async for outcome in outcomes:
                        await self._aftermath.act_on(outcome, generation)
            else:
                await self._aftermath.act_on(await self._attempt(first), generation)
        finally:
            self._working -= 1

    async def _attempt(self, delivery: Delivery) -> Outcome:
        try:
            if delivery.target.runs_user_code and self._crashes.covers(delivery.messages):
                return Outcome(delivery, await self._crashes.deliver(delivery, self._call))
            return Outcome(delivery, await self._call(delivery))
        except BaseException as raised:
            task = asyncio.current_task()
            cancelled = isinstance(raised, asyncio.CancelledError) and task and task.cancelling()
            if self._ending or cancelled or isinstance(raised, KeyboardInterrupt | GeneratorExit):
                self._breaker.abandoned()
                raise
            while task and task.cancelling():
                task.uncancel()  # left by a handler's TaskGroup that failed, before Python 3.13
            return Outcome(delivery, error=as_failure(raised))

    async def _call_target(self, delivery: Delivery) -> Failures | None:
        if slots := self._narrower.get(delivery.target):
            async with slots:
                return await delivery.target.deliver(delivery)
        return await delivery.target.deliver(delivery)

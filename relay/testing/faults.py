"""What can go wrong in one run, and making it happen.

Each place that the run passes offers its faults. The offers are the plan for later runs, and one that is in
this run's own plan strikes.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import Any, NamedTuple

import sqlalchemy as sa

from outbox.message import Message
from outbox.outcomes import Reject
from outbox.resilience import TimedOut
from outbox.store.appending import append, schedule
from outbox.store.rows import OUTBOX, Stored, row_of
from outbox.topics import stream_of
from relay.delivery.errors import Conflict, Split, summary
from relay.delivery.target import Deliver, Delivery, Failures
from relay.sagas import Probe, Site
from relay.targets.handler import HandlerTarget
from relay.testing.clock import NEVER
from relay.testing.service import Service
from relay.testing.stories import Story
from saga import events, queue, wire
from saga.shape import END

INJECTED = "injected by explore"


class Kind(Enum):
    """In the order in which stories of equal length are preferred."""

    REJECTED = "{} is rejected"
    FAILS = "{} fails once"
    ROLLS_BACK = "{} runs, then fails and is rolled back"
    TIMES_OUT_AFTER = "{} has its effect, but times out once"
    KEEPS_FAILING = "{} keeps failing"
    KEEPS_TIMING_OUT_BEFORE = "{} keeps timing out, with no effect"
    KEEPS_TIMING_OUT_AFTER = "{} has its effect, but keeps timing out"
    TWICE = "{} is delivered twice"
    OVERTAKEN = "{} is held up, while all else goes on"
    LATE = "{} is held up until after the timeouts"
    CANCEL = "a cancel comes after {}"
    CRASH_BEFORE = "the worker crashes just before {}"
    CRASH_AFTER = "the worker crashes just after {}"


_LASTING = (Kind.REJECTED, Kind.KEEPS_FAILING, Kind.KEEPS_TIMING_OUT_BEFORE, Kind.KEEPS_TIMING_OUT_AFTER)


class Fault(NamedTuple):
    kind: Kind
    place: str

    def __str__(self) -> str:
        return self.kind.value.format(self.place)


_in_hand: ContextVar[tuple[Service, Stored]] = ContextVar("sagabox_explored_delivery")


class Saboteur(Probe):
    def __init__(self, plan: Sequence[Fault], story: Story, *, several_services: bool) -> None:
        self.offered: dict[Fault, None] = {}
        self.struck: dict[Fault, None] = {}
        self.holding: Kind | None = None
        """How long the messages that are held up must wait."""
        self._armed, self._story, self._several_services = set(plan), story, several_services
        self._held_lines: set[object] = set()
        self._met: set[object] = set()
        self._visits = Counter[str]()
        self._committing = ""
        self._one_at_a_time = asyncio.Lock()

    def relent(self) -> None:
        """End the faults that last, as whoever is on call would."""
        self._armed.difference_update(self.struck)

    def let_go(self) -> None:
        self.holding = None
        self._held_lines.clear()

    # Functions

    @contextmanager
    def around_call(self, site: Site) -> Iterator[None]:
        place, forward, outside = (
            self._function(site),
            site.stage == "do" and site.step != END,
            site.kind == "call",
        )
        if forward and self._strikes(Kind.REJECTED, place):
            raise Reject(INJECTED)
        if forward and not outside and self._strikes(Kind.KEEPS_FAILING, place):
            raise ConnectionError(INJECTED)
        if outside and self._strikes(Kind.FAILS, place):
            raise ConnectionError(INJECTED)
        if forward and outside and self._strikes(Kind.KEEPS_TIMING_OUT_BEFORE, place):
            raise TimedOut(INJECTED)
        try:
            yield
        except Exception as error:
            self._story.tell(f"{place} raises {_error(error)}")
            raise
        if not outside and self._strikes(Kind.ROLLS_BACK, place):
            raise ConnectionError(INJECTED)
        if outside and self._strikes(Kind.TIMES_OUT_AFTER, place):
            raise TimedOut(INJECTED)
        if forward and outside and self._strikes(Kind.KEEPS_TIMING_OUT_AFTER, place):
            raise TimedOut(INJECTED)
        if site.stage in ("do", "undo", "reconcile"):
            self._story.tell(f"{place} runs")
        if site.kind == "participant" and self._strikes(Kind.CRASH_BEFORE, f"the commit of {place}"):
            raise Conflict

    # Commits

    def before_commit(self, site: Site) -> None:
        self._committing = self._visit(self._commit(site))
        if self._strikes(Kind.CRASH_BEFORE, self._committing):
            raise Conflict

    def after_commit(self, site: Site) -> None:
        self._offer_cancel(site.saga, site.id, self._committing)
        if self._strikes(Kind.CRASH_AFTER, self._committing):
            raise Conflict

    def _offer_cancel(self, saga: str, id: str, place: str) -> None:
        choreographed = "/" in saga
        if not choreographed and self._strikes(Kind.CANCEL, place):
            with _in_hand.get()[0].database.engine.begin() as connection:
                queue.post(connection, saga, id, events.Cancel())

    # Messages

    async def intercept(self, service: Service, delivery: Delivery, deliver: Deliver) -> Failures | None:
        if len(delivery.messages) > 1:
            raise Split
        lane, message = delivery.claim.duty, delivery.messages[0]
        async with self._one_at_a_time:
            _in_hand.set((service, message))
            is_new = (identity := (service.name, lane, message.id)) not in self._met
            self._met.add(identity)
            if lane == OUTBOX:
                if is_new and self._strikes(Kind.TWICE, self._visit(_message(message))):
                    await delivery.store.transact(append, [row_of(OUTBOX, message)])
            elif message.topic == events.topic_of(events.Start) and is_new:
                saga = lane.removeprefix(queue.lane_of(""))
                place = self._visit(f"the start of {saga}")
                await asyncio.to_thread(self._offer_cancel, saga, message.key or "", place)
            elif is_new and ":" not in lane and self._holds_up(service, lane, message):
                await self._put_aside(delivery)
                return None
            if isinstance(delivery.target, HandlerTarget) and wire.COMMAND not in message.headers:
                return await self._handle(delivery, deliver)
            return await deliver(delivery)

    def _holds_up(self, service: Service, group: str, message: Stored) -> bool:
        if message.topic.startswith(events.TOPIC_PREFIX):
            return False
        # A broker keeps the order of a key within a stream, and the database keeps it across streams too.
        routing = service.app.routing
        on_broker = next(
            to.broker for to in routing.destinations if to.lane == routing.lane_of(message.topic)
        )
        line = (service.name, group, on_broker and stream_of(message.topic), message.key or message.id)
        receiver = service.name if self._several_services else group
        place = self._visit(f"{_message(message)} on its way to {receiver}")
        for kind in (Kind.OVERTAKEN, Kind.LATE):
            if self._strikes(kind, place):
                self.holding = kind
                self._held_lines.add(line)
        return line in self._held_lines

    async def _put_aside(self, delivery: Delivery) -> None:
        def put_aside(connection: sa.Connection) -> None:
            schedule(connection, row_of(delivery.claim.duty, delivery.messages[0]), delay=None, at=NEVER)
            delivery.settle(connection)

        await delivery.transact(put_aside)

    async def _handle(self, delivery: Delivery, deliver: Deliver) -> Failures | None:
        place = f"the {delivery.claim.duty} handler of {delivery.messages[0].topic}"
        try:
            failures = await deliver(delivery)
        except Exception as error:
            self._story.tell(f"{place} raises {_error(error)}")
            raise
        self._story.tell(f"{place} runs")
        if not delivery.settled and self._strikes(Kind.CRASH_BEFORE, f"{place} is recorded as done"):
            raise Conflict
        return failures

    # Places

    def _strikes(self, kind: Kind, place: str) -> bool:
        fault = Fault(kind, place)
        self.offered[fault] = None
        if fault not in self._armed:
            return False
        if kind not in _LASTING:
            self._armed.discard(fault)
        self.struck[fault] = None
        self._story.tell(str(fault), fault=True)
        return True

    def _visit(self, place: str) -> str:
        self._visits[place] += 1
        return place if self._visits[place] == 1 else f"{place} (number {self._visits[place]})"

    def _function(self, site: Site) -> str:
        name = "the end hook" if site.step == END else site.step
        stages = {"do": "{}", "undo": "the undo of {}", "reconcile": "the reconcile of {}"}
        text = stages.get(site.stage, f"the {site.stage} function of {{}}").format(name)
        return f"{text} in {_in_hand.get()[0].name}" if self._several_services else text

    def _commit(self, site: Site) -> str:
        if site.stage == "event":
            return f"{site.saga} records {_message(_in_hand.get()[1])}"
        if site.stage == "begin":
            return f"an attempt of {site.step} is recorded"
        if site.kind == "call":
            return f"the outcome of {self._function(site)} is recorded"
        return f"the commit of {self._function(site)}"


def _message(message: Message[Any]) -> str:
    headers = message.headers
    if wire.OUTCOME in headers:
        return f"the reply {headers[wire.OUTCOME]!r} to {headers.get(wire.STEP)}"
    if message.topic.startswith(events.TOPIC_PREFIX):
        return f"its event {message.topic.removeprefix(events.TOPIC_PREFIX)!r}"
    return f"the command {message.topic}" if wire.COMMAND in headers else f"the message {message.topic}"


def _error(error: Exception) -> str:
    return f"Reject: {summary(error)}" if isinstance(error, Reject) else summary(error)

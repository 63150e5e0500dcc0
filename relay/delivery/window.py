"""The part of a lane that is in memory.

A message is queued, then running, then finished or failed, and leaves when the database has recorded
which. The database is the truth: on any doubt the queued messages are forgotten and read again.
"""

import asyncio
from collections.abc import Iterable

from outbox.store.parking import Verdict
from outbox.store.rows import Stored
from relay.delivery.floor import Floor
from relay.delivery.key_queue import KeyQueue
from relay.delivery.target import Delivery
from relay.delivery.verdicts import UNROUTED


class Window:
    def __init__(self) -> None:
        self.messages: dict[int, Stored] = {}
        self.queue = KeyQueue()
        self.running: set[Delivery] = set()
        self.finished: list[Stored] = []
        self.expired: list[Stored] = []
        self.failed: list[Verdict] = []
        """Their keys stay locked until they are parked."""
        self.floor = Floor()
        self.generation = 0
        self.may_have_ready = self.may_have_due = True
        """What the database may hold that we have not looked at."""
        self.wakes_reader_at: float = -1
        """The size to which it must shrink before the reader has anything to do."""
        self.to_read = asyncio.Event()
        self.to_run = asyncio.Event()
        self.to_settle = asyncio.Event()
        self.wants_room = asyncio.Event()

    def add(self, batch: list[Stored]) -> None:
        self.messages.update({message.seq: message for message in batch})
        self.queue.add(batch)
        self.to_run.set()

    def drop(self, batch: Iterable[Stored]) -> None:
        pop = self.messages.pop
        for message in batch:
            pop(message.seq, None)
        if len(self.messages) <= self.wakes_reader_at:
            self.to_read.set()

    def forget_queued(self) -> None:
        running = [message for delivery in self.running for message in delivery.messages]
        locking = [verdict.message for verdict in self.failed if verdict.reason != UNROUTED]
        kept = [*running, *(verdict.message for verdict in self.failed), *self.finished, *self.expired]
        self.messages = {message.seq: message for message in kept}
        self.queue = KeyQueue(message.key for message in (*running, *locking))
        self.floor = Floor()
        self.generation += 1
        self.may_have_ready = self.may_have_due = True
        self.to_read.set()

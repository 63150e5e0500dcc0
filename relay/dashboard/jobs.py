"""Bulk actions, which may take longer than a request should."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from outbox.errors import UsageError
from relay.delivery.errors import summary
from relay.operations import Progress

log = logging.getLogger("relay.dashboard")

_AT_ONCE = 2
_SHOWN_SECONDS = 60


@dataclass(eq=False)
class Job:
    doing: str
    did: str
    total: int
    done: int = 0
    error: str | None = None
    ended: threading.Event = field(default_factory=threading.Event)
    ended_at: float = float("inf")

    def note(self, done: int, total: int | None) -> None:
        self.done = done


class Jobs:
    """Kept in this process. Each batch commits by itself, so one that is cut short can simply be repeated."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._lock = threading.Lock()

    def start(self, doing: str, did: str, total: int, work: Callable[[Progress], int]) -> Job:
        job = Job(doing, did, total)
        with self._lock:
            if sum(not other.ended.is_set() for other in self._jobs) >= _AT_ONCE:
                raise UsageError(f"{_AT_ONCE} bulk actions are under way. Wait for one to end.")
            self._jobs.append(job)
        threading.Thread(target=self._run, args=(job, work), name="dashboard job", daemon=True).start()
        return job

    def forget(self, job: Job) -> None:
        with self._lock:
            self._jobs = [other for other in self._jobs if other is not job]

    def recent(self) -> list[Job]:
        with self._lock:
            self._jobs = [job for job in self._jobs if time.monotonic() - job.ended_at < _SHOWN_SECONDS]
            return list(self._jobs)

    def _run(self, job: Job, work: Callable[[Progress], int]) -> None:
        try:
            job.done = work(job.note)
        except Exception as error:
            job.error = summary(error)
            log.warning("%s stopped after %d dead letters: %s", job.doing, job.done, job.error)
        job.ended_at = time.monotonic()
        job.ended.set()

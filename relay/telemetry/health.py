"""Whether a relay should be restarted, and whether it can work."""

import asyncio
import time
from typing import NamedTuple

from outbox.durations import Duration, seconds
from outbox.errors import UsageError
from relay.app import Relay
from relay.worker import Worker


class Verdict(NamedTuple):
    ok: bool
    detail: str

    def __bool__(self) -> bool:
        return self.ok


def refuse_running(app: Relay, what: str) -> None:
    if app.is_running:
        raise UsageError(f"The relay is already running. Turn {what} on before starting it.")


class Health:
    """Answers from memory, on any thread. Make it before the relay starts."""

    def __init__(self, app: Relay, *, stalled_after: Duration = 30) -> None:
        refuse_running(app, "health checks")
        self.worker: Worker | None = None
        self._app = app
        self._stalled_after = seconds(stalled_after, "stalled_after")
        self._ticked = 0.0
        self._crashed = False
        app.sidecars.append(self._tick)

    def live(self) -> Verdict:
        """False only for what a restart can cure. An outage of the database or a broker is not that."""
        if self._crashed:
            return Verdict(False, "The relay has failed. Its log has the cause.")
        if self.worker and (silent := time.monotonic() - self._ticked) > self._stalled_after:
            return Verdict(False, f"The event loop has been blocked for {silent:.0f} s.")
        return Verdict(True, "ok")

    def ready(self) -> Verdict:
        """True while the relay runs and its lease holds."""
        worker = self.worker
        if not (live := self.live()):
            return live
        if worker is None:
            return Verdict(False, "The relay is not running.")
        if time.monotonic() >= worker.membership.valid_until:
            return Verdict(False, "The lease has run out: the database cannot be reached.")
        troubled = [duty.name for duty in worker.membership.duties if duty.trouble]
        return Verdict(True, f"ok, but cut off from its target: {', '.join(troubled)}" if troubled else "ok")

    def close(self) -> None:
        if self._tick in self._app.sidecars:
            self._app.sidecars.remove(self._tick)

    async def _tick(self, worker: Worker) -> None:
        self._ticked, self._crashed, self.worker = time.monotonic(), False, worker
        try:
            while True:
                await asyncio.sleep(min(1, self._stalled_after / 4))
                self._ticked = time.monotonic()
        finally:
            self._crashed, self.worker = not worker.stopping.is_set(), None

"""The definitions that a relay has under one name, and which of them runs an instance."""

import hashlib
from typing import Any

from outbox.resilience import Retry
from relay.delivery.errors import Unserved
from relay.settings import Settings
from saga.actions import Action
from saga.events import Event, Start
from saga.program import Program
from saga.state import ENDED, UNSTARTED, Stage
from saga.store import PageCache, Record


class Versions:
    def __init__(self, programs: list[Program[Any]], settings: Settings) -> None:
        self.programs = sorted(programs, key=lambda program: program.shape.version)
        self.newest = self.programs[-1]
        self.name = self.newest.shape.name
        self.settings = settings
        self.cache = PageCache()
        self._by_fingerprint = {program.shape.fingerprint: program for program in programs}
        self._by_version = {program.shape.version: program for program in programs}

    def capabilities(self) -> list[str]:
        if self.newest.shape.choreographed:
            return [_step_capability(name) for name in self.newest.shape.nodes]
        return [*(f"shape.{f}" for f in self._by_fingerprint), *(f"version.{v}" for v in self._by_version)]

    def program_for(self, record: Record, event: Event | None = None) -> Program[Any]:
        """The code that the instance began with. Raises `Unserved` rather than run it under any other."""
        status = record.state.head.status
        if self.newest.shape.choreographed:
            self._check_flow(record)
        elif status == UNSTARTED and isinstance(event, Start):
            if event.version not in self._by_version:
                raise self._unserved(f"version.{event.version}", f"version {event.version}")
            return self._by_version[event.version]
        elif program := self._by_fingerprint.get(record.fingerprint):
            return program
        elif status not in (UNSTARTED, *ENDED):  # for these, the machine never looks at the steps
            raise self._unserved(
                f"shape.{record.fingerprint}", "the definition that this instance began with"
            )
        return self.newest

    def _check_flow(self, record: Record) -> None:
        nodes = self.newest.shape.nodes
        for path, cell in record.state.cells.items():
            known = path in nodes and (cell.stage is not Stage.UNDO or nodes[path].undo)
            if not known and not path.startswith("#") and record.state.status not in ENDED:
                raise self._unserved(_step_capability(path), f"the step {path!r}")

    def _unserved(self, need: str, what: str) -> Unserved:
        text = f"No running relay has {what} of {self.name}. Deploy it; `relay sagas check` says more."
        return Unserved(need, text, patient=True)

    def retry(self, program: Program[Any], action: Action) -> Retry:
        return action.gate.retry or program.retry or self.settings.retry

    def timeout(self, action: Action) -> float:
        return action.gate.timeout or self.settings.timeout


def _step_capability(name: str) -> str:
    return f"step.{hashlib.sha256(name.encode()).hexdigest()[:16]}"

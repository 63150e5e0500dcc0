"""What happened in a run of an exploration, in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from outbox.errors import UsageError
from relay.testing.contents import section, span
from saga.instance import Instance
from saga.state import Status


@dataclass
class _Line:
    text: str
    at: float
    times: int = 1


class Story:
    def __init__(self) -> None:
        self._lines: list[_Line] = []
        self._now = 0.0

    def tell(self, text: str, *, fault: bool = False) -> None:
        text = f"FAULT: {text}" if fault else text
        if self._lines and self._lines[-1].text == text:
            self._lines[-1].times += 1
        else:
            self._lines.append(_Line(text, self._now))

    def wait(self, seconds: float) -> None:
        self._now += seconds

    def lines(self) -> list[str]:
        told, before = [], 0.0
        for line in self._lines:
            later = f"{span(line.at - before)} later, " if line.at - before >= 0.5 else ""
            told.append(later + line.text + (f" ({line.times} times)" if line.times > 1 else ""))
            before = line.at
        return told


@dataclass(frozen=True)
class Run:
    """One run of a saga under a fault. The invariant gets it when all has come to rest."""

    faults: list[str]
    instances: list[Instance[Any]]
    """Those that the run started. A choreography has one in each service that took part."""
    story: list[str] = field(repr=False)
    problem: str | None = None

    @property
    def instance(self) -> Instance[Any]:
        if len(self.instances) != 1:
            raise UsageError(f"This run has {len(self.instances)} instances. Use run.instances.")
        return self.instances[0]

    @property
    def completed(self) -> bool:
        """Whether every instance completed."""
        return all(instance.status == Status.COMPLETED for instance in self.instances)

    @property
    def title(self) -> str:
        return ", and ".join(self.faults) or "nothing goes wrong"

    def __str__(self) -> str:
        lines = [f"When {self.title}:", *(f"{n:3}. {line}" for n, line in enumerate(self.story, 1))]
        return "\n".join([*lines, self.problem] if self.problem else lines)


class ExplorationFailed(AssertionError):
    """`failures` are the runs that broke the invariant or did not end, the shortest first."""

    def __init__(self, runs: Sequence[Run]) -> None:
        failures = (run for run in runs if run.problem)
        self.failures = sorted(failures, key=lambda run: (len(run.faults), len(run.story)))
        shortest, *others = self.failures
        text = f"{len(self.failures)} of {len(runs)} runs failed. The shortest story:\n\n{shortest}"
        if others:
            text += "\n\n" + section("It also fails when", [run.title for run in others])
        super().__init__(text)

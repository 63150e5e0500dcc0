"""The numbers behind the charts. Templates draw them as SVG, in a box of 100 by 100."""

import math
import threading
from collections import deque
from typing import NamedTuple

from relay.operations import Status, Throughput

_SAMPLE_SECONDS = 3
_GAP_SECONDS = 30
_TREND_SECONDS = 900


class Bar(NamedTuple):
    at: float
    delivered: int
    failed: int


class Bars(NamedTuple):
    bars: list[Bar]
    step: float
    top: int


class Line(NamedTuple):
    path: str
    top: int
    seconds: float


def bars(throughput: Throughput, lane: str | None = None) -> Bars:
    """Of one lane, or of all together."""
    series = [each for each in throughput.lanes if lane in (None, each.lane)]
    found = [
        Bar(
            throughput.start.timestamp() + point * throughput.step,
            sum(each.delivered[point] for each in series),
            sum(each.failed[point] for each in series),
        )
        for point in range(throughput.points)
    ]
    return Bars(found, throughput.step, _round_up(max(bar.delivered + bar.failed for bar in found)))


def _round_up(value: float) -> int:
    """To an even number with few digits, so that the middle of the axis is whole too."""
    unit: int = 10 ** math.floor(math.log10(max(value, 1)))
    return next(top for times in (1, 2, 3, 4, 6, 8, 10) if (top := times * unit) >= value and top % 2 == 0)


class Trends:
    """The database keeps no past backlogs, so these are the readings that pages in this process took."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._samples: deque[tuple[float, dict[str, tuple[float, float]]]] = deque()

    def record(self, status: Status) -> None:
        now = status.at.timestamp()
        lanes = {lane.name: (float(lane.pending), lane.oldest_age or 0) for lane in status.lanes}
        with self._lock:
            if len(self._samples) > 1 and now - self._samples[-2][0] < _SAMPLE_SECONDS:
                self._samples.pop()
            self._samples.append((now, lanes))
            while now - self._samples[0][0] > _TREND_SECONDS:
                self._samples.popleft()

    def lines(self, lane: str) -> tuple[Line, Line]:
        """The lane's pending messages, and the age of the oldest."""
        with self._lock:
            samples = [(at, lanes.get(lane, (0, 0))) for at, lanes in self._samples]
        pending, age = (_line([(at, values[which]) for at, values in samples]) for which in (0, 1))
        return pending, age


def _line(points: list[tuple[float, float]]) -> Line:
    end, top = points[-1][0], _round_up(max(value for _, value in points))
    seconds = max(math.ceil((end - points[0][0]) / 60), 2) * 60
    moves, before = [], -math.inf
    for at, value in points:
        place = f"{100 - 100 * (end - at) / seconds:.2f},{100 - 100 * value / top:.2f}"
        moves.append(f"L{place}" if at - before < _GAP_SECONDS else f"M{place}h0")
        before = at
    return Line("".join(moves), top, seconds)

"""Seeing and steering a running system: the layer under the command line and the dashboard."""

from relay.operations.access import NotFound, Progress, Unavailable
from relay.operations.dead import DeadFilter
from relay.operations.facade import Operations
from relay.operations.results import (
    Cause,
    Content,
    DeadCount,
    DeadLetter,
    DeadLetterDetail,
    DeadPage,
    Finding,
    Found,
    LaneStatus,
    RelayStatus,
    Replayed,
    SearchPage,
    Series,
    Status,
    Throughput,
    Unsubscribed,
)

__all__ = [
    "Cause",
    "Content",
    "DeadCount",
    "DeadFilter",
    "DeadLetter",
    "DeadLetterDetail",
    "DeadPage",
    "Finding",
    "Found",
    "LaneStatus",
    "NotFound",
    "Operations",
    "Progress",
    "RelayStatus",
    "Replayed",
    "SearchPage",
    "Series",
    "Status",
    "Throughput",
    "Unavailable",
    "Unsubscribed",
]

"""What the person on call should know first."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from relay.operations import Cause, LaneStatus, Status
from relay.words import counted, span
from saga.operations import Summary

BEHIND_SECONDS = 60


class Finding(NamedTuple):
    tone: str
    text: str
    detail: str
    link: str


class Verdict(NamedTuple):
    tone: str
    headline: str
    findings: list[Finding]


def lane_state(lane: LaneStatus) -> str:
    if lane.paused:
        return "paused"
    if lane.trouble:
        return "breaker open"
    if not lane.served:
        return "unserved" if lane.pending + lane.held else "no relay"
    if lane.retrying:
        return "retrying"
    if (lane.oldest_age or 0) > BEHIND_SECONDS:
        return "behind"
    return "flowing" if lane.rate or lane.pending else "idle"


def verdict(
    status: Status,
    causes: Sequence[Cause],
    stuck: Mapping[str, tuple[int, Sequence[Summary]]],
    url: Callable[..., str],
) -> Verdict:
    """`stuck` has, for each saga, how many are stuck and the newest of them."""
    findings = list(_about_lanes(status, url))
    blocked = any(finding.tone == "bad" for finding in findings)
    for saga, (count, newest) in stuck.items():
        text = f"{count:,} {saga} {'saga is' if count == 1 else 'sagas are'} stuck"
        link = url("/sagas", saga=saga, status="stuck")
        findings.append(Finding("bad", text, "".join(each.error or "" for each in newest), link))
    for cause in causes:
        text = f"{counted(cause.total, 'dead letter')} in {cause.group}"
        link = url("/dead", group=cause.group, reason=cause.reason, cause=cause.cause)
        findings.append(Finding("bad", text, cause.cause, link))
    if (others := status.dead - sum(cause.total for cause in causes)) > 0:
        findings.append(
            Finding("bad", f"{counted(others, 'dead letter')} with other causes", "", url("/dead"))
        )
    findings.sort(key=lambda finding: finding.tone != "bad")

    if not status.relays:
        return Verdict("bad", "Nothing is being delivered", findings)
    if blocked:
        return Verdict("bad", "Some messages are not being delivered", findings)
    moving = any(lane.rate or (lane.pending and not lane.paused) for lane in status.lanes)
    if not findings:
        return Verdict("good", "Messages are flowing" if moving else "All caught up", findings)
    needs = f"{counted(len(findings), 'thing')} {'needs' if len(findings) == 1 else 'need'} attention"
    return Verdict(
        "warn", f"Messages are flowing, but {needs}" if any(x.rate for x in status.lanes) else needs, findings
    )


def _about_lanes(status: Status, url: Callable[..., str]) -> Iterator[Finding]:
    if not status.relays:
        yield Finding("bad", "No relay is alive", "Messages wait safely until one starts.", url("/relays"))
    for lane in status.lanes:
        state, link = lane_state(lane), url("/lane", name=lane.name)
        waiting = f"{lane.pending:,} pending"
        if lane.oldest_age is not None:
            waiting += f", the oldest for {span(lane.oldest_age)}"
        if state == "paused":
            yield Finding("warn", f"{lane.name} is paused", waiting, link)
        elif state == "breaker open":
            yield Finding("bad", f"{lane.name} is cut off, with {waiting}", lane.trouble or "", link)
        elif state == "unserved" and status.relays:
            yield Finding("bad", f"No live relay serves {lane.name}", waiting, link)
        elif state == "retrying" and (lane.oldest_age or 0) > BEHIND_SECONDS:
            yield Finding(
                "warn", f"{lane.name} is retrying {counted(lane.retrying, 'message')}", waiting, link
            )
        elif state == "behind":
            yield Finding(
                "warn",
                f"{lane.name} {'is behind' if lane.rate else 'has delivered nothing for a minute'}",
                waiting,
                link,
            )

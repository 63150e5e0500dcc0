"""Judges a history against the documented promises. It imports nothing of the product's."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.faults.records import GROUPS, WATCHED

UNORDERED = "ledger.later"


class Violation(NamedTuple):
    kind: str
    detail: str


@dataclass
class History:
    writes: list = field(default_factory=list)
    """(token, topic, account, first number, size, junk number) for each run of messages that committed."""
    effects: dict = field(default_factory=dict)
    """For each transactional handler, the (account, number, token) that it committed, in order."""
    watched: list = field(default_factory=list)
    """The same for each call of the handler that has no transaction."""
    broker: list | None = None
    """The same as the broker stored them, read with its own client."""
    orders: list = field(default_factory=list)
    """(id, kind, fate) for each saga whose start committed."""
    steps: list = field(default_factory=list)
    """(id, step) as committed: the shop's in order, then the courier's."""
    bank: list = field(default_factory=list)
    """(id, call, idempotency key) for each call that reached the outside world."""
    cancelled: set = field(default_factory=set)
    unended: list = field(default_factory=list)
    leftovers: list = field(default_factory=list)
    alarms: list = field(default_factory=list)
    """(kind, detail) for what was seen to go wrong during the run."""


def check(history):
    found = [Violation(*alarm) for alarm in history.alarms]
    for topic, handlers in GROUPS.items():
        wanted, junk = _committed(history, [topic])
        for handler in handlers:
            got = history.effects.get(handler, [])
            found += _compare(handler, wanted, got, junk=junk, once=True, ordered=topic != UNORDERED)
    found += _compare("watch", _committed(history, [WATCHED])[0], history.watched)
    if history.broker is not None:
        found += _compare("the broker", _committed(history, GROUPS)[0], history.broker)
    found += _check_sagas(history)
    found += [Violation("half done", "{} {} is {}: {}".format(*row)) for row in history.unended]
    return found + [Violation("left behind", str(row)) for row in history.leftovers]


def _committed(history, topics):
    wanted, junk = set(), set()
    for token, topic, account, first, size, junk_number in history.writes:
        if topic in topics:
            wanted.update((account, number, token) for number in range(first, first + size))
            if junk_number is not None:
                junk.add((account, junk_number, token))
    return wanted, junk


def _compare(who, wanted, got, *, junk=frozenset(), once=False, ordered=True):
    """Without `once` a repeat is allowed, and only first deliveries have an order."""
    seen, latest = set(), {}
    for entry in got:
        account, number, _ = entry
        if entry in junk:
            yield Violation("failed effect kept", f"{who} committed {entry}, which it always rejects")
        elif entry not in wanted:
            yield Violation("rolled back", f"{who} got {entry}, which never committed")
        elif entry not in seen:
            seen.add(entry)
            if ordered and account and number < latest.get(account, 0):
                yield Violation("out of order", f"{who} got {entry} after number {latest[account]}")
            latest[account] = max(number, latest.get(account, 0))
        elif once:
            yield Violation("doubled", f"{who} committed {entry} again")
    for entry in sorted(wanted - junk - seen):
        yield Violation("lost", f"{who} never got {entry}")


def _check_sagas(history):
    steps, calls = defaultdict(list), defaultdict(list)
    for id, step in history.steps:
        steps[id].append(step)
    for id, call, key in history.bank:
        calls[id].append((call, key))
    for id, kind, fate in history.orders:
        done, bank, cancelled = steps.pop(id, []), calls.pop(id, []), id in history.cancelled
        story = f"{kind} saga {id} ({fate}{', cancelled' * cancelled}) did {done}, and at the bank {bank}"
        if any(count > 1 for count in Counter(done).values()):
            yield Violation("doubled step", story)
        elif not _RULES[kind](fate, cancelled, done, bank):
            yield Violation("half done", story)
    for id in sorted({*steps, *calls}):
        yield Violation("rolled back", f"saga {id} ran, though its start never committed")


def _local(fate, cancelled, done, bank):
    if done == ["debit", "hold", "credit", "completed"]:
        return fate != "refused"
    undone = [["debit", "hold", "unhold", "refund", "compensated"]]
    if cancelled:
        undone += [["debit", "refund", "compensated"], ["compensated"]]
    return (cancelled or fate == "refused") and done in undone


def _remote(fate, cancelled, done, bank):
    keys = defaultdict(set)
    for call, key in bank:
        keys[call].add(key)
    if any(len(used) > 1 for used in keys.values()):
        return False
    if done == ["reserve", "receipt", "completed", "book"]:
        return fate not in ("refused", "declined") and set(keys) == {"authorize", "capture"}
    # Any booking may compensate, since a fault can make its command time out.
    undone = [["reserve", "release", "compensated"], *([["compensated"]] if cancelled else [])]
    if fate != "refused":
        undone.append(["reserve", "release", "compensated", "book", "unbook"])
    return done in undone and "capture" not in keys and keys["authorize"] <= keys["void"]


def _choreographed(fate, cancelled, done, bank):
    return done == {"declined": [], "refused": ["pay", "repay"]}.get(fate, ["pay", "ship"])


_RULES = {"local": _local, "remote": _remote, "choreographed": _choreographed}

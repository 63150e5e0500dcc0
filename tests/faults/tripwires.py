"""Faults that a process does to itself at a named point, and the safeguards that a test can switch off.

All of it is patched in from here. The product has no switch for any of it.
"""

import os
import signal
import threading
import time
from contextlib import suppress

from outbox.store import appending, history, leases, parking, settling
from relay.delivery import aftermath
from relay.delivery.ingest import Ingest
from relay.targets.broker import BrokerTarget
from saga import barrier
from tests.faults.records import note
from tests.support.commits import around_commits, wrap

BEFORE, AFTER, FREEZE = "crash before commit", "crash after commit", "freeze before commit"
CRASH_AT, FREEZE_AT = "crash", "freeze"

_armed = {}
_thread = threading.local()
_folder = None
_skew = 0.0


def reach(point):
    """Spring what is armed for this point: now, or at this thread's next commit."""
    if action := _armed.pop(point, None):
        _thread.pending = action, point
        _spring(CRASH_AT, FREEZE_AT)


def _spring(*actions):
    action, point = getattr(_thread, "pending", (None, None))
    if action in actions:
        del _thread.pending
        note(_folder, "faults", action, point, time.monotonic(), os.getpid())
        # To this thread, which would otherwise run on until another has taken the signal.
        signal.raise_signal(signal.SIGSTOP if action in (FREEZE, FREEZE_AT) else signal.SIGKILL)


def obey(order, *arguments):
    global _skew
    if order == "skew":
        (_skew,) = arguments
    else:
        _armed[arguments[0]] = order


def install(folder):
    global _folder
    _folder = folder
    seconds, nanoseconds = time.time, time.time_ns
    time.time = lambda: seconds() + _skew
    time.time_ns = lambda: nanoseconds() + int(_skew * 1e9)

    def commit(original, *args, **kwargs):
        _spring(BEFORE, FREEZE)
        result = original(*args, **kwargs)
        _spring(AFTER)
        return result

    async def publish(original, *args):
        failures = await original(*args)
        reach("publish")
        return failures

    around_commits(commit)
    wrap(BrokerTarget, "deliver", publish)
    for point, (owner, name) in {
        "fan-out": (appending, "copy"),
        "settle": (history, "record"),
        "ingest": (Ingest, "_store_batch"),
        "park": (parking, "park"),
        "unpark": (parking, "unpark"),
        "retention": (appending, "forget_sightings"),
        "renewal": (leases, "renew"),
    }.items():
        wrap(owner, name, _reaching(point))


def _reaching(point):
    def call(original, *args, **kwargs):
        result = original(*args, **kwargs)
        reach(point)
        return result

    return call


def _unfenced(remove, *args):
    with suppress(settling.Fenced):
        remove(*args)


def _holding_nothing(judge, *args):
    verdict = judge(*args)
    verdict.holds = False
    return verdict


SAFEGUARDS = {
    "fence": (settling, "remove", _unfenced),
    "dedupe": (appending, "first_sightings", lambda _, connection, lane, batch: list(batch)),
    "key-hold": (aftermath, "judge", _holding_nothing),
    "barrier": (barrier, "record", lambda *_: None),
}


def switch_off(safeguard):
    wrap(*SAFEGUARDS[safeguard])

"""The checker on small histories, each with one thing wrong."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults.checker import History, check

ONE, TWO, JUNK = ("a", 1, "t"), ("a", 2, "t"), ("a", 3, "t")
WRITES = [("t", "bulk.posted", "a", 1, 3, 3)]
BOOKED = ["reserve", "receipt", "completed", "book"]
UNBOOKED = ["reserve", "release", "compensated", "book", "unbook"]


def kinds(**history):
    return {violation.kind for violation in check(History(**history))}


@pytest.mark.parametrize(
    ("handled", "violations"),
    [
        ([ONE, TWO], set()),
        ([ONE], {"lost"}),
        ([TWO, ONE], {"out of order"}),
        ([ONE, TWO, ONE], {"doubled"}),
        ([ONE, ("a", 2, "another"), TWO], {"rolled back"}),
        ([ONE, TWO, JUNK], {"failed effect kept"}),
    ],
)
def test_effects(handled, violations):
    assert kinds(writes=WRITES, effects={"bulk": handled}) == violations


@pytest.mark.parametrize(
    ("stored", "violations"),
    [([ONE, TWO, ONE, JUNK], set()), ([ONE, TWO], {"lost"}), ([TWO, ONE, TWO, JUNK], {"out of order"})],
)
def test_a_broker_may_repeat_but_not_lose_or_reorder(stored, violations):
    assert kinds(writes=WRITES, effects={"bulk": [ONE, TWO]}, broker=stored) == violations


@pytest.mark.parametrize(
    ("kind", "fate", "steps", "calls", "violations"),
    [
        ("local", "plain", ["debit", "hold", "credit", "completed"], [], set()),
        ("local", "plain", [], [], {"half done"}),
        ("local", "plain", ["debit", "hold", "unhold", "refund", "compensated"], [], {"half done"}),
        ("local", "refused", ["debit", "hold", "refund", "unhold", "compensated"], [], {"half done"}),
        ("local", "plain", ["debit", "debit", "hold", "credit", "completed"], [], {"doubled step"}),
        ("remote", "plain", BOOKED, ["authorize", "authorize", "capture"], set()),
        ("remote", "plain", BOOKED, ["authorize", "void", "capture"], {"half done"}),
        ("remote", "plain", UNBOOKED, ["authorize", "void"], set()),
        ("remote", "plain", UNBOOKED, ["authorize"], {"half done"}),
        ("remote", "plain", UNBOOKED, ["authorize", "capture", "void"], {"half done"}),
        ("remote", "plain", UNBOOKED[:-1], ["authorize", "void"], {"half done"}),
        ("choreographed", "refused", ["pay", "repay"], [], set()),
        ("choreographed", "refused", ["pay"], [], {"half done"}),
    ],
)
def test_sagas(kind, fate, steps, calls, violations):
    bank = [("1", call, "key") for call in calls]
    assert kinds(orders=[("1", kind, fate)], steps=[("1", step) for step in steps], bank=bank) == violations


def test_a_saga_whose_start_rolled_back_must_not_run():
    assert kinds(steps=[("1", "debit")]) == {"rolled back"}


def test_the_checker_knows_nothing_of_the_product():
    code = "import sys, tests.faults.checker; sys.exit(bool({'outbox', 'saga', 'relay'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0

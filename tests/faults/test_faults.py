"""The short profile, the proof that the checker can fail, and the time that a handover takes."""

import signal
from dataclasses import replace

import pytest

from tests.faults import handover, harness, profiles
from tests.faults.__main__ import describe
from tests.faults.tripwires import FREEZE_AT

pytestmark = pytest.mark.timeout(900)  # the harness has its own deadlines, and must get to clean up

QUIET = harness.Plan(
    database="postgres", broker="database", messages=150, sagas=0, faults=0, seconds=2, singles=1, trouble=0
)


@pytest.mark.parametrize("plan", profiles.SHORT, ids=lambda plan: f"{plan.database}-{plan.broker}")
def test_every_promise_holds_under_faults(plan, tmp_path):
    outcome = harness.run(plan, tmp_path)
    assert not outcome.violations, describe(outcome)
    assert outcome.messages >= plan.messages
    assert len(outcome.history.orders) >= plan.sagas
    assert len(outcome.faults) >= plan.faults


@pytest.mark.parametrize(
    ("safeguard", "aim", "violation"),
    [
        ("fence", {"faults": 1, "only_faults": [(FREEZE_AT, "shop0", "handler")]}, "doubled"),
        ("dedupe", {"trouble": 1}, "doubled"),
        ("key-hold", {"trouble": 1}, "out of order"),
        ("barrier", {"messages": 0, "sagas": 6, "only_saga": ("remote", "slow")}, "doubled step"),
    ],
    ids=["fence", "dedupe", "key-hold", "barrier"],
)
def test_the_checker_notices_a_safeguard_that_is_off(safeguard, aim, violation, tmp_path):
    outcome = harness.run(replace(QUIET, without=safeguard, **{"only_faults": []} | aim), tmp_path)
    assert violation in {found.kind for found in outcome.violations}, describe(outcome)
    assert violation in (outcome.folder / "violations.txt").read_text()


def test_keys_flow_again_after_a_relay_is_killed_or_stopped():
    lease = 6
    found = handover.measure("postgres", lease=lease, rounds=1)
    assert lease / 2 < found[signal.SIGKILL][0] < lease + 30
    assert found[signal.SIGTERM][0] < found[signal.SIGKILL][0]

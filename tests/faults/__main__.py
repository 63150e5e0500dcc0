"""Run a workload through faults on private servers, and check that every promise was kept."""

import argparse
import math
import sys
from collections import Counter
from dataclasses import replace

from tests.faults import harness, profiles, tripwires

_SIZES = ["messages", "sagas", "faults"]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--profile", choices=["short", "long", "handover"], default="short")
    parser.add_argument("--seed", type=int, default=1, help="fixes the choices made, though not their timing")
    parser.add_argument("--database", type=_database, choices=["postgres", "mysql", "sqlite"])
    parser.add_argument("--broker", type=str.lower, choices=["database", "redis", "rabbitmq"])
    parser.add_argument("--without", choices=list(tripwires.SAFEGUARDS), help="switch a safeguard off")
    for size in _SIZES:
        parser.add_argument(f"--{size}", type=int, help="for each run, in place of the profile's")
    parser.add_argument("--minutes", type=float, default=math.inf, help="cut each run's workload short")
    parser.add_argument("--keep", action="store_true", help="keep the logs and journals of a good run too")
    options = parser.parse_args()
    if options.profile == "handover":
        from tests.faults import handover

        return handover.main(options.database or "postgres", options.seed)

    plans = profiles.LONG if options.profile == "long" else profiles.SHORT
    asked = {name: value for name in ("database", "broker") if (value := getattr(options, name))}
    fitting = [plan for plan in plans if replace(plan, **asked) == plan] or [replace(plans[-1], **asked)]
    chosen = {"seed": options.seed, "without": options.without, "cut_short": options.minutes * 60}
    chosen |= {size: count for size in _SIZES if (count := getattr(options, size)) is not None}
    totals = Counter()
    for plan in fitting:
        outcome = harness.run(replace(plan, **chosen), keep=options.keep)
        print(describe(outcome), end="\n\n", flush=True)
        totals.update(
            messages=outcome.messages,
            sagas=len(outcome.history.orders),
            faults=len(outcome.faults),
            violations=len(outcome.violations),
        )
    print("In all:", ", ".join(f"{count:,} {what}" for what, count in totals.items()))
    return 1 if totals["violations"] else 0


def describe(outcome):
    plan, history = outcome.plan, outcome.history
    endings = Counter(step for _, step in history.steps if step in ("completed", "compensated"))
    aimed = {tripwires.BEFORE, tripwires.AFTER, tripwires.FREEZE, tripwires.CRASH_AT, tripwires.FREEZE_AT}
    lines = [
        f"{plan.database} with the {plan.broker} broker, seed {plan.seed}, {outcome.seconds:.0f} s",
        f"  Messages: {outcome.messages:,} committed"
        + (f"; the broker stored {len(history.broker):,}, repeats included" if history.broker else ""),
        f"  Sagas: {_listed(Counter(kind for _, kind, _ in history.orders))}",
        f"  Orchestrated endings: {_listed(endings)}",
        f"  Operators: {_listed(outcome.operator)}",
        f"  Faults: {_listed(Counter(fault[0] for fault in outcome.faults))}",
        f"  Aimed at: {_listed(Counter(fault[1] for fault in outcome.faults if fault[0] in aimed))}",
    ]
    if not outcome.violations:
        lines.append(
            "  Verdict: none lost, none from a rollback, none doubled or out of order, no saga half done"
        )
        return "\n".join(lines)
    lines.append(f"  Verdict: VIOLATED, {_listed(Counter(kind for kind, _ in outcome.violations))}")
    examples = {kind: detail for kind, detail in reversed(outcome.violations)}  # noqa: C416
    lines += [f"    {kind}: {detail}" for kind, detail in examples.items()]
    return "\n".join([*lines, f"  Evidence: {outcome.folder}"])


def _listed(counts):
    each = ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items()))
    return f"{counts.total():,} ({each})" if counts else "0"


def _database(name):
    return {"postgresql": "postgres", "mariadb": "mysql"}.get(name.lower(), name.lower())


if __name__ == "__main__":
    sys.exit(main())

"""Commits, messages or sagas a second through each database, handler style, payload size and spread of keys.

python -m benchmarks.interfaces [--scale 0.2] [--rounds 3] [DATABASE ...]
"""

import argparse
from functools import partial
from typing import Any

from benchmarks import drain, remote_sagas, sagas, writers
from benchmarks.trials import medians

WORK: dict[str, tuple[Any, int, dict[str, Any]]] = {
    "One writer, `publish`": (writers.one_writer, 1500, {"style": "publish"}),
    "One writer, `emit`": (writers.one_writer, 1500, {"style": "emit"}),
    "One writer, `Track`": (writers.one_writer, 1500, {"style": "track"}),
    "Broker, 256 B, 1,000 keys": (drain.to_broker, 50_000, {}),
    "Broker, 100 B": (drain.to_broker, 50_000, {"size": 100}),
    "Broker, 10 KB": (drain.to_broker, 10_000, {"size": 10_000}),
    "Broker, 500 KB": (drain.to_broker, 300, {"size": 500_000}),
    "Broker, no key": (drain.to_broker, 50_000, {"keys": None}),
    "Broker, one key": (drain.to_broker, 50_000, {"keys": 1}),
    "Broker, all keys distinct": (drain.to_broker, 50_000, {"keys": "all"}),
    "`batch=` handler": (drain.to_handler, 30_000, {"style": "batch"}),
    "`def` handler, one commit each": (drain.to_handler, 3000, {"style": "transactional"}),
    "`async def` handler, one commit each": (drain.to_handler, 3000, {"style": "transactional_async"}),
    "`def` handler, no transaction": (drain.to_handler, 10_000, {"style": "plain"}),
    "`async def` handler, no transaction": (drain.to_handler, 20_000, {"style": "plain_async"}),
    "Three-step sagas, `def`": (sagas.ours, 600, {}),
    "Three-step sagas, `async def`": (sagas.ours, 600, {"asynchronous": True}),
    "Sagas of three `Call`s": (remote_sagas.rate, 400, {"style": "calls"}),
    "Sagas of three `Command`s": (remote_sagas.rate, 400, {"style": "commands"}),
    "Choreographies of three steps": (remote_sagas.rate, 400, {"style": "choreography"}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("databases", nargs="*", default=["postgres", "sqlite", "mysql"])
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"| Work | {' | '.join(options.databases)} |\n|---|{'--:|' * len(options.databases)}")
    for name, (measure, full_count, settings) in WORK.items():
        count = max(int(full_count * options.scale), 10)
        settings = settings | ({"keys": count} if settings.get("keys") == "all" else {})
        trials = {kind: partial(measure, count, kind=kind, **settings) for kind in options.databases}
        rates = medians(trials, options.rounds).values()
        print(f"| {name} | {' | '.join(f'{rate:,.0f}' for rate in rates)} |", flush=True)
    count = int(200_000 * options.scale)
    trials = {str(relays): partial(drain.with_processes, count, relays) for relays in (1, 2, 4)}
    for relays, rate in medians(trials, options.rounds).items() if "postgres" in options.databases else ():
        print(f"{relays} relay processes on PostgreSQL: {rate:,.0f}")


if __name__ == "__main__":
    main()

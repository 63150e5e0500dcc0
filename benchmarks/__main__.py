"""sagabox beside its peers, on PostgreSQL, with default settings. Prints a Markdown table.

    python -m benchmarks [--rounds 3] [--scale 0.2] [--chart FILE.svg] [PART ...]

Every trial has a process and a database of its own. The contestants take turns, and medians are compared.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks import drain, latency, peers, sagas, writers
from benchmarks.report import Row, chart
from benchmarks.trials import Trial, medians

Measure = Callable[[dict[str, Trial]], dict[str, float]]
Size = Callable[[int], int]


def drains(measure: Measure, size: Size) -> Iterator[Row]:
    count = size(50_000)
    found = measure(
        {
            "ours": partial(drain.to_broker, count),
            "pgqueuer": partial(peers.pgqueuer, count),
            "hot": partial(drain.to_broker, count, keys=1),
            "hand-written relay": partial(peers.hand_written_relay, count),
            "batch": partial(drain.to_handler, count, "batch"),
            "faststream-outbox": partial(peers.faststream, count),
        }
    )
    for peer, target in (("pgqueuer", 7), ("hand-written relay", 2.5), ("faststream-outbox", None)):
        yield Row("Drain to a no-op broker", "/s", found["ours"], peer, found[peer], target)
    yield Row("Drain with one hot key", "/s", found["hot"], "pgqueuer", found["pgqueuer"], 2)
    yield Row("Outbox to a batch handler", "/s", found["batch"], "pgqueuer", found["pgqueuer"], 2)


def handlers(measure: Measure, size: Size) -> Iterator[Row]:
    count = size(8000)
    theirs = {str(threads): partial(peers.hand_written_inbox, count, threads) for threads in (1, 2, 4)}
    found = measure({"ours": partial(drain.to_handler, count, "transactional"), **theirs})
    ours = found.pop("ours")
    yield Row(
        "Outbox to a handler, one commit each", "/s", ours, "hand-written inbox", max(found.values()), 1
    )


def local_sagas(measure: Measure, size: Size) -> Iterator[Row]:
    found = measure(
        {
            "ours": partial(sagas.ours, size(2000)),
            "dbos": partial(sagas.dbos, size(600), sagas.CALLERS),
            "bare": partial(sagas.bare, size(1500)),
            "ours alone": partial(sagas.ours_one_at_a_time, size(400)),
            "dbos alone": partial(sagas.dbos, size(300), 1),
        }
    )
    yield Row("Three-step sagas", "/s", found["ours"], "DBOS", max(found["dbos"], found["dbos alone"]), 5)
    yield Row("Three-step sagas", "/s", found["ours"], "four bare commits", found["bare"], None)
    yield Row("One saga at a time", " ms", 1000 / found["ours alone"], "DBOS", 1000 / found["dbos alone"], 2)


def writes(measure: Measure, size: Size) -> Iterator[Row]:
    found = measure(
        {
            "sync": partial(writers.added_time, size(30), asynchronous=False),
            "async": partial(writers.added_time, size(30), asynchronous=True),
            "sparse": partial(writers.added_time, size(10), asynchronous=False, gap=0.005),
        }
    )
    for way, count in (("sync", 1), ("sync", 10), ("async", 1), ("async", 10), ("sparse", 1)):
        work = f"Time added by {count} message{'s' * (count > 1)}, {way}"
        yield Row(work, " µs", found[f"{way} ours {count}"], "ORM rows", found[f"{way} theirs {count}"], 2)


def concurrent_writers(measure: Measure, size: Size) -> Iterator[Row]:
    found = measure(
        {relay: partial(writers.concurrent_commits, 4, relay) for relay in ("listening", "absent")}
    )
    yield Row("32 writers, a relay listening", "/s", found["listening"], "no relay", found["absent"], 1)


def delays(measure: Measure, size: Size) -> Iterator[Row]:
    found = measure({who: partial(latency.at_100_a_second, size(1000), who) for who in ("ours", "pgqueuer")})
    for cut in ("p50", "p99"):
        yield Row(
            f"Commit to adapter, {cut}", " ms", found[f"ours {cut}"], "pgqueuer", found[f"pgqueuer {cut}"], 1
        )


PARTS = {part.__name__: part for part in (drains, handlers, local_sagas, writes, concurrent_writers, delays)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} or idle")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    parts = options.parts or [*PARTS, "idle"]
    if unknown := set(parts) - {*PARTS, "idle"}:
        parser.error(f"there is no part {unknown.pop()!r}")

    packages = ("sagabox", "sqlalchemy", "psycopg", "asyncpg", "pgqueuer", "faststream-outbox", "dbos")
    print(", ".join(f"{name} {version(name)}" for name in packages), Row.HEADER, sep="\n\n")
    rows = []
    for name in (name for name in parts if name in PARTS):
        for row in PARTS[name](
            partial(medians, rounds=options.rounds), lambda n: max(int(n * options.scale), 2)
        ):
            print(row, flush=True)
            rows.append(row)
    if "idle" in parts:
        idle = medians({"": partial(latency.idle, 20)}, 1)
        print(
            f"\nAn idle relay: {idle['cpu']:.2f}% of a core, {idle['queries']:.1f} queries a second, "
            f"and {idle['first']:.1f} ms to its first message."
        )
    if options.chart:
        options.chart.write_text(chart(rows))


if __name__ == "__main__":
    main()

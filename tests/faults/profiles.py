"""The runs that make up each profile."""

from functools import partial

from tests.faults.harness import Plan

_short = partial(Plan, database="postgres", trouble=0.1, horizon=3600)

SHORT = [
    _short(broker="redis", messages=8000, sagas=150, faults=28, seconds=18),
    _short(broker="database", messages=5000, sagas=100, faults=20, seconds=12),
]

_long = partial(Plan, database="postgres", lease=2, singles=0.1, longest_run=400)

LONG = [
    _long(broker="database", messages=550_000, sagas=10_000, faults=200, seconds=270),
    _long(broker="redis", messages=370_000, sagas=7000, faults=180, seconds=240),
    # A key has one message on its way to RabbitMQ at a time, so long runs of one key go slowly.
    _long(broker="rabbitmq", messages=80_000, sagas=3000, faults=120, seconds=200, longest_run=20),
    _long(
        database="mysql", broker="database", messages=40_000, sagas=600, faults=40, seconds=50, horizon=3600
    ),
    _long(
        database="sqlite", broker="database", messages=30_000, sagas=400, faults=25, seconds=40, horizon=3600
    ),
]

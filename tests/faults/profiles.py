"""The runs that make up each profile."""

from functools import partial

from tests.faults.harness import Plan

_short = partial(Plan, database="postgres", trouble=0.1, horizon=3600)

SHORT = [
    _short(broker="redis", messages=8000, sagas=150, faults=28, seconds=18),
    _short(broker="database", messages=5000, sagas=100, faults=20, seconds=12),
]

LONG = [
    Plan(database="postgres", broker="database", messages=500_000, sagas=9000, faults=200, seconds=240),
    Plan(database="postgres", broker="redis", messages=380_000, sagas=7000, faults=180, seconds=220),
    Plan(database="postgres", broker="rabbitmq", messages=120_000, sagas=4000, faults=120, seconds=220),
    Plan(database="mysql", broker="database", messages=50_000, sagas=1000, faults=50, seconds=70),
    Plan(database="sqlite", broker="database", messages=30_000, sagas=600, faults=30, seconds=50),
]

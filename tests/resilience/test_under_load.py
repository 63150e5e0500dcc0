"""The benchmark's scenarios at a small size. Only what a loaded machine cannot change is asserted."""

import asyncio

import pytest

from benchmarks import resilience as scenarios
from examples.broadcast import broadcast
from outbox import tables

on_postgres = pytest.mark.parametrize("kind", ["postgres"])


@on_postgres
def test_a_broker_outage_costs_few_probes_and_no_attempt_and_drains_in_order(url):
    figures = scenarios.broker_outage(url, seconds=3, messages=1000)
    # Four a second, after the three calls that open the breaker and three that may be in flight with them.
    assert figures["probes a second"] <= (4 * 3 + 6) / 3
    assert (figures["delivered"], figures["attempts spent"], figures["keys out of order"]) == (1000, 0, 0)


@on_postgres
def test_a_group_finishes_while_its_neighbour_hangs(url):
    assert scenarios.hung_dependency(url, messages=200, rounds=1)["share kept"] > 0.1


@on_postgres
def test_three_processes_keep_to_one_limit_without_churn(url):
    figures = scenarios.shared_limit(url, seconds=3, backlog=3000)
    assert figures["calls a second"] <= 30 * 1.2
    assert (figures["attempts spent"], figures["sent back to the database"]) == (0, 0)


@on_postgres
def test_a_mass_failure_is_spread_out_and_stays_within_the_budget(url):
    figures = scenarios.mass_failure(url, messages=300, initial=2)
    assert figures["seconds from the first retry to the last"] > 1
    assert figures["share of retries in the busiest tenth of the backoff"] < 0.7
    assert (figures["most failed calls for one message"], figures["calls behind the cache"]) == (3, 1)


@on_postgres
def test_a_fast_producers_lag_stays_in_the_broker(url):
    figures = scenarios.fast_producer(url, seconds=2, rate=1000, ingest_limit=1000)
    assert figures["most waiting in the database"] <= 2000
    assert figures["waiting in the broker"] > figures["produced"] / 2
    assert figures["MB at the end"] < figures["MB after the first quarter"] + 30


def test_the_broadcast_reaches_everyone_once_and_keeps_the_refusals(tmp_path):
    url = f"sqlite:///{tmp_path}/broadcast.db"
    api = asyncio.run(asyncio.wait_for(broadcast(url, recipients=500, rate=1000), 60))
    assert api.delivered == {recipient: 1 for recipient in range(500) if recipient % 200 != 7}
    assert api.blocked == {7: 1, 207: 1, 407: 1}
    assert api.statuses[429] > 0 and api.statuses[503] > 0
    assert scenarios.count(url, tables.parked) == 3

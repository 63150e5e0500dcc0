from examples.travel import Trip, app, booking, cars, flights, rooms
from relay.testing import Harness, explore


def holds():
    return [len(supplier.holds) for supplier in (flights, rooms, cars)]


def book(session, *, wants_car):
    for supplier in (flights, rooms, cars):
        supplier.holds.clear()
    booking.start(session, Trip("Lisbon", wants_car), id="trip")


def test_holds_are_released_when_the_traveller_does_not_answer():
    with Harness(app) as harness:
        with harness.session() as session:
            book(session, wants_car=False)
        harness.advance("29m")
        assert holds() == [1, 1, 0]
        harness.advance("1m")
        assert holds() == [0, 0, 0]
        assert booking.get(harness.engine(), "trip").status == "compensated"


def test_a_trip_is_whole_or_nothing_under_any_fault():
    def start(session):
        book(session, wants_car=True)
        booking.signal(session, "trip", "accepted")

    with Harness(app) as harness:
        runs = explore(harness, start=start, invariant=lambda run: holds() == [int(run.completed)] * 3)

    assert {run.completed for run in runs} == {True, False}

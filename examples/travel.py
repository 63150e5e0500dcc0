"""A trip: hold a flight, a room and perhaps a car at the same time, and keep them if the traveller accepts.

python -m examples.travel
"""

import asyncio
import tempfile
from contextlib import chdir
from dataclasses import dataclass, field

from outbox import Reject, Retry, migrate
from relay import Relay
from saga import Call, Context, Parallel, Saga, WaitFor


@dataclass
class Trip:
    city: str
    wants_car: bool = False


@dataclass
class Supplier:
    """A stand-in for an airline's, a hotel's or a car firm's API. It knows each hold by the caller's key."""

    name: str
    cities: set[str]
    holds: dict[str, str] = field(default_factory=dict)

    async def hold(self, ctx: Context[Trip]) -> str:
        if ctx.data.city not in self.cities:
            raise Reject(f"no {self.name} in {ctx.data.city}")
        return self.holds.setdefault(ctx.idempotency_key, f"{self.name} in {ctx.data.city}")

    async def release(self, ctx: Context[Trip]) -> None:
        # By the key, not by the result: after a timeout there may be a hold and no result, or neither.
        self.holds.pop(ctx.idempotency_key, None)


flights = Supplier("flight", {"Lisbon", "Oslo"})
rooms = Supplier("room", {"Lisbon"})
cars = Supplier("car", {"Lisbon", "Oslo"})

booking = Saga(
    "booking",
    Trip,
    retry=Retry(attempts=3),
    steps=[
        Parallel(
            Call(flights.hold, undo=flights.release, timeout=10, name="flight"),
            Call(rooms.hold, undo=rooms.release, timeout=10, name="room"),
            Call(cars.hold, undo=cars.release, timeout=10, name="car", when=lambda ctx: ctx.data.wants_car),
        ),
        WaitFor("accepted", timeout="30m"),
    ],
)

app = Relay("sqlite:///travel.db", sagas=[booking])


async def main() -> None:
    migrate(app.database.engine)
    engine = app.database.async_engine
    async with app.running():
        for city in ("Lisbon", "Oslo"):
            async with engine.begin() as connection:
                booking.start(connection, Trip(city, wants_car=True), id=city)
                booking.signal(connection, city, "accepted")  # a signal that comes early is kept
            print(city, (await booking.wait_async(engine, city)).status)
    print("held:", ", ".join(hold for each in (flights, rooms, cars) for hold in each.holds.values()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        asyncio.run(main())

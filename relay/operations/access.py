"""The operations' way to the database and the brokers, with their failures put into words."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import sqlalchemy as sa
import tenacity

from outbox.broker import Broker
from outbox.database import Database
from outbox.errors import ConfigurationError, SagaboxError, SchemaError, UsageError
from outbox.store import census
from outbox.store.dialects.base import Fault
from outbox.store.statements import fault_of
from relay.delivery.errors import summary

if TYPE_CHECKING:
    from relay.app import Relay

T = TypeVar("T")

Progress = Callable[[int, int | None], None]
"""Called after each batch with how many are done, and the total if it is known."""

_LARGEST_PAGE = 1000
_BROKER_SECONDS = 15.0


class Unavailable(SagaboxError):
    """The database or a broker cannot be reached, or refuses the operation."""


class NotFound(SagaboxError, LookupError):
    """No lane, group or dead letter has that name."""


@contextmanager
def explained(database: Database) -> Iterator[None]:
    """Turn a driver's error into one that names the remedy."""
    try:
        yield
    except sa.exc.DBAPIError as error:
        remedy = {
            Fault.UNAVAILABLE: "Check the URL, and that the server is running.",
            Fault.CONFLICT: "Another transaction is in the way. Try again, or find it with `relay doctor`.",
        }.get(fault_of(error, database.dialect), "Check the URL and the user's rights with `relay doctor`.")
        raise Unavailable(f"The database {database} cannot be used: {summary(error)}. {remedy}") from error


def page_size(limit: int) -> int:
    if not 1 <= limit <= _LARGEST_PAGE:
        raise ConfigurationError(f"A page holds 1 to {_LARGEST_PAGE:,} entries; got limit={limit!r}.")
    return limit


class Access:
    def __init__(self, database: Database, app: "Relay | None") -> None:
        self.database, self.app = database, app

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        """Each statement commits by itself."""
        with self._guarded(), self.database.store.connect() as connection:
            yield connection

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        with self._guarded(), census.snapshot(self.database.store) as connection:
            yield connection

    def transact(self, work: Callable[[sa.Connection], T]) -> T:
        """One transaction, which runs again if it loses a race with a relay."""

        def once() -> T:
            with self.database.transaction(owner="operator") as connection:
                return work(connection)

        with self._guarded():
            return tenacity.Retrying(**self.database.after_lost_races)(once)

    def transact_batch(self, work: Callable[[sa.Connection], T]) -> T:
        """One of many transactions. It then rests as long as it took, which lets live writers in."""
        started = time.monotonic()
        result = self.transact(work)
        time.sleep(min(time.monotonic() - started, 0.25))
        return result

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        url = self.database.url
        # Connecting would leave an empty file behind.
        if self.database.dialect.name == "sqlite" and "uri" not in url.query:
            path = Path(url.database or "").absolute()
            if not path.exists():
                raise SchemaError(
                    f"There is no SQLite database at {path}. Check the path, or create it with "
                    "`relay migrate --database URL`."
                )
        with explained(self.database):
            yield

    def on_broker(self, broker: Broker, work: Callable[[], Awaitable[T]]) -> T:
        """Open the broker, do some work, and close it."""
        app = self.app
        if app and app.is_running and any(to.broker is broker for to in app.routing.destinations):
            raise UsageError(
                f"The relay that runs in this process is using its {broker.kind} broker. "
                "Do this from the command line, or with a Relay that is not running."
            )

        async def session() -> T:
            try:
                async with answering(broker):
                    await broker.open()
                return await work()
            finally:
                with suppress(Unavailable):
                    async with answering(broker):
                        await broker.close()

        return asyncio.run(session())


@asynccontextmanager
async def answering(broker: Broker) -> AsyncIterator[None]:
    """Bounds one call to a broker, and words its failure."""
    try:
        async with asyncio.timeout(_BROKER_SECONDS):
            yield
    except Exception as error:
        silent = isinstance(error, TimeoutError) and not str(error)
        cause = f"no answer within {_BROKER_SECONDS:g} s" if silent else summary(error).rstrip(".")
        raise Unavailable(
            f"The {broker.kind} broker cannot be used: {cause}. "
            "Check its URL, and that the server is running."
        ) from error

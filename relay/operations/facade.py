"""Everything that an operator can see and do. The command line and the dashboard add only the words."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self, Unpack

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine

from outbox.broker import Broker
from outbox.database import Database, DatabaseLike
from outbox.durations import Duration, seconds
from outbox.errors import ConfigurationError, UsageError
from outbox.schema import check_schema
from outbox.store import census, dead_letters, steering
from outbox.store.parking import State
from outbox.store.rows import OUTBOX
from relay.operations import dead, results, search, status
from relay.operations.access import Access, NotFound, Progress
from relay.operations.dead import DeadFilter
from relay.operations.replay import Replay
from relay.operations.values import Moment

if TYPE_CHECKING:
    from relay.app import Relay


class Operations:
    """Blocking, and safe to share between threads. Making one opens no connection.

    Made from a `Relay`, it also knows the application's handlers and brokers.
    """

    def __init__(self, source: "DatabaseLike | Database | Relay", *, schema: str | None = None) -> None:
        self.app: Relay | None = None
        self._owns_database = False
        if isinstance(source, str | sa.URL | sa.Engine | AsyncEngine):
            self.database, self._owns_database = Database(source, schema=schema), True
        elif schema is not None:
            raise ConfigurationError("A Relay or Database names its own schema. Leave out schema=.")
        elif isinstance(source, Database):
            self.database = source
        elif hasattr(source, "routing"):
            self.app, self.database = source, source.database
        else:
            raise ConfigurationError(
                f"Operations needs a URL, an Engine or a Relay; got {type(source).__name__}."
            )
        self.access = Access(self.database, self.app)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close its connections, unless they are a Relay's."""
        if self._owns_database:
            self.database.close()

    def check(self) -> None:
        """Raise unless the database answers, and has this version's tables."""
        with self.access.connect() as connection:
            check_schema(connection)

    def status(self, *, exact: bool = False) -> results.Status:
        """The lanes and relays at one moment. `exact` looks for held messages however long a lane is."""
        with self.access.snapshot() as connection:
            check_schema(connection)
            return status.status(connection, exact=exact)

    def throughput(self, *, window: Duration = "1h", step: Duration = "1m") -> results.Throughput:
        """Deliveries and failures of each lane. Relays report every five seconds, and a day is kept."""
        with self.access.connect() as connection:
            return status.throughput(connection, seconds(window, "window"), seconds(step, "step"))

    def dead_letters(
        self, *, limit: int = 50, before: int | None = None, **filters: Unpack[DeadFilter]
    ) -> results.DeadPage:
        with self.access.snapshot() as connection:
            return dead.page(connection, filters, limit, before)

    def dead_letter(self, ref: int) -> results.DeadLetterDetail:
        with self.access.snapshot() as connection:
            return dead.detail(connection, ref)

    def dead_causes(self, *, limit: int = 50, **filters: Unpack[DeadFilter]) -> list[results.Cause]:
        """Dead letters grouped by lane, reason and cause, the most common first."""
        with self.access.snapshot() as connection:
            return dead.causes(connection, filters, limit)

    def count_dead(self, **filters: Unpack[DeadFilter]) -> results.DeadCount:
        with self.access.snapshot() as connection:
            total, up_to = dead_letters.count(connection, dead.select(connection, filters))
        return results.DeadCount(total=total, up_to=up_to)

    def redrive(
        self, *, all: bool = False, progress: Progress | None = None, **filters: Unpack[DeadFilter]
    ) -> int:
        """Give dead letters a fresh set of attempts, ahead of what they hold back. Returns how many."""
        return dead.resolve(self.access, State.RETRYING, filters, everything=all, progress=progress)

    def discard(
        self, *, all: bool = False, progress: Progress | None = None, **filters: Unpack[DeadFilter]
    ) -> int:
        """Give up on dead letters. A relay moves them to the history and lets their keys go on."""
        return dead.resolve(self.access, State.DISCARDED, filters, everything=all, progress=progress)

    def search(
        self,
        text: str | None = None,
        *,
        id: str | None = None,
        key: str | None = None,
        topic: str | None = None,
        lane: str | None = None,
        state: str | None = None,
        limit: int = 50,
        after: str | None = None,
    ) -> results.SearchPage:
        """Messages in the lanes and the history. `text` is a whole id, key or topic, or a topic pattern."""
        with self.access.snapshot() as connection:
            return search.search(
                connection,
                text=text,
                id=id,
                key=key,
                topic=topic,
                lane=lane,
                state=state,
                limit=limit,
                after=after,
            )

    def pause(self, lane: str) -> bool:
        """Stop a lane's deliveries, in every relay, from its next poll. False if it was paused already."""
        return self._set_paused(lane, True)

    def resume(self, lane: str) -> bool:
        return self._set_paused(lane, False)

    def _set_paused(self, lane: str, paused: bool) -> bool:
        with self.access.connect() as connection:
            lanes = {OUTBOX: False} | census.paused_by_lane(connection)
            if lane not in lanes:
                raise NotFound(f"There is no lane {lane!r:.120}. The lanes are: {', '.join(sorted(lanes))}.")
            steering.set_paused(connection, lane, paused)
        return lanes[lane] != paused

    def replay(
        self,
        *,
        group: str | None = None,
        broker: Broker | str | None = None,
        topic: str | None = None,
        key: str | None = None,
        id: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        again: bool = False,
        discarded: bool = False,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> results.Replayed:
        """Send what the history keeps to a group or a broker. A dry run only counts `matched`.

        A group skips what it has been given before, unless `again`. `discarded` takes the discarded
        messages of the group, or of the outbox, in place of the sent ones.
        """
        replay = Replay(
            access=self.access,
            query=search.Query.of(topic=topic, key=key, id=id),
            since=since,
            until=until,
            discarded=discarded,
            dry_run=dry_run,
            progress=progress,
        )
        if group is not None and broker is None:
            return replay.to_group(group, again=again)
        if group is not None or broker is None:
            raise UsageError("Replay to either a group (--group) or a broker (--broker).")
        if again:
            raise UsageError("Only a replay to a group can make it handle messages again. Name the group.")
        return replay.to_broker(broker)

    def subscribe(self, group: str | None = None, topics: str | Sequence[str] = ()) -> dict[str, list[str]]:
        """Subscribe all of the application's groups, or one group to some patterns. Returns those."""
        from relay.operations import subscriptions

        self.check()
        return subscriptions.subscribe(self.access, group, [topics] if isinstance(topics, str) else topics)

    def unsubscribe(
        self,
        group: str,
        topics: str | Sequence[str] = (),
        *,
        discard: bool = False,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> results.Unsubscribed:
        """End some or all of a group's subscriptions. What a broker still keeps for them is lost to it.

        Messages in its lane stay there, unless `discard` moves them to the history.
        """
        from relay.operations import subscriptions

        patterns = [topics] if isinstance(topics, str) else topics
        return subscriptions.unsubscribe(
            self.access, group, patterns, discard=discard, dry_run=dry_run, progress=progress
        )

    def doctor(self, *, long_transaction: Duration = "1m") -> list[results.Finding]:
        """Check the database, the brokers and the lanes. What fails is a finding, not an exception."""
        from relay.operations import doctor

        return doctor.examine(self.access, long_transaction=seconds(long_transaction, "long_transaction"))

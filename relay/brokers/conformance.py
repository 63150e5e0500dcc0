"""The tests that every broker adapter must pass. They need pytest.

class TestMine(BrokerConformance):
    @pytest.fixture
    def make_broker(self):
        prefix = uuid.uuid4().hex  # names that no other test uses
        return lambda: Mine("mine://localhost", prefix=prefix)
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import pytest

from outbox.broker import Broker, Consumer
from outbox.codec import BINARY
from outbox.message import Message, new_id
from outbox.outcomes import Reject, Unrouted

MakeBroker = Callable[[], Broker]
Messages = Sequence[Message[Any]]

GROUP = "billing"
PATTERNS = ("order.#",)
AWKWARD_TEXT = (
    "a",
    "A",
    "a ",
    " a",
    "é🙂",
    "a\r\nb: c",
    "%41",
    '"a"',
    "\ta\x7f",
    "🙂" * 255,
    "Nats-Msg-Id:1",
)
AWKWARD_NAMES = (
    *("data", "CC", "BCC", "x-delivery-count", "Nats-Msg-Id", "x-Nats-Rollup", "Status", "Host"),
    *("Content-Length", "webhook-id", "cloudEvents_id", "bodyencoding", "x" * 100),
)


def message(topic: str = "order.placed", key: str | None = None, **fields: Any) -> Message[Any]:
    return Message(**{"id": new_id(), "topic": topic, "key": key, "body": b"{}", "source": "shop", **fields})


def ids(messages: Iterable[Message[Any]]) -> list[str]:
    """The ids in order of first appearance, since a broker may repeat a message."""
    return list(dict.fromkeys(each.id for each in messages))


async def collect(
    consumer: Consumer, wanted: Messages, *, limit: int = 100, patience: float = 60
) -> Messages:
    """Receive and acknowledge until all of `wanted` has come."""
    got: list[Message[Any]] = []
    deadline = time.monotonic() + patience
    while missing := set(ids(wanted)) - set(ids(got)):
        assert time.monotonic() < deadline, f"{len(missing)} of {len(wanted)} messages never came"
        if batch := await consumer.receive(limit, 0.2):
            assert len(batch) <= limit
            got += batch
            await consumer.acknowledge()
    return got


async def send(broker: Broker, messages: Messages) -> None:
    """Publish in order, in the batches that the relay would make."""
    batches: list[list[Message[Any]]] = [[]]
    for each in messages:
        repeats = each.key is not None and any(other.key == each.key for other in batches[-1])
        if len(batches[-1]) == broker.batch_size or (repeats and not broker.stops_key_on_failure):
            batches.append([])
        batches[-1].append(each)
    for batch in batches:
        failures = await broker.publish(batch)
        assert not failures, f"publish failed: {failures}"


@asynccontextmanager
async def opened(broker: Broker) -> AsyncIterator[Broker]:
    try:
        await broker.open()
        yield broker
    finally:
        await broker.close()


@dataclass
class Rig:
    """An open publisher and an open reader, with `GROUP` subscribed to `PATTERNS`."""

    publisher: Broker
    reader: Broker
    run: Callable[[Coroutine[Any, Any, Any]], Any]

    def send(self, messages: Messages) -> None:
        self.run(send(self.publisher, messages))

    def read(self, wanted: Messages, group: str = GROUP, patterns: Sequence[str] = PATTERNS) -> Messages:
        async def read() -> Messages:
            async with self.reader.consume(group, patterns) as consumer:
                return await collect(consumer, wanted)

        got: Messages = self.run(read())
        return got


class BrokerConformance:
    """Subclass it, and define the fixture `make_broker`. Within a test, its adapters share their names."""

    oversized: ClassVar[int | None] = None
    """A body length that the broker refuses."""

    keeps_groups: ClassVar[bool] = True
    """False if `make_reader` is only a way to see what a publish-only adapter sent."""

    copies_for_groups: ClassVar[bool] = True
    """False if a stream can serve only one group."""

    @pytest.fixture
    def make_reader(self, make_broker: MakeBroker) -> MakeBroker:
        """For an adapter that only publishes, override this with one that consumes what it sent."""
        return make_broker

    @pytest.fixture
    def rig(self, make_broker: MakeBroker, make_reader: MakeBroker) -> Iterable[Rig]:
        publisher, reader = make_broker(), make_reader()
        if not reader.can_consume:
            pytest.skip("the adapter only publishes; define the fixture make_reader to check what it sends")
        with asyncio.Runner() as runner:
            try:
                runner.run(publisher.open())
                runner.run(reader.open())
                runner.run(reader.subscribe(GROUP, PATTERNS))
                yield Rig(publisher, reader, runner.run)
            finally:
                runner.run(publisher.close())
                runner.run(reader.close())

    @pytest.fixture
    def groups(self, rig: Rig) -> Rig:
        if not self.keeps_groups:
            pytest.skip("the adapter only publishes")
        return rig

    def test_every_field_survives(self, rig: Rig) -> None:
        sent = [message(key=text, id=text, source=text, headers={"note": text}) for text in AWKWARD_TEXT]
        sent += [message(headers={name: "all"}) for name in AWKWARD_NAMES]
        sent += [
            message("order", headers={"empty": "", "Mixed-Case": "x"}, timestamp=1700000000.123456),
            message("order.a.b-c_D", headers={f"h{n}": "é" * 50 for n in range(60)}, lifetime=3600.5),
            message(body=bytes(range(256)), content_type=BINARY),
            message(body="é🙂\r\n ".encode(), content_type="text/plain; charset=utf-8"),
            message(body=b"", content_type=BINARY),
            message(body=b"=", content_type=BINARY),
            message(body=b"x" * 200_000),
        ]
        rig.send(sent)
        got = {each.id: each for each in rig.read(sent)}
        for ours in sent:
            theirs = got[ours.id]
            for field in ("topic", "key", "body", "content_type", "source"):
                assert getattr(theirs, field) == getattr(ours, field), field
            assert dict(theirs.headers) == dict(ours.headers)
            assert abs(theirs.timestamp - ours.timestamp) < 1e-5
            assert theirs.lifetime == pytest.approx(ours.lifetime, abs=1e-5)

    def test_a_key_stays_in_order_across_the_topics_of_a_stream(self, rig: Rig) -> None:
        sent = [message(f"order.step{n % 3}", f"key{n % 10}") for n in range(60)]
        rig.send(sent)
        self._assert_order(rig, sent, rig.read(sent))

    def test_publish_calls_may_overlap(self, rig: Rig) -> None:
        batches = [[message() for _ in range(10)] for _ in range(4)]

        async def overlap() -> None:
            await asyncio.gather(*(send(rig.publisher, batch) for batch in batches))

        rig.run(overlap())
        sent = [each for batch in batches for each in batch]
        assert sorted(ids(rig.read(sent))) == sorted(ids(sent))

    def test_a_replay_of_the_same_id_is_delivered(self, rig: Rig) -> None:
        sent = [message(key="k")]
        for _ in range(2):
            rig.send(sent)
            assert ids(rig.read(sent)) == ids(sent)

    def test_an_oversized_message_is_rejected_alone(self, rig: Rig) -> None:
        if self.oversized is None:
            pytest.skip("no size limit is declared")
        before, large, after = (
            message(key="a"),
            message(key="b", body=b"x" * self.oversized),
            message(key="c"),
        )
        failures = rig.run(rig.publisher.publish([before, large, after]))
        assert list(failures) == [large.id]
        assert isinstance(failures[large.id], Reject)
        assert not isinstance(failures[large.id], Unrouted)
        assert set(ids(rig.read([before, after]))) == {before.id, after.id}

    def test_a_failure_stops_its_key_if_so_declared(self, rig: Rig) -> None:
        if self.oversized is None or not rig.publisher.stops_key_on_failure:
            pytest.skip("not declared")
        batch = [message(key="k"), message(key="k", body=b"x" * self.oversized), message(key="k"), message()]
        assert set(rig.run(rig.publisher.publish(batch))) == {batch[1].id, batch[2].id}
        assert set(ids(rig.read([batch[0], batch[3]]))) == {batch[0].id, batch[3].id}

    def test_a_cancelled_publish_leaves_the_adapter_usable(self, rig: Rig) -> None:
        async def cancel(steps: int) -> None:
            async with asyncio.TaskGroup() as tasks:
                publishing = tasks.create_task(rig.publisher.publish([message() for _ in range(3)]))
                for _ in range(steps):
                    await asyncio.sleep(0)
                publishing.cancel()

        sent = [message() for _ in range(4)]
        for steps, each in zip((1, 2, 4, 8), sent, strict=True):
            rig.run(cancel(steps))
            rig.send([each])
        assert set(ids(sent)) <= set(ids(rig.read(sent)))

    def test_it_opens_again_on_another_event_loop(self, rig: Rig, make_broker: MakeBroker) -> None:
        broker, sent = make_broker(), [message() for _ in range(4)]

        async def once(messages: Messages) -> None:
            async with opened(broker):
                await asyncio.gather(*(send(broker, [each]) for each in messages))

        asyncio.run(once(sent[:2]))
        asyncio.run(once(sent[2:]))
        assert set(ids(rig.read(sent))) == set(ids(sent))

    def test_diagnose_returns_sentences(self, rig: Rig) -> None:
        assert all(risk.endswith(".") for risk in rig.run(rig.publisher.diagnose()))

    def test_an_idle_receive_waits_and_returns_nothing(self, groups: Rig) -> None:
        async def idle() -> None:
            async with groups.reader.consume(GROUP, PATTERNS) as consumer:
                assert not await consumer.receive(10, 0)
                start = time.monotonic()
                assert not await consumer.receive(10, 0.3)
                assert time.monotonic() - start > 0.25

        groups.run(idle())

    def test_an_empty_receive_means_that_nothing_waits(self, groups: Rig) -> None:
        """`until_idle` relies on it, even right after connecting and for a stream that is new."""

        async def drain() -> None:
            await groups.reader.subscribe(GROUP, ["#"])
            await send(groups.publisher, [message()])
            async with groups.reader.consume(GROUP, ["#"]) as consumer:
                for topic in ("order.paid", "invoice.paid", "order.sent"):
                    assert await consumer.receive(10, 0)
                    await consumer.acknowledge()
                    await send(groups.publisher, [message(topic)])

        groups.run(drain())

    def test_only_unacknowledged_messages_come_again(self, groups: Rig) -> None:
        done, left = [message(key="k") for _ in range(3)], [message(key="k") for _ in range(3)]

        async def leave() -> None:
            async with groups.reader.consume(GROUP, PATTERNS) as consumer:
                await send(groups.publisher, done)
                await collect(consumer, done, limit=2)
                await send(groups.publisher, left)
                assert await consumer.receive(2, 30)

        groups.run(leave())
        groups.run(groups.reader.subscribe(GROUP, PATTERNS))
        got = groups.read(left)
        assert set(ids(got)) == set(ids(left))
        self._assert_order(groups, left, got)

    def test_a_successor_keeps_order_beside_its_predecessor(
        self, groups: Rig, make_reader: MakeBroker
    ) -> None:
        sent = [message(key="k") for _ in range(12)]

        async def take_over() -> Messages:
            async with opened(make_reader()) as other, AsyncExitStack() as holding:
                predecessor = await holding.enter_async_context(other.consume(GROUP, PATTERNS))
                await send(groups.publisher, sent[:4])
                assert await predecessor.receive(2, 30)
                async with groups.reader.consume(GROUP, PATTERNS) as successor:
                    if early := await successor.receive(100, 0.3):
                        await successor.acknowledge()
                    await send(groups.publisher, sent[4:8])
                    with suppress(Exception):  # it wakes, and receives once more
                        await predecessor.receive(2, 0.3)
                    await send(groups.publisher, sent[8:])
                    if late := await successor.receive(100, 0.3):
                        await successor.acknowledge()
                    await holding.aclose()
                    rest = [each for each in sent if each.id not in ids([*early, *late])]
                    return [*early, *late, *await collect(successor, rest)]

        self._assert_order(groups, sent, groups.run(take_over()))

    def test_each_group_gets_its_own_copy(self, groups: Rig) -> None:
        if not self.copies_for_groups:
            pytest.skip("a stream serves one group")
        other, sent = "saga:Mail room.é", [message(key="k"), message(key="k")]
        groups.run(groups.reader.subscribe(other, ["order.*"]))
        groups.send(sent)
        assert set(ids(groups.read(sent))) == set(ids(sent))
        assert set(ids(groups.read(sent, other, ["order.*"]))) == set(ids(sent))

    def test_a_wildcard_finds_streams_that_come_later(self, groups: Rig) -> None:
        patterns, sent = ["*.paid"], [message("order.paid"), message("invoice.paid")]

        async def listen() -> Messages:
            await groups.reader.subscribe(GROUP, patterns)
            async with groups.reader.consume(GROUP, patterns) as consumer:
                assert not await consumer.receive(10, 0.1)
                await send(groups.publisher, sent)
                return await collect(consumer, sent)

        assert set(ids(groups.run(listen()))) == set(ids(sent))

    def test_unsubscribing_leaves_what_is_kept(self, groups: Rig) -> None:
        sent = [message()]
        groups.run(groups.reader.subscribe(GROUP, ["order.paid", "mail.*"]))
        groups.send(sent)
        groups.run(groups.reader.unsubscribe(GROUP, ["order.paid", "mail.*"], PATTERNS))
        assert ids(groups.read(sent)) == ids(sent)
        for _ in range(2):
            groups.run(groups.reader.unsubscribe(GROUP, PATTERNS, []))

    def _assert_order(self, rig: Rig, sent: Messages, got: Messages) -> None:
        for key in {each.key for each in sent}:
            ours, theirs = (ids(each for each in side if each.key == key) for side in (sent, got))
            assert theirs == ours if rig.publisher.ordered else set(theirs) == set(ours)

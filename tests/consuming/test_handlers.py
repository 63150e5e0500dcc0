import asyncio
import contextlib
import logging
import sys
import threading
from dataclasses import dataclass
from decimal import Decimal

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from sqlalchemy.orm.exc import StaleDataError

from outbox import ConfigurationError, Message, Reject, Retry, publish
from relay import Relay
from tests.support.relays import in_background, parked, recorded, send, send_keyed
from tests.support.servers import wait_until
from tests.writing.models import Order

ONCE = Retry(attempts=1)
AT_ONCE = Retry(attempts=3, initial=0)


@dataclass
class Paid:
    total: Decimal


def effect(message):
    return Order(status=str(message.payload))


def test_each_group_gets_its_own_copy_and_a_repeated_id_once(url, engine, effects):
    app, mailed = Relay(url), []

    @app.handler("order.*", group="billing")
    def bill(session: Session, message: Message[int]):
        session.add(effect(message))

    @app.handler(["order.placed", "user.#"], group="mail")
    async def mail(message):
        mailed.append(message.payload)

    send(engine, 1, 1, id="same", key="a")
    send(engine, 2, id="same", topic="order.paid", key="a")
    app.run(until_idle=True)
    send(engine, 1, id="same")
    app.run(until_idle=True)
    assert (effects(), mailed) == ([1, 2], [1])


@pytest.mark.parametrize("style", ["def", "async def"])
def test_a_failed_attempt_leaves_no_rows_and_no_messages(url, engine, effects, style):
    app, followed = Relay(url, retry=AT_ONCE), []

    def work(session, message):
        session.add(effect(message))
        session.flush()
        publish(session, "order.billed", message.attempt)
        session.commit()
        if message.attempt < 3:
            raise OSError

    async def async_work(session: AsyncSession, message):
        await session.run_sync(work, message)

    app.handler("order.placed", group="billing")(work if style == "def" else async_work)
    app.handler("order.billed", group="mail")(lambda message: followed.append(message.payload))
    send(engine, 7)
    app.run(until_idle=True)
    assert (effects(), followed) == ([7], [3])


def commit_midway(session, message):
    with session, session.begin():
        session.add(effect(message))


def roll_back_and_go_on(session, message):
    session.add(effect(message))
    session.flush()
    session.rollback()
    session.add(effect(message))
    session.commit()


def commit_the_connection(session, message):
    session.add(effect(message))
    session.flush()
    session.connection().commit()


def swallow_a_failed_flush(session, message):
    session.add(effect(message))
    session.flush()
    with contextlib.suppress(sa.exc.SQLAlchemyError):
        session.add_all([Order(id=99), Order(id=99)])
        session.flush()


def undo_a_savepoint(session, message):
    with contextlib.suppress(KeyError), session.begin_nested():
        session.add(Order(status="0"))
        session.flush()
        raise KeyError
    session.add(effect(message))


@pytest.mark.filterwarnings("ignore:Identity map")
def test_a_handler_that_ends_its_transaction_has_one_effect_or_a_clear_error(url, engine, effects):
    app = Relay(url, retry=ONCE)
    handlers = [
        commit_midway,
        roll_back_and_go_on,
        commit_the_connection,
        swallow_a_failed_flush,
        undo_a_savepoint,
    ]
    for number, handler in enumerate(handlers, 1):
        app.handler(handler.__name__, group="orders")(handler)
        send(engine, number, topic=handler.__name__)
    app.run(until_idle=True)
    assert sorted(effects()) == [1, 5]
    causes = {row.topic: row.cause for row in parked(engine, "dead")}
    assert causes.keys() == {"roll_back_and_go_on", "commit_the_connection", "swallow_a_failed_flush"}
    assert all("rolled back" in cause for cause in causes.values())


def test_a_payload_that_does_not_fit_and_a_reject_are_dead_at_once(url, engine):
    app, totals = Relay(url), []

    @app.handler("order.placed", group="billing")
    def bill(message: Message[Paid]):
        if message.payload.total < 0:
            raise Reject("a negative total")
        totals.append(message.payload.total)

    send(engine, Paid(Decimal("0.10")), {"total": []}, Paid(Decimal(-1)), b"\xff")
    app.run(until_idle=True)
    assert totals == [Decimal("0.10")]
    dead = {bytes(row.body): row for row in parked(engine, "dead")}
    assert {(row.reason, row.attempt) for row in dead.values()} == {("rejected", 1)}
    assert "$.total" in dead[b'{"total":[]}'].cause
    assert dead[b'{"total":"-1"}'].cause == "a negative total"
    assert b"\xff" in dead


def test_one_message_of_a_batch_retries_alone(url, engine, effects):
    app, sizes, attempts = Relay(url, retry=AT_ONCE), [], {}

    @app.handler("order.placed", group="stats", batch=50)
    def count(session, messages: list[Message[int]]):
        sizes.append(len(messages))
        attempts.update((message.payload, message.attempt) for message in messages)
        session.add_all(map(effect, messages))
        if any(message.payload == 31 and message.attempt < 3 for message in messages):
            raise OSError

    send_keyed(engine, [(f"k{n % 3}", n) for n in range(120)])
    app.run(until_idle=True)
    assert max(sizes) == 50
    assert all([n for n in effects() if n % 3 == key] == list(range(key, 120, 3)) for key in range(3))
    assert {number: attempt for number, attempt in attempts.items() if attempt > 1} == {31: 3}


@pytest.mark.parametrize("style", ["def", "async def"])
def test_a_hung_handler_times_out_and_cannot_commit_later(url, engine, effects, style):
    app, release, hung = Relay(url, retry=ONCE), threading.Event(), threading.Event()

    def work(session, message):
        if message.payload == 0:
            hung.set()
            release.wait(60)
        session.add(effect(message))

    async def async_work(session, message):
        if message.payload == 0:
            hung.set()
            await asyncio.Event().wait()
        session.add(effect(message))

    app.handler("order.placed", group="orders", timeout=2)(work if style == "def" else async_work)
    with in_background(app):
        send(engine, 0, key="hangs")
        hung.wait(30)
        send(engine, 1, key="flows")
        wait_until(effects)
        (dead,) = wait_until(lambda: parked(engine, "dead"))
        release.set()
        send(engine, 2, key="flows")
        wait_until(lambda: len(effects()) >= 2)
    assert effects() == [1, 2]
    assert "Timed out after 2 s" in dead.cause


def test_version_conflicts_spend_no_attempt(url, engine, effects):
    app, attempts = Relay(url, retry=ONCE), []

    @app.handler("order.placed", group="orders")
    def work(session, message):
        attempts.append(message.attempt)
        if len(attempts) < 3:
            raise StaleDataError
        session.add(effect(message))

    send(engine, 1)
    app.run(until_idle=True)
    assert (attempts, effects()) == ([1, 1, 1], [1])


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_deadlocks_spend_no_attempt(url, engine, effects):
    app, both = Relay(url, retry=ONCE), threading.Barrier(2)
    with Session(engine) as session, session.begin():
        session.add_all([Order(id=1, status="0"), Order(id=2, status="0")])

    @app.handler("order.placed", group="orders")
    def work(session, message):
        for number in message.payload:
            order = session.get(Order, number, with_for_update=True)
            order.status = str(int(order.status) + 1)
            with contextlib.suppress(threading.BrokenBarrierError):
                both.wait(10)
                both.abort()

    send(engine, [1, 2], [2, 1])
    app.run(until_idle=True)
    assert effects() == [2, 2]


def test_concurrency_is_a_bound_for_each_handler(url, engine):
    app, running, most = Relay(url), {"wide": 0, "narrow": 0}, {}

    async def work(message):
        running[message.topic] += 1
        most[message.topic] = max(most.get(message.topic, 0), running[message.topic])
        await asyncio.sleep(0.01)
        running[message.topic] -= 1

    app.handler("wide", group="orders", concurrency=10)(work)
    app.handler("narrow", group="orders", concurrency=2)(work)
    send(engine, *range(40), topic="wide")
    send(engine, *range(10), topic="narrow")
    app.run(until_idle=True)
    assert most == {"wide": 10, "narrow": 2}


@pytest.mark.parametrize("kind", ["sqlite"])
def test_code_that_exits_or_never_runs_fails_only_its_message(url, engine):
    app = Relay(url, retry=ONCE)

    async def cancels(message):
        raise asyncio.CancelledError

    app.handler("exits", group="orders")(lambda message: sys.exit(1))
    app.handler("stops", group="orders")(lambda message: next(iter([])))
    app.handler("cancels", group="orders")(cancels)
    app.handler("wrapped", group="orders")(lambda message: cancels(message))
    for topic in ("exits", "stops", "cancels", "wrapped"):
        send(engine, 1, topic=topic)
    app.run(until_idle=True)
    assert len(parked(engine, "dead")) == 4


def test_a_message_for_nobody_is_a_dead_letter_unless_it_may_be_forgotten(url, engine):
    app, got = Relay(url, fire_and_forget=["audit.#"]), []
    app.handler("order.placed", group="orders")(lambda message: got.append(message.payload))
    for topic in ("order.plced", "order.plced", "audit.seen", "order.placed"):
        send(engine, topic, topic=topic, key="a")
    app.run(until_idle=True)
    assert got == ["order.placed"]
    assert [(row.topic, row.reason) for row in parked(engine)] == [("order.plced", "unrouted")] * 2
    assert [message.topic for message in recorded(engine, "sent")] == ["audit.seen", "order.placed"]


def test_a_subscription_outlives_its_process(url, engine):
    app, got = Relay(url), []
    app.handler("order.placed", group="orders")(lambda message: got.append(message.payload))
    app.run(until_idle=True)
    send(engine, 1)
    Relay(url).run(until_idle=True)
    app.run(until_idle=True)
    assert got == [1]


def test_logs_show_no_payloads(url, engine, effects, caplog):
    app = Relay(url, retry=ONCE)

    @app.handler("order.placed", group="orders")
    def work(session, message):
        session.execute(
            sa.text("INSERT INTO order_lines VALUES (1, :sku), (1, :sku)"), {"sku": message.payload}
        )

    send(engine, "4111-1111")
    with caplog.at_level(logging.DEBUG, "relay"):
        app.run(until_idle=True)
    assert "IntegrityError" in caplog.text
    assert "4111-1111" not in caplog.text


def test_mistakes_in_a_declaration_raise_at_once():
    app = Relay("sqlite:///app.db")
    app.handler("order.*", group="orders")(lambda message: None)

    def bare_payload(message: Paid): ...
    def unbatched(messages: list[Message]): ...
    async def wrong_session(session: Session, message): ...

    for says, topics, function in [
        ("overlaps", "order.paid", lambda message: None),
        ("not legal", "user*", lambda message: None),
        ("takes no message", "a", lambda session: None),
        (r"\(session, message\) or \(message\)", "a", lambda: None),
        (r"Message\[Paid\]", "a", bare_payload),
        ("needs batch=", "a", unbatched),
        ("AsyncSession", "a", wrong_session),
    ]:
        with pytest.raises(ConfigurationError, match=says):
            app.handler(topics, group="orders")(function)


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_dead_letters_traceback_begins_in_the_handler(url, engine):
    app = Relay(url, retry=ONCE)

    def broken(session, message):
        raise KeyError

    async def broken_async(session, message):
        raise KeyError

    app.handler("order.placed", group="broken")(broken)
    app.handler("order.placed", group="broken_async")(broken_async)
    send(engine, 1)
    app.run(until_idle=True)
    firsts = {row.lane: row.error.splitlines()[1].rpartition(" in ")[2] for row in parked(engine, "dead")}
    assert firsts == {"broken": "broken", "broken_async": "broken_async"}

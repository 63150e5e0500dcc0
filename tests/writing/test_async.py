import pytest
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from outbox import Backlogged, publish, require_capacity
from tests.support.databases import ASYNC_DRIVERS, with_driver
from tests.support.relays import ready
from tests.writing.models import Order

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize(
        ("kind", "driver"),
        [("sqlite", "aiosqlite"), ("postgres", "psycopg"), ("postgres", "asyncpg"), ("mysql", "asyncmy")],
    ),
]


@pytest.fixture
async def async_engine(engine, url, driver):
    async_engine = create_async_engine(with_driver(url, dict.fromkeys(ASYNC_DRIVERS, driver)))
    yield async_engine
    await async_engine.dispose()


def payloads(engine):
    return [message.payload for message in ready(engine)]


async def test_a_session_needs_no_await(engine, async_engine):
    async with AsyncSession(async_engine) as session:
        order = Order()
        order.emit("order.placed", lambda: order.id)
        session.add(order)
        publish(session, "a", b"\x00\xff")
        savepoint = await session.begin_nested()
        publish(session, "a", "undone")
        await savepoint.rollback()
        publish(session, "a", "later", delay=60)
        await session.commit()
        publish(session, "a", "rolled back")
        await session.rollback()
        await session.commit()
    assert payloads(engine) == [1, b"\x00\xff"]


async def test_a_connection_needs_no_await(engine, async_engine):
    async with async_engine.connect() as connection:
        publish(connection, "a", 1)
        savepoint = await connection.begin_nested()
        publish(connection, "a", "undone")
        await savepoint.rollback()
        publish(connection, "a", 2)
        await connection.commit()
        publish(connection, "a", "rolled back")
        await connection.rollback()
        publish(connection, "a", 3)
        await connection.commit()
        publish(connection, "a", "never committed")
    assert payloads(engine) == [1, 2, 3]


async def test_a_session_on_an_outer_connection_commits_with_it(engine, async_engine):
    async with async_engine.begin() as connection, AsyncSession(connection) as session:
        session.add(Order())
        publish(session, "a", 1)
        await session.flush()
        publish(session, "a", 2)
    assert payloads(engine) == [1, 2]


async def test_capacity_is_awaited(engine, async_engine):
    async with AsyncSession(async_engine) as session:
        await require_capacity(session, max_pending=1)
        publish(session, "a", 1)
        await session.commit()
        with pytest.raises(Backlogged):
            await require_capacity(session, max_pending=1)

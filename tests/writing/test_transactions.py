"""A message shares the fate of the business rows beside it."""

import itertools
import threading

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from outbox import InvalidMessage, SchemaError, UsageError, publish
from tests.support.databases import with_driver
from tests.support.relays import ready, rows
from tests.writing.models import Order


def payloads(engine):
    return [message.payload for message in ready(engine)]


def order_ids(engine):
    return [row.id for row in rows(engine, Order.__table__, "id")]


def place(session, number):
    session.add(Order(id=number))
    publish(session, "order.placed", number)


def test_savepoints_keep_exactly_the_messages_whose_rows_survive(engine):
    """Without work before it, a savepoint on SQLite's default driver commits when it is released."""
    numbers = itertools.count(1)
    for before, inner, outer, commit in itertools.product([True, False], repeat=4):
        with Session(engine) as session:
            if before:
                place(session, next(numbers))
            first = session.begin_nested()
            place(session, next(numbers))
            second = session.begin_nested()
            place(session, next(numbers))
            second.commit() if inner else second.rollback()
            place(session, next(numbers))
            first.commit() if outer else first.rollback()
            place(session, next(numbers))
            session.commit() if commit else session.rollback()
        assert payloads(engine) == order_ids(engine)
    assert len(payloads(engine)) >= 22


def test_a_message_before_a_rolled_back_savepoint_survives_alone(engine):
    with Session(engine) as session, session.begin():
        publish(session, "a", 1)
        savepoint = session.begin_nested()
        publish(session, "a", 2)
        savepoint.rollback()
    assert payloads(engine) == [1]


@pytest.mark.parametrize("ending", ["close", "rollback", "reset", "failed flush", "failed commit"])
def test_nothing_outlives_an_abandoned_transaction(engine, ending):
    with Session(engine) as session:
        place(session, 1)
        session.commit()
        session.expunge_all()
        publish(session, "a", "abandoned")
        if ending.startswith("failed"):
            session.add(Order(id=1))
            with pytest.raises(sa.exc.IntegrityError):
                getattr(session, ending.removeprefix("failed "))()
            session.rollback()
        else:
            getattr(session, ending)()
        place(session, 2)
        session.commit()
    assert payloads(engine) == [1, 2]


@pytest.mark.parametrize("commit", [True, False])
def test_a_session_on_an_outer_connection_commits_with_it(engine, commit):
    with engine.connect() as connection:
        connection.begin()
        with Session(connection) as session:
            place(session, 1)
            session.flush()
            publish(session, "a", 2)
        connection.commit() if commit else connection.rollback()
    assert payloads(engine) == ([1, 2] if commit else [])


def test_an_unflushed_row_on_an_outer_connection_takes_its_message_with_it(engine):
    with engine.begin() as connection, Session(connection) as session:
        place(session, 1)
    assert payloads(engine) == order_ids(engine) == []


def test_every_kind_of_writer_can_commit_a_message_alone(engine):
    with Session(engine) as session:
        first = publish(session, "a", 1)
        session.commit()
    scoped = scoped_session(sessionmaker(engine))
    publish(scoped, "a", 2)
    scoped.commit()
    scoped.remove()
    with engine.begin() as connection:
        publish(connection, "a", 3)
    with engine.connect() as connection:
        publish(connection, "a", "never committed")
    assert payloads(engine) == [1, 2, 3]
    assert ready(engine)[0].id == first


def test_messages_from_the_applications_own_listeners_are_kept(engine):
    session = Session(engine)
    sa.event.listen(session, "before_commit", lambda s: publish(s, "a", "before commit"))
    sa.event.listen(session, "after_flush", lambda s, _: publish(s, "a", "after flush"))
    with session:
        session.commit()
        session.add(Order())
        session.commit()
    assert payloads(engine) == ["before commit", "before commit", "after flush"]


def test_all_messages_of_a_transaction_take_one_statement_after_the_rows(engine):
    statements = []
    sa.event.listen(
        engine, "before_cursor_execute", lambda c, cur, sql, *_: statements.append(sql.split()[2])
    )
    with Session(engine) as session, session.begin():
        for number in range(10):
            publish(session, "a", number)
        session.add(Order(id=1))
    assert statements == ["orders", "sagabox_messages"]
    assert payloads(engine) == list(range(10))


def test_writers_that_lock_one_row_write_in_commit_order(engine):
    with Session(engine) as session, session.begin():
        session.add(Order(id=1, status="0"))

    def write():
        for _ in range(25):
            with Session(engine) as session, session.begin():
                order = session.get(Order, 1)
                order.emit("order.counted", lambda order=order: int(order.status))
                order.status = sa.cast(sa.cast(Order.status, sa.Integer) + 1, sa.String)

    threads = [threading.Thread(target=write) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert payloads(engine) == list(range(1, 101))


def test_a_refused_message_leaves_the_transaction_whole(engine):
    with Session(engine) as session, session.begin():
        place(session, 1)
        with pytest.raises(InvalidMessage):
            publish(session, "a", object())
    assert payloads(engine) == order_ids(engine) == [1]


def test_missing_tables_name_the_remedy_and_commit_nothing(empty_url):
    engine = sa.create_engine(with_driver(empty_url))
    Order.metadata.create_all(engine)
    with Session(engine) as session:
        place(session, 1)
        with pytest.raises(SchemaError, match="relay migrate"):
            session.commit()
        with pytest.raises((SchemaError, sa.exc.SQLAlchemyError)):
            session.commit()
    assert order_ids(engine) == []
    engine.dispose()


def test_an_engine_is_not_a_transaction():
    with pytest.raises(UsageError, match="Session"):
        publish(sa.create_engine("sqlite://"), "a", 1)

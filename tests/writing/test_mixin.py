import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from outbox import ConfigurationError, InvalidMessage, OutboxMixin, Track, UsageError, migrate, publish
from tests.support.relays import ready, rows
from tests.writing.models import Account, Base, Line, Order


def events(engine):
    return [(message.topic, message.key, message.payload) for message in ready(engine)]


@pytest.mark.parametrize("autoflush", [True, False])
def test_new_unchanged_merged_and_deleted_objects_each_emit_once(engine, autoflush):
    with Session(engine, autoflush=autoflush) as session:
        order = Order()
        order.emit("order.new", lambda: {"id": order.id})
        session.add(order)
        session.commit()
        order.emit("order.unchanged", 1)
        session.commit()
        session.expunge(order)
        order.emit("order.merged", 2)
        merged = session.merge(order)
        session.merge(order)
        session.commit()
        session.delete(merged)
        merged.emit("order.deleted", 3)
        session.commit()
        line = Line(order_id=7, sku="a")
        line.emit("line.added", 4)
        session.merge(line)
        session.commit()
    assert events(engine) == [
        ("order.new", "orders:1", {"id": 1}),
        ("order.unchanged", "orders:1", 1),
        ("order.merged", "orders:1", 2),
        ("order.deleted", "orders:1", 3),
        ("line.added", "order_lines:7:a", 4),
    ]


def test_an_object_that_is_never_written_emits_nothing(engine):
    with Session(engine) as session:
        expunged, rolled_back = Order(id=1), Order(id=2)
        session.add(expunged)
        expunged.emit("order.placed", 1)
        session.expunge(expunged)
        session.commit()
        session.add(rolled_back)
        rolled_back.emit("order.placed", 2)
        session.rollback()
        session.add(rolled_back)
        session.commit()
    assert events(engine) == []


def test_emit_and_publish_keep_their_order(engine):
    with Session(engine) as session, session.begin():
        session.add(order := Order())
        order.emit("a", 1, key="k")
        publish(session, "a", 2, key="k")
        order.emit("a", lambda: 3, key="k")
    assert [payload for _, _, payload in events(engine)] == [1, 2, 3]


def test_a_bad_late_payload_keeps_the_row_from_committing(engine):
    with Session(engine) as session:
        session.add(order := Order())
        order.emit("order.placed", object)
        with pytest.raises(InvalidMessage):
            session.commit()
    assert rows(engine, Order.__table__) == []


@pytest.mark.parametrize("kind", ["sqlite"])
def test_with_several_binds_a_message_goes_to_its_models_database(engine, tmp_path):
    other = sa.create_engine(f"sqlite:///{tmp_path}/other.db")
    migrate(other)
    Base.metadata.create_all(other)
    with Session(binds={Order: engine, Line: other}) as session, session.begin():
        session.add_all([order := Order(id=1), line := Line(order_id=1, sku="a")])
        order.emit("order.placed", 1)
        line.emit("line.added", 2)
        publish(session, "line.noted", 3, model=Line)
        with pytest.raises(UsageError, match="model="):
            publish(session, "a", 4)
    assert events(engine) == [("order.placed", "orders:1", 1)]
    assert events(other) == [("line.added", "order_lines:1:a", 2), ("line.noted", None, 3)]


def test_track_publishes_only_the_listed_fields(engine):
    with Session(engine) as session:
        session.add(account := Account(secret="s"))
        account.emit("account.opened", None)
        session.commit()
        account.secret = "t"
        session.commit()
        account.balance = Account.balance + 5
        session.commit()
        session.delete(account)
        session.commit()
    values = {"id": 1, "balance": 5, "tier": "basic"}
    assert events(engine) == [
        ("account.created", "accounts:1", values | {"balance": 0}),
        ("account.opened", "accounts:1", None),
        ("account.updated", "accounts:1", values | {"changed": ["balance"]}),
        ("account.deleted", "accounts:1", values),
    ]


def test_track_reports_each_flush_as_it_was(engine):
    with Session(engine) as session, session.begin():
        session.add(account := Account(balance=1))
        session.flush()
        account.balance = 2
    assert [payload["balance"] for _, _, payload in events(engine)] == [1, 2]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_bulk_statements_on_a_tracked_model_name_the_way_out(engine):
    with Session(engine) as session, session.begin():
        for statement in (
            sa.update(Account).values(balance=1),
            sa.delete(Account),
            sa.insert(Account).values(id=1),
        ):
            with pytest.raises(UsageError, match="outbox_events=False"):
                session.execute(statement)
            session.execute(statement.execution_options(outbox_events=False))
        with pytest.raises(UsageError):
            session.query(Account).delete()
        session.execute(sa.delete(Order))
    assert events(engine) == []


@pytest.mark.parametrize("kind", ["sqlite"])
def test_events_picks_among_the_three(engine):
    class Local(DeclarativeBase):
        pass

    class Note(OutboxMixin, Local):
        __tablename__ = "notes"
        __outbox__ = Track("note", fields=["id"], events=["Deleted"])
        id: Mapped[int] = mapped_column(primary_key=True)

    Local.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        session.add(note := Note())
        session.flush()
        session.execute(sa.update(Note).values(id=1))
        session.delete(note)
    assert events(engine) == [("note.deleted", "notes:1", {"id": 1})]


def test_a_misspelt_field_is_refused():
    class Local(DeclarativeBase):
        pass

    class Note(OutboxMixin, Local):
        __tablename__ = "notes"
        __outbox__ = Track("note", fields=["txet"])
        id: Mapped[int] = mapped_column(primary_key=True)

    with pytest.raises(ConfigurationError, match="txet"):
        Note()
    Local.registry.dispose()

"""The warehouse service's own data, and what it can do."""

from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from examples.fulfilment.common import Purchase
from outbox import Message, Reject


class Base(DeclarativeBase):
    pass


class Stock(Base):
    __tablename__ = "stock"
    sku: Mapped[str] = mapped_column(String(100), primary_key=True)
    units: Mapped[int]


def seed(session: Session) -> None:
    if session.get(Stock, "book") is None:
        session.add_all([Stock(sku="book", units=5), Stock(sku="lamp", units=0)])


def reserve(session: Session, message: Message[Purchase]) -> Purchase:
    purchase = message.payload
    stock = session.get(Stock, purchase.sku, with_for_update=True)
    if stock is None or stock.units < purchase.quantity:
        raise Reject("out of stock")
    stock.units -= purchase.quantity
    return purchase


def release(session: Session, message: Message[Purchase]) -> None:
    purchase = message.payload
    session.get_one(Stock, purchase.sku, with_for_update=True).units += purchase.quantity

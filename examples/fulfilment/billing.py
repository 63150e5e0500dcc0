"""The billing service's own data, and what it can do."""

from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from examples.fulfilment.common import Purchase
from outbox import Message, Reject


class Base(DeclarativeBase):
    pass


class Wallet(Base):
    __tablename__ = "wallets"
    customer: Mapped[str] = mapped_column(String(100), primary_key=True)
    cents: Mapped[int]


def seed(session: Session) -> None:
    if session.get(Wallet, "ann") is None:
        session.add(Wallet(customer="ann", cents=10_000))


def charge(session: Session, message: Message[Purchase]) -> Purchase:
    purchase = message.payload
    wallet = session.get(Wallet, purchase.customer, with_for_update=True)
    if wallet is None or wallet.cents < purchase.cents:
        raise Reject("not enough money")
    wallet.cents -= purchase.cents
    return purchase


def refund(session: Session, message: Message[Purchase]) -> None:
    purchase = message.payload
    session.get_one(Wallet, purchase.customer, with_for_update=True).cents += purchase.cents

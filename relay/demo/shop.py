"""The demo's application, written as yours would be."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from outbox import Message, OutboxMixin, Reject, Retry, migrate
from relay.app import Relay
from saga import Call, Context, Saga, Step

CARD_LIMIT = 500


class Base(DeclarativeBase):
    pass


@dataclass
class Purchase:
    order: int
    item: str
    total: int
    country: str


class Order(OutboxMixin, Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]
    total: Mapped[int]
    country: Mapped[str]
    status: Mapped[str] = mapped_column(default="new")

    @property
    def purchase(self) -> Purchase:
        return Purchase(self.id, self.item, self.total, self.country)

    def become(self, status: str) -> None:
        self.status = status
        self.emit(f"order.{status}", self.purchase)


class Stock(Base):
    __tablename__ = "stock"

    item: Mapped[str] = mapped_column(primary_key=True)
    left: Mapped[int]


class LedgerEntry(Base):
    __tablename__ = "ledger"

    id: Mapped[int] = mapped_column(primary_key=True)
    order: Mapped[int]
    event: Mapped[str]
    tax: Mapped[int]


class Shop:
    """`note(who, what)` hears what the handlers and steps do."""

    def __init__(self, url: str, note: Callable[[str, str], None]) -> None:
        self.note = note
        self.tax_percent = {"DE": 19, "FR": 20, "NL": 21}
        self.engine = sa.create_engine(url, connect_args={"timeout": 20})
        migrate(self.engine)
        Base.metadata.create_all(self.engine)
        twice = Retry(attempts=2, initial=0.05)
        self.checkout = Saga(
            "checkout",
            Purchase,
            steps=[
                Step(self.reserve, undo=self.release),
                Call(self.charge, undo=self.refund, undo_retry=twice),
                Call(self.ship, pivot=True),
            ],
            on_completed=self.confirm,
            on_compensated=self.cancel,
        )
        self.app = Relay(self.engine, name="shop", sagas=[self.checkout], keep_history="1h")
        self.app.handler("order.*", group="billing", retry=twice)(self.book)

    @contextmanager
    def transaction(self) -> Iterator[Session]:
        with Session(self.engine) as session, session.begin():
            yield session

    def place(self, session: Session, number: int, item: str, total: int, country: str = "DE") -> Order:
        order = Order(id=number, item=item, total=total, country=country)
        session.add(order)
        order.become("placed")
        return order

    def book(self, session: Session, message: Message[Purchase]) -> None:
        purchase = message.payload
        tax = purchase.total * self.tax_rate(purchase) // 100
        session.add(LedgerEntry(order=purchase.order, event=message.topic, tax=tax))
        self.note("billing", f"booked {message.topic} for order {purchase.order}")

    def tax_rate(self, purchase: Purchase) -> int:
        if purchase.country not in self.tax_percent:
            self.note("billing", f"failed on order {purchase.order}")
            raise LookupError(f"no tax rate for {purchase.country}")
        return self.tax_percent[purchase.country]

    def reserve(self, ctx: Context[Purchase]) -> None:
        ctx.session.get_one(Stock, ctx.data.item).left -= 1
        self.note("checkout", f"reserved a {ctx.data.item}")

    def release(self, ctx: Context[Purchase]) -> None:
        ctx.session.get_one(Stock, ctx.data.item).left += 1
        self.note("checkout", f"undo: put the {ctx.data.item} back")

    def charge(self, ctx: Context[Purchase]) -> str:
        if ctx.data.total > CARD_LIMIT:
            self.note("checkout", f"the bank declined {ctx.data.total} EUR")
            raise Reject("the card was declined")
        self.note("checkout", f"charged {ctx.data.total} EUR")
        return f"payment-{ctx.data.order}"

    def refund(self, ctx: Context[Purchase]) -> None:
        self.note("checkout", f"undo: refunded {ctx.data.total} EUR")

    def ship(self, ctx: Context[Purchase]) -> str:
        self.note("checkout", "handed the parcel to the courier")
        return f"parcel-{ctx.data.order}"

    def confirm(self, ctx: Context[Purchase]) -> None:
        ctx.session.get_one(Order, ctx.data.order).become("shipped")

    def cancel(self, ctx: Context[Purchase]) -> None:
        ctx.session.get_one(Order, ctx.data.order).become("cancelled")


@contextmanager
def opened(kind: type[Shop], stock: dict[str, int], note: Callable[[str, str], None]) -> Iterator[Shop]:
    """A shop in a temporary folder. Its failures are staged, so the relay's log is silent."""
    log, silence = logging.getLogger("relay"), logging.NullHandler()
    with tempfile.TemporaryDirectory(prefix="sagabox-demo-") as folder:
        shop = kind(f"sqlite:///{folder}/shop.db", note)
        log.addHandler(silence)
        try:
            with shop.transaction() as session:
                session.add_all(Stock(item=item, left=left) for item, left in stock.items())
            yield shop
        finally:
            log.removeHandler(silence)
            shop.app.database.close()
            shop.engine.dispose()

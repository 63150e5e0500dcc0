import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from outbox import OutboxMixin, Track


class Base(DeclarativeBase):
    pass


class Order(OutboxMixin, Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    status: Mapped[str] = mapped_column(sa.String(20), default="new")


class Line(OutboxMixin, Base):
    __tablename__ = "order_lines"
    order_id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    sku: Mapped[str] = mapped_column(sa.String(20), primary_key=True)


class Account(OutboxMixin, Base):
    __tablename__ = "accounts"
    __outbox__ = Track("account", fields=["id", "balance", "tier"])
    id: Mapped[int] = mapped_column(primary_key=True)
    balance: Mapped[int] = mapped_column(default=0)
    tier: Mapped[str] = mapped_column(sa.String(20), server_default="basic")
    secret: Mapped[str] = mapped_column(sa.String(20), default="")

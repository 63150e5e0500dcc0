"""The orders service's own data."""

from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

PRICES = {"book": 1200, "lamp": 4500}


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[str] = mapped_column(String(100), primary_key=True)
    status: Mapped[str] = mapped_column(String(20), default="pending")


def set_status(session: Session, order_id: str, status: str) -> None:
    session.get_one(Order, order_id).status = status

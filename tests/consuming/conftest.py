import pytest
from sqlalchemy.orm import Session

from tests.writing.models import Base, Order


@pytest.fixture
def effects(engine):
    """The numbers that handlers have committed, as `Order(status=str(number))`."""
    Base.metadata.create_all(engine)

    def read():
        with Session(engine) as session:
            return [int(order.status) for order in session.query(Order).order_by(Order.id)]

    return read

"""Nobody is in charge: each service reacts to the others' events.

Only the orders service can confirm an order or let it expire, so the two endings cannot race.
"""

from sqlalchemy.orm import Session

from examples.fulfilment.billing import charge, refund
from examples.fulfilment.common import BROKER, Purchase, database_of
from examples.fulfilment.orders import set_status
from examples.fulfilment.warehouse import release, reserve
from outbox import Message, publish
from relay import Relay
from saga import Choreography, Expect, On

FAILURES = ["payment.failed", "stock.failed", "order.expired"]


def begin(session: Session, purchase: Purchase) -> None:
    publish(session, "order.placed", purchase, key=purchase.id)


def confirm(session: Session, message: Message[Purchase]) -> None:
    set_status(session, message.payload.id, "confirmed")


def reject(session: Session, message: Message[object]) -> None:
    set_status(session, str(message.key), "rejected")


def service(name: str, *steps: On | Expect) -> Relay:
    part = Choreography(
        "checkout", service=name, steps=steps, completed_by="order.confirmed", failed_by=FAILURES
    )
    return Relay(database_of(name), name=name, broker=BROKER, sagas=[part])


orders = service(
    "orders",
    On("stock.reserved", confirm, emits="order.confirmed", undo_on="order.expired"),
    Expect("order.confirmed", after="order.placed", within="5m", otherwise="order.expired"),
    *(On(failure, reject, name=f"reject on {failure}") for failure in FAILURES),
)

billing = service(
    "billing",
    On(
        "order.placed",
        charge,
        emits="payment.taken",
        rejects="payment.failed",
        undo=refund,
        undo_on=["stock.failed", "order.expired"],
    ),
)

warehouse = service(
    "warehouse",
    On(
        "payment.taken",
        reserve,
        emits="stock.reserved",
        rejects="stock.failed",
        undo=release,
        undo_on="order.expired",
    ),
)

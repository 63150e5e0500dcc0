"""The orders service runs a saga, and tells the other two what to do."""

from sqlalchemy.orm import Session

from examples.fulfilment.billing import charge, refund
from examples.fulfilment.common import BROKER, Purchase, database_of
from examples.fulfilment.orders import set_status
from examples.fulfilment.warehouse import release, reserve
from relay import Relay
from saga import Command, Context, Saga


def confirm(ctx: Context[Purchase]) -> None:
    set_status(ctx.session, ctx.id, "confirmed")


def reject(ctx: Context[Purchase]) -> None:
    set_status(ctx.session, ctx.id, "rejected")


checkout = Saga(
    "checkout",
    Purchase,
    steps=[
        Command("payment.charge", undo="payment.refund", timeout="1m"),
        Command("stock.reserve", undo="stock.release", timeout="1m"),
    ],
    on_completed=confirm,
    on_compensated=reject,
)


def begin(session: Session, purchase: Purchase) -> None:
    checkout.start(session, purchase, id=purchase.id)


orders = Relay(database_of("orders"), name="orders", broker=BROKER, sagas=[checkout])

billing = Relay(database_of("billing"), name="billing", broker=BROKER)
billing.command("payment.charge")(charge).undo("payment.refund")(refund)

warehouse = Relay(database_of("warehouse"), name="warehouse", broker=BROKER)
warehouse.command("stock.reserve")(reserve).undo("stock.release")(release)

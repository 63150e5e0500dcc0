"""The orders service's HTTP front. Its relay runs in the same process."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from examples.fulfilment.common import Purchase
from examples.fulfilment.orders import PRICES, Order
from relay import Relay


class NewOrder(BaseModel):
    id: str = Field(pattern=r"^[\w-]{1,100}$")
    customer: str = Field(pattern=r"^[\w-]{1,100}$")
    sku: str
    quantity: int = Field(default=1, gt=0, le=1000)


def create_api(relay: Relay, begin: Callable[[Session, Purchase], None]) -> FastAPI:
    @asynccontextmanager
    async def lifespan(api: FastAPI) -> AsyncIterator[None]:
        async with relay.running():
            yield

    api = FastAPI(title="Orders", lifespan=lifespan)

    @api.post("/orders", status_code=202)
    def place(new: NewOrder) -> dict[str, str]:
        if new.sku not in PRICES:
            raise HTTPException(422, f"We sell only: {', '.join(PRICES)}.")
        purchase = Purchase(new.id, new.customer, new.sku, new.quantity, PRICES[new.sku] * new.quantity)
        try:
            # One commit: there is never an order without its checkout, nor a checkout without its order.
            with Session(relay.database.engine) as session, session.begin():
                session.add(Order(id=new.id))
                begin(session, purchase)
        except IntegrityError:
            raise HTTPException(409, "An order has this id already.") from None
        return {"id": new.id, "status": "pending"}

    @api.get("/orders/{order_id}")
    def show(order_id: str) -> dict[str, str]:
        with Session(relay.database.engine) as session:
            if (order := session.get(Order, order_id)) is None:
                raise HTTPException(404, "No order has this id.")
            return {"id": order.id, "status": order.status}

    return api

"""A busy shop for the dashboard. Its lasting faults give way to one redrive or retry."""

import asyncio
import itertools
import math
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from outbox import Message, Reject, Retry, publish
from relay.cli.output import say
from relay.demo.shop import Purchase, Shop, opened
from relay.operations import Operations
from saga import Context

_PRICES = {"lamp": 80, "chair": 140, "rug": 220, "kettle": 45, "desk": 390, "sofa": 1200}
_ORDERS_PER_SECOND = 3


def _one_in(period: int, order: int) -> bool:
    """Each fault comes once among the first orders, so that there is something to see at once."""
    return order % period == period % 10


class BusyShop(Shop):
    def __init__(self, url: str, note: Callable[[str, str], None]) -> None:
        super().__init__(url, note)
        self._failures: Counter[tuple[str, int]] = Counter()
        self.app.handler("mail.*", group="mail", retry=Retry(attempts=6, initial=2))(self.send_mail)
        self.app.handler("click.*", group="analytics", batch=200)(self.count_clicks)

    def _fails(self, fault: str, order: int, *, times: int) -> bool:
        self._failures[fault, order] += 1
        return self._failures[fault, order] <= times

    def tax_rate(self, purchase: Purchase) -> int:
        if purchase.country not in self.tax_percent and self._fails("tax", purchase.order, times=2):
            return super().tax_rate(purchase)
        return self.tax_percent.get(purchase.country, 25)

    def ship(self, ctx: Context[Purchase]) -> str:
        if _one_in(43, ctx.data.order) or _one_in(157, ctx.data.order):
            raise Reject("the courier does not serve this address")
        return super().ship(ctx)

    def refund(self, ctx: Context[Purchase]) -> None:
        if _one_in(157, ctx.data.order) and self._fails("refund", ctx.data.order, times=2):
            raise ConnectionError("the bank answered 503 Service Unavailable")

    async def send_mail(self, message: Message[Purchase]) -> None:
        order = message.payload.order
        await asyncio.sleep(random.uniform(0.02, 0.2))
        if _one_in(131, order) and self._fails(message.topic, order, times=1):
            raise Reject("550 the mailbox does not exist")
        if _one_in(19, order) and message.attempt < 3:
            raise TimeoutError("the mail server did not answer")

    async def count_clicks(self, messages: list[Message[dict[str, str]]]) -> None:
        await asyncio.sleep(0.001 * len(messages))


def _customer(shop: Shop, number: int) -> None:
    item = "desk" if number <= 10 else random.choices(list(_PRICES), weights=[5, 4, 3, 6, 2, 1])[0]
    country = "NO" if _one_in(94, number) else random.choice(list(shop.tax_percent))
    visitor = f"visitor:{random.randrange(500)}"
    with shop.transaction() as session:
        for _ in range(random.randint(2, 12)):
            publish(session, "click.product", {"item": random.choice(list(_PRICES))}, key=visitor)
        purchase = shop.place(session, number, item, _PRICES[item], country).purchase
        shop.checkout.start(session, purchase, id=f"order-{number}")
        publish(session, "mail.receipt", purchase, key=visitor)
        if number % 10 == 0:
            publish(session, "mail.review", purchase, key=visitor, delay="5m")


async def _trade(shop: Shop) -> None:
    closing = asyncio.Event()
    for stop in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop, closing.set)
    async with shop.app.running():
        for number in itertools.count(1):
            await asyncio.to_thread(_customer, shop, number)
            rate = _ORDERS_PER_SECOND * (1 + 0.6 * math.sin(time.time() / 25))
            with suppress(TimeoutError):
                await asyncio.wait_for(closing.wait(), random.expovariate(rate) if number > 20 else 0.01)
                return


def exhibit(port: int) -> None:
    from relay.dashboard import running

    with (
        opened(BusyShop, dict.fromkeys(_PRICES, 10**6), lambda who, what: None) as shop,
        running(Operations(shop.app), port=port) as link,
    ):
        say("A busy shop is running on a temporary SQLite file, with some staged failures.")
        say("Find a dead letter and redrive it, or a stuck saga and retry it. Ctrl-C stops.")
        say()
        say(link, "bold")
        say()
        say(f"The commands work on it too: relay status --watch --database {shop.app.database}", "dim")
        asyncio.run(_trade(shop))

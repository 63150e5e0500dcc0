"""A small system with something wrong in every corner."""

import re
from html import unescape

from sqlalchemy.orm import Session

from outbox import Reject, Retry, publish
from relay import Relay
from relay.operations import Operations
from saga import Call, Choreography, Expect, ForEach, On, Parallel, Saga, Step, WaitFor
from saga import operations as saga_operations

NASTY = "<img src=x onerror=alert(1)>\"'</pre>\x1b[31m\u202e/../?&#{{7*7}}"


class Shop:
    def __init__(self, url, engine):
        self.engine, self.broken, self.invoiced = engine, True, []
        once = Retry(attempts=1)

        def reserve(ctx):
            return {"shelf": "B4"}

        def release(ctx):
            if self.broken:
                raise ConnectionError(ctx.data.get("error", "the warehouse does not answer"))

        def capture(ctx):
            if ctx.data.get("declined"):
                raise Reject("the card was declined")
            if ctx.data.get("silent"):
                raise TimeoutError("the bank does not answer")

        def nothing(ctx):
            pass

        self.checkout = Saga(
            "checkout",
            dict,
            steps=[
                Step(reserve, undo=release, undo_retry=once),
                Parallel(
                    Call(nothing, name="authorize", undo=nothing),
                    [Step(nothing, name="score"), Step(nothing, name="label", undo=nothing)],
                ),
                ForEach(lambda ctx: [1, 2, 3], Step(nothing, name="wrap", undo=nothing), limit=2),
                WaitFor("approved", timeout="2d", when=lambda ctx: ctx.data.get("large", False)),
                Call(capture, pivot=True, retry=once),
                Step(nothing, name="send_receipt"),
            ],
        )
        loyalty = Choreography(
            "loyalty",
            service="shop",
            steps=[
                On("member.joined", lambda session, message: {}, name="award", emits="points.given"),
                Expect("card.sent", after="member.joined", within=3600, otherwise="card.late"),
            ],
            completed_by="card.sent",
        )
        self.app = Relay(url, name="shop", sagas=[self.checkout, loyalty], fire_and_forget=["points.*"])
        self.operations = Operations(self.app)

        @self.app.handler("order.paid", group="billing", retry=once)
        def invoice(message):
            if self.broken and "error" in message.payload:
                raise ValueError(message.payload["error"])
            self.invoiced.append(message.payload["n"])

        @self.app.handler("mail.*", group="mail", retry=Retry(initial=600, maximum=600))
        def mail(message):
            raise ConnectionRefusedError("the mail server refused the connection")

    def send(self, topic, *payloads, **options):
        with Session(self.engine) as session, session.begin():
            return [publish(session, topic, payload, **options) for payload in payloads]

    def start(self, id, **data):
        with Session(self.engine) as session, session.begin():
            self.checkout.start(session, data, id=id)

    def work(self):
        self.app.run(until_idle=True)

    def saga(self, id):
        with self.engine.connect() as connection:
            return saga_operations.show(connection, "checkout", id)

    def dead(self):
        return self.operations.dead_letters().letters

    def fill(self):
        self.send("order.paid", {"n": 1, "error": "no tax rate for XX"}, {"n": 2}, {"n": 3}, key="order:7")
        self.send("order.paid", {"n": 4, "error": NASTY}, key=NASTY, id=NASTY, headers={"note": NASTY})
        self.send("order.paid", {"n": 5}, key="order:8")
        self.send("mail.welcome", b"\xff\x00binary", key="user:3")
        self.send("member.joined", {}, key="member:1")
        self.start("order-41")
        self.start("order-42", declined=True)
        self.start("order-43", large=True)
        self.start("order-44", silent=True)
        self.start(NASTY, declined=True, error=NASTY)
        self.work()
        return self


def addresses(html, attribute="href"):
    return [unescape(found) for found in re.findall(f'{attribute}="([^"]*)"', html)]


def press(client, page, action, **fields):
    """Submit the page's first form whose address holds `action`, as a browser would."""
    target = next(address for address in addresses(page.text, 'method="post" action') if action in address)
    (token,) = set(addresses(page.text, 'name="csrf" value'))
    return client.post(target, data={"csrf": token, **fields})


def crawl(client, start="/"):
    """Every page that links lead to."""
    pages, queue = {}, [start]
    while queue:
        if (address := queue.pop()) not in pages:
            pages[address] = page = client.get(address)
            queue += addresses(page.text) + addresses(page.text, "src")
    return pages

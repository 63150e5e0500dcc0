"""A small shop whose handlers fail on request."""

from functools import partial

from sqlalchemy.orm import Session

from outbox import Broker, Reject, publish
from relay import Relay


class Shop:
    """The group `billing` rejects every payload that is in `bad`, and notes the others in `handled`."""

    def __init__(self, url, engine, **options):
        self.engine, self.bad, self.handled = engine, set(), []
        self.app = Relay(url, **{"poll": 0.02} | options)
        self.app.handler("order.*", group="billing", concurrency=1)(self.bill)
        self.drain = partial(self.app.run, until_idle=True)

    def bill(self, message):
        if message.payload in self.bad:
            raise Reject(f"card declined for {message.topic}")
        self.handled.append(message.payload)

    def send(self, *payloads, topic="order.paid", **options):
        with Session(self.engine) as session, session.begin():
            return [publish(session, topic, payload, **options) for payload in payloads]

    def kill(self, *payloads, **options):
        """Make dead letters of these."""
        self.bad.update(payloads)
        ids = self.send(*payloads, **options)
        self.drain()
        return ids


class Recorder(Broker):
    def __init__(self, refuse=None):
        self.calls, self.refuse = [], refuse

    async def publish(self, messages):
        self.calls.append(list(messages))
        return {m.id: Reject("too large") for m in messages if m.payload == self.refuse}

    @property
    def payloads(self):
        return [message.payload for call in self.calls for message in call]

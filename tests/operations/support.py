"""A small shop whose handler fails on request."""

from functools import partial

import pytest

from outbox import Reject, Retry
from relay import Relay
from tests.support.relays import send

on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


class Shop:
    """The group `billing` rejects payloads in `bad`, retries those in `flaky`, and notes the others."""

    def __init__(self, url, engine, **options):
        self.bad, self.flaky, self.handled = set(), set(), []
        self.app = Relay(url, poll=0.02, retry=Retry(initial=3600, maximum=3600), **options)
        self.app.handler("order.*", group="billing", concurrency=1)(self.bill)
        self.send = partial(send, engine)
        self.drain = partial(self.app.run, until_idle=True)

    def bill(self, message):
        if message.payload in self.bad:
            raise Reject(f"card declined for {message.topic}")
        if message.payload in self.flaky:
            raise ConnectionError("the bank is down")
        self.handled.append(message.payload)

    def kill(self, *payloads, **options):
        """Make dead letters of these."""
        self.bad.update(payloads)
        ids = self.send(*payloads, **options)
        self.drain()
        return ids


def numbers(ops, **options):
    status = ops.status(**options)
    return status.pending, status.held, status.dead


def lane(ops, name="billing"):
    return next(each for each in ops.status().lanes if each.name == name)


def everything(ops, *text, **filters):
    """Every page of a search."""
    pages = [ops.search(*text, **filters)]
    while pages[-1].next:
        pages.append(ops.search(*text, **filters, after=pages[-1].next))
    return [found for page in pages for found in page.messages]

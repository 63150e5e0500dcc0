"""Three services that move money: `python -m tests.sagas.transfers ROLE DATABASE BROKER LIVES`."""

import os
import random
import signal
import sys

import sqlalchemy as sa

from outbox import Reject
from relay import Relay
from relay.sagas import Probe
from saga import Command, Saga

accounts = sa.Table(
    "accounts",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("balance", sa.Integer),
)
CLOSED = 0

transfer = Saga(
    "transfer", steps=[Command("west.debit", undo="west.refund"), Command("east.credit", pivot=True)]
)


class Killer(Probe):
    """Random kills almost never land next to a commit, so some are aimed there."""

    def __init__(self, countdown):
        self.countdown = countdown

    def before_commit(self, site):
        self.countdown -= 1
        if self.countdown == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    after_commit = before_commit

    def call(self, site, *args):
        result = super().call(site, *args)
        self.before_commit(site)
        return result


def add(session, account, amount):
    session.execute(accounts.update().filter_by(id=account).values(balance=accounts.c.balance + amount))


def service(role, database, broker):
    app = Relay(database, name=role, broker=broker, sagas=[transfer] * (role == "hub"), lease=3, poll=0.05)
    if role == "west":

        @app.command("west.debit")
        def debit(session, message):
            add(session, message.payload["from"], -message.payload["amount"])

        @debit.undo("west.refund")
        def refund(session, message):
            add(session, message.payload["from"], message.payload["amount"])

    if role == "east":

        @app.command("east.credit")
        def credit(session, message):
            add(session, message.payload["to"], message.payload["amount"])
            if message.payload["to"] == CLOSED:
                raise Reject("the account is closed")

    return app


if __name__ == "__main__":
    role, database, broker, lives = sys.argv[1:]
    app = service(role, database, broker)
    if int(lives):
        app.sagas.probe = Killer(random.Random(role + lives).randint(100, 250) * (5 if role == "hub" else 1))
    app.run()

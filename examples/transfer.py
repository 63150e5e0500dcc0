"""A transfer to another bank. Sending the money is the pivot: it cannot be undone, so it is never guessed at.

python -m examples.transfer
"""

import tempfile
from contextlib import chdir
from dataclasses import dataclass, field

from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from outbox import Reject, Retry, migrate
from relay import Relay
from saga import Call, Context, Saga, Step


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    owner: Mapped[str] = mapped_column(String(100), primary_key=True)
    cents: Mapped[int]


class Receipt(Base):
    __tablename__ = "receipts"
    transfer: Mapped[str] = mapped_column(String(100), primary_key=True)
    reference: Mapped[str] = mapped_column(String(100))


@dataclass
class Transfer:
    sender: str
    recipient: str
    cents: int


@dataclass
class OtherBank:
    """A stand-in for another bank's API. It pays once for each key."""

    balances: dict[str, int] = field(default_factory=lambda: {"bob": 0})
    references: dict[str, str | None] = field(default_factory=dict)

    def pay(self, recipient: str, cents: int, *, key: str) -> str | None:
        if key not in self.references and recipient in self.balances:
            self.balances[recipient] += cents
            self.references[key] = f"payment-{len(self.references) + 1}"
        return self.close(key)

    def close(self, key: str) -> str | None:
        """The payment's reference. If there is none, there never will be."""
        return self.references.setdefault(key, None)


bank = OtherBank()


def debit(ctx: Context[Transfer]) -> None:
    account = ctx.session.get_one(Account, ctx.data.sender, with_for_update=True)
    if not 0 < ctx.data.cents <= account.cents:
        raise Reject("the account cannot pay this amount")
    account.cents -= ctx.data.cents


def refund(ctx: Context[Transfer]) -> None:
    ctx.session.get_one(Account, ctx.data.sender, with_for_update=True).cents += ctx.data.cents


def send(ctx: Context[Transfer]) -> str:
    if reference := bank.pay(ctx.data.recipient, ctx.data.cents, key=ctx.idempotency_key):
        return reference
    raise Reject("the other bank refused")


def ask_bank(ctx: Context[Transfer]) -> str:
    if reference := bank.close(ctx.idempotency_key):
        return reference
    raise Reject("the payment never arrived")


def write_receipt(ctx: Context[Transfer]) -> None:
    ctx.session.add(Receipt(transfer=ctx.id, reference=ctx.results["send"]))


transfer = Saga(
    "transfer",
    Transfer,
    steps=[
        Step(debit, undo=refund),
        Call(send, pivot=True, reconcile=ask_bank, timeout=10, retry=Retry(attempts=3)),
        Step(write_receipt),
    ],
)

app = Relay("sqlite:///transfer.db", sagas=[transfer])


def main() -> None:
    engine = app.database.engine
    migrate(engine)
    Base.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        session.add(Account(owner="ann", cents=10_000))
        for recipient in ("bob", "nobody"):
            transfer.start(session, Transfer("ann", recipient, 2_500), id=f"to-{recipient}")
    app.run(until_idle=True)
    for id in ("to-bob", "to-nobody"):
        print(id, transfer.wait(engine, id).status)
    with Session(engine) as session:
        print("ann has", session.get_one(Account, "ann").cents, "and bob has", bank.balances["bob"])
    engine.dispose()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main()

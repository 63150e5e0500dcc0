"""Five short scenes. Every result that they print is read back from the database."""

from contextlib import suppress

import sqlalchemy as sa
from rich.text import Text

from relay.cli.output import say
from relay.demo.shop import LedgerEntry, Shop, Stock, opened
from relay.operations import Operations
from relay.words import counted


def tell() -> None:
    say("A small shop, on the real engine and a temporary SQLite file.", "dim")
    with opened(Shop, {"lamp": 10}, _line) as shop:
        ops = Operations(shop.app)
        _scene("1. An order commits together with its event")
        _commit(shop, ops)
        _scene("2. An order that rolls back sends nothing")
        _roll_back(shop, ops)
        _scene("3. A checkout saga completes")
        _check_out(shop, ops, 3, total=80)
        _scene("4. A checkout fails halfway, and undoes what it did")
        _check_out(shop, ops, 4, total=900)
        _scene("5. A poison message is set aside, and redriven after the fix")
        _poison(shop, ops)
        status = ops.status()
    say()
    say(f"At the end: {status.pending} pending, {status.held} held, {status.dead} dead.", "bold")
    say("`relay demo --dashboard` keeps the shop busy, and shows it in your browser.", "dim")


def _commit(shop: Shop, ops: Operations) -> None:
    with shop.transaction() as session:
        shop.place(session, 1, "lamp", 80)
    _line("shop", f"committed order 1; the outbox has {counted(ops.status().pending, 'message')}")
    _work(shop, ops)
    _result(f"the ledger for order 1: {_ledger(shop, 1)}")


def _roll_back(shop: Shop, ops: Operations) -> None:
    with suppress(ConnectionError), shop.transaction() as session:
        shop.place(session, 2, "lamp", 80)
        session.flush()
        _line("shop", "wrote order 2 and its event, and then the request failed")
        raise ConnectionError
    _line("shop", f"rolled back; the outbox has {counted(ops.status().pending, 'message')}")
    _work(shop, ops)
    _result(f"the ledger for order 2: {_ledger(shop, 2)}")


def _check_out(shop: Shop, ops: Operations, number: int, *, total: int) -> None:
    with shop.transaction() as session:
        before = session.get_one(Stock, "lamp").left
        order = shop.place(session, number, "lamp", total)
        saga_id = shop.checkout.start(session, order.purchase, id=f"order-{number}")
    _line("shop", f"committed order {number} and the start of its checkout")
    _work(shop, ops)
    with shop.transaction() as session:
        instance, after = shop.checkout.get(session, saga_id), session.get_one(Stock, "lamp").left
    _result(f"the saga is {instance and instance.status}; lamps in stock: {before} before, {after} after")


def _poison(shop: Shop, ops: Operations) -> None:
    with shop.transaction() as session:
        shop.place(session, 5, "lamp", 80, country="NO").become("paid")
        shop.place(session, 6, "lamp", 80)
    _line("shop", "committed order 5 (from Norway, placed and paid) and order 6")
    _work(shop, ops)
    for letter in ops.dead_letters().letters:
        _line("relay", f"dead letter after {counted(letter.attempts, 'attempt')}: {letter.cause}")
        _line(
            "relay",
            f"it holds back {counted(letter.holds_back, 'later message')} of {letter.key}, and no other",
        )
    shop.tax_percent["NO"] = 25
    _line("you", "add the tax rate, and run `relay dead redrive --all`")
    ops.redrive(all=True)
    _work(shop, ops)
    _result(f"the ledger for order 5: {_ledger(shop, 5)}")


def _work(shop: Shop, ops: Operations) -> None:
    """Until nothing is pending, which a retry that is not yet due still is."""
    shop.app.run(until_idle=True)
    while ops.status().pending:
        shop.app.run(until_idle=True)


def _ledger(shop: Shop, order: int) -> str:
    with shop.transaction() as session:
        events = session.scalars(sa.select(LedgerEntry.event).filter_by(order=order).order_by(LedgerEntry.id))
        return ", then ".join(events) or "empty"


def _scene(title: str) -> None:
    say()
    say(title, "bold")


def _line(who: str, what: str) -> None:
    say(Text.assemble((f"   {who:<9}", "cyan"), what))


def _result(what: str) -> None:
    say(f"   {'result':<9}{what}", "green")

from examples import transfer as example
from examples.transfer import Account, Base, OtherBank, Receipt, Transfer, app, transfer
from relay.testing import Harness, explore


def test_money_is_neither_made_nor_lost_under_any_fault(monkeypatch):
    def start(session):
        monkeypatch.setattr(example, "bank", OtherBank())
        session.add(Account(owner="ann", cents=100))
        transfer.start(session, Transfer("ann", "bob", 30), id="t1")

    def invariant(run):
        with harness.session() as session:
            ann, receipt = session.get_one(Account, "ann").cents, session.get(Receipt, "t1")
        expected = (70, 30, True) if run.completed else (100, 0, False)
        assert (ann, example.bank.balances["bob"], receipt is not None) == expected

    with Harness(app, metadata=Base.metadata) as harness:
        runs = explore(harness, start=start, invariant=invariant)

    assert {run.completed for run in runs} == {True, False}
    assert any("the reconcile of send" in line for run in runs for line in run.story)

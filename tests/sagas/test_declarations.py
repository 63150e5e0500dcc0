import dataclasses
import re
from decimal import Decimal

import pydantic
import pytest

from outbox import ConfigurationError, InvalidMessage, Retry
from outbox.resilience import Cache, Fallback, Policy, RateLimit
from saga import Call, Choreography, Command, Expect, ForEach, On, Parallel, Saga, Sleep, Step, WaitFor
from saga.values import Items


def a(ctx):
    pass


def b(ctx):
    pass


def act(session, message):
    pass


def generator(ctx):
    yield


def saga(*steps, **options):
    return Saga("checkout", dict, steps=list(steps), **options)


def flow(*steps, **options):
    return Choreography("checkout", service="billing", steps=list(steps), **options)


MISTAKES = {
    "two steps named 'a'": lambda: saga(Step(a), Parallel(Call(a))),
    "two pivots": lambda: saga(Step(a, pivot=True), Call(b, pivot=True)),
    "inside a Parallel": lambda: saga(Parallel([Call(a, pivot=True)])),
    "inside a ForEach": lambda: saga(ForEach(a, Command("x", pivot=True))),
    "undo on 'b', which would never run": lambda: saga(Step(a, pivot=True), Parallel(Step(b, undo=a))),
    "undo on 'a', which would never run": lambda: saga(Call(a, pivot=True, undo=b)),
    "is not the pivot": lambda: Call(a, reconcile=b),
    "deadline of 10 s, but 'a' may take 20 s": lambda: saga(Call(a, timeout=20), deadline=10),
    "'x' may take 60 s": lambda: saga(Command("x", policy=Policy(timeout="1m")), deadline=10),
    "The pivot 'a' cannot have a Fallback": lambda: Call(a, pivot=True, policy=Fallback(1)),
    "undo= of a' cannot have a Fallback or a Cache": lambda: Call(a, undo=b, undo_policy=Cache(ttl=1)),
    "The command 'x' cannot have a Fallback": lambda: Command("x", policy=Fallback(1)),
    "guards its payload= function": lambda: Command("x", policy=RateLimit(1)),
    "Wrap a function in Step": lambda: saga(a),
    "empty list": lambda: saga(),
    "at least one branch": lambda: Parallel(),
    "must take (ctx)": lambda: Step(act),
    "must be a function": lambda: Step(a, undo="b"),
    "is a generator": lambda: Step(generator),
    "is not legal": lambda: Command("courier book"),
    "its own undo": lambda: Command("x", undo="x"),
    "name 'a[1]' is not legal": lambda: Step(a, name="a[1]"),
    "saga name 'check out'": lambda: Saga("check out", steps=[Step(a)]),
    "limit must be a whole number": lambda: ForEach(a, Step(b), limit=0),
    "must be 'reject', 'continue' or a function": lambda: WaitFor("x", timeout=1, on_timeout="retry"),
    "but no timeout=": lambda: WaitFor("x", on_timeout="continue"),
    "Sleep's duration must be zero or more": lambda: Sleep(-1),
    "takes a Retry": lambda: Step(a, retry=3),
    "must take (session, message)": lambda: On("x", a),
    "Name its events in undo_on": lambda: On("x", act, undo=act),
    "both completes and fails": lambda: flow(On("x", act, rejects="y"), completed_by="y"),
    "two steps named 'act'": lambda: flow(On("x", act), On("y", act)),
    "list of On(...) and Expect(...)": lambda: flow(Step(a)),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_raises_when_it_is_declared(words):
    with pytest.raises(ConfigurationError, match=re.escape(words)):
        MISTAKES[words]()


def test_the_fingerprint_follows_the_steps_but_not_their_tuning():
    def fingerprint(*steps, **options):
        return saga(*steps, **options).shape.fingerprint

    usual = fingerprint(Step(a, undo=b), Call(b))
    assert usual == fingerprint(Step(a, undo=a, retry=Retry(attempts=2)), Call(b, timeout=5), deadline=9)
    changed = [
        fingerprint(Step(a, undo=b), Call(b), version=2),
        fingerprint(Call(b), Step(a, undo=b)),
        fingerprint(Step(a), Call(b)),
        fingerprint(Step(a, undo=b), Step(b)),
        fingerprint(Step(a, undo=b), Call(b, pivot=True)),
        fingerprint(Parallel(Step(a, undo=b), Call(b))),
    ]
    assert len({usual, *changed}) == 7


@dataclasses.dataclass
class Gift:
    price: Decimal


class Basket(pydantic.BaseModel):
    gifts: list[Gift] | None


def test_items_keep_their_types():
    items, gift = Items([Basket]), Gift(Decimal("1.50"))
    given = [
        gift,
        (1, gift),
        {"at": [Decimal("2.0")], 3: None},
        Basket(gifts=[gift]),
        "text",
        b"\0",
        ["tuple", 1],
    ]
    assert [items.load(text) for text in items.dump(iter(given), "each")] == given
    with pytest.raises(InvalidMessage, match=r"list\[Gift\]"):
        Items([dict]).dump([gift], "each")
    with pytest.raises(InvalidMessage, match="more than 10,000 items"):
        items.dump(range(10**12), "each")


def test_diagrams_show_every_step_and_keep_names_as_text():
    steps = [Step(a, undo=b), Parallel(Call(b), Command("x.y", undo="x.z")), Sleep(5), Step(lambda ctx: 1)]
    assert saga(*steps).diagram().splitlines() == [
        "flowchart TD",
        '    n0(("checkout v1"))',
        '    n1["a"]',
        '    n2("b")',
        "    n1 -. undo .-> n2",
        "    n0 --> n1",
        '    n3{{"in parallel"}}',
        "    n1 --> n3",
        '    n4[["b"]]',
        "    n3 --> n4",
        '    n5[/"x.y"/]',
        '    n6("x.z")',
        "    n5 -. undo .-> n6",
        "    n3 --> n5",
        '    n7(["sleep<br>5 s"])',
        "    n4 --> n7",
        "    n5 --> n7",
        '    n8["#60;lambda#62;"]',
        "    n7 --> n8",
        '    n9(("end"))',
        "    n8 --> n9",
    ]
    chart = flow(
        On("a", act, emits="b", rejects="c"), Expect("d", after="a", within=5, otherwise="e")
    ).diagram()
    assert all(f'(["{topic}"])' in chart for topic in "abcde") and chart.count("-- fails -->") == 2

import dataclasses
import enum
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import msgspec
import pydantic
import pytest
from sqlalchemy.orm import Session

from outbox import Backlogged, ConfigurationError, InvalidMessage, codec, publish, require_capacity
from outbox.durations import seconds
from outbox.topics import matches, overlap
from relay import Relay
from tests.support.relays import Recorder, ready, send, send_keyed


class Colour(enum.Enum):
    RED = "red"


FIELDS = {"total": Decimal, "ref": uuid.UUID, "when": datetime, "colour": Colour}
VALUES = {"total": Decimal("0.10"), "ref": uuid.uuid4(), "when": datetime.now(UTC), "colour": Colour.RED}
LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    "model",
    [
        dataclasses.make_dataclass("Paid", FIELDS.items()),
        msgspec.defstruct("Paid", FIELDS.items()),
        pydantic.create_model("Paid", **FIELDS),
    ],
)
def test_typed_payloads_come_back_equal(model):
    value = model(**VALUES)
    assert codec.decode(*codec.encode(value), model) == value
    assert codec.decode(*codec.encode([value]), list[model]) == [value]


def test_object_decodes_like_any():
    assert codec.decode(b'{"a":[1]}', into=dict[str, object]) == {"a": [1]}


def test_text_is_kept_exactly(url, engine):
    keys = ["a", "A", "a ", "é", "e", "🙂", "'; --", '"{\\}"', "x" * 255]
    for key in keys:
        send(engine, {"text": "\x00🙂"}, key=key, id=key, headers={"note": f"{key}\n"})
    send_keyed(engine, [(key, b"\x00\xff") for key in keys])
    got = []
    app = Relay(url)
    app.handler("#", group="all")(lambda message: got.append(message))
    app.run(until_idle=True)
    assert sorted((m.id, m.key, m.headers["note"]) for m in got if m.headers) == sorted(
        (k, k, f"{k}\n") for k in keys
    )
    assert sorted(m.key for m in got if m.payload == b"\x00\xff") == sorted(keys)
    assert sum(m.payload == {"text": "\x00🙂"} for m in got) == len(keys)


def test_large_payloads_arrive_whole_and_in_order(url, engine):
    bodies = [bytes([n]) * (1_000_000 if n % 3 else 10) for n in range(20)]
    for body in bodies:
        send(engine, body, key="k")
    Relay(url, broker=(broker := Recorder())).run(until_idle=True)
    assert broker.payloads() == bodies


@pytest.mark.parametrize("kind", ["sqlite"])
def test_later_mutation_changes_nothing(engine):
    with Session(engine) as session, session.begin():
        payload, headers = {"n": 1}, {"h": "1"}
        publish(session, "a", payload, headers=headers, key=7)
        payload["n"] = headers["h"] = "2"
    assert [(m.payload, m.headers, m.key) for m in ready(engine)] == [({"n": 1}, {"h": "1"}, "7")]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"topic": "order paid"}, "dotted words"),
        ({"topic": "order.*"}, "dotted words"),
        ({"topic": "order.paid\n"}, "dotted words"),
        ({"topic": ["order"]}, "dotted words"),
        ({"payload": object()}, "object has no JSON form"),
        ({"payload": {"total": float("nan")}}, "JSON has no nan"),
        ({"payload": "\ud800"}, "Unicode"),
        ({"payload": LOOP}, "contains itself"),
        ({"payload": b"x" * 1_000_001}, "max_size"),
        ({"key": "a\x00"}, "NUL"),
        ({"key": ""}, "1 to 255"),
        ({"id": "x" * 256}, "1 to 255"),
        ({"headers": {"ce-id": "1"}}, "envelope"),
        ({"headers": {"n": 1}}, "str()"),
        ({"headers": {"n": "x" * 9000}}, "payload"),
        ({"delay": -1}, "zero or more"),
        ({"delay": 1, "at": datetime.now(UTC)}, "not both"),
        ({"at": datetime(2030, 1, 1)}, "time zone"),  # noqa: DTZ001
        ({"delay": 60, "expires": 30}, "before it is due"),
    ],
)
def test_bad_input_raises_at_the_call(arguments, says):
    with pytest.raises(InvalidMessage, match=says):
        publish(Session(), **{"topic": "a", "payload": 1} | arguments)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (90, 90),
        (timedelta(hours=1), 3600),
        ("1.5", 1.5),
        ("500ms", 0.5),
        (" 1H 30 Min", 5400),
        ("7 days", 604800),
    ],
)
def test_durations_as_people_type_them(value, expected):
    assert seconds(value, "delay") == expected


@pytest.mark.parametrize(
    "value", ["soon", "1 month", "1,5s", "-5s", "", True, None, float("nan"), float("inf")]
)
def test_a_bad_duration_names_its_option(value):
    with pytest.raises(ConfigurationError, match="delay must be"):
        seconds(value, "delay")


def test_patterns():
    topics = ["order", "order.paid", "order.paid.late", "user.paid"]
    fitting = {
        p: [t for t in topics if matches(p, t)] for p in ["order.*", "order.#", "*.paid", "#.paid.#", "*"]
    }
    assert fitting == {
        "order.*": ["order.paid"],
        "order.#": topics[:3],
        "*.paid": ["order.paid", "user.paid"],
        "#.paid.#": topics[1:],
        "*": ["order"],
    }
    assert overlap("order.*", "*.paid")
    assert not overlap("order.*", "order.*.late")


def test_a_writer_can_shed_load(url, engine):
    send(engine, 1, 2)
    send(engine, 3, delay=60)
    with Session(engine) as session:
        require_capacity(session, max_pending=3)
        with pytest.raises(Backlogged, match="2 or more"):
            require_capacity(session, max_pending=2)
    Relay(url, broker=Recorder()).run(until_idle=True)
    with engine.connect() as connection:
        require_capacity(connection, max_pending=1)

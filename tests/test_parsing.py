"""Whatever comes from outside gives a result, a clear error or a dead letter, and never stops a worker."""

import itertools
import json
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from outbox import ConfigurationError, Message
from outbox.database import Database
from outbox.durations import LONGEST, seconds
from outbox.topics import check_pattern, matches, overlap
from relay import Relay
from relay.brokers import from_url
from relay.brokers.envelope import Envelope
from tests.consuming.test_ingest import ListBroker
from tests.support.relays import in_background, parked
from tests.support.servers import wait_until

thorough = settings(max_examples=300, suppress_health_check=list(HealthCheck))
any_text = st.text(st.characters(exclude_categories=()) | st.sampled_from("\0\ud800%'\"\\ ."), max_size=12)


def glued(*pieces, most=6):
    return st.lists(st.sampled_from(pieces) | any_text, max_size=most).map("".join)


# Durations


@thorough
@example(10**400)
@given(
    glued("1", "0", ".5", "-", "e9", " ", "ms", "s", "M", "h", "days", ", ", "nan", "inf", "٣", "9" * 99)
    | st.floats()
    | st.integers()
    | st.decimals()
    | st.timedeltas()
    | st.sampled_from([None, True, b"1", [1], 1j])
)
def test_a_duration_is_in_range_or_is_refused_by_name(value):
    try:
        assert 0 < seconds(value, "lease") <= LONGEST
    except ConfigurationError as error:
        assert str(error).startswith("lease must be")
        assert len(str(error)) < 300


@given(
    amounts=st.tuples(*[st.integers(1, 999)] * 4),
    form=st.sampled_from(["{}d{}h{}m{}s", " {} Days, {} hours, {} min {} SEC ", "{}D {}hr {}minutes {}s"]),
)
def test_a_duration_means_what_it_says(amounts, form):
    meant = timedelta(**dict(zip(["days", "hours", "minutes", "seconds"], amounts, strict=True)))
    assert seconds(form.format(*amounts), "lease") == seconds(meant, "lease") == meant.total_seconds()


# Topic patterns

patterns = st.lists(st.sampled_from("ab*#"), min_size=1, max_size=3).map(".".join)
TOPICS = [".".join(words) for length in range(1, 7) for words in itertools.product("abc", repeat=length)]


def topics_of(pattern):
    parts = ({"*": r"\w\.", "#": r"(\w\.)*"}.get(word, rf"{word}\.") for word in pattern.split("."))
    fits = re.compile("".join(parts)).fullmatch
    return {topic for topic in TOPICS if fits(f"{topic}.")}


@given(patterns, patterns)
def test_patterns_agree_with_a_regular_expression(first, second):
    assert {topic for topic in TOPICS if matches(first, topic)} == topics_of(first)
    assert overlap(first, second) == bool(topics_of(first) & topics_of(second))
    assert not matches(first, second) or topics_of(second) <= topics_of(first)


@thorough
@example("#." * 99 + "b")
@example("a." * 5_000_000)
@given(glued("order", ".", "*", "#", ".*", ".#", "\n", ">"))
def test_a_pattern_is_usable_or_is_refused_with_the_rule(text):
    try:
        check_pattern(text)
    except ConfigurationError as error:
        assert "dotted words" in str(error)
        assert len(str(error)) < 400
        assert str(error).isprintable()
    else:
        assert matches(text, text.replace("*", "a").replace("#", "a"))
        assert not matches(text, "zz." * 66 + "zz") or set(text) <= set("*#.z")


# URLs. Nothing here connects.

SECRET = "s3cr3t"
logins = st.just("") | glued(SECRET, "@", ":", "/", "?", "#", "%", "[", most=3).map(
    f"user:{SECRET}{{}}@".format
)
hosts = st.sampled_from(["127.0.0.1", "[::1]", "127.0.0.1:1", "127.0.0.1:", "127.0.0.1:x", "[", ":99999", ""])


def urls(schemes, options):
    pair = st.tuples(st.sampled_from(options), glued("1", "-1", "true", "5s", "%", most=2)).map("=".join)
    query = st.just("") | st.lists(pair, max_size=2).map(lambda pairs: "?" + "&".join(pairs))
    separators = st.sampled_from(["://"] * 8 + [":/", ":///"])
    paths = st.sampled_from(["", "/", "/0", "/shop"]) | any_text.map("/{}".format)
    return (
        st.tuples(st.sampled_from(schemes), separators, logins, hosts, paths, query).map("".join) | any_text
    )


@pytest.mark.filterwarnings("ignore:Query string argument")
@thorough
@example("mysql://127.0.0.1/shop?connect_timeout=soon")
@example("sqlite:///shop.db?timeout=soon")
@example("postgresql://127.0.0.1/shop?port=x")
@example("postgresql://127.0.0.1/shop?plugin=x")
@example(f"postgresql://user:1/{SECRET}@x@127.0.0.1/shop")
@given(
    urls(
        ["postgres", "PostgreSQL+asyncpg", " mysql", "mariadb+x", "sqlite", "oracle", "postgresql+a+b", ""],
        ["sslmode", "ssl", "connect_timeout", "timeout", "port", "host", "charset", "uri", "mode"],
    )
)
def test_a_database_url_makes_an_engine_or_is_refused_without_its_password(text):
    try:
        database = Database(text)
        assert database.store is not database.engine
        said = str(database) if database.dialect.name != "sqlite" else ""
    except ConfigurationError as error:
        said = str(error)
    assert SECRET not in said


@given(st.text(min_size=1, max_size=12))
def test_an_escaped_password_arrives_whole(password):
    assert Database(f"postgres://user:{quote(password, safe='')}@127.0.0.1/shop").url.password == password


@settings(thorough, max_examples=600)
@given(
    urls(
        ["redis", " REDIS", "rediss", "amqp", "kafka", "nats", "http", "https", "mqtt", ""],
        ["prefix", "create", "retention", "heartbeat", "prefetch", "db", "stream.order", "cafile", "typo"],
    )
)
def test_a_broker_url_makes_an_adapter_or_is_refused_without_its_password(text):
    try:
        said = repr(from_url(text))
    except ConfigurationError as error:
        said = str(error)
    assert SECRET not in said


# What a broker delivers

ATTRIBUTES = ["ce-id", "ce-source", "ce-type", "ce-time", "ce-expirytime", "ce-partitionkey", "content-type"]
values = any_text | st.sampled_from(
    [
        *("order.placed", "order", "%00", "%ED%A0%80", "text/plain", "application/json", "\U0001f600" * 255),
        *("9998-12-31T23:59:59Z", "1970-01-01", "x" * 256, "x" * 65_525, "\1" * 11_000, "y" * 300_000),
    ]
)
deliveries = st.tuples(
    st.dictionaries(st.sampled_from(ATTRIBUTES) | any_text, values, max_size=5),
    st.sampled_from([b"", b"{}", b"[" * 100_000, b'"\\ud800"', b"1e999", b"9" * 5000])
    | st.binary(max_size=9),
    st.floats(),
    st.booleans(),
)


def test_any_envelope_is_handled_or_kept_and_the_next_one_flows(url, engine):
    broker, handled, numbers = ListBroker(), set(), itertools.count()
    app = Relay(url, broker=broker, on_dead="continue", poll=0.02)

    @app.handler("#", group="orders")
    def handle(message):
        assert message.created_at.year >= 1970
        message.payload  # noqa: B018 - one that does not decode is rejected
        handled.add(message.headers["number"])

    def accounted_for():
        with engine.connect() as connection:
            expired = connection.exec_driver_sql("SELECT sum(size) FROM sagabox_history").scalar() or 0
        return len(handled) + len(parked(engine, "dead")) + expired

    @settings(thorough, max_examples=150)
    @given(deliveries)
    def deliver(delivery):
        headers, body, timestamp, escaped = delivery
        number = str(next(numbers))
        headers = headers | {"number": number, "ce-id": headers.get("ce-id", "") + f"/{number}"}
        envelope = Envelope(escaped=escaped)
        broker.log.append(envelope.message(headers, body, id=number, topic="order", timestamp=timestamp))

    deliver()
    with in_background(app):
        wait_until(lambda: accounted_for() == len(broker.log) == broker.acknowledged, 60)
        broker.log.append(Message("last", "order.placed", body=b"1", headers={"number": "last"}))
        wait_until(lambda: "last" in handled)
    assert {row.reason for row in parked(engine)} == {"malformed", "rejected"}
    assert len(handled) > 10


# Payloads past the limits, in a process that may take only so much more memory

CAPPED = """
import json, resource, sys, time
import psutil

def cap(megabytes):
    limit = psutil.Process().memory_info().data + megabytes * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
"""

WRITER = """
from sqlalchemy import create_engine
from sqlalchemy.orm import Session
from outbox import InvalidMessage, publish

def nested(depth, wrap):
    value = None
    for _ in range(depth):
        value = wrap(value)
    return value

loop = []
loop.append(loop)
payloads = {
    "deep list": nested(200_000, lambda inner: [inner]),
    "deep dict": nested(200_000, lambda inner: {"a": inner}),
    "loop": loop,
    "doubling": nested(60, lambda inner: [inner, inner]),
    "text": "x" * 100_000_000,
    "bytes": b"x" * 100_000_000,
    "buffer": bytearray(100_000_000),
    "many": [None] * 5_000_000,
    "number": 1 << 10_000_000,
}
session, found = Session(create_engine(sys.argv[1])), {}
cap(64)
for name, payload in payloads.items():
    started = time.process_time()
    try:
        publish(session, "order.placed", payload)
    except (InvalidMessage, MemoryError) as error:
        found[name] = [type(error).__name__, time.process_time() - started < 2]
print(json.dumps(found))
"""

CONSUMER = """
from outbox import Message
from relay import Relay
from tests.consuming.test_ingest import ListBroker

bodies = {
    "deep list": b"[" * 400_000 + b"]" * 400_000,
    "deep dict": b'{"a":' * 150_000,
    "huge": b"[" + b"[]," * 70_000_000 + b"[]]",
    "wide": b"[" + b"[]," * 20_000_000 + b"[]]",
    **dict.fromkeys([f"large {number}" for number in range(60)], b'"' + b"'" * 900_000 + b'"'),
    "plain": b"1",
}
log = [Message(name, "order.placed", body=body, source="foreign") for name, body in bodies.items()]
app, handled = Relay(sys.argv[1], broker=ListBroker(*log)), []
app.handler("order.placed", group="orders")(lambda message: message.payload and handled.append(message.id))
cap(400)
app.run(until_idle=True)
print(json.dumps(handled))
"""


def run_capped(script, url):
    command = [sys.executable, "-c", CAPPED + script, url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's RLIMIT_DATA")


@linux_only
@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_writer_refuses_deep_and_huge_payloads_quickly(url):
    found = run_capped(WRITER, url)
    assert len(found) == 9
    assert found == {name: ["InvalidMessage", True] for name in found}


@linux_only
def test_deep_and_huge_foreign_payloads_become_dead_letters(url, engine):
    assert sorted(run_capped(CONSUMER, url)) == sorted([*(f"large {n}" for n in range(60)), "plain"])
    causes = {row.id: row.cause for row in parked(engine, "dead")}
    assert causes.keys() == {"deep list", "deep dict", "huge", "wide"}
    assert all("nested too deeply" in causes[name] for name in ("deep list", "deep dict"))
    assert all("the limit is" in causes[name] for name in ("huge", "wide"))

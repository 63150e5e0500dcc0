import pytest
from hypothesis import given
from hypothesis import strategies as st

from outbox.message import is_header_name
from relay.brokers.conformance import message
from relay.brokers.envelope import Envelope

ENVELOPES = [Envelope("ce_", reserved="data"), Envelope(reserved="(?i)host", escaped=True)]
texts = st.text(min_size=1, max_size=30)
names = st.from_regex(r"data|Host|[A-Za-z][\-a-z0-9_.]{0,8}", fullmatch=True).filter(is_header_name)
attributes = st.sampled_from(
    ["ce-id", "CE_TIME", "ce-time", "ce-expirytime", "ce-type", "ce-", "Content-Type"]
)
moments = st.sampled_from(["0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00", "2026-01-01", "%FF"])


@pytest.mark.parametrize("envelope", ENVELOPES)
@given(id=texts, key=st.none() | texts, headers=st.dictionaries(names, st.text(max_size=20), max_size=4))
def test_text_survives(envelope, id, key, headers):
    got = envelope.message(envelope.headers(message(id=id, key=key, headers=headers)), b"", id="", topic="")
    assert (got.id, got.key, dict(got.headers)) == (id, key, headers)


@pytest.mark.parametrize("envelope", ENVELOPES)
@given(headers=st.dictionaries(attributes | texts, moments | st.text(), max_size=5), timestamp=st.floats())
def test_any_foreign_headers_decode(envelope, headers, timestamp):
    got = envelope.message(headers, b"\xff", id="x" * 300, topic="order", timestamp=timestamp)
    assert got.body == b"\xff"
    assert got.id
    assert got.topic
    assert got.created_at.year >= 1970


def test_extension_attributes_become_headers():
    headers = {"CE-ID": "1", "ce-subject": "a%20b", "ce-time": "2026-01-01t01:00:00.123456789+01:00"}
    got = ENVELOPES[1].message(headers, b"", id="other", topic="order")
    assert (got.id, got.headers) == ("1", {"subject": "a b"})
    assert got.created_at.isoformat() == "2026-01-01T00:00:00.123456+00:00"

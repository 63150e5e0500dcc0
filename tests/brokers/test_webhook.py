import asyncio
import base64
import threading
import time
from email.utils import formatdate

import pytest
import standardwebhooks

from outbox.outcomes import Reject, RetryLater
from relay.brokers import WebhookBroker, from_url
from relay.brokers.conformance import message, opened
from tests.brokers.support import SECRET, call, publish_all
from tests.support.servers import free_port


def outcome(url):
    sent = message()
    return (call(url, "publish", [sent]) or {}).get(sent.id)


def test_both_keys_verify_during_a_rotation(receiver):
    new = "whsec_" + base64.b64encode(b"n" * 32).decode()
    publish_all(f"{receiver.url},{new}", [message()])
    [request] = receiver.requests
    for secret in (SECRET, new):
        assert standardwebhooks.Webhook(secret).verify(request.body, request.headers) == {}


def test_the_query_is_the_endpoints_but_our_secret_is_not_sent(receiver):
    publish_all(f"{receiver.endpoint}?secret={SECRET}&timeout=theirs&secret=theirs", [message()])
    assert receiver.requests[0].path == "/hook?timeout=theirs&secret=theirs"


def test_a_message_cannot_replace_the_configured_headers(receiver):
    async def run():
        url = receiver.endpoint.replace("://", "://ann:p%40ss@")
        async with opened(WebhookBroker(url, secret=SECRET, headers={"X-Api-Key": "ours"})) as broker:
            await broker.publish([message(headers={"X-API-KEY": "theirs", "Authorization": "theirs"})])

    asyncio.run(run())
    headers = {name.lower(): value for name, value in receiver.requests[0].headers.items()}
    assert headers["x-api-key"] == "ours"
    assert headers["authorization"] == "Basic " + base64.b64encode(b"ann:p@ss").decode()


@pytest.mark.parametrize("status", [307, 401, 404, 410, 429, 502, 503])
def test_trouble_with_the_endpoint_is_an_outage_and_no_redirect_is_followed(receiver, status):
    receiver.answer = lambda request: (status, {"Location": f"{receiver.endpoint}/moved"}, b"")
    with pytest.raises(ConnectionError, match=str(status)):
        outcome(receiver.url)
    assert len(receiver.requests) == 1


@pytest.mark.parametrize("status", [400, 422, 500])
def test_other_failures_spend_an_attempt(receiver, status):
    receiver.answer = lambda request: (status, {"Retry-After": "soon"}, b"private")
    error = outcome(receiver.url)
    assert not isinstance(error, Reject | RetryLater)
    assert str(status) in str(error)
    assert "private" not in str(error)


@pytest.mark.parametrize(("header", "delay"), [("120", 120), ("date", 300), ("9" * 400, 3600), ("0", 1)])
def test_retry_after_is_obeyed_within_bounds(receiver, header, delay):
    value = formatdate(time.time() + 300, usegmt=True) if header == "date" else header
    receiver.answer = lambda request: (503, {"Retry-After": value}, b"")
    assert outcome(receiver.url).delay == pytest.approx(delay, rel=0.1)


def test_retry_after_pauses_the_whole_endpoint(receiver):
    receiver.answer = lambda request: (429, {"Retry-After": "60"}, b"")

    async def run():
        async with opened(from_url(receiver.url)) as broker:
            return [await broker.publish([message(id="1")]) for _ in range(2)]

    assert all(isinstance(failures["1"], RetryLater) for failures in asyncio.run(run()))
    assert len(receiver.requests) == 1


def test_an_endless_response_is_not_read(receiver):
    receiver.answer = lambda request: (200, {"Content-Length": 10**12}, b"x" * 200_000)
    assert outcome(receiver.url) is None


def test_one_hanging_request_fails_alone(receiver):
    over = threading.Event()
    receiver.answer = lambda request: (request.body == b"hang" and over.wait(60), (204, {}, b""))[1]
    hanging = message(body=b"hang")
    failures = call(f"{receiver.url}&timeout=2", "publish", [message(), hanging, message()])
    over.set()
    assert list(failures) == [hanging.id]
    assert isinstance(failures[hanging.id], TimeoutError)


def test_a_closed_port_is_an_outage_that_shows_no_token():
    with pytest.raises(ConnectionError) as caught:
        outcome(f"http://127.0.0.1:{free_port()}/hunter2?token=hunter2#secret={SECRET}")
    assert "hunter2" not in str(caught.value)

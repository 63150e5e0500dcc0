"""Signed HTTP webhooks, by the Standard Webhooks specification. Only configuration names an endpoint."""

import asyncio
import base64
import hmac
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from ipaddress import ip_address
from typing import Any
from urllib.parse import unquote

import aiohttp
from yarl import URL

from outbox.broker import Broker
from outbox.durations import Duration
from outbox.errors import ConfigurationError
from outbox.message import Message
from outbox.outcomes import Reject, RetryLater
from relay.brokers.common import with_outages
from relay.brokers.envelope import Envelope
from relay.brokers.urls import BrokerUrl, Options, tls_context

# A message's own headers must not steer the request, or pass for our credentials.
_RESERVED = (
    "host|connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|authorization|cookie|"
    "forwarded|content-(length|encoding)|(webhook|proxy|x-forwarded|x-http-method)-.*"
)
_SECRET_IN_QUERY = re.compile("(?:^|&)secret=(whsec_[^&]*)", re.IGNORECASE)
_ENDPOINT_TROUBLE = {
    **dict.fromkeys((401, 403), "Check the secret and the credentials."),
    **dict.fromkeys((404, 405, 410), "Check the URL; messages wait until it works."),
    **dict.fromkeys((301, 302, 303, 307, 308), "Redirects are not followed: configure the final URL."),
    **dict.fromkeys((429, 502, 503, 504), "It is down or overloaded."),
}
_LONGEST_PAUSE = 3600
_LONGEST_RESPONSE = 65536


class WebhookBroker(Broker):
    """`https://host/path#secret=whsec_...`. Options go in the fragment, as the query is the endpoint's."""

    kind = "webhook"

    def __init__(
        self,
        url: str,
        *,
        secret: str | Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
        timeout: Duration = 15,
        batch_size: int = 50,
        client_options: Mapping[str, Any] | None = None,
    ) -> None:
        url, _, fragment = url.strip().partition("#")
        url, _, query = url.partition("?")
        address = BrokerUrl(url, ("http", "https"), any_path=True)
        address.require_host()
        options = address.options = Options(fragment)
        secrets = [secret] if isinstance(secret, str) else list(secret)
        secrets += [options.text("secret"), *map(unquote, _SECRET_IN_QUERY.findall(query))]
        self._keys = [_key(each) for each in " ".join(secrets).replace(",", " ").split()]
        self._timeout = options.duration("timeout", timeout)
        self.batch_size = options.count("batch_size", batch_size, most=1000)
        files = address.tls_files("https", secure=address.scheme == "https")
        self._tls = tls_context(files) if files else True
        options.refuse_unknown()
        if not self._keys:
            raise ConfigurationError(
                "A webhook needs a signing secret. End its URL with #secret=whsec_..., where ... is the "
                "output of `openssl rand -base64 32`."
            )
        query = _SECRET_IN_QUERY.sub("", query).lstrip("&")
        self._url = URL(f"{address.scheme}://{address.hosts[0]}{address.path}{'?' if query else ''}{query}")
        self._headers = {
            "user-agent": "sagabox",
            **{name.lower(): value for name, value in (headers or {}).items()},
        }
        if address.user:
            login = base64.b64encode(f"{address.user}:{address.password}".encode()).decode()
            self._headers["authorization"] = f"Basic {login}"
        self._envelope = Envelope(
            reserved="|".join(("(?i)" + _RESERVED, *map(re.escape, self._headers))), escaped=True
        )
        self._client_options = dict(client_options or {})
        self._session: Any = None
        self._paused_until = 0.0

    async def open(self) -> None:
        if self._session is None:
            options: dict[str, Any] = {
                "timeout": aiohttp.ClientTimeout(total=self._timeout),
                "cookie_jar": aiohttp.DummyCookieJar(),
                "auto_decompress": False,
                **self._client_options,
            }
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, ssl=self._tls), **options
            )

    async def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    async def publish(self, messages: Sequence[Message[Any]]) -> Mapping[str, Exception] | None:
        if (pause := self._paused_until - time.monotonic()) > 0:
            return {message.id: RetryLater(pause, "the endpoint asked for a pause") for message in messages}
        results = await asyncio.gather(*map(self._post, messages))
        failures: dict[str, Exception] = {}
        outages: dict[str, Exception] = {}
        for message, error in zip(messages, results, strict=True):
            # A timeout among successes is likely this message's doing, so it spends an attempt.
            is_outage = isinstance(error, ConnectionError) or (
                isinstance(error, TimeoutError) and None not in results
            )
            if error is not None:
                (outages if is_outage else failures)[message.id] = error
        return with_outages(failures, outages, len(messages))

    async def diagnose(self) -> Sequence[str]:
        host = self._url.host or ""
        local = host == "localhost"
        with suppress(ValueError):
            local = ip_address(host).is_loopback
        if self._url.scheme == "https" or local:
            return ()
        return [f"Webhooks to {host} travel unencrypted. Use an https:// URL."]

    async def _post(self, message: Message[Any]) -> Exception | None:
        headers = self._envelope.headers(message) | self._headers
        message_id, now = headers["ce-id"], str(int(time.time()))
        signed = f"{message_id}.{now}.".encode() + message.body
        signatures = [base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in self._keys]
        headers["webhook-id"], headers["webhook-timestamp"] = message_id, now
        headers["webhook-signature"] = " ".join(f"v1,{signature}" for signature in signatures)
        # No error quotes the path, the query or the response: they may hold tokens or payloads.
        endpoint = f"The webhook at {self._url.host}"
        try:
            async with self._session.post(
                self._url, data=message.body, headers=headers, allow_redirects=False
            ) as response:
                await _discard_body(response)
        except TimeoutError:
            return TimeoutError(f"{endpoint} did not answer within {self._timeout:g} seconds.")
        except aiohttp.ClientError as error:
            cause = error if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
            return ConnectionError(f"{endpoint} cannot be reached: {cause}")
        except ValueError:
            return Reject("The message's content type is not a legal HTTP header.")
        status = response.status
        if 200 <= status < 300:
            return None
        answered = f"{endpoint} answered {status}."
        if status in (413, 431):
            return Reject(f"{answered} The message is too large for it: send a reference to the data.")
        pause = _retry_after(response.headers.get("retry-after", ""))
        if pause is not None and status in _ENDPOINT_TROUBLE:
            self._paused_until = max(self._paused_until, time.monotonic() + pause)
        if pause is not None:
            return RetryLater(pause, answered)
        if status in _ENDPOINT_TROUBLE:
            return ConnectionError(f"{answered} {_ENDPOINT_TROUBLE[status]}")
        return RuntimeError(answered)


async def _discard_body(response: aiohttp.ClientResponse) -> None:
    """Read a short body, so that the connection can be used again. Only the status matters."""
    if not response.content.is_eof():
        with suppress(TimeoutError, aiohttp.ClientError, asyncio.IncompleteReadError):
            async with asyncio.timeout(1):
                await response.content.readexactly(_LONGEST_RESPONSE)


def _key(secret: str) -> bytes:
    encoded = secret.removeprefix("whsec_").rstrip("=")
    with suppress(ValueError):
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        if len(key) >= 16:
            return key
    raise ConfigurationError(
        "A webhook secret is 'whsec_' and the base64 of at least 16 random bytes. "
        "Make one with `openssl rand -base64 32`."
    )


def _retry_after(value: str) -> float | None:
    """Seconds or an HTTP date, kept between one second and an hour."""
    try:
        if value.strip().isdecimal():
            pause = float(value)
        else:
            moment = parsedate_to_datetime(value)
            pause = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None
    return min(max(pause, 1), _LONGEST_PAUSE)

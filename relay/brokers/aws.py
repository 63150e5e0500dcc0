"""What SQS and SNS share: the client, the wire format, and sending in batches of ten."""

import asyncio
import base64
import binascii
import json
import re
import uuid
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from outbox.broker import Broker
from outbox.chunks import chunks
from outbox.errors import ConfigurationError
from outbox.message import Message
from outbox.outcomes import Reject
from outbox.topics import stream_of
from relay.brokers.common import too_large, with_outages
from relay.brokers.envelope import Envelope, text
from relay.brokers.names import Streams, digest, safe_name
from relay.brokers.urls import BrokerUrl

T = TypeVar("T")

_ENVELOPE = Envelope(reserved="bodyencoding")
_HEADERS = "cloudevent"  # one attribute holds all headers, because AWS allows only ten
_NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]")  # with CR, which XML would turn into LF
_is_group_id = re.compile("[!-~]{1,128}").fullmatch
_REFUSED = re.compile("InvalidMessageContents|InvalidParameter|ParameterValueInvalid|BatchRequestTooLong")
_THREADS = 32


class Entry(NamedTuple):
    message_id: str
    size: int
    fields: dict[str, Any]


class AwsBroker(Broker):
    """`<service>://[key id:secret@][region]`. What the URL leaves out comes from boto3's usual sources."""

    service: ClassVar[str]
    body_field: ClassVar[str]
    default_max_size: ClassVar[int]
    batch_size = 10 * _THREADS

    def __init__(
        self,
        url: str,
        *,
        prefix: str = "outbox",
        streams: Mapping[str, str] | None = None,
        create: bool = True,
        max_size: int | None = None,
        client_options: Mapping[str, Any] | None = None,
    ) -> None:
        address = BrokerUrl(url, (self.service,))
        address.refuse_path()
        options = self._options = address.options
        self._streams = Streams(options, prefix, streams, legal=r"[A-Za-z0-9_.:/-]+")
        self._create = options.flag("create", create)
        self._max_size = options.count("max_size", max_size or self.default_max_size)
        region = options.text("region", "".join(address.hosts)).lower()
        if region and not re.fullmatch("[a-z]+(-[a-z]+)+-[0-9]+", region):
            raise ConfigurationError(
                f"A {self.service}:// URL names a region, as in {self.service}://eu-west-1. "
                "Give another server as ?endpoint_url=http://localhost:4566."
            )
        self._profile = options.text("profile") or None
        self._client_options: dict[str, Any] = {
            "region_name": region or None,
            "aws_access_key_id": address.user or None,
            "aws_secret_access_key": address.password or None,
            "endpoint_url": options.text("endpoint_url") or None,
            "verify": options.text("cafile") or None,
            **(client_options or {}),
        }
        self._init_service()
        options.refuse_unknown()
        self.ordered = all(name.endswith(".fifo") for name in self._streams.mapped.values())
        self._client: Any = None
        self._threads: ThreadPoolExecutor | None = None
        self._destinations: dict[str, str] = {}

    @property
    def kind(self) -> str:
        return self.service

    async def open(self) -> None:
        if self._client is None:
            self._threads = self._threads or ThreadPoolExecutor(_THREADS, f"sagabox-{self.service}")
            self._client = await self._call(self._make_client)

    async def close(self) -> None:
        client, threads, self._client, self._threads = self._client, self._threads, None, None
        self._destinations.clear()
        if threads is not None:
            threads.shutdown(wait=False, cancel_futures=True)
        if client is not None:
            client.close()

    async def publish(self, messages: Sequence[Message[Any]]) -> Mapping[str, Exception] | None:
        failures: dict[str, Exception] = {}
        outages: dict[str, Exception] = {}
        entries: dict[str, list[Entry]] = {}
        for message in messages:
            destination = await self._destination(stream_of(message.topic))
            entry = self._entry(message, fifo=destination.endswith(".fifo"))
            if entry.size > self._max_size:
                failures[message.id] = too_large(entry.size, self._max_size, "raise max_size if AWS allows")
            else:
                entries.setdefault(destination, []).append(entry)
        sends = [
            self._call(self._send, destination, chunk)
            for destination, each in entries.items()
            for chunk in chunks(each, lambda entry: entry.size, size=self._max_size, count=10)
        ]
        for errors in await asyncio.gather(*sends):
            for message_id, error in errors.items():
                (failures if isinstance(error, Reject) else outages)[message_id] = error
        if outages:
            self._destinations.clear()
        return with_outages(failures, outages, len(messages))

    def _init_service(self) -> None:
        """Set up what only one service has."""

    @abstractmethod
    def _locate(self, name: str) -> str:
        """The queue's URL or the topic's ARN."""

    @abstractmethod
    def _send_batch(self, destination: str, entries: list[dict[str, Any]]) -> Any: ...

    def _name(self, word: str) -> str:
        # AWS names have no dots, and two dashes keep one prefix from looking like the start of another.
        prefix = f"{self._streams.prefix}--"
        return self._streams.mapped.get(word) or f"{prefix}{safe_name(word, 75 - len(prefix))}.fifo"

    async def _destination(self, word: str) -> str:
        if not (destination := self._destinations.get(word)):
            destination = self._destinations[word] = await self._call(self._locate, self._name(word))
        return destination

    async def _call(self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        call = partial(function, *arguments, **options)
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)

    def _make_client(self) -> Any:
        options = dict(self._client_options)
        config = Config(
            max_pool_connections=2 * _THREADS,
            connect_timeout=5,
            read_timeout=10,
            retries={"mode": "standard", "total_max_attempts": 1},  # the relay retries
        ).merge(options.pop("config", Config()))
        try:
            return boto3.Session(profile_name=self._profile).client(self.service, config=config, **options)
        except (BotoCoreError, ValueError) as error:
            raise ConfigurationError(
                f"Cannot make an AWS client: {error} A full URL is {self.service}://eu-west-1?profile=NAME."
            ) from error

    def _entry(self, message: Message[Any], *, fifo: bool) -> Entry:
        headers, body = _ENVELOPE.headers(message), ""
        with suppress(UnicodeDecodeError):
            body = message.body.decode()
        size = len(message.body)
        if not body or _NOT_TEXT.search(body):
            headers["bodyencoding"] = "base64"
            body = base64.b64encode(message.body).decode() or "="  # AWS refuses an empty body
            size = len(body)
        attributes = {_HEADERS: json.dumps(headers), "ce-type": message.topic}  # the type, for SNS filters
        fields: dict[str, Any] = {
            self.body_field: body,
            "MessageAttributes": {
                name: {"DataType": "String", "StringValue": value} for name, value in attributes.items()
            },
        }
        if fifo:
            group = message.key or message.id
            fields["MessageGroupId"] = group if _is_group_id(group) else digest(group)
            # Never the message's id: AWS would report a deliberate replay as sent, and drop it.
            fields["MessageDeduplicationId"] = uuid.uuid4().hex
        size += sum(len(name) + len("String") + len(value) for name, value in attributes.items())
        return Entry(message.id, size, fields)

    def _send(self, destination: str, entries: list[Entry]) -> dict[str, Exception]:
        numbered = [{"Id": str(place), **entry.fields} for place, entry in enumerate(entries)]
        try:
            reply = self._send_batch(destination, numbered)
        except (ClientError, BotoCoreError) as error:
            failure = self._failure(error.response["Error"]) if isinstance(error, ClientError) else error
            if isinstance(failure, Reject) and len(entries) > 1:  # one entry can fail the whole call
                return {
                    id_: why for entry in entries for id_, why in self._send(destination, [entry]).items()
                }
            return {entry.message_id: failure for entry in entries}
        stored = {each["Id"] for each in reply.get("Successful", ())}
        failed = {each["Id"]: each for each in reply.get("Failed", ())}
        return {
            entry.message_id: self._failure(failed.get(str(place), {}))
            for place, entry in enumerate(entries)
            if str(place) not in stored
        }

    def _failure(self, error: Mapping[str, Any]) -> Exception:
        code = error.get("Code", "no answer")
        reason = f"{self.service.upper()} refused the message ({code}): {error.get('Message', ''):.300}"
        permanent = _REFUSED.search(code) and "TopicArn" not in reason  # SNS has one code for all parameters
        return Reject(reason) if permanent else ConnectionError(reason)


def decode(received: Mapping[str, Any], word: str) -> Message[Any]:
    """A message from SQS, sent there directly or by SNS, with or without raw delivery."""
    body, message_id, system = received["Body"], received["MessageId"], received.get("Attributes", {})
    headers = {
        name: text(value.get("StringValue", value.get("BinaryValue")))
        for name, value in received.get("MessageAttributes", {}).items()
    }
    if not headers and '"TopicArn"' in body:
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            notice = json.loads(body)
            if notice["Type"] == "Notification" and isinstance(notice["Message"], str):
                unwrapped = {
                    name: text(each["Value"]) for name, each in notice.get("MessageAttributes", {}).items()
                }
                body, message_id, headers = notice["Message"], text(notice["MessageId"]), unwrapped
    if _HEADERS in headers:
        with suppress(ValueError, AttributeError, RecursionError):
            headers |= {name: text(value) for name, value in json.loads(headers[_HEADERS]).items()}
            del headers[_HEADERS]
    data = body.encode(errors="backslashreplace")
    if headers.get("bodyencoding") == "base64":
        with suppress(binascii.Error):
            data = b"" if data == b"=" else base64.b64decode(data, validate=True)
    return _ENVELOPE.message(
        headers,
        data,
        id=message_id,
        topic=word,
        key=None if "ce-id" in headers else system.get("MessageGroupId"),
        timestamp=int(system.get("SentTimestamp", 0)) / 1000,
    )

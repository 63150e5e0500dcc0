"""One connection to NATS, with the JetStream requests that the adapter needs."""

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import NoRespondersError

from relay.brokers.common import log

TIMEOUT = 10

Outgoing = tuple[str, bytes, dict[str, str]]  # subject, body, headers


class JetStreamError(ConnectionError):
    def __init__(self, error: Mapping[str, Any]) -> None:
        super().__init__(f"JetStream answered: {error.get('description')} ({error.get('err_code')})")
        self.code = error.get("err_code")


class Link:
    """It never reconnects, because the client would buffer, resend and lose messages unseen."""

    def __init__(self, api_prefix: str) -> None:
        self.client = Client()
        self.api_prefix = api_prefix
        self.on_close: set[Callable[[], object]] = set()
        self._last_error: Exception | None = None
        self._numbers = itertools.count()
        self._awaited: dict[str, tuple[dict[str, Msg], int, asyncio.Event]] = {}
        self._inbox = ""

    async def connect(self, options: Mapping[str, Any]) -> "Link":
        own = {"allow_reconnect": False, "error_cb": self._on_error, "closed_cb": self._on_closed}
        try:
            await self.client.connect(**{**options, **own})
            self._inbox = self.client.new_inbox()
            await self.client.subscribe(f"{self._inbox}.*.*", cb=self._on_reply)
        except BaseException as error:
            await self.close()
            if isinstance(error, Exception):
                raise ConnectionError(f"Cannot connect to NATS: {self._last_error or error!r}") from error
            raise
        return self

    async def close(self) -> None:
        with suppress(Exception):  # it is being thrown away, and may be dead already
            async with asyncio.timeout(2):
                await self.client.close()

    async def api(self, subject: str, /, **request: Any) -> Any:
        body = msgspec.json.encode(request) if request else b""
        try:
            reply = await self.client.request(f"{self.api_prefix}.{subject}", body, timeout=TIMEOUT / 2)
        except NoRespondersError:
            raise ConnectionError("JetStream does not answer. Start nats-server with -js.") from None
        answer = msgspec.json.decode(reply.data)
        if "error" in answer:
            raise JetStreamError(answer["error"])
        return answer

    async def listed(self, subject: str, field: str, /, **request: Any) -> list[Any]:
        items: list[Any] = []
        while True:
            page = await self.api(subject, offset=len(items), **request)
            items += page[field] or ()
            if not page[field] or len(items) >= page["total"]:
                return items

    async def store(self, messages: Sequence[Outgoing]) -> list[Exception | None]:
        """Publish all, and wait for every acknowledgement on one event instead of a future each."""
        number, done = str(next(self._numbers)), asyncio.Event()
        replies: dict[str, Msg] = {}
        self._awaited[number] = replies, len(messages), done
        self.on_close.add(done.set)
        try:
            publish, inbox = self.client.publish, f"{self._inbox}.{number}."
            for place, (subject, body, headers) in enumerate(messages):
                await publish(subject, body, f"{inbox}{place}", headers)
            with suppress(TimeoutError):
                async with asyncio.timeout(TIMEOUT if messages else 0):
                    await done.wait()
        finally:
            del self._awaited[number]
            self.on_close.discard(done.set)
        return [self._outcome(replies.get(str(place))) for place in range(len(messages))]

    def _outcome(self, reply: Msg | None) -> Exception | None:
        if reply is None:
            cause = self._last_error or ("the connection closed" if self.client.is_closed else "timeout")
            return ConnectionError(f"NATS did not acknowledge the message: {cause}")
        if b'"error"' in reply.data and (error := msgspec.json.decode(reply.data).get("error")):
            return JetStreamError(error)
        if b'"seq"' not in reply.data:
            return ConnectionError("No JetStream stream takes the message's subject.")
        return None

    async def _on_reply(self, reply: Msg) -> None:
        _, number, place = reply.subject.rsplit(".", 2)
        if awaited := self._awaited.get(number):
            replies, expected, done = awaited
            replies[place] = reply
            if len(replies) == expected:
                done.set()

    async def _on_error(self, error: Exception) -> None:
        self._last_error = error  # a missing permission is reported only here
        log.debug("NATS: %s", error)

    async def _on_closed(self) -> None:
        for callback in list(self.on_close):
            callback()

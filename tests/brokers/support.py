"""Broker URLs with names of their own, a webhook receiver, and clean-up by each broker's plain client."""

import asyncio
import base64
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

import aio_pika
import boto3
import nats
import redis

from relay.brokers import from_url
from relay.brokers.conformance import collect, opened, send
from relay.brokers.names import safe_name
from tests.support.own_servers import AWS_LOGIN

SECRET = "whsec_" + base64.b64encode(b"\xfb\xef\xbe" * 8 + b"\xff").decode()  # with "+", "/" and "="
GROUPS = ("billing", "saga:Mail room.é", "ledger", "audit")


def with_options(url, options):
    return f"{url}{'&' if '?' in url else '?'}{options}"


def aws_url(service, endpoint):
    if urlsplit(endpoint).hostname not in ("127.0.0.1", "localhost"):
        raise ValueError("The tests use AWS stand-ins on loopback only.")
    return f"{service}://testing:testing@us-east-1?endpoint_url={endpoint}"


def aws_client(service, endpoint):
    return boto3.client(service, endpoint_url=endpoint, **AWS_LOGIN)


def clean_up(kind, url, prefix, groups=GROUPS):
    async def rabbitmq():
        async with await aio_pika.connect(url) as connection:
            channel = await connection.channel()
            for name in (*(f"{prefix}.{safe_name(group, 80)}" for group in groups), f"{prefix}_legacy"):
                await channel.queue_delete(name)
            for name in (prefix, f"{prefix}_legacy"):
                await channel.exchange_delete(name)

    async def jetstream():
        async with await nats.connect(url) as client:
            for stream in await client.jetstream().streams_info():
                if stream.config.name.startswith(prefix):
                    await client.jetstream().delete_stream(stream.config.name)

    if kind == "redis":
        with redis.Redis.from_url(url) as client:
            for key in client.scan_iter(f"{prefix}*", count=5000):
                client.delete(key)
    elif kind in ("rabbitmq", "nats"):
        asyncio.run(rabbitmq() if kind == "rabbitmq" else jetstream())


def subscribe(url, patterns=("order.#",), group="billing"):
    return call(url, "subscribe", group, patterns)


def call(url, method, *arguments):
    async def run():
        async with opened(from_url(url)) as broker:
            return await getattr(broker, method)(*arguments)

    return asyncio.run(run())


def publish_all(url, messages):
    async def run():
        async with opened(from_url(url)) as broker:
            await send(broker, messages)

    asyncio.run(run())


def read_all(url, wanted, patterns=("order.#",), group="billing"):
    async def run():
        async with opened(from_url(url)) as broker, broker.consume(group, patterns) as consumer:
            return await collect(consumer, wanted)

    return asyncio.run(run())


def peek(url, count, patterns=("order.#",)):
    """Receive without acknowledging."""

    async def run():
        async with opened(from_url(url)) as broker, broker.consume("billing", patterns) as consumer:
            got = []
            while len(got) < count:
                batch = await consumer.receive(100, 30)
                assert batch, f"only {len(got)} of {count} came"
                got += batch
            return got

    return asyncio.run(run())


class Request(NamedTuple):
    path: str
    headers: dict
    body: bytes


class Receiver(ThreadingHTTPServer):
    """Records requests. `answer(request)` gives the status, the headers and the body."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}/hook"
        self.url = f"{self.endpoint}#secret={SECRET}"
        self.requests, self.accepted = [], []
        self.answer = lambda request: (413 if len(request.body) > 500_000 else 204, {}, b"")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        length = int(self.headers["content-length"])
        request = Request(self.path, dict(self.headers), self.rfile.read(length))
        if len(request.body) < length:
            return
        self.server.requests.append(request)
        status, headers, body = self.server.answer(request)
        if status < 300:
            self.server.accepted.append(request)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with suppress(OSError):  # the sender may hang up
            super().handle()

    def log_message(self, *_):
        pass


@contextmanager
def receiving(tls=None):
    with Receiver() as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

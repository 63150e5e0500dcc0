"""How close the relay comes to what each broker's client and the database allow.

    python -m benchmarks.brokers [--messages 30000] [--rounds 3] [BROKER ...]

The ceiling is the slower of two rates from the same round: the bare client sending batches of ready-made
messages, with the same headers as ours, and the relay draining to a broker that does nothing. Rates are
messages per second, and each figure is the median of the rounds. Kafka, SQS and SNS are stand-ins, and the
webhook's receiver does nothing, so those rows show the cost on our side only.
"""

import argparse
import asyncio
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import aio_pika
import aiohttp
import aiohttp.web
import confluent_kafka
import nats
import redis.asyncio
import uvloop

from benchmarks.trials import Nothing, payload, scratch, settle_down, write_backlog
from outbox import Broker, Message
from relay import Relay
from relay.brokers import from_url
from relay.brokers.conformance import message
from relay.brokers.envelope import Envelope
from tests.brokers.support import SECRET, aws_client, aws_url, call, clean_up, subscribe, with_options
from tests.support.own_servers import mock_aws, mock_kafka
from tests.support.servers import free_port, is_listening, server_url, unique_name, wait_until

BODY = json.dumps(payload(1)).encode()
HEADERS = Envelope().headers(message(key="order:1234"))
BATCH = 1000
SHARE = {
    "redis": 1,
    "nats": 1,
    "kafka": 1,
    "rabbitmq": 1 / 3,
    "webhook": 1 / 5,
    "sqs": 1 / 100,
    "sns": 1 / 100,
}
"""The part of --messages that each broker gets, so that the slow ones end."""

Headers = Mapping[str, Any]


class Stopwatch:
    seconds = 0.0

    def __enter__(self) -> None:
        self.seconds = -time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter()


def batches(count: int, size: int = BATCH) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


async def bare_redis(server: str, prefix: str, count: int, headers: Headers, watch: Stopwatch) -> None:
    fields: Any = {"data": BODY, **headers}
    async with redis.asyncio.Redis.from_url(server) as client:
        with watch:
            for batch in batches(count):
                pipeline = client.pipeline(transaction=False)
                for _ in batch:
                    pipeline.xadd(f"{prefix}.order", fields)
                await pipeline.execute()


async def bare_nats(server: str, prefix: str, count: int, headers: Headers, watch: Stopwatch) -> None:
    async with await nats.connect(server) as client:
        send, subject = client.jetstream().publish_async, f"{prefix}.order.placed"
        with watch:
            for batch in batches(count):
                await asyncio.gather(
                    *[await send(subject, BODY, headers=dict(headers) or None) for _ in batch]
                )


async def bare_rabbitmq(server: str, prefix: str, count: int, headers: Headers, watch: Stopwatch) -> None:
    async with await aio_pika.connect(server) as connection:
        send = (await (await connection.channel(on_return_raises=True)).get_exchange(prefix)).publish
        with watch:
            for batch in batches(count):
                made = [aio_pika.Message(BODY, headers=dict(headers), delivery_mode=2) for _ in batch]
                await asyncio.gather(*[send(each, "order.placed") for each in made])


async def bare_kafka(server: str, prefix: str, count: int, headers: Headers, watch: Stopwatch) -> None:
    config = {"bootstrap.servers": server.removeprefix("kafka://"), "enable.idempotence": True}
    producer: Any = confluent_kafka.Producer(config)
    producer.produce(f"{prefix}.order", BODY)
    producer.flush()
    with watch:
        for batch in batches(count):
            for number in batch:
                producer.produce(
                    f"{prefix}.order", BODY, str(number), headers=headers, on_delivery=lambda *_: None
                )
            producer.flush()


async def bare_webhook(server: str, prefix: str, count: int, headers: Headers, watch: Stopwatch) -> None:
    async with aiohttp.ClientSession() as session:

        async def post() -> None:
            async with session.post(server, data=BODY, headers=headers) as response:
                response.raise_for_status()

        with watch:
            for batch in batches(count, 50):
                await asyncio.gather(*[post() for _ in batch])


async def bare_aws(server: str, prefix: str, count: int, headers: Headers, watch: Stopwatch) -> None:
    service, name = server[:3], f"{prefix}--order.fifo"
    client = aws_client(service, server.partition("endpoint_url=")[2])
    attributes = {"cloudevent": {"DataType": "String", "StringValue": json.dumps(headers)}} if headers else {}

    def send(batch: range) -> None:
        entries = [
            {
                **dict.fromkeys(("Id", "MessageGroupId", "MessageDeduplicationId"), str(number)),
                "MessageAttributes": attributes,
                "MessageBody" if service == "sqs" else "Message": BODY.decode(),
            }
            for number in batch
        ]
        if service == "sqs":
            client.send_message_batch(QueueUrl=name, Entries=entries)
        else:
            client.publish_batch(
                TopicArn=f"arn:aws:sns:us-east-1:123456789012:{name}", PublishBatchRequestEntries=entries
            )

    with ThreadPoolExecutor(10) as threads, watch:
        list(threads.map(send, batches(count, 10)))


BARE = {
    "redis": bare_redis,
    "nats": bare_nats,
    "rabbitmq": bare_rabbitmq,
    "kafka": bare_kafka,
    "webhook": bare_webhook,
    "sqs": bare_aws,
    "sns": bare_aws,
}


def drain(broker: Broker, count: int, routes: Mapping[str, str] | None = None) -> float:
    """The relay's rate, from the start of its first publish to the end of its last."""
    send, moments, sent = broker.publish, [], 0

    async def timed(messages: Sequence[Message[Any]]) -> Any:
        nonlocal sent
        moments.append(time.perf_counter())
        if failures := await send(messages):
            raise SystemExit(f"The broker refused messages: {next(iter(failures.values()))}")
        moments.append(time.perf_counter())
        sent += len(messages)
        if sent >= count:
            app.stop()

    async def warm_up() -> None:  # as the bare client, which connects before it is timed
        await open_broker()
        await send([message()])

    open_broker = broker.open
    broker.publish, broker.open = timed, warm_up  # type: ignore[method-assign]
    with scratch() as (url, engine):
        write_backlog(
            engine, count, keys=count, topics=["order.placed", *(["audit.logged"] if routes else [])]
        )
        settle_down(engine)
        app = Relay(url, broker=broker, routes=routes)
        app.run()
    return count / (moments[-1] - moments[0])


def consume(broker: str, count: int) -> float:
    """What `drain` has left in the broker, from the handler's first batch to its last."""
    batches: list[tuple[float, int]] = []
    with scratch() as (url, _):
        app = Relay(url, broker=broker)

        @app.handler("order.#", group="billing", batch=1000)
        def handle(session: Any, messages: Any) -> None:
            batches.append((time.perf_counter(), len(messages)))

        app.run(until_idle=True)
    handled = sum(size for _, size in batches)
    assert handled >= count
    return (handled - batches[0][1]) / (batches[-1][0] - batches[0][0])


def receive_webhooks(port: int) -> None:
    async def accept(request: aiohttp.web.Request) -> aiohttp.web.Response:
        await request.read()
        return aiohttp.web.Response(status=204)

    application = aiohttp.web.Application()
    application.router.add_post("/", accept)
    aiohttp.web.run_app(application, host="127.0.0.1", port=port, print=None, backlog=1024)


def start(kind: str, folder: Path, stack: ExitStack) -> str:
    if kind == "kafka":
        return str(stack.enter_context(mock_kafka()))
    if kind in ("sqs", "sns"):
        return str(aws_url(kind, stack.enter_context(mock_aws(folder))))
    if kind != "webhook":
        return str(server_url(kind))
    port = free_port()
    receiver = multiprocessing.get_context("spawn").Process(target=receive_webhooks, args=(port,))
    receiver.start()
    stack.callback(receiver.kill)
    wait_until(lambda: is_listening("127.0.0.1", port))
    return f"http://127.0.0.1:{port}/"


@contextmanager
def topology(kind: str, server: str) -> Iterator[tuple[str, str]]:
    """Yield a new prefix with its stream made, and the URL that uses it."""
    prefix = unique_name()
    url = f"{server}#secret={SECRET}" if kind == "webhook" else with_options(server, f"prefix={prefix}")
    if kind == "sns":
        call(url, "publish", [message()])
        sns = aws_client("sns", server.partition("endpoint_url=")[2])
        for topic in sns.list_topics()["Topics"]:
            queue = f"{prefix}.fifo"
            aws_client("sqs", sns.meta.endpoint_url).create_queue(
                QueueName=queue, Attributes={"FifoQueue": "true"}
            )
            sns.subscribe(**topic, Protocol="sqs", Endpoint=f"arn:aws:sqs:us-east-1:123456789012:{queue}")
    elif kind != "webhook":
        subscribe(url)
    try:
        yield prefix, url
    finally:
        clean_up(kind, server, prefix)


def one_round(kind: str, server: str, messages: int) -> dict[str, float]:
    count = max(10, round(messages * SHARE[kind]))
    figures = {}
    for name, headers in (("bare, no headers", {}), ("bare", HEADERS)):
        with topology(kind, server) as (prefix, _):
            uvloop.run(BARE[kind](server, prefix, count, headers, watch := Stopwatch()))
        figures[name] = count / watch.seconds
    figures["no-op drain"] = drain(Nothing(), messages)
    with topology(kind, server) as (_, url):
        figures["relay"] = drain(from_url(url), count)
        if from_url(url).can_consume:
            figures["from it to a batch handler"] = consume(url, count)
    figures["% of ceiling"] = 100 * figures["relay"] / min(figures["bare"], figures["no-op drain"])
    return figures


def beside_a_dead_route(messages: int) -> dict[str, float]:
    """The rate into Redis while as many messages take a second route, whose broker is up or down."""
    figures, server = {}, server_url("redis")
    for name, other in (("other up", server), ("other down", f"redis://127.0.0.1:{free_port()}")):
        with topology("redis", server) as (prefix, url):
            routes = {"audit.#": with_options(other, f"prefix={prefix}_audit")}
            figures[name] = drain(from_url(url), messages, routes)
    return figures


def report(name: str, rounds: int, measure: Callable[..., dict[str, float]], *arguments: Any) -> None:
    results = [measure(*arguments) for _ in range(rounds)]
    medians = {figure: statistics.median(result[figure] for result in results) for figure in results[0]}
    print(f"{name:9}", " | ".join(f"{figure}: {value:,.0f}" for figure, value in medians.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("brokers", nargs="*", metavar="BROKER", help=f"{', '.join(SHARE)}, or routes")
    parser.add_argument("--messages", type=int, default=30_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.brokers) - {*SHARE, "routes"}:
        parser.error(f"unknown broker {unknown.pop()!r}: use {', '.join(SHARE)} or routes")
    for kind in arguments.brokers or [*SHARE, "routes"]:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if kind == "routes":
                report(kind, arguments.rounds, beside_a_dead_route, arguments.messages)
            else:
                server = start(kind, folder, stack)
                report(kind, arguments.rounds, one_round, kind, server, arguments.messages)


if __name__ == "__main__":
    main()

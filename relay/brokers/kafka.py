"""Kafka: a topic per first word, partitioned by the message's key."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient, ConfigResource  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from outbox.broker import Broker, Consumer
from outbox.errors import ConfigurationError
from outbox.message import Message
from outbox.outcomes import Reject
from outbox.topics import stream_of
from relay.brokers.common import with_outages
from relay.brokers.kafka_consumer import ENVELOPE, TIMEOUT, KafkaConsumer
from relay.brokers.names import Streams
from relay.brokers.urls import BrokerUrl

_TLS_OPTIONS = {
    "cafile": "ssl.ca.location",
    "certfile": "ssl.certificate.location",
    "keyfile": "ssl.key.location",
}
_PRODUCER_DEFAULTS = {
    "enable.idempotence": True,  # which implies acks=all
    "partitioner": "murmur2_random",  # as in Java, so that a foreign producer's keys land with ours
    "message.timeout.ms": 10_000,
    "linger.ms": 1,
}
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)


class KafkaBroker(Broker):
    """`kafka://[user:password@]host[:port][,host...]`, or `kafkas://` for TLS.

    Options with a dot in their name, and `client_options`, are librdkafka's.
    """

    kind = "kafka"

    def __init__(
        self,
        url: str,
        *,
        prefix: str = "outbox",
        streams: Mapping[str, str] | None = None,
        create: bool = True,
        client_options: Mapping[str, Any] | None = None,
    ) -> None:
        address = BrokerUrl(url, ("kafka", "kafkas"), several_hosts=True)
        address.require_host()
        address.refuse_path()
        options = address.options
        self._streams = Streams(options, prefix, streams, legal="[A-Za-z0-9._-]{1,249}")
        self._create = options.flag("create", create)
        secure = address.scheme == "kafkas"
        login = {"sasl.mechanism": "PLAIN", "sasl.username": address.user, "sasl.password": address.password}
        self._config: dict[str, Any] = {
            "bootstrap.servers": ",".join(address.hosts),
            "client.id": "sagabox",
            "security.protocol": ("sasl_" if address.user else "") + ("ssl" if secure else "plaintext"),
            "allow.auto.create.topics": self._create,
            "reconnect.backoff.max.ms": 2000,
            **(login if address.user else {}),
            **{_TLS_OPTIONS[name]: file for name, file in address.tls_files("kafkas", secure=secure).items()},
            **options.dotted(),
            **(client_options or {}),
        }
        options.refuse_unknown()
        _check(self._config)
        self._sender: _Sender | None = None
        self._topics: set[str] = set()

    async def open(self) -> None:
        await self._metadata()

    async def close(self) -> None:
        sender, self._sender = self._sender, None
        if sender is not None:
            await asyncio.to_thread(sender.stop)

    async def publish(self, messages: Sequence[Message[Any]]) -> Mapping[str, Exception] | None:
        names = {topic: self._streams.name(stream_of(topic)) for topic in {each.topic for each in messages}}
        await self._ensure(names.values())
        sender = self._live_sender()
        errors = await sender.send(messages, names)
        # The broker refuses a whole record batch for one record's fault, so only a lone refusal counts.
        if len(messages) > 1:
            for message in messages:
                if message.id in errors and errors[message.id].code() in (
                    *_TOO_LARGE,
                    KafkaError.INVALID_RECORD,
                ):
                    del errors[message.id]
                    errors |= await sender.send([message], names)
        failures: dict[str, Exception] = {}
        outages: dict[str, Exception] = {}
        for message_id, error in errors.items():
            if error.code() in _TOO_LARGE:
                failures[message_id] = Reject(
                    "The message is too large for Kafka. Send a reference to the data, or raise both the "
                    "option message.max.bytes and the topic's max.message.bytes."
                )
            elif error.code() == KafkaError.INVALID_RECORD:
                failures[message_id] = Reject(f"Kafka refused the record: {error.str()}")
            else:
                outages[message_id] = ConnectionError(f"Kafka did not store the message: {error.str()}")
                self._topics.clear()
        return with_outages(failures, outages, len(messages))

    async def subscribe(self, group: str, patterns: Sequence[str]) -> None:
        await self._ensure(self._streams.needed(patterns))  # the log keeps everything for every group

    async def unsubscribe(self, group: str, patterns: Sequence[str], kept: Sequence[str]) -> None:
        """Kafka keeps nothing on a group's behalf, and forgets its offsets by itself."""

    @asynccontextmanager
    async def consume(self, group: str, patterns: Sequence[str]) -> AsyncIterator[Consumer]:
        config = {**self._config, "group.id": f"{self._streams.prefix}.{group}"}
        consumer = KafkaConsumer(config, self._streams, patterns)
        try:
            yield consumer
        finally:
            await consumer.close()

    async def diagnose(self) -> Sequence[str]:
        topics = (await self._metadata()).topics
        ours = self._streams.needed(["#"], self._streams.words_in(topics)).keys() & topics.keys()
        risks = []
        for topic, settings in sorted((await asyncio.to_thread(self._settings, ours)).items()):
            copies = min((len(each.replicas) for each in topics[topic].partitions.values()), default=0)
            risks += _risks(topic, copies, settings)
        return risks

    def _settings(self, topics: Iterable[str]) -> dict[str, dict[str, str]]:
        settings: dict[str, dict[str, str]] = {topic: {} for topic in topics}
        if settings:
            admin = AdminClient(_quiet(self._config))
            resources = [ConfigResource(ConfigResource.Type.TOPIC, topic) for topic in settings]
            for resource, answer in admin.describe_configs(resources, request_timeout=3).items():
                with suppress(KafkaException):  # reading settings takes a permission of its own
                    settings[resource.name] = {name: entry.value for name, entry in answer.result().items()}
        return settings

    def _live_sender(self) -> "_Sender":
        if self._sender is None or self._sender.failed:
            self._sender = _Sender({**_PRODUCER_DEFAULTS, **self._config})
        return self._sender

    async def _metadata(self, topic: str | None = None) -> Any:
        sender = self._live_sender()
        try:
            return await asyncio.to_thread(sender.producer.list_topics, topic, TIMEOUT)
        except KafkaException as error:
            sender.poll()  # which reports the cause
            raise ConnectionError(
                f"Cannot reach Kafka: {sender.last_error or error.args[0].str()}"
            ) from error

    async def _ensure(self, topics: Iterable[str]) -> None:
        for topic in set(topics) - self._topics:
            # Asking is enough where the cluster creates topics by itself.
            error = (await self._metadata(topic)).topics[topic].error
            if error is not None and error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                if not self._create:
                    raise ConfigurationError(
                        f"Kafka has no topic {topic!r}. Create it, or drop create=false."
                    )
                await asyncio.to_thread(self._add_topic, topic)
            self._topics.add(topic)

    def _add_topic(self, topic: str) -> None:
        admin = AdminClient(_quiet(self._config))
        try:  # with the cluster's default partitions and replicas
            admin.create_topics([NewTopic(topic, -1, -1)], request_timeout=TIMEOUT)[topic].result()
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise


class _Sender:
    """A producer, polled on the event loop: a polling thread would fight for the GIL at every report."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.failed = False
        self.last_error = ""
        self.producer: Any = Producer({**_quiet(config), "error_cb": self._on_error})

    async def send(self, messages: Sequence[Message[Any]], topics: Mapping[str, str]) -> dict[str, Any]:
        reports: dict[str, Any] = {}

        def report(message_id: str, error: Any, _: object) -> None:
            reports[message_id] = error

        produce, headers = self.producer.produce, ENVELOPE.headers
        for message in messages:
            try:
                produce(
                    topics[message.topic],
                    message.body,
                    message.key,
                    -1,
                    partial(report, message.id),
                    headers=headers(message),
                )
            except KafkaException as error:
                reports[message.id] = error.args[0]
                self.failed |= error.args[0].code() == KafkaError._FATAL
            except BufferError:
                reports[message.id] = KafkaError(KafkaError._QUEUE_FULL)
        pause, expected = 0.001, len({message.id for message in messages})
        while len(reports) < expected:
            await asyncio.sleep(pause)
            pause = min(pause * 1.2, 0.05)
            self.poll()
        return {message_id: error for message_id, error in reports.items() if error is not None}

    def poll(self) -> None:
        try:
            self.producer.poll(0)
        except KafkaException as error:  # only a fatal error is raised
            self.failed, self.last_error = True, error.args[0].str()
        if self.failed:
            raise ConnectionError(f"The Kafka producer failed, and will be replaced: {self.last_error}")

    def stop(self) -> None:
        self.producer.purge()
        with suppress(KafkaException):
            self.producer.flush(1)

    def _on_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:  # which would hide the cause
            self.last_error = error.str()


def _quiet(config: Mapping[str, Any]) -> dict[str, Any]:
    """librdkafka writes each failed connection to stderr. The relay reports outages itself."""
    return {"log_level": 2, **config}


def _check(config: Mapping[str, Any]) -> None:
    """Have librdkafka check the options. Given no servers, it connects to nothing."""
    for name in ("acks", "request.required.acks"):
        if str(config.get(name, "all")).lower() not in ("all", "-1"):
            raise ConfigurationError(
                f"With {name}={config[name]} Kafka may lose what it accepted. Use 'all'."
            )
    if str(config.get("delivery.report.only.error")).lower() in ("true", "1"):
        raise ConfigurationError(
            "The relay waits for every delivery report. Drop delivery.report.only.error."
        )
    offline = {name: value for name, value in config.items() if name != "metadata.broker.list"}
    try:
        Producer(_quiet({**_PRODUCER_DEFAULTS, **offline, "bootstrap.servers": ""}))
    except KafkaException as error:
        raise ConfigurationError(f"Kafka's client refuses an option: {error.args[0].str()}") from None


def _risks(topic: str, copies: int, settings: Mapping[str, str]) -> list[str]:
    findings = {
        "has fewer than three replicas, and Kafka acknowledges before it writes to disk. Use three.": copies
        < 3,
        "has min.insync.replicas=1, so one failed broker can lose acknowledged messages. Set it to 2.": (
            settings.get("min.insync.replicas") == "1"
        ),
        "allows unclean leader election, which discards acknowledged messages. Turn it off.": (
            settings.get("unclean.leader.election.enable") == "true"
        ),
        "is compacted, which keeps only the last message of each key. Set cleanup.policy=delete.": (
            "compact" in settings.get("cleanup.policy", "")
        ),
    }
    return [f"The Kafka topic {topic!r} {risk}" for risk, found in findings.items() if found]

"""Amazon SNS, for publishing: a FIFO topic per first word."""

import time
from collections.abc import Sequence
from typing import Any

from botocore.exceptions import ClientError

from outbox.errors import ConfigurationError
from outbox.outcomes import Unrouted
from relay.brokers.aws import AwsBroker, Entry


class SnsBroker(AwsBroker):
    """`sns://[key id:secret@][region]`. To consume, subscribe a queue to the topic and read it by `sqs://`."""

    service = "sns"
    body_field = "Message"
    default_max_size = 256 * 1024

    async def diagnose(self) -> Sequence[str]:
        return await self._call(self._diagnose)

    def _diagnose(self) -> list[str]:
        mapped = set(self._streams.mapped.values())
        return [
            f"The SNS topic {name!r} has no subscription, so its messages become dead letters. "
            "Subscribe a queue to it."
            for name, arn in self._topics().items()
            if (name.startswith(f"{self._streams.prefix}--") or mapped & {name, arn})
            and not self._has_subscribers(arn)
        ]

    def _init_service(self) -> None:
        self._subscribed_until: dict[str, float] = {}

    def _send(self, destination: str, entries: list[Entry]) -> dict[str, Exception]:
        heard = self._has_subscribers(destination)
        failures = super()._send(destination, entries)
        if heard:
            return failures
        nobody = f"The SNS topic {destination} has no subscription. Add one, then redrive."
        return {entry.message_id: failures.get(entry.message_id) or Unrouted(nobody) for entry in entries}

    def _has_subscribers(self, arn: str) -> bool:
        if time.monotonic() > self._subscribed_until.get(arn, 0):
            try:
                if not self._client.list_subscriptions_by_topic(TopicArn=arn)["Subscriptions"]:
                    return False
            except ClientError as error:
                if (
                    error.response["Error"]["Code"] != "AuthorizationError"
                ):  # we may only be allowed to publish
                    raise
            self._subscribed_until[arn] = time.monotonic() + 60
        return True

    def _topics(self) -> dict[str, str]:
        arns = self._client.get_paginator("list_topics").paginate().search("Topics[].TopicArn")
        return {arn.rpartition(":")[2]: arn for arn in arns if arn}

    def _locate(self, name: str) -> str:
        if name.startswith("arn:"):
            return name
        if arn := self._topics().get(name):
            return arn
        if not self._create:
            raise ConfigurationError(f"SNS has no topic {name!r}. Create it, or drop create=false.")
        attributes = {"FifoTopic": "true"} if name.endswith(".fifo") else {}
        return str(self._client.create_topic(Name=name, Attributes=attributes)["TopicArn"])

    def _send_batch(self, destination: str, entries: list[dict[str, Any]]) -> Any:
        return self._client.publish_batch(TopicArn=destination, PublishBatchRequestEntries=entries)

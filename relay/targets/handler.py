"""Running a handler."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from outbox.outcomes import RetryLater
from outbox.resilience.gate import Admission, Gate
from outbox.store.settling import Fenced
from relay.delivery.errors import Conflict, Outage
from relay.delivery.target import Delivery, Target, call, within
from relay.delivery.transactions import as_given
from relay.delivery.verdicts import is_last_attempt
from relay.targets.signatures import Signature


class HandlerTarget(Target):
    runs_user_code = True

    def __init__(self, signature: Signature, gate: Gate, *, batch: int | None, timeout: float) -> None:
        self._signature, self.gate, self.timeout = signature, gate, timeout
        self.shares_trips = not (signature.is_async or batch or gate.waits or gate.policy.fallback)
        self.needs_async_engine = signature.is_async and signature.session_at is not None
        self.takes_runs = batch is not None
        self.batch_size = min(batch or 1, gate.batch_limit or batch or 1)

    async def deliver(self, delivery: Delivery) -> None:
        count, attempt = len(delivery.messages), delivery.messages[0].attempt
        argument = self._argument(delivery)
        database = delivery.store.database.store
        try:
            async with self.gate.admit(
                count, attempt=attempt, timeout=self.timeout, database=database, wanted=delivery.wanted
            ) as entry:
                try:
                    await self._run(self.gate.function, argument, delivery, entry)
                except (Outage, Conflict, Fenced):
                    entry.no_verdict()
                    raise
        except (Outage, Conflict, Fenced, RetryLater):
            raise
        except Exception as error:
            spent = count == 1 and is_last_attempt(self.retry, attempt, error)
            if not spent or (fallback := self.gate.fallback(error)) is None:
                raise
            await self._run(fallback, self._argument(delivery), delivery, None)

    def _argument(self, delivery: Delivery) -> object:
        payload_type = self._signature.payload_type
        messages = [message.typed(payload_type) for message in delivery.messages]
        if payload_type is not Any:
            for message in messages:
                message.payload  # noqa: B018 - one that does not fit is rejected before the handler runs
        return messages if self.takes_runs else messages[0]

    async def _run(
        self, function: Callable[..., Any], argument: object, delivery: Delivery, entry: Admission | None
    ) -> None:
        signature, timeout, name = self._signature, self.timeout, f"The handler {self._signature.name}"
        if signature.is_async and signature.session_at is None:
            await within(timeout, function(argument))
            return

        def work() -> None:
            if signature.session_at is None:
                call(function, [argument], {}, name)
                return
            with delivery.transaction(timeout=timeout, is_async=signature.is_async) as session:
                call(function, signature.arguments(as_given(session), argument), {}, name)
                delivery.finish(session)

        ended: Future[None] | None = None
        if entry and self.gate.waits and not signature.is_async:
            entry.hold_until(ended := Future())
        await delivery.run(work, is_async=signature.is_async, timeout=timeout, ended=ended)

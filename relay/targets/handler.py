"""Running a handler."""

import inspect
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from outbox.errors import UsageError
from outbox.outcomes import RetryLater
from outbox.resilience.gate import Admission, Gate
from outbox.store.settling import Fenced
from relay.delivery.errors import Conflict, Outage
from relay.delivery.target import Delivery, Target, within
from relay.delivery.verdicts import is_last_attempt
from relay.targets.signatures import Signature


class HandlerTarget(Target):
    runs_user_code = True

    def __init__(self, signature: Signature, gate: Gate, *, batch: int | None, timeout: float) -> None:
        self._signature, self.gate, self._timeout = signature, gate, timeout
        self.takes_runs = batch is not None
        self.batch_size = min(batch or 1, gate.batch_limit or batch or 1)

    async def deliver(self, delivery: Delivery) -> None:
        count, attempt = len(delivery.messages), delivery.messages[0].attempt
        argument = self._argument(delivery)
        database = delivery.store.database.store
        try:
            async with self.gate.admit(
                count, attempt=attempt, timeout=self._timeout, database=database, wanted=delivery.wanted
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
        signature, timeout = self._signature, self._timeout

        async def run_async() -> None:
            if signature.session_at is None:
                await function(argument)
                return
            async with delivery.async_transaction(timeout=timeout) as session:
                await function(*signature.arguments(session, argument))
                await session.run_sync(delivery.finish)

        def run_sync() -> None:
            if signature.session_at is None:
                self._refuse_coroutine(function(argument))
                return
            with delivery.transaction(timeout=timeout) as session:
                self._refuse_coroutine(function(*signature.arguments(session, argument)))
                delivery.finish(session)

        if signature.is_async:
            await within(timeout, run_async())
            return
        ended: Future[None] | None = None
        if entry and self.gate.waits:
            entry.hold_until(ended := Future())
        await delivery.on_thread(run_sync, timeout=timeout, ended=ended)

    def _refuse_coroutine(self, result: object) -> None:
        if inspect.iscoroutine(result):
            result.close()
            raise UsageError(
                f"The handler {self._signature.name} is a `def` that returned a coroutine, so its work never "
                "ran. Make it, or the decorator around it, an `async def`."
            )

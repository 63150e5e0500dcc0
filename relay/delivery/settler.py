"""Records in bulk that a lane's messages are done, while the next ones go out."""

import asyncio
import logging
from typing import TYPE_CHECKING

import sqlalchemy as sa

from outbox.store import history, settling
from outbox.store.rows import Stored
from outbox.store.settling import Claim, Fenced
from relay.delivery.errors import summary
from relay.delivery.waiting import nudged

if TYPE_CHECKING:
    from relay.delivery.lane import Lane

log = logging.getLogger("relay")

_LINGER_SECONDS = 0.025
"""A trickle of messages shares one commit and one history row."""


async def settle(lane: "Lane", *, keeps_history: bool, plenty: int) -> None:
    window = lane.window

    def record(connection: sa.Connection, claim: Claim, sent: list[Stored], expired: list[Stored]) -> None:
        if keeps_history:
            history.record(connection, lane.name, "sent", sent)
        history.record(connection, lane.name, "expired", expired)
        settling.remove(connection, claim, sent + expired)

    while True:
        await nudged(window.to_settle)
        if len(window.finished) < plenty:
            await nudged(window.wants_room, _LINGER_SECONDS)
        claim, finished, expired = lane.claim, window.finished[:], window.expired[:]
        ours = [[m for m in batch if m.part in claim.epochs] for batch in (finished, expired)]
        fenced = False
        try:
            if any(ours):
                await lane.store.transact(record, claim, *ours)
        except Fenced:
            fenced = True
        except Exception as error:
            # They stay, so that a short outage causes no duplicates.
            log.warning("%s: delivered messages could not be settled yet: %s", lane.name, summary(error))
            await asyncio.sleep(0.5)
            window.to_settle.set()
            continue
        del window.finished[: len(finished)], window.expired[: len(expired)]
        window.drop(finished + expired)
        if fenced:
            window.forget_queued()
            lane.membership.doubt()

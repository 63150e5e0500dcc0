"""Taking messages out of a lane, fenced by the lease under which they were read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from outbox.errors import SagaboxError
from outbox.store.dialects import Dialect
from outbox.store.rows import Stored
from outbox.store.statements import Statement
from outbox.tables import leases, messages


class Fenced(SagaboxError):
    """The lease has passed on, or someone else has settled the message. Roll back."""


@dataclass(frozen=True, slots=True)
class Claim:
    """The partitions of a lane or other duty that a relay holds, each with its epoch."""

    duty: str
    epochs: Mapping[int, int]

    def values(self, parts: Sequence[int]) -> dict[str, Any]:
        """The parameters of `still_held`."""
        try:
            total = sum(self.epochs[part] for part in parts)
        except KeyError:
            raise Fenced(f"A partition of {self.duty} has passed to another relay.") from None
        return {"lease_duty": self.duty, "lease_parts": parts, "lease_epochs": total}


def still_held(sql: Dialect) -> sa.ColumnElement[bool]:
    """A condition for any statement. Epochs only grow, so an equal sum means that none has changed."""
    total = sa.select(sa.func.sum(leases.c.epoch)).where(_claimed(sql)).scalar_subquery()
    return total == sa.bindparam("lease_epochs", type_=sa.BigInteger())


def _claimed(sql: Dialect) -> sa.ColumnElement[bool]:
    return (leases.c.duty == sa.bindparam("lease_duty")) & sql.among(leases.c.part, "lease_parts")


def fence(connection: sa.Connection, claim: Claim, parts: Sequence[int]) -> None:
    """Check the lease, and keep it from passing on until this transaction ends."""
    values = claim.values(parts)
    if sum(_lock_leases(connection, **values).scalars()) != values["lease_epochs"]:
        raise Fenced(f"A partition of {claim.duty} has passed to another relay.")


@Statement
def _lock_leases(sql: Dialect) -> sa.Executable:
    return sa.select(leases.c.epoch).where(_claimed(sql)).order_by(leases.c.part).with_for_update()


def choose(lane: str, batch: Sequence[Stored]) -> dict[str, Any]:
    """The parameters of `chosen`."""
    seqs = [message.seq for message in batch]
    return {"from_lane": lane, "seqs": seqs, "low": min(seqs), "high": max(seqs)}


def chosen(sql: Dialect) -> sa.ColumnElement[bool]:
    by_seq = sql.among(messages.c.seq, "seqs")
    if sql.name != "postgresql":
        return by_seq  # the primary key
    # The range bounds the scan even if the planner takes the list for a mere filter.
    in_range = messages.c.seq.between(sa.bindparam("low"), sa.bindparam("high"))
    return (messages.c.lane == sa.bindparam("from_lane")) & in_range & by_seq


def remove(connection: sa.Connection, claim: Claim, batch: Sequence[Stored]) -> None:
    """Delete delivered messages. Their row locks decide between two relays, so the lease needs none."""
    values = claim.values(list({message.part for message in batch}))
    if len(batch) == 1:
        place = {"seq": batch[0].seq, "part": batch[0].part, "epoch": values["lease_epochs"]}
        removed = _remove_one.count(connection, lane=claim.duty, **place)
    else:
        removed = _remove.count(connection, **choose(claim.duty, batch), **values)
    if removed != len(batch):
        raise Fenced(f"Messages of {claim.duty} were settled elsewhere, or their lease has passed on.")


@Statement
def _remove_one(sql: Dialect) -> sa.Executable:
    """A transactional handler's one statement of ours, so it is as easy to plan as can be."""
    lane = sa.bindparam("lane", type_=sa.Text())
    seq, part, epoch = (sa.bindparam(name, type_=sa.BigInteger()) for name in ("seq", "part", "epoch"))
    held = sa.select(leases.c.epoch).where(leases.c.duty == lane, leases.c.part == part).scalar_subquery()
    return sql.delete_by_key(messages).where(messages.c.lane == lane, messages.c.seq == seq, held == epoch)


@Statement
def _remove(sql: Dialect) -> sa.Executable:
    return sql.delete_by_key(messages).where(chosen(sql), still_held(sql))


def count_crashes(connection: sa.Connection, claim: Claim, batch: Sequence[Stored], count: int) -> None:
    """Set how many crashes are held against messages."""
    values = choose(claim.duty, batch) | claim.values(list({message.part for message in batch}))
    if _count_crash(connection, count=count, **values).rowcount != len(batch):
        raise Fenced(f"Messages of {claim.duty} were settled elsewhere, or their lease has passed on.")


@Statement
def _count_crash(sql: Dialect) -> sa.Executable:
    return sa.update(messages).where(chosen(sql), still_held(sql)).values(crashes=sa.bindparam("count"))

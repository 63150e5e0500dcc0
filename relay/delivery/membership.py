"""This relay's life among the others: staying alive, and holding its share of every duty.

There is no leader. Each relay works out the same shares from the list of living relays, lets go of what
is not its own once that is idle, and takes what is its own once that is free. Holding a lease is only a
belief: every write that relies on one checks its epoch.
"""

import asyncio
import logging
import os
import socket
import time
import zlib
from collections.abc import Sequence

import sqlalchemy as sa

from outbox.store import leases
from outbox.store.leases import Peer, Profile
from outbox.store.settling import Claim
from outbox.topics import matches_any
from relay.delivery.duty import Duty
from relay.delivery.errors import summary
from relay.delivery.store import Store
from relay.delivery.waiting import nudged

log = logging.getLogger("relay")

_BALANCE_SECONDS = 0.7
_HURRIED_SECONDS = 0.02
_ASIDE_SECONDS = 30


def share(duty: Duty, relay: str, peers: Sequence[Peer]) -> set[int]:
    able = [peer for peer in peers if duty.name in peer.profile.serves]
    members = [peer.id for peer in able if duty.name not in peer.profile.aside]
    if able and not members:
        members = [min(able, key=lambda peer: peer.profile.aside[duty.name]).id]
    # Lanes line up, so that a key stays in one process from the outbox to its handler. Sole duties spread.
    offset = zlib.crc32(duty.name.encode()) if duty.parts == 1 else 0
    return {
        part for part in range(duty.parts) if members and members[(part + offset) % len(members)] == relay
    }


class Membership:
    def __init__(self, store: Store) -> None:
        self.duties: list[Duty] = []
        self.peers: Sequence[Peer] = ()
        self.owners: dict[tuple[str, int], str | None] = {}
        self.valid_until = 0.0
        """No work starts after this moment, when others may have taken over."""
        self._store = store
        self._id = store.owner
        self._alive_until = 0.0
        self._lapses = 0
        self._doubtful = True
        self._leaving = False
        self._aside: dict[str, float] = {}
        self._renew_now = asyncio.Event()
        self._balance_now = asyncio.Event()
        self._offline = False

    async def join(self) -> None:
        await self._store.run_now(leases.prepare, {duty.name: duty.parts for duty in self.duties})
        await self._renew()
        await self._balance()

    async def keep_alive(self) -> None:
        while True:
            await nudged(
                self._renew_now, self._store.lease / 4 if not self._offline else _BALANCE_SECONDS / 2
            )
            try:
                await self._renew()
            except Exception as error:
                if not self._offline:
                    log.warning(
                        "The database cannot be reached, and the relay waits for it: %s", summary(error)
                    )
                self._offline = True
            else:
                if self._offline:
                    log.info("The database is back.")
                self._offline = False

    async def keep_balance(self) -> None:
        while True:
            draining = any(duty.claim.epochs.keys() - duty.serving for duty in self.duties)
            pause = _HURRIED_SECONDS if draining else min(_BALANCE_SECONDS, self._store.lease / 4)
            await nudged(self._balance_now, pause)
            try:
                await self._balance()
            except Exception as error:
                log.debug("Leases could not be balanced: %s", summary(error))
                self._doubtful = True
                await asyncio.sleep(_BALANCE_SECONDS / 2)

    def doubt(self) -> None:
        """A write was fenced: find out what we still hold."""
        self._doubtful = True
        self._balance_now.set()

    def announce(self) -> None:
        self._renew_now.set()

    def step_aside(self, duty: str, need: str) -> bool:
        """Leave a lane to the others for a while, if one of them can do what we cannot."""
        others = (peer.profile.serves.get(duty, ()) for peer in self.peers if peer.id != self._id)
        if not any(matches_any(capabilities, need) for capabilities in others):
            return False
        self._aside[duty] = self._store.now()
        self.announce()
        return True

    def withdraw(self) -> None:
        """Start nothing more, and hand each partition over as soon as it is idle."""
        self._leaving = True
        for duty in self.duties:
            duty.assign(duty.claim, frozenset())
        self.announce()

    async def leave(self) -> None:
        await self._store.run_now(leases.leave, self._id)

    async def _renew(self) -> None:
        self._aside = {
            duty: at for duty, at in self._aside.items() if self._store.now() - at < _ASIDE_SECONDS
        }
        profile = Profile(
            socket.gethostname(),
            os.getpid(),
            {} if self._leaving else {duty.name: list(duty.capabilities) for duty in self.duties},
            dict(self._aside),
            {duty.name: duty.trouble for duty in self.duties if duty.trouble},
        )
        started = time.monotonic()
        now = await self._store.run_now(leases.renew, self._id, self._store.lease, profile)
        if now is None:
            now = await self._store.run_now(leases.enrol, self._id, self._store.lease, profile)
        self._store.set_clock(now)
        if time.monotonic() >= self._alive_until:
            self._lapses += 1
            self.valid_until = 0.0
        self._alive_until = started + self._store.lease
        if self.valid_until:
            self.valid_until = self._alive_until
        self.doubt()

    async def _balance(self) -> None:
        lapses = self._lapses
        self.peers = await self._store.run_now(leases.alive)
        if all(peer.id != self._id for peer in self.peers):
            self.announce()
            return
        shares = {duty: share(duty, self._id, self.peers) for duty in self.duties}
        if self._doubtful or any(shares[duty] - duty.claim.epochs.keys() for duty in self.duties):
            self._doubtful = False
            held, inherited = await self._store.run_now(self._acquire, shares)
        else:
            held, inherited = {duty: dict(duty.claim.epochs) for duty in self.duties}, set()
        for duty, epochs in held.items():
            serving = set() if self._leaving else epochs.keys() & (shares[duty] | duty.lingering())
            if duty in inherited:
                duty.inherit()
            if (epochs, serving) != (duty.claim.epochs, duty.serving):
                duty.assign(Claim(duty.name, epochs), serving)
        if not self.valid_until and lapses == self._lapses:
            self.valid_until = self._alive_until
            for duty in self.duties:
                duty.resume()
        for duty in self.duties:
            if spare := sorted(duty.claim.epochs.keys() - duty.serving - duty.busy()):
                kept = {part: epoch for part, epoch in duty.claim.epochs.items() if part not in spare}
                duty.claim = Claim(duty.name, kept)
                await self._store.run_now(leases.release, self._id, duty.name, spare)

    def _acquire(
        self, connection: sa.Connection, shares: dict[Duty, set[int]]
    ) -> tuple[dict[Duty, dict[int, int]], set[Duty]]:
        """Take what is ours and free. Returns all that we hold, and the duties that came from the dead."""
        named = {duty.name: duty for duty in shares}
        living = {peer.id for peer in self.peers}
        rows = leases.holders(connection, list(named))
        free: dict[tuple[Duty, str | None], list[int]] = {}
        for name, part, owner, _ in rows:  # unpacked, since there are hundreds and a row's names are slow
            if owner not in living and part in shares[named[name]]:
                free.setdefault((named[name], owner), []).append(part)
        for (duty, previous), parts in free.items():
            leases.acquire(connection, self._id, duty.name, parts, previous)
        if free:
            rows = leases.holders(connection, list(named))
        self.owners = {(name, part): owner for name, part, owner, _ in rows}
        dead = {
            (duty, previous)
            for (duty, previous), parts in free.items()
            if previous is not None and any(self.owners[duty.name, part] == self._id for part in parts)
        }
        for relay in {previous for _, previous in dead}:
            log.warning("Taking over from relay %s, whose lease ran out.", relay)
            self._store.database.dialect.evict(connection, relay)
        held: dict[Duty, dict[int, int]] = {duty: {} for duty in shares}
        for name, part, owner, epoch in rows:
            if owner == self._id:
                held[named[name]][part] = epoch
        return held, {duty for duty, _ in dead}

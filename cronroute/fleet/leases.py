"""Leases: one holder for a key at a time, each with a larger token than the last."""

import asyncio
import random
from collections.abc import Iterable

from cronroute.core.context import Lease
from cronroute.errors import LockHeld, LockLost
from cronroute.fleet.format import (
    lease_key,
    read_lease,
    session_key,
    unescape,
    waiter_key,
    write_lease,
)
from cronroute.fleet.session import Session
from cronroute.fleet.transactions import Steps
from cronroute.runtime.clock import clock
from cronroute.stores.protocol import Change

FREE_ROW_TTL = 7 * 86400  # a free key's token is kept this long; by then the clock has passed it
WAITER_TTL = 5

# A label with one of these endings replays a past instant. A scheduled run waits for it to end.
REPLAY_MARK = "+"
AS_RERUN, AS_BACKLOG = "+rerun", "+backlog"


class Holder:
    """Whoever takes leases: one task's run, or one `acquire_lock` block."""

    is_closed = False
    replay = ""  # AS_RERUN or AS_BACKLOG
    waits_for_replays = False
    rival = ""  # the label of whoever had the key that was last refused

    def __init__(self, session: Session, label: str) -> None:
        self.session = session
        self.label = label  # escaped, and unique within the session
        self.leases: dict[str, Lease | None] = {}  # by row; None if it was only asked for

    def take(self, change: Change, name: str, key: str, row: str | None) -> Steps[bool]:
        """Take the lease in `key`, whose row has been read, unless another has it."""
        _, owner, label = read_lease(row)
        is_mine = owner and _is_own(self.session, self.label, owner, label)
        rival = (yield from rival_for(row, self.session, self.label)) if owner else ""
        if self.replay == AS_RERUN and not (rival or is_mine):
            rival = (yield [waiter_key(key)])[0]
        if rival:
            self.leases[key], self.rival = None, rival
            if self.waits_for_replays:
                go_next(change, key, rival)
            return False
        self.take_free(change, name, key, row)
        return True

    def take_free(self, change: Change, name: str, key: str, row: str | None) -> None:
        """Take a lease that nobody else has."""
        token, owner, label = read_lease(row)
        if not (owner and _is_own(self.session, self.label, owner, label)):
            # The clock keeps tokens growing even where a store has lost its data.
            token = max(token + 1, int(clock().time() * 1e6))
        self.leases[key] = Lease(name, token)
        change.put[key] = write_lease(token, self.session.id, self.label + self.replay)
        self.session.hold()

    def has_kept_leases(self) -> Steps[bool]:
        """Whether nobody else has taken any of them since."""
        rows = yield list(self.leases)
        return all(_is_own(self.session, self.label, *read_lease(row)[1:]) for row in rows)

    def release(self, change: Change, rows: Iterable[tuple[str, str | None]], lasting: str) -> None:
        """Free those of these leases that are still ours. Only the `lasting` row never expires."""
        for key, row in rows:
            token, owner, label = read_lease(row)
            if _is_own(self.session, self.label, owner, label):
                change.put[key] = write_lease(token)
                if key != lasting:  # tasks are few, but other keys may not be
                    change.ttl[key] = FREE_ROW_TTL

    def releasing(self, change: Change, lasting: str = "") -> Steps[None]:
        keys = list(self.leases)
        self.release(change, zip(keys, (yield keys), strict=True), lasting)

    async def try_to_acquire(self, name: str, key: str) -> Lease | None:
        def taking(change: Change) -> Steps[None]:
            if not self.is_closed:
                (row,) = yield [key]
                yield from self.take(change, name, key, row)

        try:
            await self.session.commit_with_retry(taking)
        except BaseException:
            self.leases[key] = None  # the write may have landed: release it all the same
            raise
        if (lease := self.leases.get(key)) and not self.session.is_alive:
            raise lease_lost(name)
        return lease

    async def wait_for(self, name: str, key: str, seconds: float) -> Lease:
        """Keep trying for a key that has just been refused. Raises LockHeld after `seconds`."""
        give_up = clock().monotonic() + seconds
        pause = 0.01
        while True:
            is_patient = self.waits_for_replays and REPLAY_MARK in self.rival
            if (left := pause if is_patient else give_up - clock().monotonic()) <= 0:
                raise LockHeld(why_held(name, key, self.rival, self.label))
            await asyncio.sleep(min(left, random.uniform(pause / 2, pause)))
            if lease := await self.try_to_acquire(name, key):
                return lease
            pause = min(pause * 2, 0.5)


def _is_own(session: Session, own_label: str, owner: str, label: str) -> bool:
    return session.owns(owner) and label.partition(REPLAY_MARK)[0] == own_label


def rival_for(row: str | None, session: Session, own_label: str) -> Steps[str]:
    """The label of whoever else holds the lease in this row, or "" if nobody does."""
    _, owner, label = read_lease(row)
    if owner and not _is_own(session, own_label, owner, label) and (yield [session_key(owner)])[0]:
        return label
    return ""


def go_next(change: Change, key: str, rival: str, seconds: float = WAITER_TTL) -> None:
    """If a rerun has the key, keep the next rerun of its backfill from taking it before us."""
    if rival.endswith(AS_RERUN):
        change.put[waiter_key(key)], change.ttl[waiter_key(key)] = "a scheduled run", seconds


def why_held(name: str, key: str, rival: str, own_label: str) -> str:
    holder = rival.partition(REPLAY_MARK)[0]
    if key == lease_key(holder) and holder == own_label:
        return f"its {'rerun' if rival.endswith(AS_RERUN) else 'previous run'} is still going"
    return f"the key {name!r} is held by {unescape(holder)!r}"


def any_held(keys: list[str]) -> Steps[bool]:
    owners = [read_lease(row)[1] for row in (yield keys)]
    return any((yield [session_key(owner) for owner in owners if owner]))


def lease_lost(name: str) -> LockLost:
    return LockLost(f"The lease for {name!r} couldn't be renewed in time: another may hold it now.")

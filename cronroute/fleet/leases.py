"""Leases: one holder for a key at a time, each with a larger token than the last."""

import asyncio
import random
from collections.abc import Iterable

from cronroute.core.context import Lease
from cronroute.errors import LockHeld, LockLost
from cronroute.fleet.format import (
    escape,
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

# A label with one of these endings replays a past instant. A live instant waits for it to end.
REPLAY_MARK = "+"
AS_RERUN, AS_BACKLOG = "+rerun", "+backlog"


class Holder:
    """Whoever takes leases: one task's run, or one `acquire_lock` block."""

    __slots__ = ("is_closed", "is_live", "label", "lasting_lease", "leases", "rival", "session")

    def __init__(self, session: Session, label: str, is_live: bool = False) -> None:
        self.session = session
        self.label = label  # escaped, and unique within the session
        self.is_live = is_live
        self.lasting_lease = ""  # the row, if any, that stays when it is free
        self.leases: dict[str, Lease | None] = {}  # by row; None if it was only asked for
        self.rival = ""  # the label of whoever had the key that was last refused
        self.is_closed = False

    @property
    def waits_for_replay(self) -> bool:
        return self.is_live and REPLAY_MARK in self.rival

    def take(
        self, change: Change, name: str, key: str, row: str | None, inherit_from: str = ""
    ) -> Steps[bool]:
        """Take the lease in `key`, whose row has been read, unless another has it.

        `inherit_from` is a session whose unstarted run this one is taking over, lease and all.
        """
        token, owner, label = read_lease(row)
        is_mine = label == self.label and self.session.owns(owner)
        is_inherited = bool(owner) and owner == inherit_from
        if owner and not is_mine and not is_inherited and (yield [session_key(owner)])[0]:
            self.leases[key], self.rival = None, label
            if self.waits_for_replay:
                change.put[waiter_key(key)], change.ttl[waiter_key(key)] = self.label, WAITER_TTL
            return False
        if not is_mine:
            if self.label.endswith(AS_RERUN) and (waiter := (yield [waiter_key(key)])[0]):
                self.leases[key], self.rival = None, waiter
                return False
            if self.rival and self.waits_for_replay:
                change.put[waiter_key(key)] = None
            # The clock keeps tokens growing even where a store has lost its data.
            token = max(token + 1, int(clock().time() * 1e6))
        self.leases[key] = Lease(name, token)
        change.put[key] = write_lease(token, self.session.id, self.label)
        self.session.hold()
        return True

    def release(self, change: Change, rows: Iterable[tuple[str, str | None]]) -> None:
        """Free those of these leases that are still ours."""
        for key, row in rows:
            token, owner, label = read_lease(row)
            if label == self.label and self.session.owns(owner):
                change.put[key] = write_lease(token)
                if key != self.lasting_lease:  # tasks are few, but other keys may not be
                    change.ttl[key] = FREE_ROW_TTL

    def releasing(self, change: Change) -> Steps[None]:
        keys = list(self.leases)
        self.release(change, zip(keys, (yield keys), strict=True))

    def refusal(self, name: str, key: str) -> LockHeld:
        rival, _, replay = self.rival.partition(REPLAY_MARK)
        if key == lease_key(rival) and rival == self.label.partition(REPLAY_MARK)[0]:
            return LockHeld(f"its {'rerun' if replay else 'previous run'} is still going")
        return LockHeld(f"the key {name!r} is held by {unescape(rival)!r}")

    async def acquire(self, name: str, wait: float, key: str | None = None) -> Lease:
        """The lease on `name`, waiting up to `wait` seconds for it, or LockHeld."""
        key = key or lease_key(escape(name))
        if lease := self.leases.get(key):
            return lease

        def taking(change: Change) -> Steps[None]:
            if not self.is_closed:
                (row,) = yield [key]
                yield from self.take(change, name, key, row)

        give_up = clock().monotonic() + wait
        pause = 0.01
        while True:
            try:
                await self.session.commit_with_retry(taking)
            except BaseException:
                self.leases[key] = None  # the write may have landed: release it all the same
                raise
            if lease := self.leases[key]:
                if not self.session.is_alive:
                    raise lease_lost(name)
                return lease
            left = pause if self.waits_for_replay else give_up - clock().monotonic()
            if left <= 0:
                raise self.refusal(name, key)
            await asyncio.sleep(min(left, random.uniform(pause / 2, pause)))
            pause = min(pause * 2, 0.5)


def any_held(keys: list[str]) -> Steps[bool]:
    owners = [read_lease(row)[1] for row in (yield keys)]
    return any((yield [session_key(owner) for owner in owners if owner]))


def is_held_by_backlog(row: str | None) -> Steps[bool]:
    _, owner, label = read_lease(row)
    return label.endswith(AS_BACKLOG) and bool((yield [session_key(owner)])[0])


def lease_lost(name: str) -> LockLost:
    return LockLost(f"The lease for {name!r} couldn't be renewed in time: another may hold it now.")

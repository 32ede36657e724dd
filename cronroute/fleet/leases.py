"""Leases: one holder for a key at a time, each with a larger token than the last."""

import asyncio
import random
from dataclasses import dataclass, field

from cronroute.errors import LockHeld, LockLost
from cronroute.fleet.rows import escape, lease_key, session_key, unescape
from cronroute.fleet.session import Session
from cronroute.fleet.transactions import Steps
from cronroute.runtime.clock import clock
from cronroute.stores.protocol import Change

FREE_ROW_TTL = 7 * 86400  # a free key's token is kept this long; by then the clock has passed it


@dataclass(frozen=True, slots=True)
class Lease:
    """The right to a key. Give `token` to what you write to, so that it can refuse an older one."""

    key: str
    token: int


@dataclass(slots=True, eq=False)
class Holder:
    """Whoever takes leases: one task's run, or one `acquire_lock` block."""

    session: Session
    label: str  # escaped, and unique within the session
    leases: dict[str, Lease | None] = field(default_factory=dict)  # by row; None if only asked for
    rival: str = ""  # the label of whoever had the key that was last refused

    def holds(self, row: str | None) -> bool:
        _, owner, label = _parse(row)
        return label == self.label and self.session.owns(owner)

    def take(self, change: Change, name: str, key: str, row: str | None) -> Steps[None]:
        """Take the lease in `key`, whose row has been read, unless another has it."""
        token, owner, label = _parse(row)
        if owner and not self.holds(row):
            if (yield [session_key(owner)])[0]:
                self.leases[key] = None
                self.rival = label
                return
            owner = ""
        if not owner:
            # The clock keeps tokens growing even where a store has lost its data.
            token = max(token + 1, int(clock().time() * 1e6))
        self.leases[key] = Lease(name, token)
        change.put[key] = f"{token} {self.session.id} {self.label}"

    def release(self, change: Change, rows: dict[str, str | None]) -> None:
        """Free those of `rows` that are still ours."""
        for key, row in rows.items():
            if self.holds(row):
                change.put[key] = str(_parse(row)[0])
                if key != lease_key(self.label):  # tasks are few, but other keys may not be
                    change.ttl[key] = FREE_ROW_TTL

    def releasing(self, change: Change) -> Steps[None]:
        keys = list(self.leases)
        self.release(change, dict(zip(keys, (yield keys), strict=True)))

    def refusal(self, name: str) -> LockHeld:
        return LockHeld(f"the key {name!r} is held by {unescape(self.rival)!r}")

    async def acquire(self, name: str, wait: float) -> Lease:
        """The lease on `name`, waiting up to `wait` seconds for it, or LockHeld."""
        key = lease_key(escape(name))
        if lease := self.leases.get(key):
            return lease
        session = self.session

        def taking(change: Change) -> Steps[None]:
            (row,) = yield [key]
            yield from self.take(change, name, key, row)

        give_up = clock().monotonic() + wait
        pause = 0.01
        while True:
            try:
                await session.insist(taking)
            except BaseException:
                self.leases[key] = None  # the write may have landed: release it all the same
                raise
            if lease := self.leases[key]:
                if not session.alive:
                    raise lost(name)
                return lease
            left = give_up - clock().monotonic()
            if left <= 0:
                raise self.refusal(name)
            await asyncio.sleep(min(left, random.uniform(pause / 2, pause)))
            pause = min(pause * 2, 0.5)


def lost(name: str) -> LockLost:
    return LockLost(f"The lease for {name!r} couldn't be renewed in time: another may hold it now.")


def owner_of(row: str | None) -> str:
    return _parse(row)[1]


def _parse(row: str | None) -> tuple[int, str, str]:
    """A row is "token session label", or the token alone once the key is free."""
    if row is None:
        return 0, "", ""
    token, _, holder = row.partition(" ")
    owner, _, label = holder.partition(" ")
    return int(token), owner, label

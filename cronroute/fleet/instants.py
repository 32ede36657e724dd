"""A claimed instant, from its start to its record.

A claim isn't a start. Until a group's start is committed, its records say `queued`, and then it is
handed back at a shutdown and taken over after a crash.
"""

from __future__ import annotations

import asyncio
from functools import lru_cache

from cronroute.core.occurrence import Outcome, Settled
from cronroute.core.report import Run, Status
from cronroute.errors import LockLost, StoreUnavailable
from cronroute.fleet.claiming import OVERTAKEN, ClaimingInstant
from cronroute.fleet.claims import SUCCEEDED, Claim, GroupClaim, status_on_record
from cronroute.fleet.decision import (
    INTERRUPTED,
)
from cronroute.fleet.format import (
    FOR_DELAY,
    FOR_PLACE,
    read_state,
    write_state,
)
from cronroute.fleet.leases import lease_lost
from cronroute.fleet.progress import Progress
from cronroute.fleet.state import ask_for_recheck, hand_back, with_success
from cronroute.fleet.transactions import Steps
from cronroute.stores.protocol import Change

HANDED_BACK = Outcome(Status.SKIPPED, "it hadn't begun, and was handed back", elsewhere=True)


class InstantClaim(ClaimingInstant):
    __slots__ = ()

    @property
    def waits_elsewhere(self) -> bool:
        first = self.claims[0]
        if not self._is_busy or first.may_own:
            return False
        return first.earlier is None or bool(first.earlier.queued) or first.node.task.idempotent

    @property
    def needs_recheck(self) -> bool:
        earlier = self.claims[0].earlier
        waits_for_keys = self._is_busy and earlier is not None and earlier.status != Status.RUNNING
        return self.is_handed_back or waits_for_keys

    async def admit(self, claim: Claim) -> None:
        if self._waits_for == FOR_PLACE and not self.is_started:
            await self._claim_again(claim, ())

    async def start(self, claim: Claim) -> None:
        # While another task of the group is committing the start, it isn't sure yet.
        while not self.is_started or (self._one_at_a_time and self._one_at_a_time.locked()):
            node = claim.node
            if claim.may_own and claim.needs_own_lease and (node.stack.start_delay or claim.rival):
                # An overlap that jitter has caused is waited out.
                await self.acquire(claim, node.name, node.stack.start_delay, claim.rows.lease)
            await self._claim_again(claim, (claim,))
        await GroupClaim.start(self, claim)

    async def _claim_again(self, claim: Claim, starting: tuple[Claim, ...]) -> None:
        """Another replica may have taken the group over, or we may be about to."""
        self._one_at_a_time = self._one_at_a_time or asyncio.Lock()
        async with self._one_at_a_time:
            if not (self.is_started or self.outcome or claim.outcome):
                if self.session.is_open and not self.session.is_alive:
                    raise lease_lost(claim.node.name)
                self._waits_for, self._starting_now = FOR_DELAY, starting
                try:
                    await self.session.commit_with_retry(self._claiming)
                except BaseException:
                    self.is_started = claim.starts = False
                    raise
                self.after_commit()
        if outcome := self.outcome or claim.outcome:
            raise Settled(outcome)

    def check_start(self, claim: Claim) -> Steps[Outcome | None]:
        if not self._is_repeat:
            return None
        rows, instant = claim.rows, int(self.request.occurrence.at)
        head, state = yield [rows.head, rows.state]
        keep, now = rows.keep(self.session.store), self.request.clock.time()
        progress = Progress(rows, head, state, keep, instant, now)
        if progress.needs_loading:
            yield from progress.load(Change({}, {}, {}), self._ticked_at)
        return OVERTAKEN if progress.claimed > instant else None

    def withdraw(self) -> bool:
        if self.is_started or self.has_begun or self.refusal:
            return False
        self.is_handed_back, self.outcome = True, HANDED_BACK
        return True

    def hands_back(self, run: Run) -> bool:
        if self.has_begun:
            return False
        if run.status is Status.CANCELLED or isinstance(run.error, StoreUnavailable | LockLost):
            self.is_handed_back, self.outcome = True, self.outcome or HANDED_BACK
        return self.is_handed_back

    def rows_to_finish(self, claim: Claim) -> tuple[str, ...]:
        return (claim.rows.state,)

    def write_ending(
        self, change: Change, claim: Claim, run: Run, record: str, rows: list[str | None]
    ) -> None:
        if (
            self._is_repeat
            and claim.earlier
            and (self.is_handed_back or run.status is Status.SKIPPED)
        ):
            change.put[claim.key] = str(claim.earlier)
        elif self.is_handed_back and record.startswith(Status.SKIPPED):
            return
        elif self.is_handed_back:
            hand_back(change, claim.key, claim.rows, rows[0])
        else:
            change.put[claim.key] = self.ended(claim, run)
        if run.status is SUCCEEDED:
            change.put[claim.rows.state] = _after_success(rows[0], int(self.request.occurrence.at))
        elif claim.node.task.idempotent and (
            self.is_handed_back or status_on_record(run) in INTERRUPTED
        ):
            ask_for_recheck(change, claim.rows, self.request.occurrence.at)


@lru_cache(64)
def _after_success(state: str | None, instant: int) -> str:
    return write_state(with_success(read_state(state), instant))

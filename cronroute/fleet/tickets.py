"""A task's ticket: it starts the task's claims, holds its locks, and records its run."""

from __future__ import annotations

from collections.abc import Awaitable
from concurrent.futures import Future
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from cronroute.core.context import Context
from cronroute.core.occurrence import Once, Outcome, Settled
from cronroute.core.report import Run, Status
from cronroute.fleet.claims import SUCCEEDED, Claim, GroupClaim
from cronroute.fleet.instants import HANDED_BACK

if TYPE_CHECKING:
    from cronroute.fleet.ledger import Claims


class Ticket:
    """Implements `core.ledger.Ticket`. A task has one claim for each store that guards it."""

    __slots__ = ("claims", "ctx", "held_back", "is_finished", "outcome", "owner")

    def __init__(self, owner: Claims) -> None:
        self.owner = owner
        self.claims: list[tuple[GroupClaim, Claim]] = []
        self.outcome: Outcome | None = None
        self.ctx: Context[Any] | None = None  # from its turn until it ends
        self.held_back: Run | None = None
        self.is_finished = False

    def open(self, ctx: Context[Any]) -> Outcome | None:
        if self.is_finished:
            return HANDED_BACK
        self.ctx = ctx
        self.owner.open_tickets += 1
        return self.refusal()

    def refusal(self) -> Outcome | None:
        for group, claim in self.claims:
            if outcome := group.outcome or claim.outcome:
                return outcome
        return self.outcome

    async def admit(self, ctx: Context[Any]) -> None:
        for group, claim in self.claims:
            await group.admit(claim)
        self._inform(ctx)

    async def start(self, ctx: Context[Any]) -> None:
        for group, claim in self.claims:
            if group.outcome:
                raise Settled(group.outcome)
            await group.start(claim)
            if claim.needs_own_lease and ctx.lease is None:
                ctx.lease = claim.leases[claim.rows.lease]
        self._inform(ctx)

    def _inform(self, ctx: Context[Any]) -> None:
        instant = self.claims[0][1].last_success
        if instant is not None and instant < ctx.occurrence.at:
            ctx.last_success = datetime.fromtimestamp(instant, UTC)

    def finish(self, run: Run, thread: Future[Run] | None) -> Awaitable[object] | None:
        if self.is_finished:
            return None
        owner, batch = self.owner, None
        occurrence = owner.occurrence
        if run.status is not SUCCEEDED:
            self._note_failure(run)
        elif run.task in occurrence.background_work:
            self.held_back = run  # a success on record would hide a failure of that work
        for group, claim in self.claims:
            claim.is_closed = True
            session = claim.session
            if not (claim.may_own or claim.leases or (session.is_busy and not claim.outcome)):
                continue
            if self.held_back:
                batch = session.record(claim.releasing)
            elif thread is None:
                # A cancelled run stays listed until it has been announced.
                is_last = owner.has_one_claim and run.status is not Status.CANCELLED
                record = session.record_last if is_last else session.record
                batch = record(partial(group.finishing, claim, run, True))
            else:
                # An event on record as failed would be redelivered, and run beside the thread.
                if occurrence.once is not Once.UNTIL_SUCCESS:
                    batch = session.record(partial(group.finishing, claim, run, False))
                session.enter()
                thread.add_done_callback(partial(_record_real_ending, group, claim))
        self.is_finished = True
        if self.ctx is not None:
            self.ctx = None
            owner.ticket_closed()
        return batch

    def _note_failure(self, run: Run) -> None:
        for group, claim in self.claims:
            if group.hands_back(run) and run.status is Status.CANCELLED:
                run.status, run.reason, run.error = HANDED_BACK[:3]
            if group.is_main and group.needs_recheck:
                self.owner.ledger.recheck(claim.node.name)

    def record_held_back(self) -> None:
        """Record the success, now that the work which the task started has ended."""
        if (run := self.held_back) is None:
            return
        occurrence = self.owner.occurrence
        work = occurrence.background_work[run.task]
        reports = [task.result() for task in work if task.done() and not task.cancelled()]
        is_redelivered = occurrence.once is Once.UNTIL_SUCCESS
        if failure := next((run for report in reports for run in report.failures), None):
            why = f"work that it started failed: {failure.reason}"
            run = replace(run, status=Status.FAILED, reason=why, result=None)
        elif len(reports) < len(work):
            why = "work that it started was cancelled"
            run = replace(run, status=Status.CANCELLED, reason=why, result=None)
            self.owner.announce_later(run)
        elif is_redelivered and any(report.deferred for report in reports):
            why = "work that it started didn't succeed"
            run = replace(run, status=Status.FAILED, reason=why, result=None)
        for group, claim in self.claims:
            claim.change = None
            claim.session.record(partial(group.finishing, claim, run, False))


def _record_real_ending(group: GroupClaim, claim: Claim, thread: Future[Run]) -> None:
    claim.final_run = thread.result()
    claim.session.record_and_leave(partial(group.finishing, claim, thread.result(), True))

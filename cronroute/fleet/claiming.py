"""Claims a group for an instant: read its rows, make a pure decision, and write its rows."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from cronroute.core.occurrence import Outcome
from cronroute.core.plan import Job
from cronroute.core.report import Status
from cronroute.core.triggers import Tick
from cronroute.fleet.batches import Batch
from cronroute.fleet.claims import Claim, GroupClaim, Request, paused
from cronroute.fleet.decision import (
    CATCH_UP,
    REFUSE,
    REPEAT,
    STAND_BY,
    Decision,
    Standing,
    decide,
)
from cronroute.fleet.declarations import declared
from cronroute.fleet.format import (
    ACTIVE,
    FOR_DELAY,
    FOR_PLACE,
    NOBODY,
    News,
    Record,
    RecordWriter,
    instant_name,
)
from cronroute.fleet.leases import AS_BACKLOG, any_held
from cronroute.fleet.progress import Progress
from cronroute.fleet.records import outcome_after, settle
from cronroute.fleet.session import Session
from cronroute.fleet.state import with_listing
from cronroute.fleet.transactions import Steps
from cronroute.stores.protocol import Change

BEHIND_BACKLOG = object()
"""As the `detail` of a live instant that has waited for a backlog: later ones wait for it too."""

OVERTAKEN = Outcome(Status.SKIPPED, "a later instant has started", elsewhere=True)
_SKIPPED = Record(Status.SKIPPED, NOBODY)
TOO_OLD = _SKIPPED.amended(reason="too old: its record has been dropped")
SPLIT_GROUP = _SKIPPED.amended(
    reason="its group was claimed without it, by a replica with other tasks"
)
_UNCLAIMED = Standing()


class ClaimingInstant(GroupClaim):
    """The first half of InstantClaim."""

    __slots__ = (
        "_is_busy",
        "_is_committed",
        "_is_repeat",
        "_one_at_a_time",
        "_progress",
        "_starting_now",
        "_waits_for",
        "is_handed_back",
    )

    def __init__(
        self, request: Request, session: Session, jobs: Sequence[Job], is_main: bool
    ) -> None:
        GroupClaim.__init__(self, request, session, jobs, is_main)
        self.is_handed_back = False
        self._waits_for: str = FOR_PLACE
        self._is_repeat = False  # it replaces a run that was lost or cancelled
        self._is_busy = False  # it was refused only as it is running, or a key is held
        self._is_committed = False
        self._one_at_a_time: asyncio.Lock | None = None
        self._progress: Sequence[Progress] = ()
        self._starting_now: tuple[Claim, ...] = ()  # those whose start the step is to commit
        for claim in self.claims:
            claim.key = claim.rows.runs + request.record_name
            claim.is_live = not request.is_late
            if not claim.node.coalesce and (request.is_late or request.detail is BEHIND_BACKLOG):
                claim.label += AS_BACKLOG

    @classmethod
    def prepare(cls, request: Request) -> None:
        occurrence = request.occurrence
        request.record_name = instant_name(occurrence.at)
        request.writer = RecordWriter(occurrence.trace_id, request.clock.time())

    def submit(self, batch: Batch) -> None:
        request, starting = self.request, []
        for claim in self.claims:
            node = claim.node
            if not claim.job.after and (not node.needs_place_first or node.name in request.placed):
                self._waits_for = FOR_DELAY
                if request.can_start_now(claim.job):
                    starting.append(claim)
        if not self.may_stand_by:
            self._waits_for = FOR_DELAY
        self._starting_now = tuple(starting)
        batch.steps.append(self._claiming)

    def _claiming(self, change: Change) -> Steps[None]:
        """Claim the group, or confirm our claim on it. Mark it as started if any task is."""
        if self.is_handed_back:
            return
        claims = [claim for claim in self.claims if not claim.is_closed]
        keys: list[str] = []
        for claim in claims:
            keys += claim.rows.head, claim.rows.state, claim.key, claim.rows.lease
        rows = yield keys
        self._progress = self._progress_of(change, claims)
        for progress in self._progress:
            if progress.needs_loading:
                yield from progress.load(change, self._ticked_at)
        records: dict[str, Record] = {}
        if any(rows[2::4]):
            found = zip(keys[2::4], rows[2::4], strict=True)
            records = yield from settle(change, found, self.session.owns)
        decision = self._decide(claims, records)
        if decision is CATCH_UP or decision is REPEAT:
            # Don't reclaim while a lock is held: the run would be skipped.
            self._is_busy = yield from any_held(self._lease_keys())
            decision = REFUSE if self._is_busy else decision

        self.is_started = False
        for claim in claims:  # an earlier attempt of this step may have come out otherwise
            claim.is_won, claim.starts, claim.outcome = False, False, None
            if claim.leases and not self._is_committed:
                claim.leases = dict.fromkeys(claim.leases)
        if decision is REFUSE:
            yield from self._refuse(change, claims, records)
        elif decision is not STAND_BY:
            self._is_repeat |= decision is REPEAT
            for claim in self._starting_now:
                claim.starts = True
            for claim, progress in zip(claims, self._progress, strict=False):
                yield from self._take(change, claim, progress, records.get(claim.key))
            self._write_records(change, claims)

    def _progress_of(self, change: Change, claims: list[Claim]) -> list[Progress]:
        request, known, found = self.request, change.expect, []
        instant, now = int(request.occurrence.at), request.clock.time()
        for claim in claims:
            rows, keep = claim.rows, claim.rows.keep(self.session.store)
            found.append(Progress(rows, known[rows.head], known[rows.state], keep, instant, now))
            self.inform(found[-1], change)
        return found

    def _decide(self, claims: list[Claim], records: dict[str, Record]) -> Decision:
        instant = int(self.request.occurrence.at)
        standings = [
            self._standing(records.get(claim.key), progress, instant)
            for claim, progress in zip(claims, self._progress, strict=False)
        ]
        self._is_busy = bool(records) and any(each.status == Status.RUNNING for each in standings)
        has_place = self.may_stand_by and self._waits_for != FOR_PLACE
        decision = decide(standings, has_place, self._repeat_since() if records else None)
        return REFUSE if decision is STAND_BY and not self.may_stand_by else decision

    def inform(self, progress: Progress, change: Change) -> None:
        """Add what is known of a task beyond its head and state."""
        if self.is_main:
            progress.watch = self.request.watches.get(progress.rows.name)

    def _standing(self, record: Record | None, progress: Progress, instant: int) -> Standing:
        if record is None:
            is_too_old = progress.is_too_old
            if not is_too_old and progress.claimed <= instant:
                return _UNCLAIMED
            return Standing(None, None, None, is_too_old, progress.claimed > instant)
        # Our own record is there after a lost reply. It is written again, to be sure of it.
        if self.session.owns(record.owner):
            return _UNCLAIMED
        claimed_at = record.details.get("claimed") if record.status != Status.RUNNING else None
        return Standing(
            record.standing, record.queued, claimed_at, False, progress.claimed > instant
        )

    def _repeat_since(self) -> float | None:
        if not all(claim.node.task.idempotent for claim in self.claims):
            return None
        window = min(claim.node.catch_up for claim in self.claims)
        is_within_window = self._ticked_at - self.request.occurrence.at <= window
        return self.request.clock.time() - window if is_within_window else None

    @property
    def _ticked_at(self) -> float:
        tick = self.request.occurrence.trigger
        assert isinstance(tick, Tick)
        return tick.at.timestamp()

    def _lease_keys(self) -> list[str]:
        keys: list[str] = []
        for claim in self.claims:
            lock_keys = declared(claim.node).lock_keys
            keys += lock_keys
            if claim.needs_own_lease or not lock_keys:
                keys.append(claim.rows.lease)
        return keys

    def _take(
        self,
        change: Change,
        claim: Claim,
        progress: Progress,
        record: Record | None,
    ) -> Steps[None]:
        """One task's part of a claim that is won, but for its record."""
        session, rows = self.session, claim.rows
        claim.is_won = claim.may_own = True
        claim.change, claim.last_success = change, progress.last_success
        replaced = record if record and not session.owns(record.owner) else None
        if replaced:
            claim.earlier = replaced
            if claim.key in change.put:  # we found it lost, and nobody else will now
                session.leave_news(change, claim.key, [News(claim.key, str(replaced))])
        if record is None or replaced or not session.is_open:
            session.hold(claim.key)

        if progress.pause:
            claim.starts, claim.outcome = False, paused(progress.pause)
        elif self._is_repeat and progress.claimed > self.request.occurrence.at:
            claim.starts, claim.outcome = False, OVERTAKEN
        elif claim.needs_own_lease and (claim.starts or _holds_lease_in_queue(claim)):
            inherit_from = replaced.owner if replaced and replaced.queued else ""
            lease = change.expect[rows.lease]
            if not (yield from claim.take(change, rows.name, rows.lease, lease, inherit_from)):
                claim.starts = False
                if not claim.waits_for_replay:
                    claim.outcome = claim.overlap(claim.refusal(rows.name, rows.lease))
        self.is_started |= claim.starts

        is_new = record is None or (replaced is not None and replaced.status == Status.MISSED)
        yield from self._account(change, claim, progress, record is None, is_new)
        if self._is_repeat and not rows.schedule:
            change.put[rows.recheck] = None

    def _write_records(self, change: Change, claims: list[Claim]) -> None:
        writer, owner = self.request.writer, self.session.id
        if self.is_started:
            started = writer.started(owner, self.request.clock.time())
            for claim in claims:
                change.put[claim.key] = started if claim.starts else writer.claimed(owner)
            return
        pairs = zip(claims, self._progress, strict=True)
        first_pauses = [progress.pause for claim, progress in pairs if not claim.job.after]
        if first_pauses and all(first_pauses) and len(claims) == len(self.claims):
            self._record_as_paused(change, claims)
            return
        queued = writer.queued(owner, FOR_DELAY if self._is_repeat else self._waits_for)
        for claim in claims:
            change.put[claim.key] = queued

    def _record_as_paused(self, change: Change, claims: list[Claim]) -> None:
        """None of it will run. With its final records written now, no crash can make it missed."""
        for claim in claims:
            if claim.outcome is None:
                reason = f"its dependency {claim.job.after[0]!r} was skipped"
                claim.outcome = Outcome(Status.SKIPPED, reason, elsewhere=True)
            claim.is_won = False
            change.put[claim.key] = self.request.writer.ended(
                Status.SKIPPED, self.session.id, None, claim.outcome.reason, ""
            )

    def _refuse(
        self, change: Change, claims: list[Claim], records: dict[str, Record]
    ) -> Steps[None]:
        is_late = self.request.is_late
        for claim, progress in zip(claims, self._progress, strict=True):
            record = records.get(claim.key)
            claim.earlier = record or (TOO_OLD if progress.is_too_old else SPLIT_GROUP)
            claim.outcome = outcome_after(claim.earlier, self._is_busy, is_late)
            claim.is_won = record is not None and self.session.owns(record.owner)
            if claim.earlier is SPLIT_GROUP:
                change.put[claim.key] = str(SPLIT_GROUP)
                yield from self._account(change, claim, progress, True, False)
            elif record and record.status == Status.MISSED and not self._is_busy:
                self._hand_over_missed(change, claim, progress, False)
                progress.save(change)

    def _account(
        self, change: Change, claim: Claim, progress: Progress, adds_record: bool, is_new: bool
    ) -> Steps[None]:
        """Move the task's head to this instant, and record what it has missed on the way."""
        instant, timing = int(self.request.occurrence.at), declared(claim.node).timing
        was_counted = is_new and instant <= progress.seen
        yield from progress.advance(change, timing, instant - 1 if self.is_main else None)
        progress.claimed = max(progress.claimed, instant)
        if adds_record:
            progress.kept += 1
            if progress.state.listing != ACTIVE:
                name = self.request.record_name
                progress.state = with_listing(change, claim.rows, progress.state, name)
        if progress.state.missed:
            self._hand_over_missed(change, claim, progress, was_counted)
        if progress.needs_trimming:
            change.put.setdefault(claim.key, None)  # so that it isn't dropped: it is written next
            yield from progress.trim(change)
        progress.save(change)

    def _hand_over_missed(
        self, change: Change, claim: Claim, progress: Progress, is_caught_up: bool
    ) -> None:
        if is_caught_up:
            progress.count_as_caught_up(change)
        if claim.node.coalesce or claim.rows.schedule:  # else the backlog decides what is left
            at = int(self.request.occurrence.at)
            tally, timing = progress.state.missed, declared(claim.node).timing
            before = timing.latest(at - 1) if is_caught_up and tally and tally.last == at else None
            progress.hand_over_missed(change, self.session, before)

    def after_commit(self) -> bool:
        found_data_loss = False
        for claim in self.claims:
            claim.may_own = claim.is_won
            if not (claim.is_won or self._is_committed):
                claim.leases.clear()
        self._is_committed = True
        for progress in self._progress:
            progress.confirm(was_saved=self.claims[0].may_own)
            found_data_loss |= progress.found_data_loss
        self._progress = ()
        return found_data_loss


def _holds_lease_in_queue(claim: Claim) -> bool:
    """A task that waits for a place holds its lease, so that its later instants don't queue up.

    A backlog's task doesn't: a live instant could hold that place, and wait for the lease.
    """
    is_first = not claim.job.after and not claim.node.stack.start_delay
    return is_first and not claim.label.endswith(AS_BACKLOG)

"""Once per instant: claiming a group is reading its rows, a pure decision, and writing its rows.

A claim isn't a start. Until a group's start is committed, its records say `queued`, and then it is
handed back at a shutdown and taken over after a crash.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import lru_cache, partial

from cronroute.core.occurrence import Outcome, Settled
from cronroute.core.plan import Job
from cronroute.core.report import Run, Status
from cronroute.core.triggers import Tick
from cronroute.errors import LockLost, StoreUnavailable
from cronroute.fleet.batches import Batch
from cronroute.fleet.claims import SUCCEEDED, Claim, GroupClaim, Request, paused, status_on_record
from cronroute.fleet.decision import (
    CATCH_UP,
    INTERRUPTED,
    REFUSE,
    REPEAT,
    STAND_BY,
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
    read_state,
    write_state,
)
from cronroute.fleet.leases import AS_BACKLOG, any_held, lease_lost
from cronroute.fleet.progress import Progress
from cronroute.fleet.records import outcome_after, settle
from cronroute.fleet.session import Session
from cronroute.fleet.state import ask_for_recheck, hand_back, with_listing, with_success
from cronroute.fleet.transactions import Steps
from cronroute.stores.protocol import Change

BEHIND_BACKLOG = object()
"""As the `detail` of a live instant that has waited for a backlog: later ones wait for it too."""

HANDED_BACK = Outcome(Status.SKIPPED, "it hadn't begun, and was handed back", elsewhere=True)
OVERTAKEN = Outcome(Status.SKIPPED, "a later instant has started", elsewhere=True)
_SKIPPED = Record(Status.SKIPPED, NOBODY)
TOO_OLD = _SKIPPED.amended(reason="too old: its record has been dropped")
SPLIT_GROUP = _SKIPPED.amended(
    reason="its group was claimed without it, by a replica with other tasks"
)
_UNCLAIMED = Standing()


class InstantClaim(GroupClaim):
    __slots__ = (
        "_is_busy",
        "_is_committed",
        "_is_repeat",
        "_is_started",
        "_one_at_a_time",
        "_progress",
        "_waits_for",
        "is_handed_back",
    )

    def __init__(
        self, request: Request, session: Session, jobs: Sequence[Job], is_main: bool
    ) -> None:
        GroupClaim.__init__(self, request, session, jobs, is_main)
        self.is_handed_back = False
        self._waits_for: str = FOR_PLACE
        self._is_started = self._is_repeat = self._is_busy = self._is_committed = False
        self._one_at_a_time: asyncio.Lock | None = None
        self._progress: list[Progress] = []
        for claim in self.claims:
            claim.key = claim.rows.runs + request.record_name
            claim.is_live = not request.is_late
            if not claim.node.coalesce and (request.is_late or request.detail is BEHIND_BACKLOG):
                claim.label += AS_BACKLOG

    @classmethod
    def prepare(cls, request: Request) -> None:
        occurrence = request.occurrence
        request.record_name = instant_name(occurrence.at)
        now = round(request.clock.time(), 3)
        request.writer = RecordWriter({"trace": occurrence.trace_id, "claimed": now})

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
        batch.steps.append(partial(self._claiming, starting))

    def _claiming(self, starting: list[Claim], change: Change) -> Steps[None]:
        """Claim the group, or confirm our claim on it. Mark it as started if any task is."""
        if self.is_handed_back:
            return
        request, session = self.request, self.session
        claims = [claim for claim in self.claims if not claim.is_closed]
        instant, now = int(request.occurrence.at), request.clock.time()

        # Read.
        keys: list[str] = []
        for claim in claims:
            keys += claim.rows.head, claim.rows.state, claim.key, claim.rows.lease
        rows = yield keys
        self._progress = progresses = []
        for place, claim in enumerate(claims):
            head, state = rows[4 * place], rows[4 * place + 1]
            progress = Progress(
                claim.rows, head, state, claim.rows.keep(session.store), instant, now
            )
            self.adjust(claim, progress)
            if progress.needs_loading:
                yield from progress.load(change, self._ticked_at)
            progresses.append(progress)
        records: dict[str, Record] = {}
        if any(rows[2::4]):
            found = zip(keys[2::4], rows[2::4], strict=True)
            records = yield from settle(change, found, session.owns)

        # Decide.
        standings = [
            self._standing(records.get(claim.key), progress, instant)
            for claim, progress in zip(claims, progresses, strict=False)
        ]
        has_place = self.may_stand_by and self._waits_for != FOR_PLACE
        decision = decide(standings, has_place, self._repeat_since(now) if records else None)
        self._is_busy = bool(records) and any(each.status == Status.RUNNING for each in standings)
        if decision is STAND_BY and not self.may_stand_by:
            decision = REFUSE
        elif decision is CATCH_UP or decision is REPEAT:
            # Don't reclaim while a lock is held: the run would be skipped.
            self._is_busy = yield from any_held(self._lease_keys())
            decision = REFUSE if self._is_busy else decision

        # Write.
        for claim in claims:
            claim.is_won, claim.starts, claim.outcome = False, False, None
            if claim.leases and not self._is_committed:
                claim.leases = dict.fromkeys(claim.leases)
        self._is_started = False
        if decision is REFUSE:
            yield from self._refuse(change, claims, records)
        elif decision is not STAND_BY:
            self._is_repeat |= decision is REPEAT
            yield from self._take(change, claims, starting, records, rows[3::4])

    def adjust(self, claim: Claim, progress: Progress) -> None:
        """For a subclass that knows more of a task than its own rows say."""

    def _standing(self, record: Record | None, progress: Progress, instant: int) -> Standing:
        if record is None:
            is_too_old = instant <= progress.floor and progress.is_too_old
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

    def _repeat_since(self, now: float) -> float | None:
        if not all(claim.node.task.idempotent for claim in self.claims):
            return None
        window = min(claim.node.catch_up for claim in self.claims)
        return now - window if self._ticked_at - self.request.occurrence.at <= window else None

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
        claims: list[Claim],
        starting: list[Claim],
        records: dict[str, Record],
        leases: list[str | None],
    ) -> Steps[None]:
        request, session = self.request, self.session
        is_any_paused = False
        for claim, progress, lease in zip(claims, self._progress, leases, strict=False):
            record, rows = records.get(claim.key), claim.rows
            claim.is_won = claim.may_own = True
            claim.change, claim.last_success = change, progress.last_success
            previous_owner = ""
            if record and not session.owns(record.owner):
                claim.earlier, previous_owner = record, record.owner
                if claim.key in change.put:  # we found it lost, and nobody else will now
                    session.leave_news(change, claim.key, [News(claim.key, str(record))])
            if record is None or previous_owner or not session.is_open:
                session.hold(claim.key)
            if progress.pause:
                claim.outcome, is_any_paused = paused(progress.pause), True
            elif self._is_repeat and progress.claimed > request.occurrence.at:
                claim.outcome = OVERTAKEN
            else:
                claim.starts = claim in starting
                # A task that waits for a place holds its lease, so its later instants don't queue.
                # A backlog's doesn't: a live instant could hold that place, and wait for the lease.
                is_first = not claim.job.after and not claim.node.stack.start_delay
                if claim.needs_own_lease and (
                    claim.starts or (is_first and claim.label == rows.escaped)
                ):
                    inherit_from = previous_owner if record and record.queued else ""
                    if not (
                        yield from claim.take(change, rows.name, rows.lease, lease, inherit_from)
                    ):
                        claim.starts = False
                        if not claim.waits_for_replay:
                            claim.outcome = claim.overlap(claim.refusal(rows.name, rows.lease))
            self._is_started |= claim.starts
            is_new = record is None or (record.status == Status.MISSED and bool(previous_owner))
            yield from self._account(change, claim, progress, record is None, is_new)
            if self._is_repeat and not rows.schedule:
                change.put[rows.recheck] = None
        writer = request.writer
        if is_any_paused and all(
            p.pause for c, p in zip(claims, self._progress, strict=True) if not c.job.after
        ):
            self._record_as_paused(change, claims)
            return
        for claim in claims:
            if claim.starts:
                change.put[claim.key] = writer.started(session.id, request.clock.time())
            elif self._is_started:
                change.put[claim.key] = writer.claimed(session.id)
            else:
                waits_for = FOR_DELAY if self._is_repeat else self._waits_for
                change.put[claim.key] = writer.queued(session.id, waits_for)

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
        watch = self.request.watches.get(claim.node.name) if self.is_main else None
        was_counted = is_new and instant <= progress.seen
        yield from progress.advance(change, timing, watch, instant - 1 if self.is_main else None)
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
            before = declared(claim.node).timing.latest(at - 1) if is_caught_up else None
            progress.hand_over_missed(change, self.session, before)

    def after_commit(self) -> bool:
        found_data_loss = False
        for claim in self.claims:
            claim.may_own = claim.is_won
            if not (claim.is_won or self._is_committed):
                claim.leases.clear()
        self._is_committed = True
        if self.is_main and (watches := self.request.watches):
            for progress in self._progress:
                if watch := watches.get(progress.rows.name):
                    progress.confirm(watch, was_saved=self.claims[0].may_own)
                    found_data_loss |= progress.found_data_loss
        self._progress = []
        return found_data_loss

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
        if self._waits_for == FOR_PLACE and not self._is_started:
            await self._claim_again(claim, [])

    async def start(self, claim: Claim) -> None:
        while not self._is_started:
            node = claim.node
            if claim.may_own and claim.needs_own_lease and (node.stack.start_delay or claim.rival):
                # An overlap that jitter has caused is waited out.
                await self.acquire(claim, node.name, node.stack.start_delay, claim.rows.lease)
            await self._claim_again(claim, [claim])
        await GroupClaim.start(self, claim)

    async def _claim_again(self, claim: Claim, starting: list[Claim]) -> None:
        """Another replica may have taken the group over, or we may be about to."""
        self._one_at_a_time = self._one_at_a_time or asyncio.Lock()
        async with self._one_at_a_time:
            if not (self._is_started or self.outcome or claim.outcome):
                if self.session.is_open and not self.session.is_alive:
                    raise lease_lost(claim.node.name)
                self._waits_for = FOR_DELAY
                try:
                    await self.session.commit_with_retry(partial(self._claiming, starting))
                except BaseException:
                    self._is_started = claim.starts = False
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
        if self._is_started or self.has_begun or self.refusal:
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

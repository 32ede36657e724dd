"""One change checks a stored schedule's revision, claims its instant and moves its entry."""

from __future__ import annotations

from collections.abc import Sequence

from cronroute.core.occurrence import Outcome
from cronroute.core.plan import Job
from cronroute.core.report import Status
from cronroute.errors import StoreUnavailable
from cronroute.fleet.claims import Claim, Request
from cronroute.fleet.declarations import declared
from cronroute.fleet.format import (
    LOOK,
    NEVER,
    Pause,
    Record,
    TaskRows,
    read_state,
)
from cronroute.fleet.instants import InstantClaim
from cronroute.fleet.leases import AS_BACKLOG, is_held_by_backlog
from cronroute.fleet.progress import Progress, Watch
from cronroute.fleet.session import Session
from cronroute.fleet.stored.changes import when_put_late
from cronroute.fleet.stored.due import Due
from cronroute.fleet.stored.waves import PLACED, Start
from cronroute.fleet.transactions import Rows, Steps
from cronroute.stores.protocol import Change

BUSY_RETRY = 2  # seconds until a run that found its keys held is tried again

NOT_OURS = Outcome(Status.SKIPPED, "it was changed, or taken", elsewhere=True, silent=True)
TAKEN_OVER = Outcome(Status.SKIPPED, "it hadn't begun, and was taken over", elsewhere=True)
DELETED = Outcome(Status.SKIPPED, "its schedule was deleted", elsewhere=True)


class StoredClaim(InstantClaim):
    """The request's `detail` is a Start."""

    __slots__ = ("_start",)

    def __init__(
        self, request: Request, session: Session, jobs: Sequence[Job], is_main: bool
    ) -> None:
        super().__init__(request, session, jobs, is_main)
        self._start: Start = request.detail
        for claim in self.claims:
            is_backlog = self._start.is_backlog and not claim.node.coalesce
            claim.is_live, claim.label = True, claim.rows.escaped + AS_BACKLOG * is_backlog

    def _claiming(self, change: Change) -> Steps[None]:
        if not self.is_main or self.is_handed_back:
            return (yield from super()._claiming(change))
        due, entry = self._start.due, self._start.due.entry
        first, self.may_stand_by = self.claims[0], False  # its entry goes to one replica alone
        self._expect_rows_of_page(change.expect)
        # Its head is read here too, as that saves the claim itself a round trip.
        own = first.key, first.rows.lease, first.rows.head, first.rows.state
        keys = [entry.rows.definition, entry.key, *own, *due.page.task_states.values()]
        definition, listed, record, lease, *_ = yield keys
        del change.expect[entry.rows.definition]  # it may be large, and the state has its revision
        is_ours = record is not None and self.session.owns(Record.read(record).owner)
        if is_ours:  # we have claimed it, and an edit since then is for later instants
            return (yield from super()._claiming(change))
        if self._is_committed:  # it has been deleted since, or our session has lapsed
            return self._drop(DELETED if definition is None or record is None else TAKEN_OVER)
        if definition != due.definition_row or listed is None:
            return self._drop(NOT_OURS)
        if entry.is_slightly_ahead and record and Record.read(record).standing != Status.MISSED:
            return self._drop(NOT_OURS)
        if not first.node.coalesce and (yield from is_held_by_backlog(lease)):
            return self._drop(NOT_OURS)
        yield from super()._claiming(change)
        if entry.is_slightly_ahead:  # the entry lapses as time passes it
            return
        due.advance(change, first.rows.state, self._start.instant)
        if self.needs_recheck:
            change.put[entry.rows.due(due.timetable.now + BUSY_RETRY)] = LOOK

    def _expect_rows_of_page(self, expect: Rows) -> None:
        """For the first attempt only, which then needs no read."""
        due, known = self._start.due, self._start.due.page.rows
        if self.claims[0].rows.head not in known:
            return
        expect[due.entry.rows.definition], expect[due.entry.key] = due.definition_row, LOOK
        for claim in self.claims:
            for key in (claim.rows.head, claim.rows.state, claim.rows.lease):
                expect[key] = known.pop(key)
            if not due.entry.is_slightly_ahead:  # then it most likely has no record yet
                expect[claim.key] = None
        for key in due.page.task_states.values():
            expect[key] = known[key]

    def _drop(self, outcome: Outcome) -> None:
        for claim in self.claims:
            claim.is_won, claim.starts, claim.outcome = False, False, outcome
        self.is_started, self._progress = False, ()

    def inform(self, progress: Progress, change: Change) -> None:
        if not self.is_main:
            return
        due = self._start.due
        resumed = _apply_pause_and_start(progress, due, change.expect)
        if self._start.instant <= resumed:
            state = read_state(change.expect[self.claims[0].rows.state])
            if when_put_late(state) < resumed:
                progress.pause = progress.pause or Pause(resumed, None)
        progress.oldest = due.page.oldest.pop(progress.rows.runs, None)

    def tell_wave(self) -> None:
        """Say how the claim went."""
        wave, error = self._start.wave, self.outcome and self.outcome.error
        if isinstance(error, StoreUnavailable):
            wave.error = error
        elif self.is_main and self.claims[0].outcome is not NOT_OURS:
            wave.has_moved_index |= not self._start.due.entry.is_slightly_ahead

    async def admit(self, claim: Claim) -> None:
        self._start.reach(PLACED)
        await super().admit(claim)

    async def start(self, claim: Claim) -> None:
        self._start.reach(PLACED)
        await super().start(claim)


def _apply_pause_and_start(progress: Progress, due: Due, rows: Rows) -> int:
    """Say whether it is paused, and from when its instants count. Returns when a pause last ended.

    Pausing a task pauses all its schedules. One that is new, edited or resumed never back-fills.
    """
    root = read_state(rows[due.page.task_states[due.entry.rows.task]])
    own = read_state(rows[due.page.task_states[progress.rows.name]])
    progress.pause = progress.pause or own.paused
    progress.is_muted |= bool(root.paused or own.paused_upstream)
    resumed = max(root.resumed or NEVER, own.resumed or NEVER, progress.state.resumed or NEVER)
    progress.watch = Watch(due.definition.since, max(resumed, due.definition.since))
    return resumed


def passing_over(due: Due, session: Session, change: Change) -> Steps[None]:
    """For an entry with no instant that may still run: announce what was missed, and move on."""
    entry, now = due.entry, due.timetable.now
    definition, listed, *_ = yield [
        entry.rows.definition,
        entry.key,
        *due.page.task_states.values(),
    ]
    if definition != due.definition_row or listed is None:
        return
    for node in (job.node for job in due.timetable.group):
        task = TaskRows(node.name, entry.rows)
        head, state = yield [task.head, task.state]
        progress = Progress(task, head, state, task.keep(session.store), now, now)
        if progress.needs_loading:
            yield from progress.load(change)
        _apply_pause_and_start(progress, due, change.expect)
        yield from progress.advance(change, declared(node).timing, now)
        progress.hand_over_missed(change, session)
        if progress.needs_trimming:
            yield from progress.trim(change)
        progress.save(change)
    due.advance(change, TaskRows(entry.rows.task, entry.rows).state, now)

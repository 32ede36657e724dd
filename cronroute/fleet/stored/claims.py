"""One change checks a stored schedule's revision, claims its instant and moves its entry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from cronroute.core.occurrence import Outcome
from cronroute.core.plan import Group, Job
from cronroute.core.report import Status
from cronroute.core.triggers import CLOCK_SKEW
from cronroute.errors import StoreUnavailable
from cronroute.fleet.catch_up import ON_TIME
from cronroute.fleet.claims import Claim, Request
from cronroute.fleet.declarations import declared
from cronroute.fleet.format import (
    LOOK,
    NEVER,
    Pause,
    Record,
    State,
    read_state,
    write_state,
)
from cronroute.fleet.instants import InstantClaim
from cronroute.fleet.leases import AS_BACKLOG, is_held_by_backlog
from cronroute.fleet.progress import Progress, Watch
from cronroute.fleet.session import Session
from cronroute.fleet.stored.changes import move_entry, when_put_late
from cronroute.fleet.stored.index import Entry
from cronroute.fleet.stored.nodes import Target
from cronroute.fleet.stored.waves import Stage, Wave
from cronroute.fleet.transactions import Steps
from cronroute.schedule import Schedule
from cronroute.stores.protocol import Change

LEAP_TTL = 86400  # a wrong clock is put right within this long
BUSY_RETRY = 2  # seconds until a run that found its keys held is tried again

NOT_OURS = Outcome(Status.SKIPPED, "it was changed, or taken", elsewhere=True, silent=True)
TAKEN_OVER = Outcome(Status.SKIPPED, "it hadn't begun, and was taken over", elsewhere=True)
DELETED = Outcome(Status.SKIPPED, "its schedule was deleted", elsewhere=True)


class Due(NamedTuple):
    """A due entry of the index, with its schedule as that was read at the time `now`."""

    entry: Entry
    definition_row: str
    target: Target
    group: Group
    now: int
    task_states: dict[str, str]
    """By task, the key of its own state, which says whether all its schedules are paused."""

    @property
    def schedule(self) -> Schedule:
        return self.target.node.schedules[0]

    @property
    def since(self) -> int:
        assert self.target.definition
        return self.target.definition.since

    def instant_to_run(self, earliest: int) -> int | None:
        """The latest that is due, or with `coalesce=False` the oldest. None if all are too late."""
        earliest = max(earliest, self.since + 1)
        latest = self.schedule.previous_timestamp(self.now + 1)
        if latest is None or latest < earliest:
            return None
        if self.target.node.coalesce:
            return latest
        return min(latest, self.schedule.next_timestamp(max(earliest, self.entry.at) - 1) or latest)

    def is_backlog(self, instant: int) -> bool:
        """Whether later instants must wait for this one's run, and not be skipped as overlaps."""
        if self.target.node.coalesce:
            return False
        following = self.schedule.next_timestamp(instant) or math.inf
        return self.now - instant > ON_TIME or following <= self.now

    def advance(self, change: Change, after: int) -> Steps[None]:
        """Drop the entry, and list the schedule under its first instant after `after`."""
        rows, key = self.entry.rows, declared(self.target.node).rows.state
        state = read_state(change.put.get(key) or change.expect.get(key) or (yield [key])[0])
        change.put[self.entry.key] = None
        # If the clock is wrong, this is how the true time finds the instants that are skipped.
        if state.due is not None and (skipped := after - state.due) > 0:
            change.put[rows.leapt(self.now)] = LOOK
            change.ttl[rows.leapt(self.now)] = LEAP_TTL if skipped > CLOCK_SKEW else 2 * CLOCK_SKEW
        if self.group[1:]:
            followers = {*state.followers, *(job.node.name for job in self.group[1:])}
            state = state._replace(followers=tuple(sorted(followers)))
        state = move_entry(change, rows, state, self.schedule, max(after, self.since))
        change.put[key] = write_state(state)


class Start(NamedTuple):
    """One run of a wave."""

    due: Due
    wave: Wave
    number: int

    def reach(self, stage: Stage) -> None:
        self.wave.note(self.number, stage)


def apply_task_pause(progress: Progress, root: State, own: State) -> Watch:
    """Pausing a task pauses all its schedules, and resuming it catches up on none of them.

    `root` is the state of the task that has the schedules, and `own` that of `progress`'s task.
    """
    resumed = max(root.resumed or NEVER, own.resumed or NEVER, progress.state.resumed or NEVER)
    progress.pause = progress.pause or own.paused
    progress.is_muted |= bool(root.paused or own.paused_upstream)
    return Watch(added_again_at=resumed)


class StoredClaim(InstantClaim):
    """The request's `detail` is a Start."""

    __slots__ = ("_put_at", "_start", "_task_states")

    def __init__(
        self, request: Request, session: Session, jobs: Sequence[Job], is_main: bool
    ) -> None:
        super().__init__(request, session, jobs, is_main)
        self._start: Start = request.detail
        is_backlog = self._start.due.is_backlog(int(request.occurrence.at))
        for claim in self.claims:
            claim.is_live = True
            claim.label = claim.rows.escaped + AS_BACKLOG * (is_backlog and not claim.node.coalesce)
        self._task_states: dict[str, State] = {}
        self._put_at = NEVER

    def _claiming(self, starting: list[Claim], change: Change) -> Steps[None]:
        if not self.is_main or self.is_handed_back:
            return (yield from super()._claiming(starting, change))
        due, entry = self._start.due, self._start.due.entry
        first, self.may_stand_by = self.claims[0], False  # its entry goes to one replica alone
        # Its head is read here too, as that saves the claim itself a round trip.
        own = [first.key, first.rows.lease, first.rows.head, first.rows.state]
        keys = [entry.rows.definition, entry.key, *own, *due.task_states.values()]
        definition, listed, record, lease, _, state, *states = yield keys
        self._put_at = when_put_late(read_state(state))
        self._task_states = dict(zip(due.task_states, map(read_state, states), strict=True))
        is_ours = record is not None and self.session.owns(Record.read(record).owner)
        if is_ours:  # we have claimed it, and an edit since then is for later instants
            return (yield from super()._claiming(starting, change))
        if self._is_committed:  # it has been deleted since, or our session has lapsed
            return self._drop(DELETED if definition is None or record is None else TAKEN_OVER)
        if definition != due.definition_row or listed is None:
            return self._drop(NOT_OURS)
        if entry.is_slightly_ahead and record and Record.read(record).standing != Status.MISSED:
            return self._drop(NOT_OURS)
        if not first.node.coalesce and (yield from is_held_by_backlog(lease)):
            return self._drop(NOT_OURS)
        yield from super()._claiming(starting, change)
        if entry.is_slightly_ahead:  # the entry lapses as time passes it
            return
        yield from due.advance(change, int(self.request.occurrence.at))
        if self.needs_recheck:
            change.put[entry.rows.due(due.now + BUSY_RETRY)] = LOOK

    def _drop(self, outcome: Outcome) -> None:
        for claim in self.claims:
            claim.is_won, claim.starts, claim.outcome = False, False, outcome
        self._is_started, self._progress = False, []

    def adjust(self, claim: Claim, progress: Progress) -> None:
        if self.is_main:
            due, name, states = self._start.due, claim.node.name, self._task_states
            watch = apply_task_pause(progress, states[due.entry.rows.task], states[name])
            resumed = watch.added_again_at
            if self.request.occurrence.at <= resumed and self._put_at < resumed:
                progress.pause = progress.pause or Pause(resumed, None)
            self.request.watches[name] = counting_from(watch, due.since)

    def tell_wave(self) -> None:
        """Say how the claim went."""
        wave, error = self._start.wave, self.outcome and self.outcome.error
        if isinstance(error, StoreUnavailable):
            wave.error = error
        elif self.is_main and self.claims[0].outcome is not NOT_OURS:
            wave.has_moved_index |= not self._start.due.entry.is_slightly_ahead

    async def admit(self, claim: Claim) -> None:
        self._start.reach(Stage.PLACED)
        await super().admit(claim)

    async def start(self, claim: Claim) -> None:
        self._start.reach(Stage.PLACED)
        await super().start(claim)

    def close(self) -> None:
        self._start.reach(Stage.ENDED)


def counting_from(watch: Watch, since: int) -> Watch:
    """A new or edited schedule never back-fills."""
    return Watch(since, max(watch.added_again_at, since))


def passing_over(due: Due, session: Session, change: Change) -> Steps[None]:
    """For an entry with no instant that may still run: announce what was missed, and move on."""
    entry, now = due.entry, due.now
    definition, listed, *rows = yield [entry.rows.definition, entry.key, *due.task_states.values()]
    if definition != due.definition_row or listed is None:
        return
    states = dict(zip(due.task_states, map(read_state, rows), strict=True))
    for node in (job.node for job in due.group):
        task = declared(node).rows
        head, state = yield [task.head, task.state]
        progress = Progress(task, head, state, task.keep(session.store), now, now)
        if progress.needs_loading:
            yield from progress.load(change)
        watch = apply_task_pause(progress, states[entry.rows.task], states[node.name])
        watch = counting_from(watch, due.since)
        yield from progress.advance(change, declared(node).timing, watch, now)
        progress.hand_over_missed(change, session)
        if progress.needs_trimming:
            yield from progress.trim(change)
        progress.save(change)
    yield from due.advance(change, now)

"""One change checks a stored schedule's revision, claims its instant and moves its entry."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cronroute.core.node import Node
from cronroute.core.occurrence import Outcome
from cronroute.core.plan import Job
from cronroute.core.report import Status
from cronroute.core.triggers import CLOCK_SKEW
from cronroute.fleet.catch_up import ON_TIME
from cronroute.fleet.claims import Claim, Request
from cronroute.fleet.declarations import declared
from cronroute.fleet.format import (
    LOOK,
    NEVER,
    Pause,
    Record,
    ScheduleRows,
    State,
    TaskRows,
    read_state,
    write_state,
)
from cronroute.fleet.instants import InstantClaim
from cronroute.fleet.leases import AS_BACKLOG, is_held_by_backlog
from cronroute.fleet.progress import Progress, Watch
from cronroute.fleet.session import Session
from cronroute.fleet.stored.changes import move_entry
from cronroute.fleet.stored.nodes import Target
from cronroute.fleet.transactions import Steps
from cronroute.schedule import Schedule
from cronroute.stores.protocol import Change

LEAP_TTL = 86400  # a wrong clock is put right within this long
BUSY_RETRY = 2

NOT_OURS = Outcome(Status.SKIPPED, "it was changed, or taken", elsewhere=True, silent=True)
DELETED = Outcome(Status.SKIPPED, "its schedule was deleted", elsewhere=True)


class Entry(NamedTuple):
    """A due entry of the index, with the schedule as it was when the entry was read."""

    key: str
    rows: ScheduleRows
    definition_row: str
    schedule: Schedule
    since: int
    target: Target
    now: int
    task_states: dict[str, str]
    """By task, the key of its own state, which says whether all its schedules are paused."""

    def advance(self, change: Change, nodes: Sequence[Node], after: int) -> Steps[None]:
        """Drop this entry, and list the schedule under its first instant after `after`."""
        key = TaskRows(self.rows.task, self.rows).state
        state = read_state(change.put.get(key) or change.expect.get(key) or (yield [key])[0])
        is_far_behind = state.due is not None and after - state.due > CLOCK_SKEW
        change.put[self.key] = None
        if is_far_behind:  # if the clock is wrong, this is how the true time finds it again
            change.put[self.rows.leapt(self.now)] = LOOK
            change.ttl[self.rows.leapt(self.now)] = LEAP_TTL
        if nodes[1:]:
            followers = {*state.followers, *(node.name for node in nodes[1:])}
            state = state._replace(followers=tuple(sorted(followers)))
        state = move_entry(change, self.rows, state, self.schedule, max(after, self.since))
        change.put[key] = write_state(state)


def apply_task_pause(progress: Progress, root: State, own: State, instant: int) -> Watch:
    """Pausing a task pauses all its schedules, and resuming it catches up on none of them."""
    resumed = max(root.resumed or NEVER, own.resumed or NEVER, progress.state.resumed or NEVER)
    progress.pause = progress.pause or own.paused
    if progress.pause is None and instant <= resumed:
        progress.pause = Pause(resumed, None)
    progress.is_muted = root.paused is not None
    return Watch(added_again_at=resumed)


class StoredClaim(InstantClaim):
    """The request's `detail` is the Entry."""

    __slots__ = ("_task_states",)

    def __init__(
        self, request: Request, session: Session, jobs: Sequence[Job], is_main: bool
    ) -> None:
        super().__init__(request, session, jobs, is_main)
        is_backlog = request.detail.now - request.occurrence.at > ON_TIME
        for claim in self.claims:
            claim.is_live = True
            claim.label = claim.rows.escaped + AS_BACKLOG * (is_backlog and not claim.node.coalesce)
        self._task_states: dict[str, State] = {}

    def _claiming(self, starting: list[Claim], change: Change) -> Steps[None]:
        if not self.is_main or self.is_handed_back:
            return (yield from super()._claiming(starting, change))
        entry: Entry = self.request.detail
        first, self.may_stand_by = self.claims[0], False  # its entry goes to one replica alone
        own = [first.key, first.rows.lease, first.rows.head, first.rows.state]
        keys = [entry.rows.definition, entry.key, *own, *entry.task_states.values()]
        definition, listed, record, lease, _, _, *states = yield keys
        self._task_states = dict(zip(entry.task_states, map(read_state, states), strict=True))
        is_ours = record is not None and self.session.owns(Record.read(record).owner)
        if self._is_committed and (definition is None or record is None):
            return self._drop(DELETED)
        if self._is_committed or is_ours:  # an edit since then is for later instants
            return (yield from super()._claiming(starting, change))
        if definition != entry.definition_row or listed is None:
            return self._drop(NOT_OURS)
        if not first.node.coalesce and (yield from is_held_by_backlog(lease)):
            return self._drop(NOT_OURS)
        yield from super()._claiming(starting, change)
        nodes = [claim.node for claim in self.claims]
        yield from entry.advance(change, nodes, int(self.request.occurrence.at))
        if self.needs_recheck:
            change.put[entry.rows.due(entry.now + BUSY_RETRY)] = LOOK

    def _drop(self, outcome: Outcome) -> None:
        for claim in self.claims:
            claim.is_won, claim.starts, claim.outcome = False, False, outcome
        self._is_started, self._progress = False, []

    def adjust(self, claim: Claim, progress: Progress) -> None:
        if self.is_main:
            entry, name, states = self.request.detail, claim.node.name, self._task_states
            instant = int(self.request.occurrence.at)
            watch = apply_task_pause(progress, states[entry.rows.task], states[name], instant)
            self.request.watches[name] = counting_from(watch, entry.since)


def counting_from(watch: Watch, since: int) -> Watch:
    """A new or edited schedule never back-fills."""
    return Watch(since, max(watch.added_again_at, since))


def passing_over(
    entry: Entry, nodes: Sequence[Node], session: Session, change: Change
) -> Steps[None]:
    """For an entry with no instant that may still run: announce what was missed, and move on."""
    definition, listed, *rows = yield [
        entry.rows.definition,
        entry.key,
        *entry.task_states.values(),
    ]
    if definition != entry.definition_row or listed is None:
        return
    states = dict(zip(entry.task_states, map(read_state, rows), strict=True))
    for node in nodes:
        task = declared(node).rows
        head, state = yield [task.head, task.state]
        progress = Progress(task, head, state, task.keep(session.store), entry.now, entry.now)
        if progress.needs_loading:
            yield from progress.load(change)
        watch = apply_task_pause(progress, states[entry.rows.task], states[node.name], entry.now)
        watch = counting_from(watch, entry.since)
        yield from progress.advance(change, declared(node).timing, watch, entry.now)
        progress.hand_over_missed(change, session)
        if progress.needs_trimming:
            yield from progress.trim(change)
        progress.save(change)
    yield from entry.advance(change, nodes, entry.now)

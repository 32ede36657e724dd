"""A series is anything that has instants: a task in code, or a task under one stored schedule.

This is one series inside a step: it reads its rows, says what is due, and writes what has changed.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cronroute.core.node import Node
from cronroute.core.report import Status
from cronroute.errors import ValidationError
from cronroute.fleet.cursor import Cursor
from cronroute.fleet.format import (
    FOREVER,
    LISTED,
    NEVER,
    NOBODY,
    SCHEDULE_KEEP,
    Bounds,
    Definition,
    News,
    Pause,
    Record,
    ScheduleRows,
    State,
    TaskRows,
    name_in_folder,
    whole_folder,
)
from cronroute.fleet.plan import (
    Interval,
    Span,
    count_of,
    first_of,
    inherited_pauses,
    latest_of,
    outside,
    pauses_of,
)
from cronroute.fleet.records import MISSED, note_problem, skipped, why_paused, with_listing
from cronroute.fleet.session import Session
from cronroute.fleet.timing import Timing, declared, timing_of_text
from cronroute.fleet.transactions import Steps
from cronroute.runtime.clock import clock
from cronroute.runtime.text import to_json
from cronroute.stores.protocol import Change, Scan

MISSED_RECORDS = 5  # how many of an outage's instants get a record


class Edit(NamedTuple):
    """Up to `at`, a series has only the instants that its old and its new schedule share."""

    at: int
    shared: list[Span]


class Series:
    """Get one from `read_in_code` or `read_stored`, and `save` it at the end of the step."""

    edit: Edit | None = None
    first, last = NEVER + 1, FOREVER  # only the instants from the one to the other count
    pause: Pause | None = None  # its own, if that goes on
    pauses: Sequence[Interval] = ()
    is_paused = False  # by its own pause, or by that of a task that it follows
    has_leapt = False  # it has passed over instants
    _has_unannounced_records = False

    def __init__(
        self,
        node: Node,
        rows: TaskRows,
        timing: Timing,
        keep: int,
        head: str | None,
        state: str | None,
    ) -> None:
        self.node, self.rows, self.timing, self.keep = node, rows, timing, keep
        self.cursor = self._stored_cursor = Cursor.read(head, state)
        self.state = self._stored_state = State.read(state)

    # Reading.

    def as_in_code(self, served_since: int) -> Steps[None]:
        """A new task counts from `served_since`, and so does a changed schedule."""
        cursor, state = self.cursor, self.state
        if cursor.schedule == NOBODY or cursor.seen == NEVER:
            self.cursor = cursor._replace(seen=max(cursor.seen, served_since))
            self.state = state._replace(born=self.cursor.seen)
        else:
            if state.adopting and state.adopting[0] == self.timing.digest:
                served_since = min(served_since, state.adopting[1])
            (row,) = yield [self.rows.description]
            digest, *texts = json.loads(row or '[""]')
            is_known = digest == cursor.schedule and texts and self.timing.schedules
            shared = self._shared_with(NEVER, served_since, *texts) if is_known else []
            self.edit = Edit(served_since, shared)

    def as_stored(self, definition: Definition, bounds: Bounds, leader: Series | None) -> None:
        """`leader` is the series of the task that has the schedule, if this one follows it."""
        state = (leader or self).state
        self.first, self.last = bounds.span(definition.since)
        if state.previous:
            self.first = bounds.span(state.previous[0][0] - 1)[0]
            shared = [span for each in state.previous for span in self._shared_with(*each)]
            self.edit = Edit(definition.since, shared)
        if leader and (self.cursor.seen == NEVER or self.timing.is_one_off):
            self.cursor = self.cursor._replace(seen=leader.cursor.seen)

    def _shared_with(self, first: int, last: int, *texts: str) -> list[Span]:
        try:
            return [Span(first, last, timing_of_text(*texts, *map(str, self.timing.schedules)))]
        except ValidationError:
            return []

    def with_pauses(self, states: Iterable[State], family: Family, asked: int = FOREVER) -> None:
        """`states` are those that can pause it: its own, and for a stored schedule its task's.

        A pause that the cursor has passed only matters to a tick that has `asked` for a time in it.
        """
        pauses: list[Interval] = []
        for state in states:
            if state.paused or (
                state.resumed and state.resumed >= min(self.cursor.seen + 1, asked)
            ):
                self.pause = self.pause or state.paused
                pauses += pauses_of(state)
        if self.node.follows:
            upstream = [family[name].pauses if name in family else () for name in self.node.after]
            pauses += inherited_pauses(self.node.task.run_if, upstream)
        if pauses:
            self.pauses, self.is_paused = pauses, any(last == FOREVER for _, last in pauses)

    def needs_repair(self, now: float) -> bool:
        """Whether its rows must be put right before they say how far it has got."""
        cursor, state = self.cursor, self.state
        return bool(
            state.missed
            or (cursor.seen > now and cursor.is_ahead_of(max(now, clock().time()), self.timing))
            or (state.born is None and cursor.schedule != NOBODY)
            or (self.timing.is_one_off and self.rows.schedule and cursor.seen >= self.first)
        )

    def repair(self, now: float, fresh_start: int) -> Steps[None]:
        """`fresh_start` is where it goes on from if a wrong clock has left no earlier record."""
        now = max(now, clock().time())  # a tick may be for a past time
        is_ahead = self.cursor.is_ahead_of(now, self.timing)
        if is_ahead or (self.state.born is None and self.cursor.schedule != NOBODY):
            records = yield from self._records_back_to_a_success(now if is_ahead else FOREVER)
            done = [at for at, each in records.items() if each.effective_status == Status.SUCCEEDED]
            # Release 0.1 wrote no state.
            born = NEVER if self.state.born is None else self.state.born
            self.state = self.state._replace(born=born, succeeded=max(done, default=None))
            if is_ahead:
                taken = (at for at, each in records.items() if each.status != Status.MISSED)
                self.cursor = self.cursor.taken_back(taken, fresh_start)
        if self.state.missed:  # release 0.2 moved on, and only counted what was still to do
            first = max(self.state.missed[0], self.cursor.claimed)
            self.cursor = self.cursor._replace(seen=min(self.cursor.seen, first - 1))
            self.state, self._has_unannounced_records = self.state._replace(missed=()), True
        if self.timing.is_one_off and self.rows.schedule and not self.node.follows:
            # It may have been put for a time that an earlier schedule with its id had passed.
            instant = self.timing.first(self.first, self.cursor.seen)
            if instant and (yield [self.rows.run(instant)]) == [None]:
                seen = self.cursor.seen if self.may_have_run(instant) else instant - 1
                self.cursor = self.cursor._replace(seen=seen)

    def _records_back_to_a_success(self, until: float) -> Steps[dict[int, Record]]:
        for limit in (3, self.keep):
            page = yield Scan(self.rows.runs, self.rows.run(until + 1), limit, True)
            records = {int(name_in_folder(key)): Record.read(row) for key, row in page}
            statuses = (each.effective_status for each in records.values())
            if len(page) < limit or Status.SUCCEEDED in statuses:
                break
        return records

    # What is due.

    def may_have_run(self, instant: int) -> bool:
        """For an instant that has no record."""
        return self.cursor.may_have_dropped(instant) or instant in self.state.ran

    def spans(self, until: int) -> list[Span]:
        """Its instants after the cursor, up to `until`, in a pause or not."""
        first, last = max(self.cursor.seen + 1, self.first), min(until, self.last)
        if self.edit is None:
            return [Span(first, last, self.timing)] if first <= last else []
        whole = [*self.edit.shared, Span(self.edit.at + 1, last, self.timing)]
        spans = [Span(max(first, each.first), min(last, each.last), each.timing) for each in whole]
        return [span for span in spans if span.first <= span.last]

    def unseen(self, until: int) -> list[Span]:
        """Those of them that must run or be announced. A pause only delays a one-off."""
        spans = self.spans(until)
        return outside(spans, self.pauses) if self.pauses and not self.timing.is_one_off else spans

    def is_plainly_due(self, instant: int, now: int) -> bool:
        """Whether this instant is all that it has to do, after a run that succeeded."""
        cursor, state, timing = self.cursor, self.state, self.timing
        return (
            not (self.pauses or self.edit or state.retrying or state.ran)
            and cursor.floor < instant <= self.last
            and cursor.claimed <= (state.succeeded or NEVER)
            and timing.first(max(cursor.seen + 1, self.first)) == instant <= now
            and (instant == now or timing.first(instant + 1, now) is None)
        )

    def has(self, instant: int) -> bool:
        return self.timing.first(instant, instant) is not None

    def is_paused_at(self, instant: int) -> bool:
        return self.is_paused or (bool(self.pauses) and self.is_inside_pause(instant))

    def is_inside_pause(self, instant: int) -> bool:
        pauses = () if self.timing.is_one_off else self.pauses
        return any(first <= instant <= last for first, last in pauses)

    def earliest_to_run(self, now: int, slack: int) -> int:
        """The oldest instant that `catch_up` allows. Up to `slack` seconds late is on time."""
        return math.ceil(max(NEVER, now - max(self.catch_up, slack)))

    @property
    def catch_up(self) -> float:
        return self.node.own_catch_up if self.timing.is_one_off else self.node.catch_up

    @property
    def why_paused(self) -> str:
        if self.pause is None and self.is_paused:
            return "a task that it follows is paused"
        return why_paused(self.pause)

    @property
    def paused_record(self) -> str:
        return str(skipped(self.why_paused))

    # Writing.

    def skip_to(self, at: int) -> None:
        if at > self.cursor.seen:
            self.cursor = self.cursor._replace(seen=at)

    def skip_what_was_lost(self, change: Change, first: int, last: int) -> None:
        """The store has lost the records of this stretch of time, so its instants may have run."""
        is_new = first == NEVER and self.rows.schedule  # it was put after the store was emptied
        if not is_new and (instant := first_of(self.spans(last), first)) is not None:
            self.skip_to(last)
            if self.timing.is_one_off:
                reason = "the store lost data, and it may have run"
                self.add_record(change, instant, str(skipped(reason)))

    def add_record(self, change: Change, instant: int, record: str, is_new: bool = True) -> None:
        change.put[self.rows.run(instant)] = record
        if is_new:
            self.cursor = self.cursor._replace(kept=self.cursor.kept + 1)

    def record_missed_and_advance(
        self, change: Change, session: Session, until: int, handed_back: int | None = None
    ) -> Steps[None]:
        """Move the cursor to `until`. What nobody took is missed, and so is `handed_back`."""
        yield from self.record_start_of_pauses(change, session, until)
        unseen = self.unseen(until)
        most = max(1, min(MISSED_RECORDS, self.keep // 2))
        latest = latest_of(unseen, most)
        rows = yield [self.rows.run(instant) for instant in latest]
        records = {at: row and Record.read(row) for at, row in zip(latest, rows, strict=True)}
        missed = [at for at, each in records.items() if not each or each.is_free]
        missed = [at for at in missed if records[at] or not self.may_have_run(at)]
        # Whoever took one of these has seen to all before it.
        was_served = any(r and not r.is_free and not r.is_placeholder for r in records.values())
        unwritten = 0 if was_served or len(latest) < most else count_of(unseen) - most
        self.has_leapt |= bool(missed)
        if (
            not self._has_unannounced_records
            and missed
            and (oldest := records[missed[-1]])
            and not oldest.is_queued
        ):
            # A wrong clock has come this way before, and has announced them.
            missed, unwritten = [at for at in missed if records[at] is None], 0
        for instant in missed:
            before = unwritten if instant == missed[-1] and unwritten else None
            record = MISSED.amended(missed_before=before) if before else MISSED
            self.add_record(change, instant, str(record), records[instant] is None)
        if handed_back is not None and handed_back not in missed:
            self.add_record(change, handed_back, str(MISSED), False)
            missed.append(handed_back)
        if missed:
            note_problem(change, self.rows)
            news = [News(self.rows.run(instant), str(MISSED), 0) for instant in missed[1:]]
            news.append(News(self.rows.run(missed[0]), str(MISSED), len(missed) + unwritten))
            self.leave_news(change, session, news)
        self.skip_to(next(iter(latest_of(self.spans(until), 1)), NEVER))

    def record_start_of_pauses(self, change: Change, session: Session, until: int) -> Steps[None]:
        """Only a pause's first instant gets a record, so that it pushes no real run out."""
        for begins, ends in () if self.timing.is_one_off else self.pauses:
            instant = first_of(self.spans(min(ends, until)), begins)
            if not instant or self._first_unclaimed(begins) != instant:
                continue
            if (key := self.rows.run(instant)) in change.put or self.may_have_run(instant):
                continue
            # After a change of schedule, the pause may have a record at one of the old instants.
            low = self.rows.run(max(begins, self.cursor.claimed + 1, 0))
            if not (yield Scan(low, self.rows.run(instant + 1), 1, False)):
                self.add_record(change, instant, self.paused_record)
                self.leave_news(change, session, [News(key, self.paused_record, 0)])

    def _first_unclaimed(self, earliest: int) -> int | None:
        counts_after = max(self.state.since or self.state.born or NEVER, self.cursor.claimed)
        return self.timing.first(max(earliest, self.first, counts_after + 1))

    def leave_news(self, change: Change, session: Session, news: list[News]) -> None:
        if news := [each for each in news if each.total or self.node.stack.end_hooks]:
            session.leave_news(change, news[-1].key, news)

    def trim(self, change: Change) -> Steps[None]:
        """Drop the oldest records past `keep`, but none whose run is unfinished."""
        excess = self.cursor.kept - self.keep
        oldest = yield whole_folder(self.rows.runs, excess)
        if any(Record.read(row).is_unfinished for _, row in oldest):
            # A long run's own skipped instants would push its record out as soon as it ends.
            further = yield whole_folder(self.rows.runs, excess + self.keep // 2 + 1)
            extra = further[excess:]
            oldest = further[:excess] + [r for r in extra if r[1].startswith(Status.SKIPPED)]
            oldest += extra[:1]
        found = {key: row for key, row in oldest if key not in change.put}
        change.expect.update(found)
        for key, row in found.items():
            record, instant = Record.read(row), int(name_in_folder(key))
            if record.is_unfinished and not record.is_free:
                continue
            change.put[key] = None
            if record.is_free:  # an instant that never ran can't run twice
                self.cursor = self.cursor._replace(kept=self.cursor.kept - 1)
            else:
                self.cursor = self.cursor.after_dropping(instant, self.timing)

    def adopt_schedule(self, change: Change) -> None:
        """Once nothing is left of the old schedule, note that the series has the new one."""
        digest = NOBODY if self.rows.schedule else self.timing.digest
        if self.edit:
            if first_of(self.spans(self.edit.at)) is not None:
                if digest != NOBODY:  # a later process mustn't take the change to be newer
                    self.state = self.state._replace(adopting=(digest, self.edit.at))
                return
            self.skip_to(self.edit.at)
            self.state = self.state._replace(since=self.edit.at, previous=(), adopting=None)
        if digest != NOBODY and (self.cursor.schedule != digest or self.state.described != digest):
            change.put[self.rows.description] = to_json([digest, *map(str, self.timing.schedules)])
            self.cursor = self.cursor._replace(schedule=digest)
            self.state = self.state._replace(described=digest)

    def save(self, change: Change) -> None:
        cursor, state = self.cursor, self.state
        if cursor is not self._stored_cursor and cursor != self._stored_cursor:
            change.put[self.rows.head] = cursor.head
            if cursor.kept and state.listing != LISTED:
                state = with_listing(change, self.rows, state)
            if cursor.gaps != self._stored_cursor.gaps:
                state = state._replace(bookmarks=tuple((a, a, b) for a, b in cursor.gaps))
        if state is not self._stored_state and state != self._stored_state:
            change.put[self.rows.state] = str(state)


Family = dict[str, Series]
"""The series that `after` joins, by task, each after its dependencies."""


def read_in_code(
    nodes: Sequence[Node],
    keep: int,
    now: float,
    served_since: Callable[[str], int],
    asked: int = FOREVER,
) -> Steps[Family]:
    """`served_since` gives the time from which a task counts, if it is new or has changed."""
    tasks, keys = list(map(declared, nodes)), list[str]()
    for task in tasks:
        keys += task.rows.head, task.rows.state, task.rows.lease
    found = iter((yield keys))
    family: Family = {}
    for node, task, head, state, _ in zip(nodes, tasks, found, found, found, strict=True):
        family[node.name] = series = Series(node, task.rows, task.timing, keep, head, state)
        if series.needs_repair(now):
            yield from series.repair(now, served_since(node.name))
        if series.cursor.schedule != task.timing.digest or series.cursor.seen == NEVER:
            yield from series.as_in_code(served_since(node.name))
        series.with_pauses([series.state], family, asked)
    return family


class Stored(NamedTuple):
    """What `read_stored` finds."""

    definition: Definition
    family: Family
    is_task_paused: bool


def read_stored(
    change: Change, nodes: Sequence[Node], schedule: ScheduleRows, keep: int, now: float
) -> Steps[Stored | None]:
    """None if it has been deleted. Raises ValidationError if this replica can't read it."""
    tasks = [TaskRows(node.name, schedule) for node in nodes]
    keys = [schedule.definition, schedule.bounds]
    for node, rows in zip(nodes, tasks, strict=True):
        keys += rows.head, rows.state, rows.lease, declared(node).rows.state
    row, bounds_row, *found = yield keys
    if row is None:
        return None
    # The first may be large, and the state's revision stands for both.
    del change.expect[schedule.definition], change.expect[schedule.bounds]
    definition = Definition.read(row)
    bounds, timing = Bounds.read(bounds_row, definition), timing_of_text(definition.schedule)
    family: Family = {}
    for place, (node, rows) in enumerate(zip(nodes, tasks, strict=True)):
        head, state, _, task_state = found[4 * place : 4 * place + 4]
        series = Series(node, rows, timing, min(keep, SCHEDULE_KEEP), head, state)
        series.as_stored(definition, bounds, family.get(schedule.task))
        if series.needs_repair(now):
            yield from series.repair(now, NEVER)
        series.with_pauses([series.state, State.read(task_state)], family)
        family[node.name] = series
    return Stored(definition, family, State.read(found[3]).paused is not None)

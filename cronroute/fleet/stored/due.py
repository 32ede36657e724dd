"""A stored schedule that the index lists as due: its rows, its instant, and where it goes next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cronroute.core.plan import Group
from cronroute.core.triggers import CLOCK_SKEW
from cronroute.fleet.catch_up import ON_TIME
from cronroute.fleet.format import (
    LOOK,
    Definition,
    TaskRows,
    read_head,
    read_state,
    whole_folder,
    write_state,
)
from cronroute.fleet.stored.changes import move_entry
from cronroute.fleet.stored.index import Entry
from cronroute.fleet.stored.nodes import on_schedule
from cronroute.fleet.transactions import Rows, Transactions
from cronroute.schedule import Schedule
from cronroute.stores.protocol import Change, Store

LEAP_TTL = 86400  # a wrong clock is put right within this long


class Page:
    """All that the claims of some entries need, read together.

    A claim is made only if its rows still have these values, and otherwise reads them again.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.task_states = {job.node.name: TaskRows(job.node.name).state for job in group}
        """By task, the key of its own state, which says whether all its schedules are paused."""
        self.rows: Rows = {}
        self.oldest: dict[str, list[tuple[str, str]]] = {}
        """By folder, the record that the claim will drop to make room for its own."""

    async def read(self, store: Store, entries: Sequence[Entry]) -> None:
        view = Transactions(store)
        tasks = [TaskRows(task, entry.rows) for entry in entries for task in self.task_states]
        keys = [*self.task_states.values(), *(entry.rows.definition for entry in entries)]
        for task in tasks:
            keys += task.head, task.state, task.lease
        self.rows = dict(zip(keys, await view.read(keys), strict=True))
        full = [t.runs for t in tasks if read_head(self.rows[t.head]).kept == t.keep(store)]
        pages = await view.scan([whole_folder(folder, 1) for folder in full])
        self.oldest = dict(zip(full, pages, strict=True))


class Timetable:
    """A group on one schedule, at the time `now`. Those that are due together mostly share one."""

    def __init__(self, group: Group, schedule: Schedule, now: int) -> None:
        self.group = on_schedule(group, schedule)
        self.coalesce = group[0].node.coalesce
        self.schedule = schedule
        self.now = now
        self.latest = schedule.previous_timestamp(now + 1)
        self._next = schedule.next_timestamp(now)

    def instant_after(self, at: int) -> int | None:
        return self._next if at == self.latest else self.schedule.next_timestamp(at)


class Due(NamedTuple):
    """A due entry of the index, with its schedule as its page had that."""

    entry: Entry
    definition_row: str
    definition: Definition
    timetable: Timetable
    page: Page

    def instant_to_run(self, earliest: int) -> int | None:
        """The latest that is due, or with `coalesce=False` the oldest. None if all are too late."""
        earliest, latest = max(earliest, self.definition.since + 1), self.timetable.latest
        if latest is None or latest < earliest:
            return None
        if self.timetable.coalesce:
            return latest
        return min(latest, self.timetable.instant_after(max(earliest, self.entry.at) - 1) or latest)

    def is_backlog(self, instant: int) -> bool:
        """Whether later instants must wait for this one's run, and not be skipped as overlaps."""
        timetable = self.timetable
        is_late = timetable.now - instant > ON_TIME or instant != timetable.latest
        return is_late and not timetable.coalesce

    def advance(self, change: Change, state_key: str, after: int) -> None:
        """Drop the entry, and list the schedule under its first instant after `after`."""
        rows, timetable = self.entry.rows, self.timetable
        state = read_state(change.put.get(state_key) or change.expect[state_key])
        change.put[self.entry.key] = None
        # If the clock is wrong, this is how the true time finds the instants that are skipped.
        if state.due is not None and (skipped := after - state.due) > 0:
            change.put[leapt := rows.leapt(timetable.now)] = LOOK
            change.ttl[leapt] = LEAP_TTL if skipped > CLOCK_SKEW else 2 * CLOCK_SKEW
        if len(timetable.group) > 1:
            followers = {*state.followers, *(job.node.name for job in timetable.group[1:])}
            state = state._replace(followers=tuple(sorted(followers)))
        after = max(after, self.definition.since)
        state = move_entry(change, rows, state, after, timetable.instant_after(after))
        change.put[state_key] = write_state(state)

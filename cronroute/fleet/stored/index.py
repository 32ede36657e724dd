"""Reads a task's index, which lists each of its schedules under the time when it is next due."""

import math
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from cronroute.core.triggers import CLOCK_SKEW
from cronroute.fleet.format import (
    REMOVE,
    TASKS_WITH_SCHEDULES,
    ScheduleRows,
    instant_name,
    name_in_folder,
    read_entry_key,
    schedule_folder,
    unescape,
    whole_folder,
)
from cronroute.fleet.history import MOST_TASKS
from cronroute.fleet.transactions import Transactions
from cronroute.runtime.places import DEFAULT_THREADS
from cronroute.stores.protocol import Scan

# Entries that are read and claimed together. Each payload may be 64 KB, and with more runs in
# flight the garbage collector costs what the larger batch saves. A page is a whole number of waves
# of sync tasks, as a short wave would leave threads idle.
PAGE = 4 * DEFAULT_THREADS
SERVING_LEAD = 1  # seconds. A tick stands for a minute, so there a smaller lead says nothing.


class Entry(NamedTuple):
    """One due row of the index."""

    at: int
    key: str
    rows: ScheduleRows
    is_removal: bool  # the schedule ended a week ago
    is_slightly_ahead: bool = False
    """It skipped ahead to a time that we reach within a minute. Only the instants between count."""


class Glance(NamedTuple):
    """What one poll finds."""

    tasks_with_schedules: list[str]
    tasks_due: list[str]
    next_due: float


async def glance(view: Transactions, tasks: Sequence[str], now: int) -> Glance:
    """Look at the front of these tasks' indexes, in one call to the store."""
    scans = [whole_folder(TASKS_WITH_SCHEDULES, MOST_TASKS)]
    for task in tasks:
        upcoming = whole_folder(schedule_folder("due", task), 1, start=instant_name(now + 1))
        scans += *_due_scans(task, now, 1, SERVING_LEAD), upcoming
    registered, *pages = await view.scan(scans)
    found = zip(tasks, pages[::3], pages[1::3], strict=True)
    upcoming_times = [read_entry_key(page[0][0])[0] for page in pages[2::3] if page]
    return Glance(
        [unescape(name_in_folder(key)) for key, _ in registered],
        [task for task, due, leapt in found if due or leapt],
        # The index doesn't list the instants that a fast clock skipped, so look each second.
        now + 1 if any(pages[1::3]) else min(upcoming_times, default=math.inf),
    )


async def oldest_due(view: Transactions, tasks: Sequence[str], now: int, limit: int) -> list[Entry]:
    """The oldest due entries of all these tasks."""
    scans = [scan for task in tasks for scan in _due_scans(task, now, limit, CLOCK_SKEW)]
    pages = await view.scan(scans)
    found = zip(tasks, pages[::2], pages[1::2], strict=True)
    entries = [entry for task, due, leapt in found for entry in _entries(task, due + leapt, now)]
    return sorted(entries, key=lambda entry: entry.at)[:limit]


async def due_pages(view: Transactions, task: str, now: int) -> AsyncIterator[list[Entry]]:
    """All of one task's due entries, oldest first. A page is read when it is asked for."""
    scans = _due_scans(task, now, PAGE, SERVING_LEAD)
    while scans:
        pages = await view.scan(scans)
        for page in filter(None, pages):
            yield _entries(task, page, now)
        scans = [
            scan._replace(low=page[-1][0] + "!")
            for scan, page in zip(scans, pages, strict=True)
            if len(page) == PAGE
        ]


def _due_scans(task: str, now: int, limit: int, lead: int) -> list[Scan]:
    """For the entries that are due, and for schedules moved by a clock `lead` or more ahead."""
    due, leapt = schedule_folder("due", task), schedule_folder("leapt", task)
    return [
        Scan(due, due + instant_name(now + 1), limit, False),
        whole_folder(leapt, limit, start=instant_name(now + lead)),
    ]


def _entries(task: str, page: list[tuple[str, str]], now: int) -> list[Entry]:
    entries = []
    for key, action in page:
        at, id = read_entry_key(key)
        rows, is_slightly_ahead = ScheduleRows(task, id), now < at < now + CLOCK_SKEW
        entries.append(Entry(min(at, now), key, rows, action == REMOVE, is_slightly_ahead))
    return entries

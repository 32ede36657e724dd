"""When tasks are due in the next day, at a cost that doesn't depend on how often they run."""

import math
from collections import Counter
from collections.abc import Iterable
from datetime import datetime, tzinfo
from functools import lru_cache
from typing import NamedTuple

from cronroute.hosts.overview import FAR_FUTURE
from cronroute.view import TaskInfo

HOUR = 3600
DAY = 24 * HOUR

Timing = tuple[tuple[str, tzinfo | None], ...]  # text is far quicker to compare than a Schedule


class Outlook(NamedTuple):
    """The top of the status page."""

    first: tuple[int, str] | None  # the next run of all, as its instant and its task
    hours: list[tuple[datetime | None, int]]  # how many tasks are due now, and in 24 more hours


def outlook(all_tasks: Iterable[TaskInfo], now: datetime) -> Outlook:
    by_timing: dict[Timing, list[TaskInfo]] = {}
    for task in all_tasks:
        timing = tuple((each.expression, each.timezone) for each in task.schedules)
        by_timing.setdefault(timing, []).append(task)
    start = math.ceil(now.timestamp())
    next_hour = int(now.timestamp()) - now.minute * 60 - now.second + HOUR
    known = _cache_for_hour(next_hour)
    next_runs, this_hour = [], 0
    tasks_by_hours: Counter[bytes] = Counter()
    for timing, tasks in by_timing.items():
        if (first := _first_instant(tasks[0], start, FAR_FUTURE)) is not None:
            next_runs.append((first, tasks[0].name))
            this_hour += len(tasks) * (first < next_hour)
            if timing not in known:
                known[timing] = _slots(tasks[0], next_hour, HOUR)
            tasks_by_hours[known[timing]] += len(tasks)
    hours: list[tuple[datetime | None, int]] = [(None, this_hour)]
    for n in range(24):
        due = sum(count for slots, count in tasks_by_hours.items() if n in slots)
        hours.append((datetime.fromtimestamp(next_hour + n * HOUR, now.tzinfo), due))
    return Outlook(min(next_runs, default=None), hours)


def quarters(task: TaskInfo, now: datetime) -> bytes:
    """Which of the next 96 quarter hours hold a run."""
    return _slots(task, math.ceil(now.timestamp()), HOUR // 4)


def _slots(task: TaskInfo, start: int, width: int) -> bytes:
    """Split the day from `start` into slots of `width` seconds, and list those that hold a run.

    After a slot's first run it skips to the next slot, so a frequent task costs no more.
    """
    slots, at = bytearray(), start
    while (instant := _first_instant(task, at, start + DAY)) is not None:
        slots.append((instant - start) // width)
        at = start + (slots[-1] + 1) * width
    return bytes(slots)


def _first_instant(task: TaskInfo, start: int, end: int) -> int | None:
    return next(task.instants(start, end - 1, forward=True), None)


@lru_cache(2)
def _cache_for_hour(start: int) -> dict[Timing, bytes]:
    """Each timing's busy hours from `start` on. The next hour gets a new, empty dict."""
    return {}

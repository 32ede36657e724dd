"""When tasks are due in the next day, at a cost that doesn't depend on how often they run."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache

from cronroute import Schedule
from cronroute.core.view import TaskInfo
from cronroute.hosts.overview import FAR_FUTURE

HOUR = 3600
DAY = 24 * HOUR

Timing = tuple[Schedule, ...]


class Outlook:
    """When these tasks are due, for the top of the status page.

    Attributes:
        hours: How many are due in the rest of this hour, and then in each of 24 more.
    """

    def __init__(self, all_tasks: Iterable[TaskInfo], now: datetime) -> None:
        by_timing: dict[Timing, list[TaskInfo]] = {}
        for task in all_tasks:
            by_timing.setdefault(task.schedules, []).append(task)
        start = math.ceil(now.timestamp())
        next_hour = int(now.timestamp()) - now.minute * 60 - now.second + HOUR
        known = _cache_for_hour(next_hour)
        self._queue: list[tuple[int, str, TaskInfo]] = []  # a heap of each timing's next run
        this_hour = 0
        tasks_by_hours: Counter[bytes] = Counter()
        for timing, tasks in by_timing.items():
            if (first := _first_instant(tasks[0], start, FAR_FUTURE)) is not None:
                heapq.heappush(self._queue, (first, tasks[0].name, tasks[0]))
                this_hour += len(tasks) * (first < next_hour)
                if timing not in known:
                    known[timing] = _slots(tasks[0], next_hour, HOUR)
                tasks_by_hours[known[timing]] += len(tasks)
        self.hours: list[tuple[datetime | None, int]] = [(None, this_hour)]
        for n in range(24):
            due = sum(count for slots, count in tasks_by_hours.items() if n in slots)
            self.hours.append((datetime.fromtimestamp(next_hour + n * HOUR, now.tzinfo), due))

    def first(self, now: datetime) -> tuple[int, str] | None:
        """The next run of all, as its instant and its task. `now` may be later than it was."""
        start, queue = math.ceil(now.timestamp()), self._queue
        while queue and queue[0][0] < start:
            _, name, task = heapq.heappop(queue)
            if (instant := _first_instant(task, start, FAR_FUTURE)) is not None:
                heapq.heappush(queue, (instant, name, task))
                if instant == start:  # none can be sooner
                    return instant, name
        return queue[0][:2] if queue else None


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

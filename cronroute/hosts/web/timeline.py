"""When tasks are due in the next day, at a cost that doesn't depend on how often they run."""

import math
from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from cronroute.core.view import TaskInfo
from cronroute.hosts.overview import FAR_FUTURE
from cronroute.schedule import Schedule

HOUR = 3600
DAY = 24 * HOUR

Timing = tuple[Schedule, ...]


class Outlook(NamedTuple):
    first: tuple[int, str] | None  # the next run of all: its instant and task
    hours: list[tuple[datetime | None, int]]  # tasks due in the rest of this hour, then in 24 more


def outlook(nodes: Iterable[TaskInfo], now: datetime) -> Outlook:
    alike: dict[Timing, list[TaskInfo]] = {}
    for node in nodes:
        alike.setdefault(node.schedules, []).append(node)
    start, end = math.ceil(now.timestamp()), FAR_FUTURE
    next_hour = int(now.timestamp()) - now.minute * 60 - now.second + HOUR
    known = _hours_from(next_hour)
    firsts, this_hour = [], 0
    shapes: Counter[bytes] = Counter()
    for timing, tasks in alike.items():
        if (first := _first(tasks[0], start, end)) is not None:
            firsts.append((first, tasks[0].name))
            this_hour += len(tasks) * (first < next_hour)
            if timing not in known:
                known[timing] = _slots(tasks[0], next_hour, HOUR)
            shapes[known[timing]] += len(tasks)
    hours: list[tuple[datetime | None, int]] = [(None, this_hour)]
    for n in range(24):
        due = sum(count for slots, count in shapes.items() if n in slots)
        hours.append((datetime.fromtimestamp(next_hour + n * HOUR, now.tzinfo), due))
    return Outlook(min(firsts, default=None), hours)


def quarters(node: TaskInfo, now: datetime) -> bytes:
    """Which of the next 96 quarter hours hold a run."""
    return _slots(node, math.ceil(now.timestamp()), HOUR // 4)


def _slots(node: TaskInfo, start: int, width: int) -> bytes:
    """The numbers of the day's slots that hold a run. It leaps over all but a slot's first."""
    slots, at = bytearray(), start
    while (instant := _first(node, at, start + DAY)) is not None:
        slots.append((instant - start) // width)
        at = start + (slots[-1] + 1) * width
    return bytes(slots)


def _first(node: TaskInfo, start: int, end: int) -> int | None:
    return next(node.instants(start, end - 1, forward=True), None)


@lru_cache(2)
def _hours_from(start: int) -> dict[Timing, bytes]:
    """A memo that lasts as long as its hour."""
    return {}

"""When tasks are due in the next day, at a cost that doesn't depend on how often they run."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from cronroute.routing.node import Node
from cronroute.schedule import Schedule

HOUR = 3600
DAY = 24 * HOUR


def due_slots(node: Node, start: int, width: int) -> list[int]:
    """Which slots of `width` seconds, in the day from `start`, hold a run. One search for each."""
    slots, at = [], start
    while (instant := next(node.instants(at, start + DAY - 1, forward=True), None)) is not None:
        slots.append((instant - start) // width)
        at = start + (slots[-1] + 1) * width
    return slots


def tasks_by_hour(nodes: Iterable[Node], start: int) -> list[int]:
    """How many tasks are due in each of the 24 hours from `start`."""
    known = _hours_by_schedules(start)
    shapes: Counter[bytes] = Counter()
    for node in nodes:
        if (hours := known.get(node.schedules)) is None:
            hours = known[node.schedules] = bytes(due_slots(node, start, HOUR))
        shapes[hours] += 1
    return [sum(tasks for hours, tasks in shapes.items() if hour in hours) for hour in range(24)]


@lru_cache(2)
def _hours_by_schedules(start: int) -> dict[tuple[Schedule, ...], bytes]:
    """A memo that lasts as long as its hour."""
    return {}

"""What the fleet needs to know of a task: its rows, its locks and when it is due."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from weakref import WeakValueDictionary

from cronroute.core.node import Node, shared_instants
from cronroute.fleet.format import TaskRows, escape, lease_key
from cronroute.fleet.session import DEFAULT_TTL
from cronroute.runtime.text import digest
from cronroute.schedule import Schedule

MOST_COUNTED = 100_000  # where schedules intersect, missed instants are counted one by one


class Timing:
    """When a task is due. Tasks with the same schedules share one, and so its last answer."""

    __slots__ = ("__weakref__", "_last_gap", "digest", "schedules")

    def __init__(self, schedules: tuple[Schedule, ...]) -> None:
        self.schedules = schedules
        self.digest = digest(*sorted(schedule.fingerprint for schedule in schedules))[:12]
        self._last_gap: tuple[object, list[int], int] = (None, [], 0)

    def instants(self, first: int, last: int) -> Iterator[int]:
        """Those from `first` to `last`, latest first."""
        return shared_instants(self.schedules, first, last)

    def latest(self, until: int) -> int | None:
        return next(self.instants(0, until), None)

    def gap(self, first: int, last: int, most: int) -> tuple[list[int], int]:
        """The latest `most` instants from `first` to `last`, and how many there are in all."""
        question, latest, total = self._last_gap
        if question != (first, last, most):
            instants = self.instants(first, last)
            total = len(latest := list(islice(instants, most)))
            if total == most and len(self.schedules) == 1:
                total = self.schedules[0].count_timestamps(first, last)
            elif total == most:
                total += sum(1 for _ in islice(instants, MOST_COUNTED))
            self._last_gap = (first, last, most), latest, total
        return latest, total


_timings: WeakValueDictionary[tuple[int, ...], Timing] = WeakValueDictionary()


class Declared:
    """One task's `store=` and `with_lock`s, worked out once."""

    __slots__ = ("lock_keys", "rows", "timing", "ttl")

    def __init__(self, node: Node) -> None:
        locks = node.stack.locks
        self.rows = TaskRows(node.name)
        self.ttl: float | None = min((lock.ttl for lock in locks), default=None)
        self.lock_keys = tuple(lease_key(escape(lock.key)) for lock in locks if lock.key)
        key = tuple(map(id, node.schedules))
        self.timing = _timings.get(key) or _timings.setdefault(key, Timing(node.schedules))


def declared(node: Node) -> Declared:
    if node.ledger_data is None:
        node.ledger_data = Declared(node)
    data: Declared = node.ledger_data
    return data


def shortest_ttl(nodes: list[Node]) -> float:
    """Tasks that are claimed together share a session, and so the shortest ttl among them."""
    return min(filter(None, (declared(node).ttl for node in nodes)), default=DEFAULT_TTL)

"""When a series is due, and what else the fleet works out once about a task."""

import math
from collections.abc import Iterable, Iterator
from datetime import UTC, tzinfo
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from cronroute.core.node import Node, shared_instants
from cronroute.fleet.format import FOREVER, TaskRows, escape, lease_key
from cronroute.fleet.session import DEFAULT_TTL
from cronroute.runtime.text import digest
from cronroute.schedule import Schedule, bind_schedule

DAY = 86400
SOONEST_STUCK = 900
MOST_COUNTED = 100_000  # where schedules intersect, instants are counted one by one


class Timing:
    """The instants that some schedules share. Series that are due together mostly have one."""

    def __init__(self, schedules: tuple[Schedule, ...]) -> None:
        self.schedules = schedules
        self.is_one_off = any(
            len(s.parts) == 1 and s.expression.startswith("@at") for s in schedules
        )

    @cached_property
    def digest(self) -> str:
        return digest(*sorted(schedule.fingerprint for schedule in self.schedules))[:12]

    @cached_property
    def zone(self) -> tzinfo | None:
        """A stored schedule's. A one-off at a fixed offset has none: it only names an instant."""
        zone = self.schedules[0].timezone
        return None if self.is_one_off and zone and zone.utcoffset(None) is not None else zone

    def instants(self, first: int, last: int, *, forward: bool = False) -> Iterator[int]:
        return shared_instants(self.schedules, max(first, 0), last, forward=forward)

    # A page asks the same few questions a thousand times, so the latest answers are kept.

    def first(self, first: int, last: int = FOREVER) -> int | None:
        """The earliest instant from `first` to `last`, both included."""
        if len(self.schedules) != 1:  # they may never coincide, so the search needs its end
            return next(self.instants(first, last, forward=True), None)
        found = self._first_from(first)
        return found if found is not None and found <= last else None

    @lru_cache(1024)
    def _first_from(self, first: int) -> int | None:
        return self.schedules[0].next_timestamp(max(first, 0) - 1)

    @lru_cache(1024)
    def latest(self, first: int, last: int, most: int) -> tuple[int, ...]:
        """The latest `most` instants from `first` to `last`, latest first."""
        return tuple(islice(self.instants(first, last), most))

    @lru_cache(1024)
    def count(self, first: int, last: int) -> int:
        if len(self.schedules) == 1:
            return self.schedules[0].count_timestamps(max(first, 0), last)
        return sum(1 for _ in islice(self.instants(first, last), MOST_COUNTED))


@lru_cache(1024)
def timing_of_text(*texts: str) -> Timing:
    """From schedules as they are stored. Raises ValidationError if this replica can't read one."""
    return Timing(tuple(bind_schedule(t, timezone=None, default_zone=UTC, seed="") for t in texts))


class NamedKey(NamedTuple):
    """The `key=` of a `with_lock`."""

    name: str
    row: str
    store: Any


class Declared:
    """One task's rows, timing and locks."""

    __slots__ = ("named_keys", "rows", "timing", "ttl")

    def __init__(self, node: Node) -> None:
        locks = node.stack.locks
        self.rows = TaskRows(node.name)
        self.ttl: float | None = min((lock.ttl for lock in locks), default=None)
        self.named_keys = [
            NamedKey(k.key, lease_key(escape(k.key)), k.store) for k in locks if k.key
        ]
        key = tuple(map(id, node.schedules))
        self.timing = _timings.get(key) or _timings.setdefault(key, Timing(node.schedules))


_timings: WeakValueDictionary[tuple[int, ...], Timing] = WeakValueDictionary()
_declared: WeakKeyDictionary[Node, Declared] = WeakKeyDictionary()


def declared(node: Node) -> Declared:
    return _declared.get(node) or _declared.setdefault(node, Declared(node))


def shortest_ttl(nodes: Iterable[Node]) -> float:
    """Tasks that are claimed together share a session, and so the shortest ttl among them."""
    ttls = [ttl for node in nodes if node.stack.locks and (ttl := declared(node).ttl)]
    return min(ttls) if ttls else DEFAULT_TTL


def stuck_limit(node: Node, timing: Timing | None, instant: float) -> float:
    """The task's `stuck_after`, for a run at this instant."""
    if node.task.stuck_after is not None:
        return node.task.stuck_after
    following = timing.first(math.floor(instant) + 1) if timing else None
    gap = DAY if following is None else following - instant
    return max(min(max(gap, SOONEST_STUCK), DAY), node.stack.time_limit)

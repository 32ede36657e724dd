"""A task as a handler holds it: named, wrapped in its middleware, and joined to others."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import tzinfo

from cronroute.core.stack import Stack
from cronroute.core.task import DEFAULT_CATCH_UP, Function, Task
from cronroute.errors import ValidationError
from cronroute.runtime.threads import HAS_THREADS
from cronroute.schedule import Schedule


@dataclass(eq=False)
class Bucket:
    """The tasks that have one schedule, in one zone."""

    key: str
    schedule: Schedule
    nodes: dict[str, Node] = field(default_factory=dict)


class Node:
    def __init__(self, name: str, task: Task, stack: Stack, zone: tzinfo, is_limited: bool) -> None:
        """`zone` is the handler's, and `is_limited` says whether it has `concurrency=`."""
        self.name = name
        self.task = task
        self.stack = stack
        self.follows = task.follows and bool(task.after)
        """Whether it has no trigger of its own, and is due whenever all its dependencies are."""
        self.needs_place = is_limited or (HAS_THREADS and (not task.is_async or task.isolate))
        self.after: tuple[str, ...] = ()
        self.dependencies: dict[str, Function] = {}  # the function of each task in `after`
        self.dependents: dict[str, Node] = {}
        self.bucket: Bucket | None = None
        self.schedules: tuple[Schedule, ...] = () if task.schedule is None else (task.schedule,)
        """It is due at the instants that all of these share."""
        self.timezone = (task.schedule and task.schedule.timezone) or task.timezone or zone
        self.sources = tuple({listener.source for listener in task.listeners})
        self.origin = name  # firing that task reaches this one
        self.catch_up = task.catch_up
        self.own_catch_up = task.catch_up if task.has_own_catch_up else math.inf
        """The limit that it, or a task that it follows, has set. Only that limits a one-off."""
        self.coalesce = task.coalesce

    def derive(self, dependencies: Sequence[Node]) -> None:
        """Work out when it is due, and refuse a dependency that is never due with it."""
        if self.task.run_if != "succeeded" and not dependencies:
            raise ValidationError(f"{self.name!r} has run_if=, which needs tasks in after=.")
        self.dependencies = {other.name: other.task.fn for other in dependencies}
        if self.follows:
            self._follow(dependencies)
            return
        for other in dependencies:
            shared = set(self.sources) & set(other.sources)
            if not _ever_due(self.name, self.schedules, other.schedules) and not shared:
                raise _never_together(self.name, [other.name], "it")

    def _follow(self, dependencies: Sequence[Node]) -> None:
        task = self.task
        if _ever_due(self.name, *(other.schedules for other in dependencies)):
            self.schedules = tuple(dict.fromkeys(s for d in dependencies for s in d.schedules))
        shared = set.intersection(*(set(other.sources) for other in dependencies))
        self.sources = tuple(shared.union(self.sources))
        own_catch_up = task.catch_up if task.has_own_catch_up else math.inf
        self.catch_up = min(own_catch_up, *(other.catch_up for other in dependencies))
        self.own_catch_up = min(own_catch_up, *(other.own_catch_up for other in dependencies))
        self.coalesce = all(other.coalesce for other in dependencies)
        self.timezone = task.timezone or dependencies[0].timezone
        if self.coalesce and not task.coalesce:
            raise ValidationError(
                f"{self.name!r} runs whenever its dependencies do, so put coalesce=False on the"
                " task that has the schedule."
            )
        if len({other.origin for other in dependencies}) == 1:
            self.origin = dependencies[0].origin
        elif not self.schedules and not shared:
            raise _never_together(self.name, [other.name for other in dependencies], "one another")

    def zone_under(self, stored: tzinfo | None) -> tzinfo:
        """Its zone when it runs for a stored schedule that has this one."""
        return self.timezone if stored is None or (self.follows and self.task.timezone) else stored

    @property
    def place_limit(self) -> float:
        """How long it waits for a place before it fails."""
        return self.catch_up or DEFAULT_CATCH_UP

    @property
    def only_listens(self) -> bool:
        return bool(self.task.listeners) and self.task.schedule is None and not self.follows

    def is_due(self, instant: int) -> bool:
        return bool(self.schedules) and all(s.matches_timestamp(instant) for s in self.schedules)

    def instants(self, first: int, last: int, *, forward: bool = False) -> Iterator[int]:
        """Those from `first` to `last`, both included, at which it is due: latest first."""
        return shared_instants(self.schedules, first, last, forward=forward)


def shared_instants(
    schedules: Sequence[Schedule], first: int, last: int, *, forward: bool = False
) -> Iterator[int]:
    """The instants from `first` to `last` that all the schedules have."""
    furthest, step, at = (max, 1, first) if forward else (min, -1, last)
    seeks = [each.next_timestamp if forward else each.previous_timestamp for each in schedules]
    while seeks:  # each schedule in turn leaps to where another has got
        found = {seek(at - step) for seek in seeks}
        if None in found or not first <= (at := furthest(t or 0 for t in found)) <= last:
            return
        if len(found) == 1:
            yield at
            at += step


def _ever_due(name: str, *timings: tuple[Schedule, ...]) -> bool:
    """Whether all these are ever due at once. Refuses those that are for only part of the year."""
    if not all(timings):
        return False
    schedules = list(dict.fromkeys(schedule for timing in timings for schedule in timing))
    if len(schedules) == max(map(len, timings)):
        return True
    from cronroute.schedule.compare import ever_together, together_only_part_of_year

    if not ever_together(schedules):
        return False
    if together_only_part_of_year(schedules):
        raise ValidationError(
            f"{name!r} joins {' and '.join(repr(str(each)) for each in schedules)}, which coincide"
            " for only part of the year, because their zones change their clocks differently."
            " Give them one zone, or leave the dependent's schedule out."
        )
    return True


def _never_together(name: str, others: list[str], whom: str) -> ValidationError:
    return ValidationError(
        f"{name!r} runs after {', '.join(map(repr, others))}, never due together with {whom}."
        " `after` orders tasks that are due at the same instant: change a schedule, or leave the"
        " dependent's schedule out to run it whenever its dependencies do."
    )

"""A task as a handler holds it: named, wrapped in its middleware, and joined to others."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from cronroute.core.invoke import invoke
from cronroute.core.task import AN_HOUR, Task
from cronroute.errors import ValidationError
from cronroute.fleet.instants import Timing
from cronroute.fleet.rows import NEVER, TaskRows, digest
from cronroute.middleware.jitter import Jitter
from cronroute.middleware.lock import Lock
from cronroute.middleware.reporting import Reporting
from cronroute.middleware.stack import CallNext, Middleware, merge, nest
from cronroute.schedule import Schedule
from cronroute.schedule.zones import zone_name


class Bucket:
    """The tasks whose schedules give the same instants."""

    __slots__ = ("nodes", "schedule")

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.nodes: dict[str, Node] = {}


class Node:
    __slots__ = (
        "_call",
        "_outer",
        "_stored",
        "after",
        "bucket",
        "catch_up",
        "dependents",
        "follows",
        "jitter",
        "locks",
        "name",
        "origin",
        "resumed_at",
        "schedules",
        "sources",
        "task",
    )

    def __init__(self, name: str, task: Task, outer: Sequence[Middleware], follows: bool) -> None:
        self.name = name
        self.task = task
        self.follows = follows and bool(task.after)  # it is due whenever all its dependencies are
        self.after: tuple[str, ...] = ()
        self.dependents: dict[str, Node] = {}
        self.bucket: Bucket | None = None
        self.resumed_at = NEVER
        self.locks: tuple[Lock, ...] = ()
        self.jitter = 0.0
        for layer in (*outer, *task.middleware):
            if isinstance(layer, Lock):
                self.locks += (layer,)
            elif isinstance(layer, Jitter):
                self.jitter = layer.max_delay
        self._outer = outer
        self._call: CallNext | None = None
        self._stored: tuple[TaskRows, Timing] | None = None

    def derive(self, dependencies: Sequence[Node]) -> None:
        """Work out when it is due, and refuse a dependency that is never due with it."""
        task = self.task
        self.schedules: tuple[Schedule, ...] = () if task.schedule is None else (task.schedule,)
        """It is due at the instants that all of these share."""
        self.sources = tuple({listener.source for listener in task.listeners})
        self.origin = self.name  # firing this task reaches it
        self.catch_up = task.catch_up
        if self.follows:
            self._follow(dependencies)
            return
        for other in dependencies:
            shared = set(self.sources) & set(other.sources)
            if not shared and not _ever_due(self.schedules, other.schedules):
                raise _never_together(self.name, [other.name], "it")

    def _follow(self, dependencies: Sequence[Node]) -> None:
        if _ever_due(*(other.schedules for other in dependencies)):
            self.schedules = tuple(dict.fromkeys(s for d in dependencies for s in d.schedules))
        shared = set.intersection(*(set(other.sources) for other in dependencies))
        self.sources = tuple(shared.union(self.sources))
        own = math.inf if self.catch_up is AN_HOUR else self.catch_up  # the default sets no limit
        self.catch_up = min(own, *(other.catch_up for other in dependencies))
        if len({other.origin for other in dependencies}) == 1:
            self.origin = dependencies[0].origin
        elif not self.schedules and not shared:
            raise _never_together(self.name, [other.name for other in dependencies], "one another")

    @property
    def call(self) -> CallNext:
        if self._call is None:
            self._call = nest(merge(self._outer, self.task.middleware), invoke)
        return self._call

    @property
    def reporters(self) -> list[Reporting]:
        return [m for m in (*self._outer, *self.task.middleware) if isinstance(m, Reporting)]

    @property
    def stored(self) -> tuple[TaskRows, Timing]:
        """How a store knows it."""
        if self._stored is None:
            meaning = digest(*sorted(map(_fields, self.schedules)))[:12]
            self._stored = (
                TaskRows.of(self.name),
                Timing(meaning, self.instants, None, self.resumed_at),
            )
        return self._stored

    def timing(self, served_since: Mapping[str, int] | None) -> Timing:
        timing = self.stored[1]
        since = served_since.get(self.name) if served_since else None
        return timing if since is None else timing._replace(served_since=since)

    @property
    def listens_only(self) -> bool:
        return bool(self.task.listeners) and self.task.schedule is None and not self.follows

    def is_due(self, instant: int) -> bool:
        return bool(self.schedules) and all(s.matches_timestamp(instant) for s in self.schedules)

    def instants(self, first: int, last: int, *, forward: bool = False) -> Iterator[int]:
        """Those from `first` to `last`, both included, at which it is due: latest first."""
        seek, furthest, step, at = (
            (Schedule.next_timestamp, max, 1, first)
            if forward
            else (Schedule.previous_timestamp, min, -1, last)
        )
        while self.schedules:  # each schedule in turn leaps to where another has got
            found = {seek(schedule, at - step) for schedule in self.schedules}
            if None in found or not first <= (at := furthest(t or 0 for t in found)) <= last:
                return
            if len(found) == 1:
                yield at
                at += step


def _fields(s: Schedule) -> str:
    """What a schedule means, in a form that stays the same from one release to the next."""
    fields = (s.seconds, s.minutes, s.hours, s.days, s.months, s.weekdays, s.years, s.either_day)
    return f"{fields} {s.timezone and zone_name(s.timezone)}"


def _ever_due(*timings: tuple[Schedule, ...]) -> bool:
    if not all(timings):
        return False
    schedules = {schedule for timing in timings for schedule in timing}
    if len(schedules) == max(map(len, timings)):
        return True
    from cronroute.schedule.compare import ever_together

    return ever_together(list(schedules))


def _never_together(name: str, others: list[str], whom: str) -> ValidationError:
    return ValidationError(
        f"{name!r} runs after {', '.join(map(repr, others))}, never due together with {whom}."
        " `after` orders tasks that are due at the same instant: change a schedule, or leave the"
        " dependent's schedule out to run it whenever its dependencies do."
    )

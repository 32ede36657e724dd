"""Decides which instant a tick belongs to, and which tasks a tick or an event runs."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Collection, Sequence
from datetime import tzinfo
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from cronroute.core.drivers import Drivers
from cronroute.core.graph import Graph
from cronroute.core.index import Index
from cronroute.core.node import Bucket, Node
from cronroute.core.plan import Group, groups_of, with_followers
from cronroute.core.task import Listener, Task
from cronroute.core.triggers import Event, Tick
from cronroute.errors import UnroutedTick, ValidationError
from cronroute.middleware.stack import Middleware
from cronroute.runtime.clock import clock
from cronroute.schedule import Schedule, parse_cron
from cronroute.schedule.zones import zone_name

EARLY = 5  # seconds by which a slow clock may deliver a tick before its instant
MOST_REMOVED = 10_000
EVERY_MINUTE = parse_cron("* * * * *")


class Route(NamedTuple):
    instant: int
    groups: list[Group]
    elsewhere: dict[str, str]  # tasks that another tick runs at this instant, with the reason
    previous: int | None = None  # the instant before this one, if this tick catches up


class Router:
    """The graph, with what it takes to route quickly. Any thread may change it."""

    paused = False  # while an isolated task's child process imports the task's module

    def __init__(self, middleware: Sequence[Middleware], zone: tzinfo, drivers: Drivers) -> None:
        self.graph = Graph(middleware, zone, drivers.check_covers)
        self.drivers = drivers
        self.lock = threading.RLock()
        self.version = 0
        self.watchers: list[Callable[[str], None]] = []  # each is told the name of what changed
        self._removed: dict[str, bool] = {}  # added again, such a task has missed nothing
        self._index: Index | None = None
        self._plan = lru_cache(64)(self._make_plan)

    def add(self, name: str, task: Task, *, follows: bool, replace: bool = False) -> None:
        with self.lock:
            old = self.graph.nodes.get(name)
            node = self.graph.add(name, task, follows=follows, replace=replace)
            if self._removed.pop(name, False):
                node.resumed_at = int(clock().time())
            if self.graph.validated:
                self._changed(name, old.bucket if old else None, node.bucket)

    def remove(self, name: str) -> None:
        with self.lock:
            self._changed(name, self.graph.remove(name).bucket, None)
            self._removed[name] = self.graph.validated
            if len(self._removed) > MOST_REMOVED:
                del self._removed[next(iter(self._removed))]

    def validate(self) -> None:
        with self.lock:
            self.graph.validate()

    def prepare(self) -> None:
        """Before anything runs."""
        if self.paused:
            raise ValidationError(
                "An isolated task's module runs the handler as it is imported. Put that under"
                ' `if __name__ == "__main__":`.'
            )
        self.graph.validate()

    def _changed(self, name: str, left: Bucket | None, joined: Bucket | None) -> None:
        self.version += 1
        self._plan.cache_clear()
        if self._index and left is not joined:
            if left and not left.nodes:
                self._index.remove(left)
            if joined and len(joined.nodes) == 1:
                self._index.add(joined)
        for watcher in self.watchers:
            watcher(name)

    def _due(self, instant: int) -> list[Bucket]:
        if self._index is None:
            self._index = Index(self.graph.buckets.values())
        return self._index.due(instant)

    def _make_plan(self, *buckets: Bucket) -> tuple[list[Group], bool]:
        """Their tasks' groups, and whether `after` could join those to tasks of other schedules."""
        due = with_followers(node for bucket in buckets for node in bucket.nodes.values())
        edges = (name for node in due.values() for name in (*node.after, *node.dependents))
        return groups_of(due), any(name not in due for name in edges)

    def groups_at(self, instant: int, buckets: Collection[Bucket]) -> list[Group]:
        """The groups, at an instant when these schedules are due, that hold their tasks."""
        with self.lock:
            groups, reaches_out = self._plan(*buckets)
            if not reaches_out:
                return groups
            wanted = set(buckets)
            groups, _ = self._plan(*self._due(instant))
            return [group for group in groups if any(job.node.bucket in wanted for job in group)]

    def route(self, tick: Tick) -> Route:
        with self.lock:
            self.prepare()
            at = tick.at.timestamp()
            if tick.schedule is None:
                return self._route_minute(_instant_of(EVERY_MINUTE, at))
            if self.drivers:
                return self._route_driven(tick.schedule, at)
            bucket = self.graph.buckets.get(tick.schedule)
            if bucket is None:
                raise UnroutedTick(self._why_unrouted(tick.schedule))
            return self._route_own(bucket, _instant_of(tick.schedule, at))

    def _route_minute(self, instant: int) -> Route:
        for bucket in self.graph.finer:
            raise ValidationError(
                f"A tick without `cron` stands for a whole minute, but {next(iter(bucket.nodes))!r}"
                f" runs at {str(bucket.schedule)!r}. Give the tick its `cron`, or use serve()."
            )
        groups, _ = self._plan(*self._due(instant))
        return Route(instant, groups, {}, instant - 60)

    def _route_driven(self, driver: Schedule, at: float) -> Route:
        self.drivers.check_known(driver)
        instant = _instant_of(driver, at)
        groups, _ = self._plan(*self._due(instant))
        owner = self.drivers.owner(instant)
        if owner == driver:
            return Route(instant, groups, {}, self.drivers.previous(instant))
        reason = f"the tick of {str(owner)!r} runs this instant"
        return Route(instant, [], {job.node.name: reason for group in groups for job in group})

    def _route_own(self, bucket: Bucket, instant: int) -> Route:
        groups, reaches_out = self._plan(bucket)
        if not reaches_out:
            return Route(instant, groups, {})
        route = Route(instant, [], {})
        for group in self.groups_at(instant, [bucket]):
            first = group[0].node
            if first.bucket is bucket:
                route.groups.append(group)
                continue
            reason = f"it runs with {first.name!r}, on the tick of {str(first.task.schedule)!r}"
            own = with_followers(job.node for job in group if job.node.bucket is bucket)
            route.elsewhere.update(dict.fromkeys(own, reason))
        return route

    def _why_unrouted(self, cron: Schedule) -> str:
        def dates(s: Schedule) -> object:
            return s.seconds, s.minutes, s.hours, s.days, s.months

        message = f"No task has the schedule {str(cron)!r}."
        for name, task in self.graph.tasks.items():
            own = task.schedule
            if own is None or own.timezone is None or dates(own) != dates(cron):
                continue
            if own.weekdays == cron.weekdays and own.years == cron.years:
                return (
                    f"{message} {name!r} is spelled the same, but its time zone is"
                    f" {zone_name(own.timezone)}, and a tick's is UTC unless it is a Schedule with"
                    " a zone. Use driven_by= with the expressions from handler.triggers()."
                )
            if {_next_weekday(day) for day in cron.weekdays} == set(own.weekdays):
                return (
                    f"{message} {name!r} has {str(own)!r}: Cloudflare, AWS and Quartz count Sunday"
                    " as weekday 1, and cronroute as 0. Write weekdays by name in both places."
                )
        known = ", ".join(repr(str(schedule)) for schedule in list(self.graph.buckets)[:10])
        return f"{message} This handler has: {known or 'no schedules'}."

    def listeners(self, event: Event) -> tuple[list[Group], dict[str, list[Listener]]]:
        """The groups that an event runs, and by task the listeners that match its name."""
        with self.lock:
            self.prepare()
            nodes = self.graph.listening.get(event.source, {})
            heard = {
                name: matching
                for name, node in nodes.items()
                if (matching := [each for each in node.task.listeners if _hears(each, event)])
            }
            return groups_of(with_followers(nodes[name] for name in heard)), heard

    def fired(self, name: str) -> list[Group]:
        with self.lock:
            self.prepare()
            return groups_of(with_followers([self.graph.named(name)]))

    def timed(self) -> list[Node]:
        with self.lock:
            return [node for node in self.graph.nodes.values() if node.schedules]


def _instant_of(schedule: Schedule, at: float) -> int:
    last = schedule.previous_timestamp(math.floor(at) + 1)
    if last == at:
        return math.floor(at)
    following = schedule.next_timestamp(math.floor(at))
    since_last = math.inf if last is None else at - last
    if following is not None and following - at <= EARLY and following - at < since_last:
        return following
    if last is None:
        raise UnroutedTick(f"{str(schedule)!r} has no run at or before this tick's time.")
    return last


def _next_weekday(day: int | str) -> int | str:
    return (day + 1) % 7 if isinstance(day, int) else f"{(int(day[0]) + 1) % 7}{day[1:]}"


def _hears(listener: Listener, event: Event) -> bool:
    pattern = listener.name.replace("[", "[[]").replace("?", "[?]")  # only * is special
    return listener.source == event.source and fnmatchcase(event.name, pattern)

"""Decides which instant a tick belongs to, and which tasks it runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from typing import NamedTuple

from cronroute.core.graph import Graph, in_order
from cronroute.core.node import Bucket, Node
from cronroute.core.plan import Group, groups_of, with_followers
from cronroute.core.triggers import Tick
from cronroute.errors import CronrouteError, UnroutedTick, ValidationError
from cronroute.runtime import modules
from cronroute.runtime.clock import clock
from cronroute.schedule import Expression, Schedule, parse_cron, zone_name

EARLY = 5  # seconds by which a slow clock may deliver a tick before its instant
EVERY_MINUTE = parse_cron("* * * * *")

# A Cloudflare Worker's clock starts from 0 during its imports, and zones have changed since 1970.
_UNKNOWN_TIME = 365 * 86400
_RECENTLY = 1_798_761_600  # the start of 2027


class Route(NamedTuple):
    instant: int
    groups: list[Group]
    elsewhere: dict[str, str]
    """Tasks that another tick runs at this instant, each with the reason."""
    is_for_all: bool = False
    """Whether the tick stands for every task, and so catches up on them too."""


class Router:
    """The graph, with what it takes to route quickly. Any thread may use it."""

    def __init__(self, graph: Graph, driven_by: Iterable[Expression] | None) -> None:
        self.graph, self.lock, self.drivers = graph, graph.lock, Drivers(driven_by)
        self._families: dict[str, list[Node]] = {}
        self._plan = lru_cache(64)(self._make_plan)
        self._chains: dict[str, list[Node]] = {}
        graph.check_timing = self.drivers.check_covers
        graph.watchers.append(self._drop_caches)

    def _drop_caches(self, changed_task: str) -> None:
        self._families.clear()
        self._plan.cache_clear()
        self._chains.clear()
        for cached in ("_by_meaning", "_finer", "has_tasks_without_trigger"):
            vars(self).pop(cached, None)

    def prepare(self) -> None:
        """Raise ValidationError unless the tasks can run."""
        if modules.importing_for_child:
            raise ValidationError(
                "An isolated task's module runs the handler as it is imported. Put that under"
                ' `if __name__ == "__main__":`.'
            )
        self.graph.validate()

    def route(self, tick: Tick) -> Route:
        with self.lock:
            self.prepare()
            at = tick.at.timestamp()
            if tick.schedule is None:
                return self._route_minute(_instant_of(EVERY_MINUTE, at))
            if self.drivers:
                return self._route_driven(tick.schedule, at)
            if not (buckets := self._by_meaning.get(tick.schedule)):
                raise UnroutedTick(_explain_unrouted(tick.schedule, self.graph.buckets))
            return self._route_own(tick.schedule, buckets, _instant_of(tick.schedule, at))

    def _route_minute(self, instant: int) -> Route:
        for bucket in self._finer:
            raise ValidationError(
                f"A tick without `cron` stands for a whole minute, but {next(iter(bucket.nodes))!r}"
                f" runs at {str(bucket.schedule)!r}. Give the tick its `cron`, or use serve()."
            )
        groups, _ = self._plan(*self._due(instant))
        return Route(instant, groups, {}, True)

    def _route_driven(self, driver: Schedule, at: float) -> Route:
        self.drivers.check_known(driver)
        instant = _instant_of(driver, at)
        groups, _ = self._plan(*self._due(instant))
        owner = self.drivers.owner(instant)
        if owner == driver:
            return Route(instant, groups, {}, True)
        reason = f"the tick of {str(owner)!r} runs this instant"
        return Route(instant, [], {job.node.name: reason for group in groups for job in group})

    def _route_own(self, cron: Schedule, buckets: list[Bucket], instant: int) -> Route:
        """A group belongs to the tick of its first task, and of that task's first part."""
        groups, reaches_out = self._plan(*buckets)
        if not reaches_out and all(len(bucket.schedule.parts) == 1 for bucket in buckets):
            return Route(instant, groups, {})
        route = Route(instant, [], {})
        if reaches_out:  # its tasks may be in groups with those of other schedules
            groups, _ = self._plan(*self._due(instant))
        for group in (g for g in groups if any(job.node.bucket in buckets for job in g)):
            first = group[0].node
            schedule = first.schedules[0]
            due_parts = (part for part in schedule.parts if part.matches_timestamp(instant))
            owner = next(due_parts, schedule)
            if cron in (owner, schedule):
                route.groups.append(group)
                continue
            who = "it runs" if first.bucket in buckets else f"it runs with {first.name!r},"
            own = with_followers(job.node for job in group if job.node.bucket in buckets)
            route.elsewhere.update(dict.fromkeys(own, f"{who} on the tick of {str(owner)!r}"))
        return route

    def groups_from(self, name: str, upstream: Callable[[Node], bool] | None = None) -> list[Group]:
        """One task with its followers, and with those of its dependencies that `upstream` wants."""
        with self.lock:
            self.prepare()
            node = self.graph.named(name)
            if upstream is None:
                return groups_of(with_followers([node]))
            needed = self.graph.upstream(node, upstream)
            wanted = {each.name for each in (*needed, *self.graph.downstream(node))}
            return groups_of(with_followers(needed, only=wanted))

    def chain(self, name: str) -> list[Node]:
        """The task and its followers, or nothing if this handler can't run its stored schedules."""
        with self.lock:
            node = self.graph.nodes.get(name)
            if node and not node.follows and name not in self._chains:
                self._chains[name] = [job.node for job in self.groups_from(name)[0]]
            return self._chains.get(name, [])

    def family(self, node: Node) -> list[Node]:
        """All the tasks that may ever be in a group with this one, each after its dependencies."""
        if not (node.after or node.dependents):
            return [node]
        with self.lock:
            if node.name not in self._families:
                found = {each.name: each for each in self.graph.joined_to(node)}
                order = in_order({name: each.after for name, each in found.items()})
                family = [found[name] for name in order if name in found]
                self._families.update(dict.fromkeys(found, family))
            return self._families[node.name]

    @cached_property
    def has_tasks_without_trigger(self) -> bool:
        nodes = list(self.graph.nodes.values())
        return any(not (node.schedules or node.after or node.sources) for node in nodes)

    @cached_property
    def _finer(self) -> list[Bucket]:
        """Those that whole minutes can't serve."""
        return [each for each in self.graph.buckets.values() if not each.schedule.on_whole_minutes]

    @cached_property
    def _by_meaning(self) -> dict[Schedule, list[Bucket]]:
        """The buckets whose schedule, or one of whose parts, gives the same instants as the key."""
        found: dict[Schedule, list[Bucket]] = {}
        for bucket in self.graph.buckets.values():
            for each in {bucket.schedule, *bucket.schedule.parts}:
                found.setdefault(each, []).append(bucket)
        return found

    def _due(self, instant: int) -> list[Bucket]:
        return [b for b in self.graph.buckets.values() if b.schedule.matches_timestamp(instant)]

    def _make_plan(self, *buckets: Bucket) -> tuple[list[Group], bool]:
        """Their tasks' groups, and whether `after` could join those to tasks of other schedules."""
        due = with_followers(node for bucket in buckets for node in bucket.nodes.values())
        edges = (name for node in due.values() for name in (*node.after, *node.dependents))
        return groups_of(due), any(name not in due for name in edges)


def _instant_of(schedule: Schedule, at: float) -> int:
    """The run that a tick at this time is for: the latest, or the next if that is very near."""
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


class Drivers:
    """`driven_by`: the few platform schedules whose ticks run all the tasks."""

    def __init__(self, driven_by: Expression | Iterable[Expression] | None) -> None:
        if driven_by is None:
            driven_by = []
        elif isinstance(driven_by, str) or not isinstance(driven_by, Iterable):
            driven_by = [driven_by]
        elif not (driven_by := list(driven_by)):
            raise ValidationError("driven_by is empty: list the platform's schedules, or omit it.")
        self.schedules = tuple(map(_read, driven_by))
        self._first_gap = lru_cache(1024)(self._find_gap)

    def __bool__(self) -> bool:
        return bool(self.schedules)

    def __str__(self) -> str:
        return str([str(schedule) for schedule in self.schedules])

    def owner(self, instant: int) -> Schedule:
        """The driver whose tick runs this instant: the first that has it."""
        return next(driver for driver in self.schedules if driver.matches_timestamp(instant))

    def check_known(self, cron: Schedule) -> None:
        if cron not in self.schedules:
            raise UnroutedTick(
                f"The tick's schedule, {str(cron)!r}, is not in driven_by={self}. Its strings are"
                " standard cron in UTC, where Sunday is weekday 0: write weekdays by name, or"
                " pass parse_cron(text, dialect=...)."
            )

    def check_covers(self, node: Node) -> None:
        schedule = node.task.schedule
        if self and schedule is not None and (gap := self._first_gap(schedule)) is not None:
            raise ValidationError(
                f"driven_by={self} doesn't cover {node.name!r} ({schedule}): no tick comes at"
                f" {datetime.fromtimestamp(gap, UTC):%Y-%m-%d %H:%M:%S} UTC."
                " handler.triggers() proposes a list that does."
            )

    def _find_gap(self, schedule: Schedule) -> int | None:
        from cronroute.schedule.compare import first_uncovered

        now = int(clock().time())
        return first_uncovered(schedule, self.schedules, _RECENTLY if now < _UNKNOWN_TIME else now)


def _read(driver: Expression) -> Schedule:
    is_aws = isinstance(driver, str) and driver.strip().startswith("cron(")  # as triggers() writes
    return parse_cron(driver, dialect="aws" if is_aws else "standard")


def _explain_unrouted(cron: Schedule, buckets: dict[str, Bucket]) -> str:
    """Why a tick's `cron` is no task's schedule. It looks for the usual mistakes."""
    message = f"No task has the schedule {str(cron)!r}."
    for bucket in buckets.values():
        for part in bucket.schedule.parts:
            with suppress(CronrouteError):  # an interval or a one-off has no fields to compare
                if mistake := _near_miss(next(iter(bucket.nodes)), part, cron):
                    return f"{message} {mistake}"
    known = ", ".join(map(repr, list(buckets)[:10]))
    return f"{message} This handler has: {known or 'no schedules'}."


def _near_miss(name: str, own: Schedule, cron: Schedule) -> str | None:
    if own.timezone is None or _times_and_dates(own) != _times_and_dates(cron):
        return None
    if own.weekdays == cron.weekdays and own.years == cron.years:
        return (
            f"{name!r} is spelled the same, but its time zone is {zone_name(own.timezone)}, and a"
            " tick's is UTC unless it is a Schedule with a zone. Use driven_by= with the"
            " expressions from handler.triggers()."
        )
    if {_next_weekday(day) for day in cron.weekdays} == set(own.weekdays):
        return (
            f"{name!r} has {str(own)!r}: Cloudflare, AWS and Quartz count Sunday as weekday 1, and"
            " cronroute as 0. Write weekdays by name in both places."
        )
    return None


def _times_and_dates(schedule: Schedule) -> object:
    return schedule.seconds, schedule.minutes, schedule.hours, schedule.days, schedule.months


def _next_weekday(day: int | str) -> int | str:
    return (day + 1) % 7 if isinstance(day, int) else f"{(int(day[0]) + 1) % 7}{day[1:]}"

"""The one path that every trigger takes: route it, dispatch it, report."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cronroute.core.catch_up import CatchUp
from cronroute.core.dispatch import Dispatch
from cronroute.core.plan import Group
from cronroute.core.report import Report, Run, Status
from cronroute.core.router import Route, Router
from cronroute.core.slots import Slots
from cronroute.core.task import Listener
from cronroute.core.triggers import MANUAL, Event, Tick
from cronroute.core.verdict import Verdict
from cronroute.runtime.clock import clock
from cronroute.runtime.tasks import cancel_and_wait
from cronroute.stores.source import StoreSource


@dataclass
class Pipeline:
    router: Router
    store: StoreSource | None
    slots: Slots | None
    claims_ahead: bool = False  # an instant may be dispatched just before it comes
    on_report: Callable[[Report], object] | None = None  # also hears of a cancelled dispatch

    def __post_init__(self) -> None:
        self.catch_up = CatchUp(self.router)
        self._ticked: tuple[int, int] | None = None  # the latest instant, and the router's version

    async def tick(self, tick: Tick, route: Route, env: Any) -> Report:
        if self.store is None or route.previous is None:
            skipped = {name: Verdict(Status.SKIPPED, why) for name, why in route.elsewhere.items()}
            return await Dispatch(self, tick, route.instant, env).run(route.groups, skipped)
        catch_up = self.catch_up
        self._note_dropped_ticks(route.previous, route.instant)
        overdue = {}
        if catch_up.behind:
            due = set(_names(route.groups))
            overdue = await catch_up.overdue(self.store, env, route.instant, due)
        return await self.instants(tick, {route.instant: route.groups}, overdue, env)

    def _note_dropped_ticks(self, previous: int, instant: int) -> None:
        last, version = self._ticked or (0, None)
        if version != self.router.version:
            self.catch_up.behind.update(node.name for node in self.router.timed())
        elif last < previous:
            missed = (n for n in self.router.timed() if any(n.instants(last + 1, previous)))
            self.catch_up.behind.update(node.name for node in missed)
        self._ticked = instant, self.router.version

    async def instants(
        self, tick: Tick, on_time: dict[int, list[Group]], overdue: dict[int, list[Group]], env: Any
    ) -> Report:
        """Run several instants side by side, but each task's own in order."""

        async def run(
            instant: int, groups: list[Group], late: bool, earlier: set[asyncio.Task[Report]]
        ) -> Report:
            if earlier:
                await asyncio.wait(earlier)
            dispatch = Dispatch(self, tick, instant, env, catch_up=self.catch_up, late=late)
            return await dispatch.run(groups)

        work = [(instant, groups, True) for instant, groups in overdue.items()]
        work += [(instant, groups, False) for instant, groups in on_time.items()]
        if len(work) == 1:
            return await run(*work[0], set())
        times = Counter(name for _, groups, _ in work for name in _names(groups))
        tasks = []
        latest: dict[str, asyncio.Task[Report]] = {}
        for instant, groups, late in sorted(work, key=lambda item: item[0]):
            # A group with a task that runs twice goes by itself, so that nothing else waits.
            free: list[Group] = []
            parts = [free]
            for group in groups:
                if any(times[name] > 1 for name in _names([group])):
                    parts.append([group])
                else:
                    free.append(group)
            for part in filter(None, parts):
                earlier = {latest[name] for name in _names(part) if name in latest}
                tasks.append(asyncio.create_task(run(instant, part, late, earlier)))
                latest.update(dict.fromkeys(_names(part), tasks[-1]))
        try:
            if tasks:
                await asyncio.wait(tasks)
            return _merged([task.result() for task in tasks])
        finally:
            await cancel_and_wait(tasks)

    async def event(
        self, event: Event, env: Any, trace_id: str | None = None, chain: tuple[str, ...] = ()
    ) -> Report:
        groups, heard = self.router.listeners(event)
        verdicts = {name: v for name, each in heard.items() if (v := _filter(each, event))}
        dispatch = Dispatch(self, event, clock().time(), env, trace_id=trace_id, chain=chain)
        return await dispatch.run(groups, verdicts)

    async def fire(self, name: str, payload: Any, env: Any) -> Report:
        groups = self.router.fired(name)
        return await Dispatch(self, Event(MANUAL, "fire", payload), clock().time(), env).run(groups)


def _filter(listeners: list[Listener], event: Event) -> Verdict | None:
    try:
        if any(listener.when is None or listener.when(event) for listener in listeners):
            return None
    except Exception as error:
        return Verdict.failure(error, "its filter raised ")
    return Verdict(Status.SKIPPED, "filtered out")


def _names(groups: list[Group]) -> list[str]:
    return [job.node.name for group in groups for job in group]


def _merged(reports: Sequence[Report]) -> Report:
    """Each task's latest run. Any earlier one goes among the follow-ups."""
    runs: dict[str, Run] = {}
    merged = Report(runs)
    for report in reports:
        if earlier := {name: runs[name] for name in report if name in runs}:
            merged.follow_ups.append(Report(earlier))
        runs.update(report)
        merged.follow_ups += report.follow_ups
        merged.deferred |= report.deferred
    return merged

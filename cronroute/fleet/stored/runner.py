"""Finds the stored schedules that are due, for a tick or for serve(), and gives them to lanes."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any

from cronroute.core.occurrence import Occurrence, Outcome
from cronroute.core.report import Report
from cronroute.core.router import Router
from cronroute.core.triggers import Tick
from cronroute.errors import StoreUnavailable
from cronroute.fleet.format import TASKS_WITH_SCHEDULES, escape
from cronroute.fleet.ledger import Ledger, RunOccurrence
from cronroute.fleet.stored.allowance import Allowance
from cronroute.fleet.stored.due import Due
from cronroute.fleet.stored.index import PAGE, Entry, due_pages, glance, oldest_due
from cronroute.fleet.stored.lane import Lane, Setting
from cronroute.fleet.transactions import Transactions, putting
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import log
from cronroute.runtime.tasks import cancel_and_wait, wait_for_event

POLL_INTERVAL = 1

Spawn = Callable[[Coroutine[Any, Any, None]], object]


class StoredRunner:
    """Use each for one `tick`, or for one `serve`."""

    def __init__(self, router: Router, run: RunOccurrence, ledger: Ledger, env: Any) -> None:
        self._setting = Setting(router, run, ledger, env)

    async def tick(self, tasks: list[str], now: int) -> list[Report]:
        """Run the oldest of those that are due, up to the limit. The rest stay due."""
        return await _Ticking(self._setting, now).run(tasks)

    async def serve(self, alarm: asyncio.Event, spawn: Spawn, until: float) -> None:
        """Run each when it is due, until cancelled. Setting `alarm` has it look at once."""
        self._setting.spawn = spawn
        await _Serving(self._setting, alarm).run(until)


def _runnable(router: Router, tasks: list[str]) -> list[str]:
    """A replica that lacks a task leaves its schedules alone."""
    nodes = map(router.graph.nodes.get, tasks)
    return [node.name for node in nodes if node and not node.follows]


class _Ticking:
    def __init__(self, setting: Setting, now: int) -> None:
        self._setting = setting
        self._now = setting.tick_at = now
        self._reports: list[Report] = []
        self._work: set[asyncio.Task[None]] = set()
        self._backlogged: set[str] = set()  # the tasks that may be due again at once
        setting.spawn, setting.on_report = self._spawn, self._note_report

    async def run(self, tasks: list[str]) -> list[Report]:
        setting = self._setting
        tasks = _runnable(setting.router, tasks)
        try:
            allowance = Allowance(setting.router, store := setting.store())
            while tasks and allowance.is_left:
                entries = await oldest_due(Transactions(store), tasks, self._now, allowance.entries)
                by_task: dict[str, list[Entry]] = {}
                for entry in allowance.spend_on(entries):
                    by_task.setdefault(entry.rows.task, []).append(entry)
                for task, its_entries in by_task.items():
                    self._spawn(self._take(task, its_entries))
                while self._work:
                    done, _ = await asyncio.wait(self._work)
                    self._work -= done
                    for each in done:
                        each.result()
                tasks, self._backlogged = sorted(self._backlogged), set()
        except StoreUnavailable as error:
            await self._report_outage(tasks, error)
        finally:
            await cancel_and_wait(self._work)
        return self._reports

    async def _take(self, task: str, entries: list[Entry]) -> None:
        lane = Lane(task, self._setting)
        try:
            for first in range(0, len(entries), PAGE):
                await lane.take(entries[first : first + PAGE], self._now)
            await lane.wait_until_claimed()
        except StoreUnavailable as error:
            await self._report_outage([task], error)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._work.add(asyncio.create_task(work))

    def _note_report(self, report: Report, due: Due) -> None:
        self._reports.append(report)
        if not due.timetable.coalesce and not report.deferred:
            self._backlogged.add(due.entry.rows.task)

    async def _report_outage(self, tasks: list[str], error: StoreUnavailable) -> None:
        tick = Tick(at=datetime.fromtimestamp(self._now, UTC))
        occurrence = Occurrence.of_instant(tick, self._now, self._setting.env)
        occurrence.settled = dict.fromkeys(tasks, Outcome.failure(error))
        self._reports.append(await self._setting.run(occurrence, [], None))


class _Serving:
    """One poll watches every task's index. A task with due entries gets a pass through them."""

    def __init__(self, setting: Setting, alarm: asyncio.Event) -> None:
        self._setting = setting
        self._alarm = alarm
        self._tasks: list[str] = []  # those that have schedules
        self._lanes: dict[str, Lane] = {}
        self._passes: dict[str, asyncio.Task[None]] = {}
        self._due_again: set[str] = set()  # the tasks that were found due during their pass
        self._failing: set[str | None] = set()  # tasks, or None for the poll
        setting.on_report = self._note_report

    async def run(self, until: float) -> None:
        try:
            while True:
                self._alarm.clear()
                left = await self._poll(until) - clock().time()
                if clock().stand_in is None:  # in a simulation, no other process can put one
                    left = min(left, POLL_INTERVAL)
                await wait_for_event(self._alarm, None if left == math.inf else max(left, 0.001))
        finally:
            await cancel_and_wait(list(self._passes.values()))

    async def _poll(self, until: float) -> float:
        """Start the passes that are needed, and return when the next entry is due."""
        setting = self._setting
        if (now := setting.now()) >= until:
            return math.inf
        try:
            tasks = _runnable(setting.router, self._tasks)
            found = await glance(Transactions(setting.store()), tasks, now)
        except Exception as error:
            self._note_fault(None, error)
            return math.inf
        self._failing.discard(None)
        if found.tasks_with_schedules != self._tasks:
            self._tasks = found.tasks_with_schedules
            self._alarm.set()
        for task in found.tasks_due:
            if task in self._passes:
                self._due_again.add(task)
            else:
                self._passes[task] = asyncio.create_task(self._work_through(task, now, until))
        return found.next_due

    async def _work_through(self, task: str, now: int, until: float) -> None:
        """Pass through the task's due entries, and again for those that come due meanwhile."""
        lane = self._lanes.get(task) or self._lanes.setdefault(task, Lane(task, self._setting))
        looked_at = now
        try:
            view = Transactions(self._setting.store())
            if task in self._failing:  # so that a store that takes no writes doesn't fail each run
                await view.run([putting({TASKS_WITH_SCHEDULES + escape(task): "1"})])
            while now < until:
                self._due_again.discard(task)
                async for page in due_pages(view, task, now):
                    await lane.take(page, looked_at)
                await lane.wait_until_claimed()
                if lane.has_moved_index:
                    lane.has_moved_index = False
                    self._alarm.set()
                if task not in self._due_again:
                    break
                looked_at, now = now, self._setting.now()  # our own delay makes none of them late
            self._failing.discard(task)
        except Exception as error:
            self._note_fault(task, error)
        finally:
            del self._passes[task]

    def _note_report(self, report: Report, due: Due) -> None:
        # Its next instant may have been waiting for this run.
        if not (due.timetable.coalesce or due.entry.is_slightly_ahead):
            self._alarm.set()

    def _note_fault(self, task: str | None, error: Exception) -> None:
        if not self._failing:
            trace = None if isinstance(error, StoreUnavailable) else error
            log.error("can't run stored schedules, and will try again: %s", error, exc_info=trace)
        self._failing.add(task)

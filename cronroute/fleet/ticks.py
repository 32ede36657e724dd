"""A replica's work around each tick: it sweeps up after dead processes, and catches up."""

from __future__ import annotations

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from cronroute.core.node import Node
from cronroute.core.occurrence import Occurrence, Outcome
from cronroute.core.plan import Group
from cronroute.core.report import Report, Run, Status, merge_reports
from cronroute.core.router import Route, Router
from cronroute.core.triggers import CLOCK_SKEW, Tick
from cronroute.errors import RecordedError, StoreUnavailable
from cronroute.fleet.backlog import Backlog
from cronroute.fleet.catch_up import CatchUp, Overdue, give_up_on
from cronroute.fleet.claiming import BEHIND_BACKLOG
from cronroute.fleet.format import (
    FAILED_TICKS,
    Tally,
    instant_name,
    read_failed_tick,
    write_failed_tick,
)
from cronroute.fleet.ledger import Ledger, RunOccurrence
from cronroute.fleet.news import Announcements
from cronroute.fleet.session import DEFAULT_TTL, Session
from cronroute.fleet.sweep import Findings, sweep
from cronroute.fleet.transactions import Transactions, putting
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import log
from cronroute.runtime.tasks import cancel_and_wait
from cronroute.runtime.text import new_id
from cronroute.stores.source import StoreSource, resolve_store

FAILED_TICK_TTL = 86400  # platforms retry for up to a day


class Replica:
    """One process's part in a fleet. The handler has one for its ticks, and each serve() one."""

    def __init__(self, router: Router, run: RunOccurrence, is_serving: bool = False) -> None:
        self.router = router
        self.catch_up = CatchUp(router, is_serving)
        self.ledger = Ledger(None, router.graph.nodes, is_early=is_serving)
        self.ledger.watches = self.catch_up.watches
        self.ledger.recheck = self.catch_up.mark_for_recheck
        self.is_stopping = False
        self._run = run
        self._last_tick: int | None = None
        self._swept_at = -math.inf
        self._notices: dict[str, str] = {}
        self._store_is_down = False

    async def tick(self, tick: Tick, route: Route, env: Any) -> Report:
        """Run a tick's groups. One that is for all tasks also runs what they have missed."""
        self.catch_up.apply_changes()
        catches_up = route.previous is not None and self.ledger.store is not None
        async with Announcements(self.router.graph.nodes, env) as announcements:
            overdue, findings = (
                Overdue({}, [], {}),
                await self.sweep(env, announcements, route.instant),
            )
            if catches_up:
                self._recheck_after_dropped_ticks(route.previous or 0, route.instant)
                if findings:
                    due = set(_names(route.groups))
                    overdue = await self.find_overdue(env, route.instant, announcements, due)
            on_time = {route.instant: route.groups}
            running = self.run_instants(tick, env, on_time, overdue, route.instant)
            if catches_up and findings and findings.tasks_with_schedules:
                report = await self._beside_stored(running, tick, route, env, findings)
            else:
                report = await running
        if route.elsewhere:
            others = Occurrence.of_route(tick, route, env)
            report = merge_reports([report, await self._run(others, [], None)])
        if overdue.groups or overdue.backlogged or report.follow_ups:
            await self._remember_failures(report, route.instant, env)
        if findings and findings.failed_tick:
            own = None if catches_up else set(_names(route.groups))
            report.follow_ups.append(_earlier_failures(findings.failed_tick, own))
        return report

    async def _beside_stored(
        self,
        running: Coroutine[Any, Any, Report],
        tick: Tick,
        route: Route,
        env: Any,
        findings: Findings,
    ) -> Report:
        from cronroute.fleet.stored.runner import StoredRunner

        runner = StoredRunner(self.router, self._run, self.ledger, env)
        now = max(route.instant, math.floor(tick.at.timestamp()))
        stored = asyncio.create_task(runner.tick(findings.tasks_with_schedules, now))
        try:
            report = await running
            report.follow_ups += await stored
        finally:
            await cancel_and_wait([stored])
        return report

    def _recheck_after_dropped_ticks(self, previous: int, instant: int) -> None:
        last, self._last_tick = self._last_tick, instant
        if last is None or last == previous:
            return
        for node in (
            self.router.scheduled() if last < previous or last > instant + CLOCK_SKEW else ()
        ):
            if last > instant or any(node.instants(last + 1, previous)):
                self.catch_up.to_recheck.add(node.name)

    async def _remember_failures(self, report: Report, instant: int, env: Any) -> None:
        """So that the platform's retry of this tick fails again, as it does for its own runs."""
        failures = [
            (run.task, run.scheduled_at.timestamp(), run.reason or "")
            for run in report.failures
            if run.source == Tick.source
            if run.started_at and (run.schedule_id or run.scheduled_at.timestamp() != instant)
        ]
        if failures and self.ledger.store is not None:
            row = {FAILED_TICKS + instant_name(instant): write_failed_tick(failures)}
            with suppress(StoreUnavailable):
                store = resolve_store(self.ledger.store, env)
                await Transactions(store).run([putting({**row}, FAILED_TICK_TTL)])

    async def sweep(
        self, env: Any, announcements: Announcements, tick: int | None = None
    ) -> Findings | None:
        """Sweep every store of the handler. Returns what the first holds, if it answered."""
        self._swept_at = clock().monotonic()
        sources: list[StoreSource | None] = [self.ledger.store]
        sources += (k.store for n in list(self.router.graph.locked.values()) for k in n.stack.locks)
        try:
            distinct = {id(source): source for source in sources if source is not None}.values()
            stores = {id(s): s for s in (resolve_store(source, env) for source in distinct)}
            found = [await sweep(store, announcements, tick) for store in stores.values()]
        except StoreUnavailable as error:
            self._note_outage(error)
            return None
        if not found:
            return None
        self._store_is_down = False
        notices, self._notices = self._notices, found[0].notices
        self.catch_up.to_recheck.update(
            name for name, notice in self._notices.items() if notices.get(name) != notice
        )
        return found[0]

    @asynccontextmanager
    async def sweeping_if_due(self, env: Any) -> AsyncIterator[None]:
        """Around an event: a handler that gets no ticks must still announce its lost runs."""
        async with Announcements(self.router.graph.nodes, env) as announcements:
            if clock().monotonic() - self._swept_at >= DEFAULT_TTL:
                self._swept_at = clock().monotonic()
                announcements.run(self.sweep(env, announcements))
            yield

    async def find_overdue(
        self, env: Any, now: int, announcements: Announcements, leave_out: set[str] | None = None
    ) -> Overdue:
        """What is worth catching up. What isn't is announced."""
        if self.catch_up.to_recheck and self.ledger.store is not None:
            try:
                store = resolve_store(self.ledger.store, env)
                overdue = await self.catch_up.overdue(store, now, leave_out or ())
                await self._give_up_on(overdue.hopeless, env, now, announcements)
            except StoreUnavailable as error:
                self._note_outage(error)
            else:
                return overdue
        return Overdue({}, [], {})

    def _note_outage(self, error: StoreUnavailable) -> None:
        if not self._store_is_down:
            log.error("can't look for missed or lost runs, and will try again: %s", error)
        self._store_is_down = True

    async def _give_up_on(
        self, tallies: dict[Node, Tally | None], env: Any, now: int, announcements: Announcements
    ) -> None:
        if not tallies or self.ledger.store is None:
            return
        session = Session(resolve_store(self.ledger.store, env), new_id(), DEFAULT_TTL)
        try:
            await give_up_on(session, tallies, now)
            announcements.add(session)
        except StoreUnavailable:
            self.catch_up.to_recheck.update(node.name for node in tallies)
        finally:
            session.leave()

    async def run_instants(
        self, tick: Tick, env: Any, on_time: dict[int, list[Group]], overdue: Overdue, now: int
    ) -> Report:
        """Run several instants side by side, but each task's own in order."""
        work = [(instant, groups, True) for instant, groups in overdue.groups.items()]
        work += [(instant, groups, False) for instant, groups in on_time.items()]
        times = Counter(_names([g for _, groups, _ in work for g in groups]) if work[1:] else ())
        parts = []
        for instant, groups, is_late in sorted(work, key=lambda item: item[0]):
            # A group that must wait for an earlier instant goes by itself, and holds up no other.
            free: list[Group] = []
            for group in groups:
                for job in group:
                    if not job.node.coalesce or (times and times[job.node.name] > 1):
                        parts.append((instant, [group], is_late))
                        break
                else:
                    free.append(group)
            if free:
                parts.append((instant, free, is_late))
        if len(parts) == 1 and not overdue.backlogged:
            return await self._run_instant(tick, env, *parts[0], set())
        tasks: list[asyncio.Task[Report]] = []
        latest: dict[str, asyncio.Task[Report]] = {}

        def start(work: Coroutine[Any, Any, Report]) -> None:
            tasks.append(asyncio.create_task(work))

        for node in overdue.backlogged:
            if not node.follows:
                start(self._catch_up_in_order(tick, env, node, now))
        for instant, groups, is_late in parts:
            earlier = {latest[name] for name in _names(groups) if name in latest}
            start(self._run_instant(tick, env, instant, groups, is_late, earlier))
            latest.update(dict.fromkeys(_names(groups), tasks[-1]))
        try:
            if tasks:
                await asyncio.wait(tasks)
            return merge_reports([task.result() for task in tasks])
        finally:
            await cancel_and_wait(tasks)

    async def _run_instant(
        self,
        tick: Tick,
        env: Any,
        instant: int,
        groups: list[Group],
        is_late: bool,
        earlier: set[asyncio.Task[Report]],
    ) -> Report:
        if earlier:
            await asyncio.wait(earlier)
        occurrence = Occurrence.of_instant(tick, instant, env)
        ledger: Ledger | None = replace(self.ledger, is_late=True) if is_late else self.ledger
        backlogs: list[Backlog] = []
        if len(groups) == 1 and not is_late and self.ledger.store is not None:
            for job in groups[0]:
                if not (job.node.coalesce or job.node.follows):
                    backlogs.append(await self._run_backlog(tick, env, job.node, instant - 1))
        if error := next((backlog.error for backlog in backlogs if backlog.error), None):
            ledger = None  # it mustn't overtake a backlog that is cut short
            for name in _names(groups):
                occurrence.settled[name] = Outcome.failure(error)
                self.catch_up.mark_for_recheck(name)
        reports = [report for backlog in backlogs for report in backlog.reports]
        if ledger and any(backlog.has_waited for backlog in backlogs):
            ledger = replace(ledger, detail=BEHIND_BACKLOG)
        if self.is_stopping and (earlier or backlogs):
            return merge_reports(reports)
        report = await self._run(occurrence, groups, ledger)
        return merge_reports([*reports, report]) if reports else report

    async def _catch_up_in_order(self, tick: Tick, env: Any, node: Node, now: int) -> Report:
        return merge_reports((await self._run_backlog(tick, env, node, now)).reports)

    async def _run_backlog(self, tick: Tick, env: Any, node: Node, until: int) -> Backlog:
        assert self.ledger.store is not None
        backlog, ledger = Backlog(self.router, node, until), replace(self.ledger, is_late=True)

        def run(instant: int, groups: list[Group]) -> Awaitable[Report]:
            return self._run(Occurrence.of_instant(tick, instant, env), groups, ledger)

        try:
            store = resolve_store(self.ledger.store, env)
            await self.catch_up.survey(store, [node], until)
            await backlog.work_off(store, run, lambda: self.is_stopping)
        except StoreUnavailable as error:
            backlog.error = error
            self.catch_up.mark_for_recheck(node.name)
        if backlog.left_over:
            followers = [each for each in self.router.graph.downstream(node) if each.follows]
            tallies = {node: backlog.left_over, **dict.fromkeys(followers)}
            async with Announcements(self.router.graph.nodes, env) as announcements:
                await self._give_up_on(tallies, env, until, announcements)
        return backlog


def _names(groups: list[Group]) -> list[str]:
    return [job.node.name for group in groups for job in group]


def _earlier_failures(row: str, tasks: set[str] | None) -> Report:
    runs = {}
    for task, instant, why in read_failed_tick(row):
        reason = f"an earlier run is on record as failed: {why}"
        at = datetime.fromtimestamp(instant, UTC)
        if tasks is None or task in tasks:
            runs[task] = Run(task, at, Status.FAILED, reason, error=RecordedError(reason))
    return Report(runs)

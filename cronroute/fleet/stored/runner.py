"""Runs the stored schedules that are due, a page of the index at a time."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from cronroute.core.node import Node
from cronroute.core.occurrence import Occurrence, Outcome
from cronroute.core.plan import Group
from cronroute.core.report import Report
from cronroute.core.router import Router
from cronroute.core.triggers import CLOCK_SKEW, Tick
from cronroute.errors import StoreUnavailable
from cronroute.fleet.catch_up import ON_TIME
from cronroute.fleet.declarations import shortest_ttl
from cronroute.fleet.format import (
    REMOVE,
    TASKS_WITH_SCHEDULES,
    Definition,
    ScheduleRows,
    TaskRows,
    instant_name,
    name_in_folder,
    read_entry_key,
    schedule_folder,
    unescape,
    whole_folder,
)
from cronroute.fleet.ledger import Claims, Ledger, RunOccurrence
from cronroute.fleet.news import announce_news
from cronroute.fleet.session import Session
from cronroute.fleet.stored.changes import deleting
from cronroute.fleet.stored.claims import Entry, StoredClaim, passing_over
from cronroute.fleet.stored.nodes import Target
from cronroute.fleet.transactions import Step, Steps, Transactions
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import log
from cronroute.runtime.tasks import cancel_and_wait, wait_for_event
from cronroute.runtime.text import new_id
from cronroute.stores.protocol import Change, Scan, Store
from cronroute.stores.source import resolve_store

POLL_INTERVAL = 1
PAGE = 500
MOST_IN_A_TICK = 1000
MOST_RUNNING = 10_000  # for one task, in one process
MOST_AWAITING_PLACES = 64  # so that a busy replica leaves the rest to the others

Spawn = Callable[[Coroutine[Any, Any, None]], object]


@dataclass(frozen=True, slots=True, init=False)
class StoredTick(Tick):
    """A stored schedule's `ctx.trigger`: a tick with a payload."""

    payload: Any  # type: ignore[misc]

    def __init__(self, at: datetime, payload: Any) -> None:
        Tick.__init__(self, at=at)
        object.__setattr__(self, "payload", payload)


class StoredRunner:
    def __init__(self, router: Router, run: RunOccurrence, ledger: Ledger, env: Any) -> None:
        self._router = router
        self._run = run
        self._ledger = ledger
        self._env = env
        self._tasks: list[str] = []  # those that have schedules
        self._running: dict[str, int] = {}  # by task
        self._reports: list[Report] | None = None
        self._alarm = asyncio.Event()
        self._is_waiting_for_runs = False
        self._store_is_down = False

    async def tick(self, tasks: list[str], now: int) -> list[Report]:
        """Run the oldest of those that are due, up to the limit. The rest stay due."""
        self._tasks, self._reports = tasks, []
        running: list[asyncio.Task[None]] = []
        left = MOST_IN_A_TICK

        def spawn(work: Coroutine[Any, Any, None]) -> None:
            running.append(asyncio.create_task(work))

        try:
            while left > 0:
                before = len(self._reports)
                entries, _ = await self._scan(now, {}, left)
                await self._take(entries, now, now, spawn)
                if running:
                    await asyncio.wait(running)
                left -= len(entries)
                # Only a task with coalesce=False can be due again at once.
                if len(self._reports) == before or all(node.coalesce for node in self._nodes()):
                    break
        except StoreUnavailable as error:
            occurrence = Occurrence.of_instant(Tick(at=datetime.fromtimestamp(now, UTC)), now, None)
            occurrence.settled = {node.name: Outcome.failure(error) for node in self._nodes()}
            self._reports.append(await self._run(occurrence, [], None))
        finally:
            await cancel_and_wait(running)
        return self._reports

    async def serve(self, alarm: asyncio.Event, spawn: Spawn, until: float) -> None:
        """Poll the index each second, and wake for each instant, until cancelled."""
        self._alarm = alarm
        behind_since = None
        while True:
            alarm.clear()
            next_due = math.inf
            try:
                behind_since = behind_since or clock().time()
                next_due = await self._take_all_due(spawn, behind_since, until)
                self._store_is_down = False
                behind_since = behind_since if self._is_waiting_for_runs else None
            except Exception as error:
                behind_since = None
                if not self._store_is_down:
                    trace = None if isinstance(error, StoreUnavailable) else error
                    log.error(
                        "can't run stored schedules, and will try again: %s", error, exc_info=trace
                    )
                self._store_is_down = True
            left = next_due - clock().time()
            if clock().stand_in is None:  # in a simulation, no other process can put one
                left = min(left, POLL_INTERVAL)
            await wait_for_event(alarm, None if left == math.inf else max(left, 0.001))

    async def _take_all_due(self, spawn: Spawn, began: float, until: float) -> float:
        """Returns when the next entry is due. Time spent working since `began` makes none late."""
        self._is_waiting_for_runs = False
        cursors: dict[str, str] = {}
        while (now := math.floor(clock().time())) < until:
            known = self._tasks
            entries, next_due = await self._scan(now, cursors, PAGE)
            if not entries and known == self._tasks:
                return next_due
            await self._take(entries, now, min(now, began), spawn)
        return math.inf

    def _nodes(self) -> list[Node]:
        nodes = map(self._router.graph.nodes.get, self._tasks)
        return [node for node in nodes if node and not node.follows]

    def _store(self) -> Store:
        assert self._ledger.store is not None
        return resolve_store(self._ledger.store, self._env)

    async def _scan(
        self, now: int, cursors: dict[str, str], limit: int
    ) -> tuple[list[tuple[int, Node, str, str]], float]:
        """The oldest due entries past the cursors, which it moves, and when the next is due."""
        nodes, scans = self._nodes(), [whole_folder(TASKS_WITH_SCHEDULES, 1_000_000)]
        rooms = []
        for node in nodes:
            due, leapt = schedule_folder("due", node.name), schedule_folder("leapt", node.name)
            rooms.append(room := min(limit, self._room_for(node)))
            low, high = cursors.get(due, due), due + instant_name(now + 1)
            scans.append(Scan(min(low, high), high, max(room, 1), False))
            start = max(name_in_folder(cursors.get(leapt, leapt)), instant_name(now + CLOCK_SKEW))
            scans.append(whole_folder(leapt, max(room, 1), start=start))
            scans.append(whole_folder(due, 1, start=instant_name(now + 1)))
        registered, *pages = await Transactions(self._store()).scan(scans)
        self._tasks = [unescape(name_in_folder(key)) for key, _ in registered]
        entries = []
        for node, room, due_page, leapt_page in zip(
            nodes, rooms, pages[::3], pages[1::3], strict=True
        ):
            found = due_page + leapt_page
            self._is_waiting_for_runs |= bool(found) and not room
            entries += [(min(read_entry_key(k)[0], now), node, k, what) for k, what in found[:room]]
        entries.sort(key=lambda entry: entry[0])
        del entries[limit:]
        cursors.update((key.partition("/")[0] + "/", key + "!") for _, _, key, _ in entries)
        upcoming = (read_entry_key(page[0][0])[0] for page in pages[2::3] if page)
        return entries, min(upcoming, default=math.inf)

    def _room_for(self, node: Node) -> int:
        if self._reports is not None:  # a tick takes its share at once, and then waits for it
            return MOST_IN_A_TICK
        most = MOST_AWAITING_PLACES if node.needs_place_first else MOST_RUNNING
        return max(0, most - self._running.get(node.name, 0))

    async def _take(
        self, found: Sequence[tuple[int, Node, str, str]], now: int, looked_at: float, spawn: Spawn
    ) -> None:
        """Start these entries' runs, and return once they are claimed."""
        store = self._store()
        slack = ON_TIME if self._reports is None else CLOCK_SKEW  # a tick stands for a minute
        by_schedule: dict[str, tuple[int, Node, str, str, ScheduleRows]] = {}
        for at, node, key, what in found:  # of a schedule's entries, the others come next time
            rows = ScheduleRows(node.name, read_entry_key(key)[1])
            by_schedule.setdefault(rows.definition, (at, node, key, what, rows))
        if not by_schedule:
            return
        definitions = await Transactions(store).read(list(by_schedule))
        pages: dict[str, _Page] = {}
        try:
            for (at, node, key, what, rows), row in zip(
                by_schedule.values(), definitions, strict=True
            ):
                page = pages.get(node.name) or pages.setdefault(node.name, self._page(store, node))
                if row is None or what == REMOVE:
                    page.chores.append(partial(_removing, key, rows, row))
                    continue
                target = Target(node, rows, definition := Definition.read(row))
                assert target.schedule is not None
                entry = Entry(
                    key, rows, row, target.schedule, definition.since, target, now, page.task_states
                )
                group = target.adapt_group(page.group)
                if (instant := _instant_to_run(entry, at, looked_at, slack)) is None:
                    nodes = [job.node for job in group]
                    page.chores.append(partial(passing_over, entry, nodes, page.session))
                else:
                    page.unclaimed += 1
                    self._running[node.name] = self._running.get(node.name, 0) + 1
                    page.session.enter()
                    spawn(self._run_entry(entry, instant, group, page))
            for page in pages.values():
                if page.chores:
                    await page.session.commit(*page.chores)
                if page.session.unannounced:
                    spawn(_wait(announce_news(page.session, self._ledger.nodes, self._env), page))
                if page.unclaimed:
                    await page.is_claimed.wait()
        finally:
            for page in pages.values():
                page.session.leave()
        if any(page.chores for page in pages.values()) or len(by_schedule) < len(found):
            self._alarm.set()

    def _page(self, store: Store, node: Node) -> _Page:
        (group,) = self._router.groups_from(node.name)
        session = Session(store, new_id(), shortest_ttl([job.node for job in group]))
        return _Page(group, session)

    async def _run_entry(self, entry: Entry, instant: int, group: Group, page: _Page) -> None:
        tick = StoredTick(datetime.fromtimestamp(entry.now, UTC), entry.target.payload)
        occurrence = Occurrence.of_instant(tick, instant, self._env, entry.rows.id)
        base, is_claimed = self._ledger, False

        def on_claimed(claims: Claims | None) -> None:
            nonlocal is_claimed
            if claims:
                base.on_claimed(claims)
            if not is_claimed:
                is_claimed = True
                page.session.leave()
                page.unclaimed -= 1
                if not page.unclaimed:
                    page.is_claimed.set()

        ledger = Ledger(page.session.store, base.nodes, StoredClaim, is_late=True, detail=entry)
        ledger.on_claimed, ledger.sessions = on_claimed, base.sessions
        ledger.shared_session = page.session
        try:
            report = await self._run(occurrence, [group], ledger)
            if report and self._reports is not None:
                self._reports.append(report)
            if self._is_waiting_for_runs or (report and not entry.target.node.coalesce):
                self._alarm.set()
        except Exception:
            log.exception("a stored schedule's run broke off")
        finally:
            on_claimed(None)
            self._running[entry.rows.task] -= 1


class _Page:
    """One task's entries from one scan. They share a session, and are claimed together."""

    def __init__(self, group: Group, session: Session) -> None:
        self.group = group
        self.session = session
        self.task_states = {job.node.name: TaskRows(job.node.name).state for job in group}
        self.chores: list[Step] = []
        self.unclaimed = 0
        self.is_claimed = asyncio.Event()


def _instant_to_run(entry: Entry, listed_at: int, looked_at: float, slack: float) -> int | None:
    node, schedule = entry.target.node, entry.schedule
    earliest = max(entry.since + 1, math.ceil(looked_at - max(node.catch_up, slack)))
    latest = schedule.previous_timestamp(entry.now + 1)
    if latest is None or latest < earliest:
        return None
    if node.coalesce:
        return latest
    return min(latest, schedule.next_timestamp(max(earliest, listed_at) - 1) or latest)


def _removing(key: str, rows: ScheduleRows, row: str | None, change: Change) -> Steps[None]:
    """Drop an entry whose schedule is gone, or a schedule that ended a week ago."""
    definition, listed = yield [rows.definition, key]
    if definition == row and listed is not None:
        yield from deleting(rows, 0, change)
        change.put[key] = None


async def _wait(announcing: asyncio.Task[None], page: _Page) -> None:
    await announcing
    await asyncio.sleep(0)  # its session leaves in a callback
    await page.session.wait_until_written()

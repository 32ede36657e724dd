"""`handler.serve()`: the handler keeps its own clock, and so decides when to make a pass."""

import asyncio
import math
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from cronroute.core.node import Node
from cronroute.core.report import Report
from cronroute.errors import StoreUnavailable
from cronroute.fleet.definitions import apply_pending
from cronroute.fleet.due import Agenda, Due, Front, read_fronts, without_repeats
from cronroute.fleet.format import FORMAT, FORMAT_KEY
from cronroute.fleet.health import DEFAULT_GRACE, overdue_schedules
from cronroute.fleet.index import check_some, check_to_make
from cronroute.fleet.recovery import Findings, LossWatch, look_around
from cronroute.fleet.replica import Replica, Wake
from cronroute.fleet.scheduler import Scheduler
from cronroute.fleet.session import DEFAULT_TTL, shorten
from cronroute.fleet.timing import shortest_ttl
from cronroute.fleet.transactions import Transactions, putting
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import log
from cronroute.runtime.tasks import call_on, cancel_and_wait, wait_for_event
from cronroute.stores.source import StoreSource, resolve_store, simulated_store

POLL_INTERVAL = 1  # seconds between looks at the index, and between tries in an outage
BUSY_SWEEP_INTERVAL = 2  # seconds between sweeps while runs are in flight
STRAY_CHECK_INTERVAL = 60  # seconds between looks for stored schedules that no replica takes
TTL_AFTER_STOP = 2  # for the leases of threads that outlive serve(): the process is likely to end

STORED_PAGE = 256  # small enough for replicas to share a burst
STORED_BLOCK = 16 * STORED_PAGE  # entries that are read from the index at once
CHECKED_AT_ONCE = 500  # entries that one poll corrects
MOST_RUNNING = 10_000  # of one task's stored schedules, in one process


class Server:
    def __init__(
        self,
        replica: Replica,
        store: StoreSource,
        env: Any,
        on_report: Callable[[Report], object] | None,
    ) -> None:
        self._replica, self._router = replica, replica.router
        self._store, self._env, self._on_report = store, env, on_report
        self._alarm = asyncio.Event()  # for the agenda
        self._store_alarm = asyncio.Event()
        self._indexes: dict[str, str] = {}
        self._lanes: dict[str, asyncio.Task[None]] = {}  # by task, the passes through its index
        self._lane_began: dict[str, int] = {}
        self._moved: set[str] = set()  # the tasks whose lanes have changed their index
        self._paused: set[str] = set()
        self._strays: set[str] = set()
        self._swept_at = self._checked_strays_at = -math.inf
        self._expects_runs_in_flight = self._is_store_down = False

    async def serve(self, grace: float, until: float) -> None:
        """Serve the instants before `until`, then give the running tasks `grace` seconds."""
        self._router.prepare()
        loop = asyncio.get_running_loop()
        self._agenda = agenda = Agenda(self._router)
        agenda.on_change = partial(call_on, loop, self._alarm.set)
        self._scheduler = scheduler = self._new_scheduler(until)
        wake = partial(call_on, loop, self._note_local_change)
        self._replica.servers[wake] = self._env
        watching = loop.create_task(self._watch_store())
        try:
            await self._keep_time(until)
        except BaseException:
            scheduler.withdraw(grace)
            raise
        finally:
            agenda.close()
            await self._drain(watching, grace, wake)

    def _new_scheduler(self, until: float) -> Scheduler:
        scheduler = Scheduler(self._replica, self._agenda, self._store, self._env, None)
        scheduler.until = until
        scheduler.loss_watch = LossWatch(self._agenda.look_at_all)
        scheduler.on_outage = partial(self._note_outage, None)
        scheduler.on_busy_elsewhere = self._note_busy_elsewhere
        scheduler.on_index_change = self._note_index_change
        scheduler.on_more_stored = self._store_alarm.set
        if on_report := self._on_report:
            scheduler.on_report = lambda occurrence: on_report(occurrence.report)
        return scheduler

    async def _keep_time(self, until: float) -> None:
        agenda, scheduler, time = self._agenda, self._scheduler, clock()
        while time.time() + time.lead < until:
            self._alarm.clear()
            now = scheduler.now()
            looks = [] if self._is_store_down else agenda.take_looks(now)
            scheduler.start(without_repeats(agenda.take_due(now) + looks))
            await asyncio.sleep(0)  # what has just been started goes first
            next_look = math.inf if self._is_store_down else agenda.next_look
            wake_at = min(min(agenda.next_instant, until) - time.lead, next_look)
            await wait_for_event(self._alarm, time.timer_for(wake_at - time.time()))

    async def _watch_store(self) -> None:
        """Sweep up after dead processes, and start on the stored schedules that are due."""
        is_alone = simulated_store.get() is not None  # no other process can change anything
        while True:
            self._store_alarm.clear()
            next_due = math.inf
            try:
                next_due = await self._look_at_store()
            except Exception as error:
                self._note_outage(error)
            pause = next_due - clock().time() - clock().lead
            if self._is_store_down:
                await asyncio.sleep(POLL_INTERVAL)
                continue
            if not is_alone:
                until_sweep = self._swept_at + self._sweep_interval() - clock().monotonic()
                pause = min(pause, POLL_INTERVAL if self._expects_stored() else until_sweep)
            await wait_for_event(self._store_alarm, max(pause, 0.001))

    async def _look_at_store(self) -> float:
        """Returns when the next stored schedule is due."""
        view = Transactions(resolve_store(self._store, self._env))
        if self._is_store_down:  # so that a store that takes no writes doesn't fail each run
            await view.read([])
            await view.run([putting({FORMAT_KEY: FORMAT})])
            self._is_store_down = False
            self._alarm.set()
        if clock().monotonic() >= self._swept_at + self._sweep_interval() - 0.001:
            findings = await self._sweep()
        elif self._expects_stored():
            findings = await look_around(view, self._scheduler.loss_watch, [])
        else:
            return math.inf
        self._indexes = findings.indexes
        if findings.has_pending and await apply_pending(view, self._router):
            self._store_alarm.set()
        return await self._start_lanes(view) if self._indexes else math.inf

    async def _sweep(self) -> Findings:
        self._swept_at = clock().monotonic()
        ledger = self._replica.ledger(self._env)
        try:
            watch = self._scheduler.loss_watch
            findings = await self._replica.sweep(self._store, ledger, watch)
        finally:
            self._scheduler.see_through(ledger, ledger.close())  # it announces what was found
        assert findings
        self._expects_runs_in_flight = bool(findings.in_flight)
        self._agenda.heed(findings.notices)
        return findings

    def _sweep_interval(self) -> float:
        """A lease ends within its ttl, so a lost run is announced within one and a half."""
        ttl = min(DEFAULT_TTL, shortest_ttl(list(self._router.graph.locked.values())))
        return min(ttl / 2, BUSY_SWEEP_INTERVAL if self._expects_runs_in_flight else math.inf)

    def _expects_stored(self) -> bool:
        """A task that nothing else runs is likely to get stored schedules at any moment."""
        return bool(self._indexes) or self._router.has_tasks_without_trigger

    async def _start_lanes(self, view: Transactions) -> float:
        now = self._scheduler.now()
        chains = {task: self._router.chain(task) for task in self._indexes}
        await self._look_for_strays(view, [task for task, chain in chains.items() if not chain])
        free = [chain for task, chain in chains.items() if chain and task not in self._lanes]
        fronts = await read_fronts(view, free, now, STORED_BLOCK, self._paused)
        for chain, front in zip(free, fronts, strict=True):
            # This replica's own delay, in the pass before, makes none of them late.
            found_at = min(self._lane_began.pop(task := chain[0].name, now), now)
            if front.dues:
                lane = self._work_through(view, chain, front, found_at, now)
                self._lanes[task] = self._scheduler.spawn(lane)
        for task, chain in chains.items():
            if chain and (check := check_to_make(self._indexes[task], now)):
                await check_some(view, chain, self._indexes[task], check, now, CHECKED_AT_ONCE)
                return clock().time() + 0.1
        next_at = min((front.next_at for front in fronts), default=math.inf)
        return next_at if next_at < self._scheduler.until else math.inf

    async def _work_through(
        self, view: Transactions, chain: Sequence[Node], front: Front, found_at: int, now: int
    ) -> None:
        """One task's way from the index to running. Tasks don't wait for each other's lanes."""
        task, scheduler = chain[0].name, self._scheduler
        try:
            while True:
                dues = without_repeats(due._replace(found_at=found_at) for due in front.dues)
                for page in _pages(dues, is_shuffled=not chain[0].needs_place):
                    while scheduler.running(task) >= MOST_RUNNING:
                        await asyncio.sleep(0.1)
                    if self._is_store_down or self._router.graph.nodes.get(task) is not chain[0]:
                        return
                    await scheduler.run_pass(page, {})
                if front.last_key is None:
                    break
                (front,) = await read_fronts(
                    view, [chain], now, STORED_BLOCK, set(), front.last_key
                )
            if scheduler.now() > now:
                self._lane_began[task] = now
            if task in self._lane_began or task in self._moved:
                self._moved.discard(task)
                self._store_alarm.set()
        except StoreUnavailable as error:
            self._note_outage(error)
        finally:
            del self._lanes[task]

    async def _look_for_strays(self, view: Transactions, tasks: list[str]) -> None:
        """Stored schedules whose task this handler lacks need some other replica to take them."""
        if tasks and clock().monotonic() >= self._checked_strays_at + STRAY_CHECK_INTERVAL:
            self._checked_strays_at = clock().monotonic()
            problems = await overdue_schedules(view, tasks, clock().time() - DEFAULT_GRACE)
            strays = {problem.task for problem in problems}
            for task in sorted(strays - self._strays):
                log.error(
                    "the stored schedules of %r are overdue, and this handler can't run them: it"
                    " has no such task, or that runs after another. Was it renamed?",
                    task,
                )
            self._strays = strays

    def _note_local_change(self, task: str | None) -> None:
        """This process has put a schedule, or resumed a task. It needn't wait for a poll."""
        if task is None:
            self._swept_at = self._swept_at if self._expects_stored() else -math.inf
        else:
            self._agenda.look_at(task)
        self._store_alarm.set()

    def _note_index_change(self, task: str) -> None:
        """Its next entry may now be due at another time."""
        if task in self._lanes:
            self._moved.add(task)
        else:
            self._store_alarm.set()

    def _note_busy_elsewhere(self) -> None:
        if not self._expects_runs_in_flight:
            self._expects_runs_in_flight = True
            self._store_alarm.set()

    def _note_outage(self, error: Exception | None) -> None:
        if error and not self._is_store_down:
            trace = None if isinstance(error, StoreUnavailable) else error
            log.error(
                "can't look for due or lost runs, and will try again: %s", error, exc_info=trace
            )
        self._is_store_down, self._swept_at = True, -math.inf
        self._store_alarm.set()

    async def _drain(self, watching: asyncio.Task[None], grace: float, wake: Wake) -> None:
        try:
            await cancel_and_wait([watching])
            with suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    await self._scheduler.finish()
        finally:
            del self._replica.servers[wake]
            await self._scheduler.cancel()
            sessions = (s for ledger in self._scheduler.ledgers for s in ledger.sessions.values())
            if writes := shorten(sessions, TTL_AFTER_STOP):
                await asyncio.wait(map(asyncio.wrap_future, writes), timeout=TTL_AFTER_STOP)


def _pages(dues: list[Due], is_shuffled: bool) -> list[list[Due]]:
    """Replicas that took the pages in the same order would all race for each."""
    pages = [dues[first : first + STORED_PAGE] for first in range(0, len(dues), STORED_PAGE)]
    return random.sample(pages, len(pages)) if is_shuffled else pages

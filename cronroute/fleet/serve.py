"""`handler.serve()`: the handler keeps its own clock."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from heapq import heappop, heappush
from typing import Any
from weakref import WeakSet

from cronroute.core.node import Bucket
from cronroute.core.occurrence import Occurrence
from cronroute.core.plan import Group
from cronroute.core.report import Report
from cronroute.core.router import Router
from cronroute.core.triggers import Tick
from cronroute.fleet.catch_up import ON_TIME, Overdue
from cronroute.fleet.declarations import shortest_ttl
from cronroute.fleet.ledger import Claims, Ledger, RunOccurrence
from cronroute.fleet.news import Announcements
from cronroute.fleet.session import DEFAULT_TTL, Session
from cronroute.fleet.stored import LocalPuts
from cronroute.fleet.sweep import Findings
from cronroute.fleet.ticks import Replica
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import log
from cronroute.runtime.tasks import call_on, cancel_and_wait, wait_for_event
from cronroute.stores.source import StoreSource

RECHECK_INTERVAL = 1  # seconds between looks at the tasks that are behind
BUSY_SWEEP_INTERVAL = 2  # seconds between sweeps while runs are in flight
TTL_AFTER_STOP = 2  # for the leases of threads that outlive serve(): the process is likely to end


class Agenda:
    """Each schedule's next instant. An entry outlasts a task that is removed and added again."""

    def __init__(self, buckets: dict[str, Bucket]) -> None:
        self._buckets = buckets
        self._heap: list[tuple[int, str]] = []
        self._listed: set[str] = set()

    @property
    def next_instant(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    @property
    def is_cluttered(self) -> bool:
        """Whether most of its schedules have been removed."""
        return len(self._heap) > 2 * len(self._buckets) + 64

    def add(self, bucket: Bucket, after: int) -> None:
        if bucket.key not in self._listed and (instant := bucket.schedule.next_timestamp(after)):
            self._listed.add(bucket.key)
            heappush(self._heap, (instant, bucket.key))

    def rebuild(self, after: int) -> None:
        self._heap, self._listed = [], set()
        for bucket in list(self._buckets.values()):
            self.add(bucket, after)

    def pop_due(self, now: int) -> dict[int, list[Bucket]]:
        """The schedules that have come due, each under its latest instant."""
        due: dict[int, list[Bucket]] = {}
        while self.next_instant <= now:
            instant, key = heappop(self._heap)
            self._listed.remove(key)
            if bucket := self._buckets.get(key):
                if instant < now:
                    instant = bucket.schedule.previous_timestamp(now + 1) or instant
                due.setdefault(instant, []).append(bucket)
                self.add(bucket, now)
        return due


class Server:
    def __init__(
        self,
        router: Router,
        run: RunOccurrence,
        store: StoreSource,
        env: Any,
        on_report: Callable[[Report], object] | None,
        local_puts: LocalPuts,
    ) -> None:
        self._router = router
        self._run = run
        self._store = store
        self._env = env
        self._on_report = on_report
        self._run_for_serving = self._run_and_report if on_report else run
        self._agenda = Agenda(router.graph.index.buckets)
        self._alarm = asyncio.Event()
        self._has_chores = asyncio.Event()
        self._running: set[asyncio.Task[None]] = set()
        self._claims: WeakSet[Claims] = WeakSet()
        self._sessions: WeakSet[Session] = WeakSet()
        self._expects_runs_in_flight = False
        self._local_puts = local_puts
        self._stored: asyncio.Task[None] | None = None
        self._stored_alarm = asyncio.Event()

    async def serve(self, grace: float, until: float) -> None:
        """Serve the instants before `until`, then give the running tasks `grace` seconds."""
        self._router.prepare()
        loop = asyncio.get_running_loop()
        self._replica = replica = Replica(self._router, self._run_for_serving, is_serving=True)
        replica.ledger.store, replica.ledger.on_session = self._store, self._sessions.add
        replica.ledger.on_claimed = self._note_claims
        replica.catch_up.on_change = lambda: call_on(loop, self._alarm.set)
        self._until = until
        self._local_puts.listeners.append(on_put := partial(call_on, loop, self._serve_stored))
        if self._local_puts.has_happened:
            self._serve_stored()
        chores = loop.create_task(self._do_chores())
        try:
            await self._keep_time(until)
        except BaseException:
            replica.is_stopping = True
            for claims in list(self._claims):
                claims.withdraw()
            raise
        finally:
            self._local_puts.listeners.remove(on_put)
            self._until = -math.inf
            replica.catch_up.close()
            await self._drain(chores, grace)

    async def _keep_time(self, until: float) -> None:
        catch_up = self._replica.catch_up
        last = self._now()
        while (now := self._now()) < until:
            self._alarm.clear()
            for node, added_at in catch_up.apply_changes():
                if node.bucket:
                    self._agenda.add(node.bucket, added_at)
            if now < last - 1:  # the clock has stepped back
                self._agenda.rebuild(math.floor(now))
                self._recheck_all()
                for watch in catch_up.watches.values():
                    watch.added_again_at = min(watch.added_again_at, math.floor(now))
            last = now
            self._start_due(now)
            if self._agenda.is_cluttered:
                self._agenda.rebuild(math.floor(now))
            if catch_up.to_recheck:
                self._has_chores.set()
            await self._sleep(min(self._agenda.next_instant, until))

    def _serve_stored(self) -> None:
        """Start to run stored schedules, or look at them now. Until then they cost nothing."""
        self._stored_alarm.set()
        if self._stored is None and self._until > -math.inf:
            from cronroute.fleet.stored.runner import StoredRunner

            ledger = self._replica.ledger
            runner = StoredRunner(self._router, self._run_for_serving, ledger, self._env)
            serving = runner.serve(self._stored_alarm, self._spawn, self._until)
            self._stored = asyncio.create_task(serving)

    def _may_have_stored(self, findings: Findings | None) -> bool:
        """A task that nothing else runs is likely to get stored schedules at any moment."""
        if findings and findings.tasks_with_schedules:
            return True
        nodes = list(self._router.graph.nodes.values())
        return any(not (node.schedules or node.after or node.sources) for node in nodes)

    def _now(self) -> float:
        return clock().time() + clock().lead

    async def _sleep(self, until: float) -> None:
        await asyncio.sleep(0)  # what has just been started goes first
        await wait_for_event(self._alarm, clock().timer_for(until - self._now()))

    def _start_due(self, now: float) -> None:
        due = self._agenda.pop_due(math.floor(now))
        on_time = {
            instant: self._router.groups_at(instant, buckets)
            for instant, buckets in due.items()
            if now - instant <= ON_TIME
        }
        if len(on_time) < len(due):  # after a suspend, or a clock step
            self._recheck_all()
        if on_time:
            self._spawn(self._run_instants(on_time, Overdue({}, [], {})))

    def _recheck_all(self) -> None:
        self._replica.catch_up.to_recheck.update(node.name for node in self._router.scheduled())

    async def _do_chores(self) -> None:
        """Sweep up after dead processes, and catch up on the tasks that are behind."""
        replica = self._replica
        is_alone = clock().stand_in is not None  # a simulation has no other process
        swept_at = -math.inf
        while True:
            self._has_chores.clear()
            announcements = Announcements(self._router.graph.nodes, self._env)
            try:
                if not is_alone and clock().monotonic() >= swept_at + self._sweep_interval():
                    swept_at = clock().monotonic()
                    findings = await replica.sweep(self._env, announcements)
                    self._expects_runs_in_flight = findings is None or findings.has_runs_in_flight
                    if self._stored is None and self._may_have_stored(findings):
                        self._serve_stored()
                overdue = await replica.find_overdue(
                    self._env, math.floor(clock().time()), announcements
                )
                if overdue.groups or overdue.backlogged:
                    self._spawn(self._run_instants({}, overdue))
            except Exception:
                log.exception("couldn't look for missed runs")
            finally:
                if announcements:
                    self._spawn(announcements.finish())
            await asyncio.sleep(min(RECHECK_INTERVAL, self._sweep_interval()))
            if not replica.catch_up.to_recheck:
                left = swept_at + self._sweep_interval() - clock().monotonic()
                await wait_for_event(self._has_chores, None if is_alone else left)

    def _sweep_interval(self) -> float:
        """A lease ends within its ttl, so a lost run is announced within one and a half."""
        ttl = min(DEFAULT_TTL, shortest_ttl(list(self._router.graph.locked.values())))
        return min(ttl / 2, BUSY_SWEEP_INTERVAL if self._expects_runs_in_flight else math.inf)

    def _note_claims(self, claims: Claims) -> None:
        if all(group.is_started for group in claims.groups):  # none can be handed back
            return
        self._claims.add(claims)
        if self._replica.is_stopping:
            claims.withdraw()
        elif any(group.waits_elsewhere for group in claims.groups):
            self._expects_runs_in_flight = True
            self._has_chores.set()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._running.add(task := asyncio.create_task(work))
        task.add_done_callback(self._running.discard)

    async def _run_instants(self, on_time: dict[int, list[Group]], overdue: Overdue) -> None:
        try:
            now = math.floor(clock().time())
            await self._replica.run_instants(Tick(), self._env, on_time, overdue, now)
        except Exception:
            log.exception("a tick broke off")

    async def _run_and_report(
        self, occurrence: Occurrence, groups: Sequence[Group], ledger: Ledger | None
    ) -> Report:
        try:
            return await self._run(occurrence, groups, ledger)
        finally:
            if self._on_report:
                self._on_report(occurrence.report)

    async def _drain(self, chores: "asyncio.Task[None]", grace: float) -> None:
        try:
            await cancel_and_wait([chores, *filter(None, [self._stored])])
            if self._running:
                await asyncio.wait(self._running, timeout=grace)
        finally:
            await cancel_and_wait(self._running)
            sessions = list(self._sessions)
            for session in sessions:
                session.shorten(TTL_AFTER_STOP)
            give_up = clock().monotonic() + TTL_AFTER_STOP
            while any(each.is_shortening for each in sessions) and clock().monotonic() < give_up:
                await asyncio.sleep(0.005)

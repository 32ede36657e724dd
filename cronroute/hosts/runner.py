"""`handler.serve()`: the handler keeps its own clock."""

import asyncio
import logging
import math
from collections.abc import Coroutine
from dataclasses import replace
from heapq import heappop, heappush
from itertools import count
from typing import Any

from cronroute.core.node import Bucket
from cronroute.core.pipeline import Pipeline
from cronroute.core.plan import Group
from cronroute.core.triggers import Tick
from cronroute.runtime.clock import clock
from cronroute.runtime.tasks import call_on, cancel_and_wait
from cronroute.stores.source import StoreSource

ON_TIME = 5  # seconds late that an instant may be before it counts as missed
LOOK_AGAIN = 1  # seconds between looks at the store for tasks that are behind

log = logging.getLogger("cronroute")


class Agenda:
    """Each schedule's next instant."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, Bucket]] = []
        self._listed: set[Bucket] = set()
        self._order = count()

    def __len__(self) -> int:
        return len(self._heap)

    @property
    def next_instant(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def add(self, bucket: Bucket, after: int) -> None:
        if bucket not in self._listed and (instant := bucket.schedule.next_timestamp(after)):
            self._listed.add(bucket)
            heappush(self._heap, (instant, next(self._order), bucket))

    def pop_due(self, now: int) -> dict[int, list[Bucket]]:
        """The schedules that have come due, each under its latest instant."""
        due: dict[int, list[Bucket]] = {}
        while self.next_instant <= now:
            instant, _, bucket = heappop(self._heap)
            self._listed.remove(bucket)
            if bucket.nodes:
                if instant < now:
                    instant = bucket.schedule.previous_timestamp(now + 1) or instant
                due.setdefault(instant, []).append(bucket)
                self.add(bucket, now)
        return due


class Runner:
    def __init__(self, pipeline: Pipeline, store: StoreSource, env: Any) -> None:
        self._pipeline = replace(pipeline, store=store, claims_ahead=True)  # and its own catch-up
        self._router = pipeline.router
        self._store = store
        self._env = env
        self._catch_up = self._pipeline.catch_up
        self._agenda = Agenda()
        self._loop = asyncio.get_running_loop()
        self._alarm = asyncio.Event()
        self._catch_up.on_behind = self._alarm.set
        self._running: set[asyncio.Task[None]] = set()
        self._looking: asyncio.Task[None] | None = None

    async def run(self, grace: float, until: float = math.inf) -> None:
        """Serve the instants before `until`, then give the running tasks `grace` seconds."""
        with self._router.lock:
            self._router.prepare()
            self._router.watchers.append(self._changed)
            for name in self._router.graph.nodes:
                self._watch(name)
        try:
            await self._keep_time(until)
        finally:
            self._router.watchers.remove(self._changed)
            await self._drain(grace)

    def _changed(self, name: str) -> None:
        call_on(self._loop, self._watch, name)

    def _watch(self, name: str) -> None:
        node = self._router.graph.nodes.get(name)
        self._catch_up.served_since.pop(name, None)
        if node and node.schedules:
            now = self._catch_up.served_since[name] = math.floor(clock().time())
            self._catch_up.behind.add(name)
            if node.bucket:
                self._agenda.add(node.bucket, now)
        self._alarm.set()

    def _now(self) -> float:
        return clock().time() + clock().lead

    async def _keep_time(self, until: float) -> None:
        last = self._now()
        while (now := self._now()) < until:
            buckets = self._router.graph.buckets
            stepped_back = now < last - 1
            if stepped_back or len(self._agenda) > 2 * len(buckets) + 64:  # or full of removed ones
                self._agenda = Agenda()
                for bucket in list(buckets.values()):
                    self._agenda.add(bucket, math.floor(min(now, last)))
            last = now
            self._start_due(now)
            if self._catch_up.behind and self._looking is None:
                self._looking = self._loop.create_task(self._look_for_overdue())
            self._alarm.clear()
            if self._agenda.next_instant > now:
                await self._sleep(min(self._agenda.next_instant, until))

    async def _sleep(self, until: float) -> None:
        await asyncio.sleep(0)  # what has just been started goes first
        timer = self._loop.call_later(clock().timer_for(until - self._now()), self._alarm.set)
        try:
            await self._alarm.wait()
        finally:
            timer.cancel()

    def _start_due(self, now: float) -> None:
        due = self._agenda.pop_due(math.floor(now))
        on_time = {
            instant: self._router.groups_at(instant, buckets)
            for instant, buckets in due.items()
            if now - instant <= ON_TIME
        }
        if len(on_time) < len(due):  # after a suspend, or a clock step
            self._catch_up.behind.update(node.name for node in self._router.timed())
        if on_time:
            self._spawn(self._dispatch(on_time, {}))

    async def _look_for_overdue(self) -> None:
        try:
            now = math.floor(clock().time())
            if overdue := await self._catch_up.overdue(self._store, self._env, now):
                self._spawn(self._dispatch({}, overdue))
        except Exception:
            log.exception("couldn't look for missed runs")
        await asyncio.sleep(LOOK_AGAIN)
        self._looking = None
        self._alarm.set()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._running.add(task := self._loop.create_task(work))
        task.add_done_callback(self._running.discard)

    async def _dispatch(
        self, on_time: dict[int, list[Group]], overdue: dict[int, list[Group]]
    ) -> None:
        try:
            await self._pipeline.instants(Tick(), on_time, overdue, self._env)
        except Exception:
            log.exception("a tick broke off")

    async def _drain(self, grace: float) -> None:
        looking = [self._looking] if self._looking else []
        try:
            await cancel_and_wait(looking)
            if self._running:
                await asyncio.wait(self._running, timeout=grace)
        finally:
            await cancel_and_wait(self._running)

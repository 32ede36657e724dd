"""How all of a handler's tasks stand, by `handler.health()`, at a cost that doesn't grow with them.

A small handler is read whole for each request. For a large one, a request reads only the tasks that
it shows and those that this process has changed. The rest are read in the background for as long
as someone is watching. `read_at` says how old that reading is, and a request that finds it too old
waits for a new one, or does without.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from cronroute import CronHandler, Problem, Run, StoreUnavailable
from cronroute.hosts.overview import upstream_of
from cronroute.hosts.web import timeline
from cronroute.runtime.clock import clock
from cronroute.runtime.tasks import cancel_and_wait

SMALL_HANDLER = 100  # tasks
FRESH_SECONDS = 15  # an older summary is stale, and is shown only during an outage
REREAD_SECONDS = 10
WATCHED_SECONDS = 150  # how long the background reading goes on after the last request
BATCH_SIZE = 64  # tasks. A request may wait for a batch each time that it asks the store.
MOST_REMEMBERED = 1000  # tasks whose recent runs are kept for an outage

log = logging.getLogger("cronroute")


class Pause(NamedTuple):
    """When a task was paused, and why."""

    since: datetime
    reason: str | None


@dataclass
class Standing:
    """What `health()` said of one task."""

    problems: list[Problem] = field(default_factory=list)
    pause: Pause | None = None
    is_running: bool = False

    @cached_property
    def states(self) -> list[str]:
        """Those of "failing", "overdue", "paused" and "running" that hold, worst first."""
        kinds = sorted({str(problem.kind) for problem in self.problems})
        return kinds + ["paused"] * bool(self.pause) + ["running"] * self.is_running


class Summary:
    """The latest that this process has read about each task.

    Attributes:
        standings: By task. One that is healthy, idle and not paused has none.
        read_at: Nothing in `standings` is older than this Unix time. None before the first reading.
        with_schedules: The tasks that have stored schedules, or once had.
    """

    def __init__(self, handler: CronHandler[Any], env: Any, grace: float) -> None:
        self._handler, self._env, self._grace = handler, env, grace
        self.standings: dict[str, Standing] = {}
        self.read_at: float | None = None
        self.with_schedules: set[str] = set()
        self._runs: dict[str, tuple[float, list[Run]]] = {}  # each with when it was read
        # Readings overlap, so each reading and each change takes a number, and the later one wins.
        self._numbers = count(1)
        self._read: dict[str, int] = {}
        self._changed: dict[str, int] = {}
        self._outlook: tuple[float, list[Any], timeline.Outlook] | None = None
        self._watched_until = 0.0
        self._jobs: dict[str, asyncio.Task[None]] = {}

    @property
    def is_large(self) -> bool:
        """Whether the handler has too many tasks to read them all for each request."""
        return len(self._handler.tasks) > SMALL_HANDLER

    @property
    def is_slow_to_update(self) -> bool:
        """Whether `update` would have to wait for a large handler's tasks to be read."""
        return self.is_large and not self._was_read_since(clock().time() - FRESH_SECONDS)

    def _was_read_since(self, oldest: float) -> bool:
        return self.read_at is not None and oldest <= self.read_at <= clock().time()

    def knows(self, name: str) -> bool:
        """Whether this task has ever been read."""
        return name in self._read

    def mark_changed(self, names: Iterable[str]) -> None:
        """Have the next request read these tasks again."""
        self._changed.update(dict.fromkeys(names, next(self._numbers)))

    async def update(self, max_age: float = FRESH_SECONDS, now: Collection[str] = ()) -> None:
        """Make the summary no older than `max_age` seconds, and read the tasks in `now` afresh.

        Raises:
            StoreUnavailable: The store failed, or didn't answer in time.
        """
        tasks, asked_at = self._handler.tasks, clock().time()
        if not self.is_large:
            await self._read_all()
            return
        self._watch()
        while not self._was_read_since(asked_at - max_age):
            await asyncio.shield(self._job(self._read_all))  # requests share one reading
            asked_at = min(asked_at, clock().time())  # the clock may have been set back
        added = []
        if list(tasks) != list(self._read):  # far quicker than comparing them as sets
            self._forget_removed()
            added = [name for name in tasks if name not in self._read]
        await self.read({*now, *added, *self._changed})

    async def start_update(self) -> None:
        """Start to read all the tasks, and don't wait."""
        self._watch()
        self._job(self._read_all)

    def _watch(self) -> None:
        self._watched_until = clock().time() + WATCHED_SECONDS
        self._job(self._keep_reading)

    async def read_only(self, names: Collection[str]) -> None:
        """In place of `update`, read just what these tasks' rows show. Raises StoreUnavailable."""
        await self.read({*names, *upstream_of(self._handler, names)})
        await self._read_with_schedules()

    async def _read_with_schedules(self) -> None:
        self.with_schedules = set(await self._handler.schedules.tasks(env=self._env))

    async def read(self, names: Iterable[str]) -> None:
        """Read these tasks afresh. Raises StoreUnavailable."""
        number, tasks = next(self._numbers), self._handler.tasks
        names = [name for name in names if name in tasks]
        # A task's failure for a stored schedule is found through the task that has the schedule.
        asked = {*names, *upstream_of(self._handler, names)}
        health = await self._handler.health(grace=self._grace, tasks=asked, env=self._env)
        found: dict[str, Standing] = {}
        for problem in health.problems:
            found.setdefault(problem.task, Standing()).problems.append(problem)
        for name, pause in health.paused.items():
            found.setdefault(name, Standing()).pause = Pause(pause.since, pause.reason)
        for name in health.running:
            found.setdefault(name, Standing()).is_running = True
        for name in names:
            if self._read.get(name, 0) > number:
                continue
            self._read[name] = number
            if self._changed.get(name, number) < number:
                del self._changed[name]
            if name in found:
                self.standings[name] = found[name]
            else:
                self.standings.pop(name, None)

    def remember_runs(self, runs: dict[str, list[Run]]) -> None:
        """Keep these tasks' recent runs, in case the store goes down."""
        for name, recent in runs.items():
            self._runs.pop(name, None)
            self._runs[name] = clock().time(), recent
        while len(self._runs) > MOST_REMEMBERED:
            del self._runs[next(iter(self._runs))]

    def remembered_runs(self, names: Iterable[str]) -> dict[str, list[Run]]:
        """The runs that were kept for these tasks, but for those far older than the summary."""
        oldest = (self.read_at or 0) - FRESH_SECONDS
        kept = ((name, *self._runs[name]) for name in names if name in self._runs)
        return {name: runs for name, read_at, runs in kept if read_at >= oldest}

    def outlook(self, now: datetime, max_age: float = FRESH_SECONDS) -> timeline.Outlook:
        """When the tasks that aren't paused are due. For a large handler, up to `max_age` old."""
        tasks = self._handler.view.tasks()
        if paused := {name for name, standing in self.standings.items() if standing.pause}:
            tasks = [task for task in tasks if task.name not in paused]
        if self._outlook and self.is_large:
            made_at, made_from, outlook = self._outlook
            if 0 <= now.timestamp() - made_at < max_age and made_from == tasks:
                return outlook
        self._outlook = now.timestamp(), tasks, timeline.Outlook(tasks, now)
        return self._outlook[2]

    async def close(self) -> None:
        """Stop reading in the background."""
        loop = asyncio.get_running_loop()
        await cancel_and_wait(job for job in self._jobs.values() if job.get_loop() is loop)

    async def _read_all(self) -> None:
        began, names = clock().time(), list(self._handler.tasks)
        for start in range(0, max(len(names), 1), BATCH_SIZE):
            await self.read(names[start : start + BATCH_SIZE])
            await asyncio.sleep(0)
        await self._read_with_schedules()
        self._forget_removed()
        self.read_at = began

    def _forget_removed(self) -> None:
        tasks = self._handler.tasks
        self._read = {name: self._read[name] for name in tasks if name in self._read}
        self._changed = {name: number for name, number in self._changed.items() if name in tasks}
        self.standings = {name: each for name, each in self.standings.items() if name in tasks}

    async def _keep_reading(self) -> None:
        while clock().time() + REREAD_SECONDS < self._watched_until:
            await asyncio.sleep(REREAD_SECONDS)
            try:
                await self._job(self._read_all)
                if self._outlook:
                    self.outlook(datetime.fromtimestamp(clock().time(), self._handler.timezone), 0)
            except StoreUnavailable as error:  # the summary grows stale, so a request will say so
                log.debug("the status page's summary wasn't updated: %s", error)

    def _job(self, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        """Return the task that is doing this work, and start one if there is none."""
        job = self._jobs.get(work.__name__)
        if job is None or job.done() or job.get_loop() is not asyncio.get_running_loop():
            job = self._jobs[work.__name__] = asyncio.create_task(work())
            job.add_done_callback(lambda done: done.cancelled() or done.exception())  # no warning
        return job

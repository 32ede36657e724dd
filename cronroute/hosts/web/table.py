"""Works out one page of the task list. It reads runs and schedules only for that page's rows."""

import asyncio
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from itertools import islice
from typing import Any, NamedTuple, Self

from starlette.exceptions import HTTPException

from cronroute import CronHandler, Health, Problem, Run, Status, StoredSchedule
from cronroute.hosts.overview import FAR_FUTURE, WENT_WRONG, TaskView, view_of
from cronroute.hosts.web import timeline
from cronroute.hosts.web.site import Site
from cronroute.runtime.clock import clock
from cronroute.view import TaskInfo

STATES = ("failing", "stuck", "overdue", "paused", "running")  # the worst first
RUNS_COMPARED = 24  # to tell whether a task is ever due without its paused dependency
TASKS_SHOWN = 50
RUNS_SHOWN = 10
SCHEDULES_SHOWN = 10
BACKFILL_RUNS = 100  # the most in the range that the dialog suggests


@dataclass(frozen=True)
class View:
    """What a reader has on the page. The first three come from its address."""

    search: str
    show: str
    page: int
    first: list[str] | None
    """The tasks that came first when the list was last sorted. None asks to sort it anew.

    They stay first, so that no row moves under the reader, and paging meets each task once.
    """
    opened: set[str]
    """The tasks whose stored schedules are wanted."""
    choices: dict[tuple[str, ...], str]
    """The cursor, search or filter of each list in a row, by (what, task, schedule id)."""

    @classmethod
    def read(cls, query: Mapping[str, str], sent: Any) -> Self:
        """Raises a 400 if `sent`, the body of a refresh, isn't what the page sends."""
        page, show = query.get("page", "")[:9], query.get("show", "")
        try:
            return cls(
                search=query.get("q", "").strip(),
                show=show if show in STATES else "",
                page=max(1, int(page)) if page.isdecimal() else 1,
                first=None if sent.get("first") is None else list(map(str, sent["first"])),
                opened=set(map(str, sent.get("opened", []))),
                choices={tuple(map(str, key)): str(to) for key, to in sent.get("choices", [])},
            )
        except (AttributeError, TypeError, ValueError):
            raise HTTPException(400, "This isn't a view of the status page. Reload it.") from None

    def choice(self, what: str, task: str, schedule_id: str = "") -> str:
        """The reader's choice for one list, or "" if there is none."""
        return self.choices.get((what, task, schedule_id), "")


class States:
    """What one reading of `health()` means for each task, given which tasks it is joined to.

    Attributes:
        tasks: By name, in the order they were added.
        problems: By task, the worst first. A healthy task has no entry.
        counts: How many tasks are in each of `STATES`.
        held: For each task that a pause keeps from running, the name of the paused task.
    """

    def __init__(self, handler: CronHandler[Any], health: Health) -> None:
        self.paused, self.running = health.paused, health.running
        self.tasks = {task.name: task for task in handler.view.tasks()}
        self.problems: dict[str, list[Problem]] = {}
        for problem in sorted(health.problems, key=lambda each: STATES.index(each.kind)):
            self.problems.setdefault(problem.task, []).append(problem)
        notable = {*self.problems, *self.paused, *self.running}
        self.counts = Counter(state for name in notable for state in self.of(name))
        self.held = self._find_held()

    def of(self, name: str) -> set[str]:
        """Those of `STATES` that the task is in."""
        states: set[str] = {problem.kind for problem in self.problems.get(name, ())}
        if name in self.paused:
            states.add("paused")
        if name in self.running:
            states.add("running")
        return states

    def _dependents(self, name: str) -> list[TaskInfo]:
        return list(self.tasks[name].dependents.values()) if name in self.tasks else []

    def _find_held(self) -> dict[str, str]:
        held = {name: name for name in self.paused if name in self.tasks}
        pending = list(held)
        for name in pending:  # it grows as it is read
            for task in self._dependents(name):
                stopped = [each in held and self._always_with(task, each) for each in task.after]
                is_held = any(stopped) if task.task.run_if == "succeeded" else all(stopped)
                if is_held and task.name not in held:
                    held[task.name] = held[name]
                    pending.append(task.name)
        return held

    def _always_with(self, task: TaskInfo, dependency: str) -> bool:
        coming = task.instants(math.ceil(clock().time()), FAR_FUTURE, forward=True)
        return all(map(self.tasks[dependency].is_due, islice(coming, RUNS_COMPARED)))

    def not_held(self) -> list[TaskInfo]:
        """The tasks that will run when they are due."""
        return [task for task in self.tasks.values() if task.name not in self.held]

    def upstream(self, name: str) -> list[str]:
        """Every task that this one runs after, nearest first."""
        found = list(self.tasks[name].after) if name in self.tasks else []
        for later in found:  # it grows as it is read
            found += [each for each in self.tasks[later].after if each not in found]
        return found

    def chain(self, name: str, *, upstream: bool = False) -> list[str]:
        """What a run by hand runs: the task, its followers, and its dependencies if `upstream`."""
        found = [name]
        before = self.upstream(name) if upstream else []
        for each in found:  # it grows as it is read
            for task in self._dependents(each):
                if task.follows and task.name not in found and {*task.after} <= {*found, *before}:
                    found.append(task.name)
        return found + before

    def for_dialog(self, name: str) -> dict[str, Any]:
        """What the page's dialog says before it runs this task by hand."""
        alone, with_upstream = self.chain(name), self.chain(name, upstream=True)
        return {
            "task": name,
            "upstream": self.upstream(name),
            "paused": [each for each in alone if each in self.paused],
            "pausedWithUpstream": [each for each in with_upstream if each in self.paused],
        }


class History(NamedTuple):
    """One page of a task's runs, newest first."""

    runs: list[Run]
    older: str | None  # the cursor of the next page
    rerunnable: set[str | None]  # the cursors of those that went wrong, and weren't run again


class ScheduleRow(NamedTuple):
    stored: StoredSchedule
    problems: list[Problem]
    recent: list[Run]
    histories: dict[str, History]  # its task's, and then each follower's


class ScheduleList(NamedTuple):
    """One page of a task's stored schedules."""

    rows: list[ScheduleRow]
    next_after: str | None


@dataclass
class Row:
    """A task. What comes from the store is None until that has been read."""

    task: TaskView
    zone: tzinfo
    quarters: bytes
    is_scheduled: bool
    history: History | None = None
    backfill_start: datetime | None = None
    schedules_of: str | None = None  # the task, this one or not, on whose stored schedules it runs
    schedules: ScheduleList | None = None


class Table:
    """The rows to show, and where they are in the whole list.

    Attributes:
        first: What the page sends back as `View.first`.
        is_sorted: False if the list would now have other tasks, or another order.
    """

    def __init__(
        self, site: Site, view: View, now: datetime, health: Health, gone: Iterable[str] = ()
    ) -> None:
        """`gone` names the tasks that the handler lacks, but that have stored schedules."""
        self._site, self._view, self._now = site, view, now
        self.states = states = States(site.handler, health)
        words = view.search.casefold().split()
        listed = dict.fromkeys([*states.tasks, *states.problems, *gone])
        found = [name for name in listed if all(word in name.casefold() for word in words)]
        troubled = [name for name in found if name in states.problems]
        troubled.sort(key=lambda name: STATES.index(states.problems[name][0].kind))
        in_order = list(dict.fromkeys(troubled + found))
        kept = troubled if view.first is None else list(filter({*found}.__contains__, view.first))
        if view.show:  # a task that leaves the state stays listed, and a newcomer goes at the end
            in_order = [name for name in in_order if view.show in states.of(name)]
            names = in_order if view.first is None else list(dict.fromkeys(kept + in_order))
        else:
            names = list(dict.fromkeys(kept + found))
        self.first = names if view.show else kept
        self.is_sorted = names == in_order
        self.found = len(names)
        self.pages = max(1, math.ceil(len(names) / TASKS_SHOWN))
        self.number = min(view.page, self.pages)
        shown = names[(self.number - 1) * TASKS_SHOWN : self.number * TASKS_SHOWN]
        self.rows = list(map(self._row, shown))

    def _row(self, name: str) -> Row:
        if (task := self.states.tasks.get(name)) is None:
            gone = TaskView(name, None, "This app has no such task", None, (), (), None, [])
            return Row(gone, self._site.handler.timezone, b"", False)
        quarters = timeline.quarters(task, self._now)
        return Row(view_of(task, self._now, []), task.timezone, quarters, bool(task.schedules))

    @classmethod
    async def read(cls, site: Site, view: View, now: datetime) -> Self:
        """Make the table from what the store holds now. Raises StoreUnavailable."""
        handler, health = site.handler, await site.read_health()
        with_schedules = set(await handler.schedules.tasks(env=site.env))
        gone = [
            name
            for name in sorted(with_schedules - handler.tasks.keys())
            if await handler.schedules.list(name, limit=1, env=site.env)
        ]
        table = cls(site, view, now, health, gone)
        names = [row.task.name for row in table.rows]
        recent = await handler.latest_runs(names, RUNS_SHOWN + 1, env=site.env)
        await asyncio.gather(
            *(table._fill(row, recent[row.task.name], with_schedules) for row in table.rows)
        )
        return table

    async def _fill(self, row: Row, recent: list[Run], with_schedules: set[str]) -> None:
        name, states = row.task.name, self.states
        if name in states.running:
            recent = await self._with_running(name, None, recent)
        row.task.recent.extend(recent[:RUNS_SHOWN])
        row.history = await self._history(name, None, recent)
        if row.is_scheduled:
            row.backfill_start = self._backfill_start(states.tasks[name])
        origin = states.tasks[name].origin if name in states.tasks else name
        row.schedules_of = origin if origin in with_schedules else None
        if row.schedules_of and name in self._view.opened:
            found = await self._site.handler.schedules.list(
                row.schedules_of,
                after=self._view.choice("schedules", name) or None,
                prefix=self._view.choice("search", name),
                failing=bool(self._view.choice("failing", name)),
                limit=SCHEDULES_SHOWN + 1,
                env=self._site.env,
            )
            shown = found[:SCHEDULES_SHOWN]
            rows = await asyncio.gather(*(self._schedule_row(name, each) for each in shown))
            row.schedules = ScheduleList(rows, shown[-1].id if found != shown else None)

    def _backfill_start(self, task: TaskInfo) -> datetime:
        """A day ago or its latest run, but well within what the store remembers."""
        now = math.floor(self._now.timestamp())
        store = self._site.handler.view.store(self._site.env)
        most = max(1, min(BACKFILL_RUNS, store.keep // 2 if store else 0))
        latest = next(task.instants(0, now - 1), now - timeline.DAY)
        *_, start = latest, *islice(task.instants(now - timeline.DAY, now - 1), most)
        return datetime.fromtimestamp(start, self._now.tzinfo)

    async def _schedule_row(self, task: str, stored: StoredSchedule) -> ScheduleRow:
        recent: list[Run] = []
        histories = {}
        for name in self.states.chain(task):
            newest = await self._with_running(name, stored.id, await self._runs(name, stored.id))
            recent += reversed(newest)
            histories[name] = await self._history(name, stored.id, newest)
        recent.sort(key=lambda run: (run.status is Status.RUNNING, run.scheduled_at))
        # Health has only the first few schedules, but it may go by a shorter `overdue_after`.
        known = [*self._site.problems_of(stored), *self.states.problems.get(task, ())]
        own = {
            (p.kind, p.task): p for p in known if p.schedule_id == stored.id and p.task in histories
        }
        problems = sorted(own.values(), key=lambda each: STATES.index(each.kind))
        return ScheduleRow(stored, problems, recent[::-1][:RUNS_SHOWN], histories)

    async def _with_running(self, task: str, schedule_id: str | None, runs: list[Run]) -> list[Run]:
        """Put first a run that is still going, if later skips have pushed it off the page."""
        if len(runs) <= RUNS_SHOWN or any(
            run.status is Status.RUNNING for run in runs[:RUNS_SHOWN]
        ):
            return runs
        return await self._runs(task, schedule_id, status=Status.RUNNING) + runs

    async def _history(self, task: str, schedule_id: str | None, newest: list[Run]) -> History:
        found, newer = newest, []
        if cursor := self._view.choice("runs", task, schedule_id or ""):
            found = await self._runs(task, schedule_id, before=cursor)
        if cursor and found:  # the runs of its first instant may begin on the page before
            at = found[0].scheduled_at.replace(microsecond=0)
            newer = await self._runs(task, schedule_id, since=at, until=at + timedelta(seconds=1))
        scheduled = [run for run in newer + found if run.source in ("cron", "rerun")]
        latest = {run.scheduled_at: run for run in reversed(scheduled)}
        return History(
            found[:RUNS_SHOWN],
            found[RUNS_SHOWN - 1].cursor if len(found) > RUNS_SHOWN else None,
            {run.cursor for run in latest.values() if run.status in WENT_WRONG},
        )

    async def _runs(self, task: str, schedule_id: str | None, **filters: Any) -> list[Run]:
        """One more than a page, to tell whether there is another."""
        return await self._site.handler.history(
            task, schedule_id=schedule_id, limit=RUNS_SHOWN + 1, env=self._site.env, **filters
        )

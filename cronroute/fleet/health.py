"""The one rule for whether a task is overdue or failing. Every host shows what it finds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Literal, NamedTuple

from cronroute.core.node import Node
from cronroute.core.report import Status, outcome
from cronroute.core.triggers import CLOCK_SKEW
from cronroute.errors import StoreUnavailable
from cronroute.fleet.declarations import declared
from cronroute.fleet.format import (
    LOOK,
    TASKS_WITH_SCHEDULES,
    ScheduleRows,
    TaskRows,
    instant_name,
    name_in_folder,
    read_entry_key,
    read_state,
    schedule_folder,
    unescape,
    whole_folder,
    write_state,
)
from cronroute.fleet.history import Entry, read_entries
from cronroute.fleet.progress import Progress
from cronroute.fleet.transactions import Steps, Transactions
from cronroute.runtime.clock import clock
from cronroute.stores.protocol import Change, Scan, Store

MOST_SCHEDULES = 20  # that are reported as overdue, and as failing, for each task
_SCHEDULES_READ = 500  # at the most, to find those


@dataclass(frozen=True, slots=True)
class Problem:
    """Something that is wrong with a task.

    Attributes:
        task: The task's name.
        kind: "overdue" if nothing has taken an instant, or "failing" if its latest run went badly.
        since: The first instant that nothing has taken, or that of the bad run. It is in UTC.
        detail: One line for people.
        schedule_id: The stored schedule that it concerns, if any.
    """

    task: str
    kind: Literal["overdue", "failing"]
    since: datetime
    detail: str
    schedule_id: str | None = None


class Paused(NamedTuple):
    """When a task was paused, and why."""

    since: datetime
    reason: str | None


@dataclass(slots=True)
class Health:
    """What `handler.health()` found.

    Attributes:
        problems: Each task's, and up to 20 overdue and 20 failing stored schedules of each task.
        paused: The tasks that are paused, by name.
        running: The names of the tasks that are running.
    """

    problems: list[Problem] = field(default_factory=list)
    paused: dict[str, Paused] = field(default_factory=dict)
    running: set[str] = field(default_factory=set)

    @property
    def ok(self) -> bool:
        """Whether there is no problem."""
        return not self.problems


async def read_health(store: Store, nodes: Sequence[Node], grace: float) -> Health:
    view, health, now = Transactions(store), Health(), clock().time()
    found: dict[str, Progress] = {}
    with_schedules: set[str] = set()
    await view.run([partial(_reading, store, node, now, found, with_schedules) for node in nodes])
    await view.read([])  # so that even with no tasks, a store that is down isn't healthy
    watched, unnoticed = [], []
    for node in nodes:
        progress = found[node.name]
        if pause := progress.pause:
            health.paused[node.name] = Paused(_moment(pause.since), pause.reason)
        elif not progress.state.paused_upstream:
            watched.append(node)
            if node.schedules and (seen := _seen(node, progress)) is None:
                unnoticed.append(node)
            elif node.schedules and seen is not None:
                health.problems += _overdue(node, seen, now - grace)
    rows = [declared(node).rows for node in nodes]
    # After a wrong clock, the records in the future are not the latest.
    horizons = [now + CLOCK_SKEW if found[node.name].is_at_bookmark else None for node in nodes]
    names = {node.name for node in watched}
    for each, (ended, is_running) in zip(rows, await _latest(view, rows, horizons), strict=True):
        health.problems += _failing(ended) if each.name in names else ()
        if is_running:
            health.running.add(each.name)
    for task in (node.name for node in watched if node.name in with_schedules):
        health.problems += await _overdue_schedules(view, task, now - grace)
        health.problems += await _failing_schedules(view, task)
    with suppress(StoreUnavailable):  # the reader may not be allowed to write
        await view.run([partial(_noticing, node, math.floor(now)) for node in unnoticed])
    return health


def _reading(
    store: Store,
    node: Node,
    now: float,
    found: dict[str, Progress],
    with_schedules: set[str],
    _: Change,
) -> Steps[None]:
    rows = declared(node).rows
    head, state, has_schedules = yield [rows.head, rows.state, TASKS_WITH_SCHEDULES + rows.escaped]
    if has_schedules:
        with_schedules.add(node.name)
    found[node.name] = progress = Progress(rows, head, state, store.keep, math.floor(now), now)
    if progress.seen > now + CLOCK_SKEW:
        yield from progress.load(Change({}, {}, {}))


def _seen(node: Node, progress: Progress) -> int | None:
    """The time up to which its instants are accounted for. None if its schedule is new here."""
    digest, noticed = declared(node).timing.digest, progress.state.noticed
    if progress.schedule == digest:
        return max(progress.seen, progress.state.since or 0)
    return max(noticed[1], progress.seen) if noticed and noticed[0] == digest else None


def _noticing(node: Node, now: int, change: Change) -> Steps[None]:
    """Nothing has served this schedule yet. If nothing does, it is overdue, counting from now."""
    rows, digest = declared(node).rows, declared(node).timing.digest
    state = read_state((yield [rows.state])[0])
    if not (state.noticed and state.noticed[0] == digest):
        change.put[rows.state] = write_state(state._replace(noticed=(digest, now)))


def _overdue(node: Node, seen: int, before: float) -> list[Problem]:
    first = next(node.instants(seen + 1, math.floor(before), forward=True), None)
    return [] if first is None else [_overdue_since(node.name, first, None)]


def _overdue_since(task: str, instant: int, schedule_id: str | None) -> Problem:
    since = _moment(instant)
    detail = f"nothing has taken its run of {since:%Y-%m-%dT%H:%M:%SZ}: is anything serving it?"
    return Problem(task, "overdue", since, detail, schedule_id)


def _failing(ended: Entry | None) -> list[Problem]:
    if ended is None or ended.record.status == Status.SUCCEEDED:
        return []
    run = ended.run()
    return [Problem(run.task, "failing", run.scheduled_at, outcome(run), run.schedule_id)]


async def _latest(
    view: Transactions, tasks: list[TaskRows], horizons: Sequence[float | None]
) -> list[tuple[Entry | None, bool]]:
    """For each task, its latest run that ended and wasn't skipped, and whether one is running."""
    ended: list[Entry | None] = [None] * len(tasks)
    running = [False] * len(tasks)
    open_folders = [
        (place, folder, folder + ("~" if horizon is None else instant_name(horizon)))
        for place, (rows, horizon) in enumerate(zip(tasks, horizons, strict=True))
        for folder in rows.record_folders
    ]
    size = 1
    while open_folders:
        scans = [Scan(folder, high, size, True) for _, folder, high in open_folders]
        pages = await read_entries(view, [tasks[place] for place, _, _ in open_folders], scans)
        read, open_folders = open_folders, []
        for (place, folder, _), page in zip(read, pages, strict=True):
            for entry in page:
                running[place] |= entry.record.status == Status.RUNNING
                if entry.record.status not in (Status.RUNNING, Status.SKIPPED):
                    known = ended[place]
                    ended[place] = entry if not known or entry.position > known.position else known
                    break
            else:
                if len(page) == size:
                    open_folders.append((place, folder, page[-1].key))
        size = min(size * 8, 512)
    return list(zip(ended, running, strict=True))


async def _overdue_schedules(view: Transactions, task: str, before: float) -> list[Problem]:
    folder = schedule_folder("due", task)
    scan = Scan(folder, folder + instant_name(before + 1), _SCHEDULES_READ, False)
    entries = [read_entry_key(key) for key, what in (await view.scan([scan]))[0] if what == LOOK]
    first = {id: at for at, id in reversed(entries)}
    states = await view.read([TaskRows(task, ScheduleRows(task, id)).state for id in first])
    unpaused = [id for id, row in zip(first, states, strict=True) if not read_state(row).paused]
    unpaused.sort(key=first.__getitem__)
    return [_overdue_since(task, first[id], id) for id in unpaused[:MOST_SCHEDULES]]


async def _failing_schedules(view: Transactions, task: str) -> list[Problem]:
    """A schedule is noted when a run goes badly. This drops the notes of those that have healed."""
    folder, after = schedule_folder("failing", task), ""
    problems: list[Problem] = []
    for _ in range(_SCHEDULES_READ // MOST_SCHEDULES):
        (page,) = await view.scan([whole_folder(folder, MOST_SCHEDULES, start=after)])
        if not page:
            break
        schedules = [ScheduleRows(task, unescape(name_in_folder(key))) for key, _ in page]
        states = map(read_state, await view.read([TaskRows(task, s).state for s in schedules]))
        rows, paused = [], set()
        for schedule, state in zip(schedules, states, strict=True):
            rows += [TaskRows(name, schedule) for name in (task, *state.followers)]
            paused |= {schedule.id} if state.paused else set()
        latest = await _latest(view, rows, [None] * len(rows))
        found = [problem for ended, _ in latest for problem in _failing(ended)]
        problems += [problem for problem in found if problem.schedule_id not in paused]
        failing = {problem.schedule_id for problem in found}
        healed = [
            partial(_dropping_note, key, note)
            for (key, note), schedule in zip(page, schedules, strict=True)
            if schedule.id not in failing
        ]
        with suppress(StoreUnavailable):
            await view.run(healed)
        if len(problems) >= MOST_SCHEDULES or len(page) < MOST_SCHEDULES:
            break
        after = name_in_folder(page[-1][0]) + "!"
    return problems[:MOST_SCHEDULES]


def _dropping_note(key: str, note: str, change: Change) -> Steps[None]:
    if (yield [key]) == [note]:  # or it has just failed again
        change.put[key] = None


def _moment(at: float) -> datetime:
    return datetime.fromtimestamp(at, UTC)

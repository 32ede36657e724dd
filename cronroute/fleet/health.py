"""The one rule for whether a series is overdue, failing or stuck."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Literal, NamedTuple

from cronroute.core.node import Node
from cronroute.core.report import Run, Status, outcome
from cronroute.core.router import Router
from cronroute.errors import StoreUnavailable
from cronroute.fleet.definitions import apply_pending
from cronroute.fleet.format import (
    LOOK,
    NEVER,
    NOBODY,
    TASKS_WITH_SCHEDULES,
    Pause,
    Record,
    ScheduleRows,
    State,
    TaskRows,
    instant_name,
    name_in_folder,
    read_entry_key,
    read_lease,
    session_key,
    unescape,
    whole_folder,
)
from cronroute.fleet.history import Entry, Query, keys_in_flight, search
from cronroute.fleet.leases import any_held
from cronroute.fleet.plan import first_of
from cronroute.fleet.records import moment
from cronroute.fleet.series import Series, read_in_code
from cronroute.fleet.timing import declared
from cronroute.fleet.transactions import Steps, Transactions, replacing
from cronroute.runtime.clock import CLOCK_SKEW, clock
from cronroute.runtime.text import new_id
from cronroute.stores.protocol import Change, Scan

DEFAULT_GRACE = 120
MOST_SCHEDULES = 20  # that are reported as overdue, and as failing or stuck, for each task
_SCHEDULES_READ = 500  # at the most, to find those


@dataclass(frozen=True, slots=True)
class Problem:
    """Something that is wrong with a task.

    Attributes:
        task: The task's name.
        kind: "overdue" if an instant hasn't started, "failing" if its latest run went badly, or
            "stuck" if a run has gone on, or a held key has kept it from running, for too long.
        since: The first instant that hasn't started, or that of the bad run, or when it began to
            hang. It is in UTC.
        detail: One line for people.
        schedule_id: The stored schedule that it concerns, if any.
        run: The run that failed or is stuck, if there is one.
    """

    task: str
    kind: Literal["overdue", "failing", "stuck"]
    since: datetime
    detail: str
    schedule_id: str | None = None
    run: Run | None = field(default=None, compare=False, repr=False)


class Paused(NamedTuple):
    """When a task or a stored schedule was paused, and why."""

    since: datetime
    reason: str | None


def as_paused(pause: Pause) -> Paused:
    return Paused(moment(pause.since), pause.reason)


@dataclass(slots=True)
class Health:
    """What `handler.health()` found.

    Attributes:
        problems: Each task's, and those of up to 20 overdue and 20 other stored schedules of each.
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


async def read_health(
    view: Transactions, router: Router, names: Sequence[str] | None, grace: float
) -> Health:
    """For these tasks. With None, for all the handler's, and for every stored schedule."""
    health, now = Health(), clock().time()
    with router.lock:
        nodes = [
            router.graph.named(name) for name in (router.graph.nodes if names is None else names)
        ]
        families = {family[0].name: family for family in map(router.family, nodes)}
    found: dict[str, tuple[Series, int | None]] = {}
    unnoticed: dict[str, Node] = {}
    keep = view.store.keep
    await view.run(
        [partial(_reading, f, keep, now - grace, found, unnoticed) for f in families.values()]
    )
    await view.read([])  # so that even with no tasks, a store that is down isn't healthy
    watched = []
    for series, overdue in (found[node.name] for node in nodes):
        if series.pause:
            health.paused[series.node.name] = as_paused(series.pause)
        if not series.is_paused:
            watched.append(series)
            health.problems += [_overdue(series.rows, overdue)] if overdue else ()
    wanted = {node.name for node in nodes}
    running = [
        r for r in await running_records(view) if r.rows.name in wanted and not r.rows.schedule
    ]
    health.running = {run.rows.name for run in running}
    # After a wrong clock, the records in the future are not the latest.
    watching = [(each.rows, each.state, each.cursor.seen <= now + CLOCK_SKEW) for each in watched]
    health.problems += await _problems_of(view, watching, running, grace)

    with suppress(StoreUnavailable):  # the reader may not be allowed to write
        await apply_pending(view, router)
        await view.run([partial(_noticing, node, math.floor(now)) for node in unnoticed.values()])
    origins = {node.origin for node in nodes} | wanted
    tasks = [t for t in await view.names_in(TASKS_WITH_SCHEDULES) if names is None or t in origins]
    problems = await overdue_schedules(view, tasks, now - grace)
    for task in (task for task in tasks if task in router.graph.nodes):
        failing = await failing_schedules(
            view, router, task, "", MOST_SCHEDULES, _SCHEDULES_READ, grace
        )
        problems += (problem for each in failing.values() for problem in each)
    health.problems += (each for each in problems if names is None or each.task in wanted)
    return health


def _reading(
    nodes: Sequence[Node],
    keep: int,
    before: float,
    found: dict[str, tuple[Series, int | None]],
    unnoticed: dict[str, Node],
    change: Change,
) -> Steps[None]:
    """Each series, with its first instant that nothing has taken, if that is `before` this time."""
    now, by_name = clock().time(), {node.name: node for node in nodes}

    def served_since(name: str) -> int:
        task = declared(by_name[name])
        noticed = State.read(change.expect[task.rows.state]).noticed
        if noticed and noticed[0] == task.timing.digest:
            return min(noticed[1], math.floor(now))
        if task.timing.schedules:
            unnoticed[name] = by_name[name]
        return math.floor(now)

    family = yield from read_in_code(nodes, keep, now, served_since)
    blocks = [each.state.blocked.lease for each in family.values() if each.state.blocked]
    is_waiting = any(each.state.retrying and not each.node.coalesce for each in family.values())
    is_waiting = is_waiting or (bool(blocks) and (yield from any_held(blocks)))
    is_waiting = is_waiting or any((s.state.resumed or NEVER) > before for s in family.values())
    for name, series in family.items():
        found[name] = series, None if is_waiting else first_of(series.unseen(math.floor(before)))


def _noticing(node: Node, now: int, change: Change) -> Steps[None]:
    """Nothing has served this schedule yet. If nothing does, it is overdue, counting from now."""
    rows, digest = declared(node).rows, declared(node).timing.digest
    state = State.read((yield [rows.state])[0])
    if not (state.noticed and state.noticed[0] == digest):
        change.put[rows.state] = str(state._replace(noticed=(digest, now)))


def _problem(
    kind: Literal["overdue", "failing", "stuck"],
    rows: TaskRows,
    since: float,
    detail: str,
    run: Run | None = None,
) -> Problem:
    return Problem(rows.name, kind, moment(since), detail, rows.schedule_id, run)


def _overdue(rows: TaskRows, instant: float) -> Problem:
    detail = (
        f"nothing has taken its run of {moment(instant):%Y-%m-%dT%H:%M:%SZ}: is anything serving"
        " it, with a place to spare?"
    )
    return _problem("overdue", rows, instant, detail)


async def running_records(view: Transactions, prefixes: tuple[str, ...] = ("",)) -> list[Entry]:
    """The runs that live processes have, of those whose keys begin like this."""
    keys = [key for key in await keys_in_flight(view) if key.startswith(prefixes)]
    found = zip(keys, await view.read(keys) if keys else (), strict=True)
    records = {key: r for key, row in found if row and (r := Record.read(row)).is_unfinished}
    owners = list({record.owner for record in records.values()})
    sessions = await view.read(list(map(session_key, owners))) if owners else ()
    alive = {owner for owner, is_alive in zip(owners, sessions, strict=True) if is_alive}
    tasks = {key: TaskRows.of_record(key) for key in records}
    entries = [Entry((name_in_folder(k), t.escaped), records[k], t) for k, t in tasks.items()]
    # With no replica left to sweep up after a dead one, nobody else would note its schedules.
    dead = (each.rows.schedule for each in entries if each.record.owner not in alive)
    with suppress(StoreUnavailable):
        await view.run([replacing(rows.failing, None, new_id()[:8]) for rows in dead if rows])
    return [each for each in entries if each.record.owner in alive]


async def _problems_of(
    view: Transactions,
    watched: Sequence[tuple[TaskRows, State, bool]],
    running: Iterable[Entry],
    grace: float,
) -> list[Problem]:
    """What is failing or stuck. With each series comes whether to ignore records in the future."""
    now, problems, hanging = clock().time(), [], set()
    for live in running:
        activity, since = live.record.get("stalled") or (None, now)
        if activity == "place" and since < now - grace:
            detail = f"its run has waited {now - since:,.0f} s for a place"
            problems.append(_problem("overdue", live.rows, since, detail, live.run()))
        elif activity in ("attempt", "key") and live.rows.escaped not in hanging:
            doing = "has gone on" if activity == "attempt" else "has waited for a key"
            detail = f"its run {doing} for {now - since:,.0f} s"
            problems.append(_problem("stuck", live.rows, since, detail, live.run()))
            hanging.add(live.rows.escaped)
    ends = {True: (instant_name(now + CLOCK_SKEW), ""), False: ("~", "")}
    queries = [Query([rows], 1, _tells_how_it_goes, ends[cut]) for rows, _, cut in watched]
    for (rows, state, _), latest in zip(watched, await search(view, queries), strict=True):
        entry = latest[0] if latest else None
        if state.stuck and state.blocked and rows.escaped not in hanging:
            detail = f"it can't run: {state.blocked.reason}"
            problems.append(_problem("stuck", rows, state.blocked.since, detail))
        if entry is None or entry.record.status in (Status.SUCCEEDED, Status.SKIPPED):
            continue
        run = entry.run()
        due = (run.retry_at or run.scheduled_at).timestamp()
        if not (run.retry_at or entry.record.is_handed_back):
            problems.append(_problem("failing", rows, due, outcome(run), run))
        elif due < now - grace and not entry.record.is_behind_retry:
            detail = "its process left it for another replica, and none has taken it"
            problems.append(_problem("overdue", rows, due, detail, run))
    return problems


def _tells_how_it_goes(record: Record) -> bool:
    if record.is_unfinished:
        return record.owner == NOBODY
    return record.status != Status.SKIPPED or bool(record.get("attempts"))  # by `ctx.skip`


async def overdue_schedules(
    view: Transactions, tasks: Sequence[str], before: float
) -> list[Problem]:
    """The first few of each task's stored schedules that were due `before` this time."""
    problems = []
    for task in tasks:
        limits = {TaskRows(task).index: _SCHEDULES_READ, TaskRows(task).queue: 1}
        scans = [Scan(f, f + instant_name(before + 1), most, False) for f, most in limits.items()]
        due, waiting = await view.scan(scans)
        entries = [read_entry_key(key) for key, action in due + waiting if action == LOOK]
        first = {id: (at, TaskRows(task, ScheduleRows(task, id))) for at, id in reversed(entries)}
        keys = [TaskRows(task).state, *(rows.state for _, rows in first.values())]
        own, *states = map(State.read, await view.read(keys) if first else [None])
        late = {id: s for id, s in zip(first, states, strict=True) if _is_served(before, own, s)}
        for id in (read_entry_key(key)[1] for key, _ in waiting):
            if id in late and await view.result_of(partial(_is_key_in_use, late[id], before)):
                del late[id]
        found = sorted((first[id] for id in late), key=lambda each: each[0])
        problems += [_overdue(rows, at) for at, rows in found[:MOST_SCHEDULES]]
    return problems


def _is_served(since: float, *states: State) -> bool:
    """Whether no pause has held it since this time."""
    return not any(state.paused or (state.resumed or NEVER) > since for state in states)


def _is_key_in_use(state: State, since: float, _: Change) -> Steps[bool]:
    """A queue for a key that is held, or was taken a moment ago, is moving as fast as it can."""
    if state.blocked is None:
        return True
    token = read_lease((yield [state.blocked.lease])[0])[0]
    return token / 1e6 > since or (yield from any_held([state.blocked.lease]))


async def failing_schedules(
    view: Transactions,
    router: Router,
    task: str,
    start: str,
    most: int,
    most_read: float = math.inf,
    grace: float = DEFAULT_GRACE,
    end: str | None = None,
) -> dict[str, list[Problem]]:
    """By id, the problems of the first `most` schedules that have any, from an escaped id on."""
    folder, found = TaskRows(task).failing, dict[str, list[Problem]]()
    while len(found) < most and most_read > 0:
        scan = whole_folder(folder, size := min(max(most - len(found), 20), 500), start=start)
        (notes,) = await view.scan([scan._replace(high=folder + end) if end else scan])
        found |= await problems_of_noted(view, router, task, notes, grace)
        if len(notes) < size:
            break
        start, most_read = name_in_folder(notes[-1][0]) + "!", most_read - size
    return dict(list(found.items())[:most])


async def problems_of_noted(
    view: Transactions, router: Router, task: str, notes: Sequence[tuple[str, str]], grace: float
) -> dict[str, list[Problem]]:
    """A schedule is noted when a run goes badly. This drops the notes of those that have healed."""
    if not notes:
        return {}
    names = [node.name for node in router.chain(task)] or [task]
    schedules = [ScheduleRows(task, unescape(name_in_folder(key))) for key, _ in notes]
    tasks = [TaskRows(name, schedule) for schedule in schedules for name in names]
    keys = [*(TaskRows(name).state for name in names), *(rows.state for rows in tasks)]
    states = dict(zip(keys, map(State.read, await view.read(keys)), strict=True))
    prefixes = tuple(folder for rows in tasks for folder in rows.record_folders)
    running = await running_records(view, prefixes)
    problems = await _problems_of(view, [(r, states[r.state], True) for r in tasks], running, grace)

    def is_paused(name: str, id: str) -> bool:
        rows = (TaskRows(n, s) for n in (name, task) for s in (None, ScheduleRows(task, id)))
        return any(states[each.state].paused for each in rows)

    found: dict[str, list[Problem]] = {schedule.id: [] for schedule in schedules}
    unhealed = {entry.rows.schedule.id for entry in running if entry.rows.schedule}
    unhealed.update(r.schedule.id for r in tasks if r.schedule and states[r.state].retrying)
    for problem in problems:
        unhealed.add(id := problem.schedule_id or "")
        if (problem.kind == "stuck" and problem.run) or not is_paused(problem.task, id):
            found[id].append(problem)
    healed = [note for note, each in zip(notes, schedules, strict=True) if each.id not in unhealed]
    with suppress(StoreUnavailable):
        await view.run([replacing(key, note, None) for key, note in healed])  # unless noted anew
    return {id: each for id, each in found.items() if each}


def problem_if_overdue(rows: TaskRows, state: State, task_state: State) -> list[Problem]:
    """For a stored schedule that has a run left."""
    before = clock().time() - DEFAULT_GRACE
    is_late = state.due is not None and state.due < before and _is_served(before, state, task_state)
    return [_overdue(rows, state.due or 0)] if is_late else []

"""Works out one page of the task list. It reads from the store only for the rows on that page."""

import asyncio
import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import NamedTuple

from cronroute import Problem, Run, Status, StoredSchedule
from cronroute.hosts.overview import TaskView, upstream_of, view_of
from cronroute.hosts.web import timeline
from cronroute.hosts.web.site import Site
from cronroute.hosts.web.summary import Standing
from cronroute.hosts.web.view import PAGE_SIZE, Panel, View

RUNS_SHOWN = 10
SCHEDULES_SHOWN = 10
WENT_WRONG = (Status.FAILED, Status.LOST, Status.MISSED, Status.CANCELLED)


class History(NamedTuple):
    """One page of runs, newest first."""

    runs: list[Run]
    is_first_page: bool
    older: str | None  # the cursor of the next page

    @property
    def rerunnable(self) -> set[str | None]:
        """The cursors of the scheduled runs that went wrong, and have no later run here."""
        latest = {run.scheduled_at: run for run in reversed(self.runs) if _is_scheduled(run)}
        return {run.cursor for run in latest.values() if run.status in WENT_WRONG}

    @classmethod
    def of(cls, found: list[Run], is_first_page: bool = True) -> "History":
        """`found` has one more run than is shown, if there are more."""
        older = found[RUNS_SHOWN - 1].cursor if len(found) > RUNS_SHOWN else None
        return cls(found[:RUNS_SHOWN], is_first_page, older)


def _is_scheduled(run: Run) -> bool:
    return run.source in ("cron", "rerun")


class ScheduleRow(NamedTuple):
    """A stored schedule, with its history."""

    stored: StoredSchedule
    problems: list[Problem]
    recent: list[Run]
    history: History


class ScheduleList(NamedTuple):
    """One page of a task's stored schedules."""

    rows: list[ScheduleRow]
    panel: Panel
    next_after: str | None


@dataclass
class Row:
    """A task. Its `standing` and `history` are None if they aren't known."""

    task: TaskView
    zone: tzinfo
    quarters: bytes
    is_scheduled: bool
    standing: Standing | None
    history: History | None
    upstream: list[str]
    paused_upstream: str | None
    has_schedules: bool
    schedules: ScheduleList | None = None  # read only while the row is open


class Page(NamedTuple):
    """The rows to show, and where they are in the whole list."""

    rows: list[Row]
    number: int
    pages: int
    found: int
    is_sorted: bool
    """False if the rows were kept in place, though they would now be other ones or in new order."""


class _Choice(NamedTuple):
    names: list[str]
    number: int
    pages: int
    found: int
    is_sorted: bool


async def read_fresh(site: Site, view: View, now: datetime, *, rows_only: bool) -> Page:
    """Read the page's rows from the store. Raises StoreUnavailable.

    With `rows_only` the summary isn't brought up to date, so a failing task may not come first.
    """
    summary, handler = site.summary, site.handler
    read = set(_choose(site, view, summary.standings).names)
    await (summary.read_only(read) if rows_only else summary.update(now=read))
    choice = _choose(site, view, summary.standings)  # what was just read may have changed it
    if summary.is_large and (unread := set(choice.names) - read):
        await summary.read(unread)
    recent = await handler.latest_runs(choice.names, RUNS_SHOWN + 1, env=site.env)
    summary.remember_runs(recent)
    rows = _rows(site, choice.names, now, recent, with_states=True)
    await asyncio.gather(*(_read_open_row(site, view, row) for row in rows))
    return Page(rows, *choice[1:])


def last_known(site: Site, view: View, now: datetime, *, with_states: bool) -> Page:
    """Make the page without the store: from what was last read, or else from the schedules."""
    choice = _choose(site, view, site.summary.standings if with_states else {})
    recent = site.summary.remembered_runs(choice.names) if with_states else {}
    return Page(_rows(site, choice.names, now, recent, with_states=with_states), *choice[1:])


def _choose(site: Site, view: View, standings: Mapping[str, Standing]) -> _Choice:
    """Filter and sort the names: failing ones first, then overdue ones, then as they were added."""
    tasks = site.handler.tasks
    found = list(tasks)
    if view.show:
        wanted = {name for name, standing in standings.items() if view.show in standing.states}
        found = [name for name in found if name in wanted]
    for word in view.search.casefold().split():
        found = [name for name in found if word in name.casefold()]
    if worst := {name: each.states[0] for name, each in standings.items() if each.problems}:
        troubled = sorted(filter(worst.__contains__, found), key=worst.__getitem__)
        found = troubled + [name for name in found if name not in worst]
    pages = max(1, math.ceil(len(found) / PAGE_SIZE))
    number = min(view.page, pages)
    names = in_order = found[(number - 1) * PAGE_SIZE : number * PAGE_SIZE]
    if view.shown is not None:  # newcomers go at the end, where they move nothing
        kept = [name for name in view.shown if name in tasks]
        names = list(dict.fromkeys(kept + in_order))[:PAGE_SIZE]
    return _Choice(names, number, pages, len(found), names == in_order)


def _rows(
    site: Site,
    names: list[str],
    now: datetime,
    recent: Mapping[str, list[Run]],
    *,
    with_states: bool,
) -> list[Row]:
    summary, handler, rows = site.summary, site.handler, []
    for name in filter(handler.tasks.__contains__, names):  # one may have been removed meanwhile
        node, is_known = handler.view.task(name), with_states and summary.knows(name)
        upstream = upstream_of(handler, [name])
        paused = (each for each in upstream if summary.standings.get(each, Standing()).pause)
        rows.append(
            Row(
                task=view_of(node, now, recent.get(name, [])[:RUNS_SHOWN]),
                zone=(node.schedules and node.schedules[0].timezone) or handler.timezone,
                quarters=timeline.quarters(node, now),
                is_scheduled=bool(node.schedules),
                standing=summary.standings.get(name, Standing()) if is_known else None,
                history=History.of(recent[name]) if name in recent else None,
                upstream=upstream,
                paused_upstream=next(paused, None) if with_states else None,
                has_schedules=with_states and name in summary.with_schedules,
            )
        )
    return rows


async def _read_open_row(site: Site, view: View, row: Row) -> None:
    if (panel := view.panels.get((row.task.name, ""))) is None:
        return
    if panel.runs_before:
        row.history = await _history(site, panel)
    if row.has_schedules:
        found = await site.handler.schedules.list(
            panel.task,
            after=panel.schedules_after or None,
            prefix=panel.search,
            limit=SCHEDULES_SHOWN + 1,
            env=site.env,
        )
        shown = found[:SCHEDULES_SHOWN]
        rows = await asyncio.gather(*(_schedule_row(site, view, row, each) for each in shown))
        row.schedules = ScheduleList(rows, panel, shown[-1].id if found != shown else None)


async def _schedule_row(site: Site, view: View, row: Row, stored: StoredSchedule) -> ScheduleRow:
    first_page = history = await _history(site, Panel(row.task.name, stored.id))
    if (panel := view.panels.get((row.task.name, stored.id))) and panel.runs_before:
        history = await _history(site, panel)
    problems = row.standing.problems if row.standing else []
    problems = [each for each in problems if each.schedule_id == stored.id]
    return ScheduleRow(stored, problems, first_page.runs, history)


async def _history(site: Site, panel: Panel) -> History:
    found = await site.handler.history(
        panel.task,
        schedule_id=panel.schedule_id or None,
        before=panel.runs_before or None,
        limit=RUNS_SHOWN + 1,
        env=site.env,
    )
    return History.of(found, is_first_page=not panel.runs_before)

"""The steps that put and delete a stored schedule, and that move its entry in the index."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from cronroute.core.node import Node
from cronroute.core.report import Status
from cronroute.core.triggers import CLOCK_SKEW
from cronroute.fleet.format import (
    LOOK,
    NEVER,
    NOBODY,
    REMOVE,
    SCHEDULE_KEEP,
    Bookmark,
    Definition,
    Record,
    ScheduleRows,
    State,
    TaskRows,
    name_in_folder,
    read_head,
    read_lease,
    read_state,
    whole_folder,
    write_head,
    write_lease,
    write_state,
)
from cronroute.fleet.leases import FREE_ROW_TTL
from cronroute.fleet.stored.checks import Checked
from cronroute.fleet.stored.index import Entry
from cronroute.fleet.transactions import Steps, Transactions
from cronroute.runtime.clock import clock
from cronroute.stores.protocol import Change, Store
from cronroute.stores.source import resolve_store

KEEP_ENDED = 7 * 86400  # seconds for which a schedule with no run left stays in the store
MOST_RECORDS = 50 * SCHEDULE_KEEP  # far more than one schedule ever has
MOST_NAMED = 2 * SCHEDULE_KEEP  # instants in a tombstone. Its floor stands for older ones.


def putting_schedule(
    checked: Checked, followers: tuple[str, ...], revision: str, change: Change
) -> Steps[None]:
    rows, new, schedule, _ = checked
    state_key = TaskRows(rows.task, rows).state
    row, state_row = yield [rows.definition, state_key]
    old = Definition.read(row) if row else None
    state = read_state(state_row) if state_row else State(born=new.since)
    state = state._replace(revision=revision)
    if old and old.schedule == new.schedule:  # its instants stay as they are, even one that is due
        if old.payload_json != new.payload_json:
            change.put[rows.definition] = str(new._replace(since=old.since))
            change.put[state_key] = write_state(state)
        return
    change.put[rows.definition] = str(new)
    state = state if old else state._replace(followers=followers)
    now = math.floor(clock().time())
    state = move_entry(change, rows, state, new.since, schedule.next_timestamp(new.since))
    # A one-off that is already due may be older than a pause that ended before it was put.
    is_late = state.due is not None and state.due <= now
    change.put[state_key] = write_state(state._replace(noticed=("put", now) if is_late else None))


def move_entry(
    change: Change, rows: ScheduleRows, state: State, after: int, due: int | None
) -> State:
    """List the schedule under `due`, its first instant after `after`. With none, for removal."""
    what = LOOK
    if due is None:
        due, what = max(after, int(clock().time())) + KEEP_ENDED, REMOVE
    if state.due is not None:
        change.put[rows.due(state.due)] = None
    change.put[rows.due(due)] = what
    return state._replace(due=due)


def when_put_late(state: State) -> int:
    """When it was put, if it is a one-off whose time had come by then."""
    return state.noticed[1] if state.noticed else NEVER


def deleting(
    rows: ScheduleRows, catch_up: float, change: Change, followers: Iterable[str] = ()
) -> Steps[bool]:
    """Returns whether it existed. What keeps a new one from repeating it stays for a while."""
    row, state_row = yield [rows.definition, TaskRows(rows.task, rows).state]
    if row is None:
        return False
    state = read_state(state_row)
    change.put[rows.definition] = change.put[rows.failing] = None
    if state.due is not None:
        change.put[rows.due(state.due)] = None
    for name in {rows.task, *state.followers, *followers}:
        yield from _deleting_runs(TaskRows(name, rows), catch_up, change)
    return True


def _deleting_runs(task: TaskRows, catch_up: float, change: Change) -> Steps[None]:
    head, state, lease = yield [task.head, task.state, task.lease]
    if head is None and state is None and lease is None:
        return
    change.put[task.head] = change.put[task.state] = change.put[task.lease] = None
    if head is None and lease is None:  # it has never run
        return
    runs = yield whole_folder(task.runs, MOST_RECORDS)
    reruns = yield whole_folder(task.reruns, MOST_RECORDS)
    change.put.update((key, None) for key, _ in runs + reruns)
    has_run, (token, holder, _) = list(read_state(state).ran), read_lease(lease)
    for key, row in runs:
        change.expect[key], record = row, Record.read(row)
        if record.queued:  # it will now never start, so a new schedule may have its instant
            holder = "" if holder == record.owner else holder
        elif record.standing not in (Status.MISSED, Status.SKIPPED) or record.is_placeholder:
            has_run.append(int(name_in_folder(key)))
    _leave_tombstone(change, task, read_head(head).floor, has_run, read_state(state), catch_up)
    if holder:
        change.put[task.lease], change.ttl[task.lease] = lease, FREE_ROW_TTL
    elif (ttl := token / 1e6 + CLOCK_SKEW - clock().time()) > 0:
        # A new token comes from the clock, so keep this one until every clock has passed it.
        change.put[task.lease], change.ttl[task.lease] = write_lease(token), min(ttl, FREE_ROW_TTL)


def _leave_tombstone(
    change: Change, task: TaskRows, floor: int, has_run: list[int], state: State, catch_up: float
) -> None:
    """For as long as a new schedule could catch up on these instants, keep it from doing so.

    They are named one by one, as a new schedule may have other instants between them.
    """
    latest, now = max([floor, *has_run]), clock().time()
    ttl = min(latest + CLOCK_SKEW - now, KEEP_ENDED) + catch_up
    if ttl <= 0:
        return
    has_run = sorted(at for at in set(has_run) if at > floor)
    floor = max([floor, *has_run[:-MOST_NAMED]])
    left = State(born=state.born, ran=tuple(has_run[-MOST_NAMED:]))
    if latest > (horizon := now + CLOCK_SKEW):  # a wrong clock ran it: keep the time between free
        marks = [floor, *has_run]
        marks += (at for each in state.bookmarks for at in (each.claimed, each.until))
        before = max((at for at in marks if at <= horizon), default=NEVER)
        bookmark = Bookmark(before, before, min(at for at in marks if at > horizon))
        left = left._replace(bookmarks=(bookmark,))
    change.put[task.head] = write_head(latest, latest, floor, 0, NOBODY)
    change.put[task.state] = write_state(left)
    change.ttl[task.head] = change.ttl[task.state] = ttl


def removing(entry: Entry, row: str | None, nodes: Sequence[Node], change: Change) -> Steps[None]:
    """Drop an entry whose schedule is gone, or a schedule that ended a week ago."""
    definition, listed = yield [entry.rows.definition, entry.key]
    if definition == row and listed is not None and (row is None or listed == REMOVE):
        yield from deleting(entry.rows, nodes[0].catch_up, change, (node.name for node in nodes))
        change.put[entry.key] = None


async def clear_lock_stores(
    deleted: Sequence[ScheduleRows], nodes: Sequence[Node], main: Store, env: Any
) -> None:
    """`with_lock` keeps records in a store of its own. Delete those of these schedules."""

    def clearing(rows: ScheduleRows, node: Node, change: Change) -> Steps[None]:
        # It may be the main store under another name, and the schedule may have been put again.
        if (yield [rows.definition]) == [None]:
            change.put[rows.failing] = None
            yield from _deleting_runs(TaskRows(node.name, rows), node.catch_up, change)

    for node in nodes:
        for lock in node.stack.locks:
            if (store := resolve_store(lock.store, env)) is not main:
                await Transactions(store).run([partial(clearing, rows, node) for rows in deleted])

"""The steps that put and delete a stored schedule, and that move its entry in the index."""

from __future__ import annotations

from cronroute.core.triggers import CLOCK_SKEW
from cronroute.fleet.format import (
    LOOK,
    NOBODY,
    REMOVE,
    SCHEDULE_KEEP,
    Definition,
    ScheduleRows,
    State,
    TaskRows,
    read_head,
    read_lease,
    read_state,
    whole_folder,
    write_head,
    write_state,
)
from cronroute.fleet.leases import FREE_ROW_TTL
from cronroute.fleet.transactions import Steps
from cronroute.runtime.clock import clock
from cronroute.schedule import Schedule
from cronroute.stores.protocol import Change

KEEP_ENDED = 7 * 86400  # seconds for which a schedule with no run left stays in the store


def putting_schedule(
    rows: ScheduleRows, new: Definition, schedule: Schedule, change: Change
) -> Steps[None]:
    state_key = TaskRows(rows.task, rows).state
    row, state_row = yield [rows.definition, state_key]
    old = Definition.read(row) if row else None
    if old and old.schedule == new.schedule:  # its instants stay as they are, even one that is due
        if old.payload_json != new.payload_json:
            change.put[rows.definition] = str(new._replace(since=old.since))
        return
    change.put[rows.definition] = str(new)
    state = read_state(state_row) if state_row else State(born=new.since)
    change.put[state_key] = write_state(move_entry(change, rows, state, schedule, new.since))


def move_entry(
    change: Change, rows: ScheduleRows, state: State, schedule: Schedule, after: int
) -> State:
    """List the schedule under its first instant after `after`, or for removal if it has none."""
    due, what = schedule.next_timestamp(after), LOOK
    if due is None:
        due, what = max(after, int(clock().time())) + KEEP_ENDED, REMOVE
    if state.due is not None:
        change.put[rows.due(state.due)] = None
    change.put[rows.due(due)] = what
    return state._replace(due=due)


def deleting(rows: ScheduleRows, catch_up: float, change: Change) -> Steps[bool]:
    """Returns whether it existed. What keeps a new one from repeating it stays for a while."""
    row, state_row = yield [rows.definition, TaskRows(rows.task, rows).state]
    if row is None:
        return False
    state = read_state(state_row)
    change.put[rows.definition] = change.put[rows.failing] = None
    if state.due is not None:
        change.put[rows.due(state.due)] = None
    for name in (rows.task, *state.followers):
        task = TaskRows(name, rows)
        head_row, lease = yield [task.head, task.lease]
        change.put[task.state] = None
        if head_row is None:
            continue
        change.put[task.head] = change.put[task.lease] = None
        for folder in (task.runs, task.reruns):
            change.put.update(
                (key, None) for key, _ in (yield whole_folder(folder, 50 * SCHEDULE_KEEP))
            )
        claimed = read_head(head_row).claimed
        if (left := claimed + catch_up + CLOCK_SKEW - clock().time()) > 0:
            change.put[task.head] = write_head(claimed, claimed, claimed, 0, NOBODY)
            change.ttl[task.head] = min(left, KEEP_ENDED + catch_up)
        if read_lease(lease)[1]:
            change.put[task.lease], change.ttl[task.lease] = lease, FREE_ROW_TTL
    return True

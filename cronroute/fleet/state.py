"""Small changes to a task's state, and the notes that go with them, which many steps make."""

from collections.abc import Iterable

from cronroute.fleet.format import (
    ACTIVE,
    LOOK,
    NEVER,
    ScheduleRows,
    State,
    Tally,
    TaskRows,
    name_in_folder,
    read_state,
    write_state,
)
from cronroute.fleet.records import MISSED
from cronroute.fleet.transactions import Steps
from cronroute.runtime.text import new_id
from cronroute.stores.protocol import Change

RECHECK_TTL = 3600


def with_missed(state: State, first: int, last: int, total: int) -> State:
    """Add missed instants to the tally of those that are yet to be announced."""
    if old := state.missed:
        first, last, total = min(first, old.first), max(last, old.last), total + old.total
    return state._replace(missed=Tally(first, last, total))


def with_success(state: State, instant: int) -> State:
    """Note the instant for `ctx.last_success`, also in the bookmark that work goes on from."""
    if state.bookmarks:
        bookmarks = tuple(
            each._replace(succeeded=max(instant, each.succeeded or NEVER))
            if each.records_ahead is not None and instant <= each.seen
            else each
            for each in state.bookmarks
        )
        state = state._replace(bookmarks=bookmarks)
    return state._replace(succeeded=max(instant, state.succeeded or NEVER))


def with_listing(change: Change, rows: TaskRows, state: State, newest: str) -> State:
    """Note a new record, so that history() finds the task. One that ran once counts as idle."""
    if state.listing == ACTIVE or rows.schedule:
        return state
    if state.listing is not None:
        change.put[rows.listing(state.listing)] = None
    listing = newest if state.listing is None else ACTIVE
    change.put[rows.listing(listing)] = "1"
    return state._replace(listing=listing)


def hand_back(change: Change, key: str, rows: TaskRows, state: str | None) -> None:
    """Turn the record of a run that never started into a missed one, and tell the replicas."""
    instant = int(name_in_folder(key))
    change.put[key] = str(MISSED)
    change.put[rows.state] = write_state(with_missed(read_state(state), instant, instant, 1))
    ask_for_recheck(change, rows, instant)


def ask_for_recheck(change: Change, rows: TaskRows, instant: float) -> str | None:
    """Have the replicas look at the task again. Returns the value that tells notices apart."""
    if rows.schedule:
        change.put[rows.schedule.due(instant)] = LOOK
        return None
    change.put[rows.recheck] = notice = new_id()[:8]
    change.ttl[rows.recheck] = RECHECK_TTL
    return notice


def note_failure(change: Change, rows: TaskRows) -> None:
    """There may be a million stored schedules, so health() looks only at those noted here."""
    if rows.schedule:
        change.put[rows.schedule.failing] = new_id()[:8]


def noting_followers(schedule: ScheduleRows, tasks: Iterable[str], change: Change) -> Steps[None]:
    """These tasks are about to get rows for a stored schedule, which its deletion must find."""
    key = TaskRows(schedule.task, schedule).state
    definition, row = yield [schedule.definition, key]
    state = read_state(row)
    followers = tuple(sorted({*state.followers, *tasks} - {schedule.task}))
    if definition is not None and followers != state.followers:
        change.put[key] = write_state(state._replace(followers=followers))

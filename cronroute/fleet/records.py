"""What a record means, and the small changes to records and states that many steps make."""

import math
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import lru_cache

from cronroute.core.occurrence import Outcome
from cronroute.core.report import Run, Status
from cronroute.errors import RecordedError
from cronroute.fleet.cursor import Cursor
from cronroute.fleet.format import (
    LISTED,
    LOOK,
    NEVER,
    NOBODY,
    Blocked,
    News,
    Pause,
    Record,
    State,
    TaskRows,
    name_in_folder,
    session_key,
    time_of,
)
from cronroute.fleet.session import Session
from cronroute.fleet.transactions import Steps
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import hide_secrets
from cronroute.runtime.text import new_id
from cronroute.stores.protocol import Change

MISSED = Record(Status.MISSED, NOBODY)
ON_REQUEST = "it was cancelled on request"

_REASONS = {
    Status.LOST: "its process died, froze or lost the store before it ended",
    Status.MISSED: "no replica took it",
    Status.CANCELLED: "it was cancelled",
}


def skipped(reason: str) -> Record:
    return Record(Status.SKIPPED, NOBODY).amended(reason=reason)


def why_paused(pause: Pause | None) -> str:
    return f"it is paused: {pause.reason}" if pause and pause.reason else "it is paused"


def without_owner(record: Record) -> Record:
    """What an unfinished record stands for once no process has it."""
    if record.get("cancel"):
        error = record.get("reason")  # its last attempt's
        reason = f"{ON_REQUEST}, after {error}" if error else ON_REQUEST
        ended = record.amended(reason=reason, queued=None, retry_at=None)
        return ended._replace(status=Status.CANCELLED)
    if record.awaits_retry or record.is_behind_retry:
        return record._replace(owner=NOBODY)
    if record.is_queued:
        return MISSED.amended(queued="delay")
    return record._replace(status=Status.LOST)


def read_records(
    change: Change,
    rows: Iterable[tuple[str, str | None]],
    is_own: Callable[[str], bool] = lambda owner: False,
) -> Steps[dict[str, Record]]:
    """The records in these rows, which have been read, as they truly stand.

    A run whose process has died is marked as lost. The mark is a write, so it fails, and the step
    runs again, if the run has just ended. One that another replica can take over isn't marked.
    """
    records = {key: Record.read(row) for key, row in rows if row is not None}
    unfinished = [k for k, each in records.items() if each.is_unfinished and not is_own(each.owner)]
    if unfinished:
        sessions = yield [session_key(records[key].owner) for key in unfinished]
        for key, is_alive in zip(unfinished, sessions, strict=True):
            if not is_alive:
                records[key] = record = without_owner(records[key])
                if record.owner != NOBODY:
                    change.put[key] = str(record)
    return records


def outcome_after(earlier: Record) -> Outcome:
    """What it means for a run that this record was there first."""
    status = Status.RUNNING if earlier.is_unfinished else Status(earlier.effective_status)
    outcome = Outcome(Status.SKIPPED, "", elsewhere=True, is_echo=True)
    match status:
        case Status.SUCCEEDED:
            return outcome._replace(reason="it has already run")
        case Status.RUNNING:
            reason = "it is already claimed, and running elsewhere"
            return outcome._replace(reason=reason, deferred=True)
        case Status.MISSED:
            reason = "it was missed, and can't run now: part of its group has already run"
            return outcome._replace(reason=reason)
    reason = _reason_of(earlier) or "see its rerun"
    if status is Status.SKIPPED or earlier.get("cancel"):
        return outcome._replace(reason=reason)
    reason = f"an earlier run is on record as {status}: {reason}"
    return outcome._replace(status=Status.FAILED, reason=reason, error=RecordedError(reason))


def _reason_of(record: Record) -> str | None:
    if reason := record.get("reason"):
        return hide_secrets(reason)  # release 0.1 stored them
    earlier = record.get("missed_before")
    others = f", nor the {earlier:,} before it" if earlier else ""
    reason = _REASONS.get(Status(record.status))
    return reason and reason + others


def after_retry(record: Record) -> Record:
    """What a record that waits for a retry becomes once that is given up."""
    if record.is_behind_retry:
        return skipped("its dependency didn't succeed")
    return record.amended(retry_at=None, schedule=None) if record.awaits_retry else record


def moment(at: float) -> datetime:
    return datetime.fromtimestamp(at, UTC)


def run_at(key: str, record: Record) -> Run:
    return run_of(name_in_folder(key), record, TaskRows.of_record(key))


def run_of(name: str, record: Record, rows: TaskRows) -> Run:
    details, reason = record.details, _reason_of(record)
    status = Status.RUNNING if record.is_unfinished else Status(record.status)
    started = details.get("started")
    retry_at = details.get("retry_at") if status is Status.RUNNING else None
    return Run(
        task=rows.name,
        scheduled_at=moment(time_of(name)),
        status=status,
        reason=reason,
        result=None if "temporary" in details else details.get("result"),
        error=RecordedError(reason) if status is Status.FAILED or retry_at else None,
        attempts=details.get("attempts", 1 if started else 0),
        started_at=None if started is None else moment(started),
        duration=None if status is Status.RUNNING else details.get("duration"),
        trace_id=details.get("trace", ""),
        source=details.get("source", "cron"),
        event=details.get("event", "tick"),
        event_id=details.get("id"),
        cursor=f"{name}_{rows.escaped}",
        schedule_id=rows.schedule_id,
        replica=None if record.owner == NOBODY else details.get("replica"),
        retry_at=None if retry_at is None else moment(retry_at),
    )


RECHECK_TTL = 3600
HANDING_OVER = 10  # seconds within which the rest of a run's group has been handed over too


@lru_cache(64)  # series that run together mostly have the same state
def with_success(state: State, instant: int) -> State:
    return state._replace(succeeded=max(instant, state.succeeded or NEVER))


def with_listing(change: Change, rows: TaskRows, state: State) -> State:
    """The task is getting a record, so let history() find it."""
    if state.listing == LISTED or rows.schedule:
        return state
    if state.listing is not None:
        change.put[rows.listing(state.listing)] = None
    change.put[rows.listing()] = "1"
    return state._replace(listing=LISTED)


def with_followers(state: State, task: str, names: Iterable[str]) -> State:
    """These tasks are getting rows for a schedule of `task`, and its deletion must find them."""
    followers = tuple(sorted({*state.followers, *names} - {task}))
    return state if followers == state.followers else state._replace(followers=followers)


def with_block(
    change: Change, session: Session, key: str, state: State, block: Blocked, limit: float
) -> State:
    """A held key blocks the run in `key`. After `limit` seconds of that, its series is stuck."""
    if state.blocked is None:
        return state._replace(blocked=block)
    waited = block.since - state.blocked.since
    if state.stuck or waited < limit:
        return state
    why = f"it has been kept from running for {waited:,.0f} s: {block.reason}"
    tell(change, session, key, skipped(why).amended(stuck=True))
    return state._replace(stuck=True)


def without_block(state: State) -> State:
    return state._replace(blocked=None, stuck=False) if state.blocked or state.stuck else state


def tell(change: Change, session: Session, key: str, record: Record) -> None:
    """Have the run in `key` announced, by this process or, if it dies, by another."""
    session.leave_news(change, f"{key} {record.status}", [News(key, str(record))])
    note_problem(change, TaskRows.of_record(key))


def end_and_tell(change: Change, session: Session, key: str, record: Record) -> None:
    """Write down how a run that no process has ended, and have that announced."""
    change.put[key] = str(record.amended(announced=True))
    tell(change, session, key, record)


def hand_over(change: Change, session: Session, key: str, record: Record) -> Steps[None]:
    """Leave a waiting run for any replica to take. If none may, end it and announce that."""
    rows, instant = TaskRows.of_record(key), int(name_in_folder(key))
    (head,) = yield [rows.head]
    if record.get("cancel"):
        end_and_tell(change, session, key, without_owner(record))
        ask_for_a_look(change, rows, clock().time() + HANDING_OVER)  # to skip its followers
    elif record.is_queued and Cursor.read(head).claimed > instant:
        end_and_tell(change, session, key, MISSED)
    else:
        change.put[key] = str(record._replace(owner=NOBODY))
        if not record.is_behind_retry:
            ask_for_a_look(change, rows, record.get("retry_at"))
            note_problem(change, rows)


def ask_for_a_look(change: Change, rows: TaskRows, at: float | None = None) -> None:
    """Have the replicas look at the series, as it may have something to run now, or from `at`."""
    at = math.floor(clock().time()) if at is None else at
    if rows.schedule:
        change.put[rows.schedule.due(math.ceil(at))] = LOOK
    else:
        change.put[rows.recheck] = new_id()[:8]
        change.ttl[rows.recheck] = RECHECK_TTL + max(0, at - clock().time())


def note_problem(change: Change, rows: TaskRows) -> None:
    """There may be a million stored schedules, so health() looks only at those noted here."""
    if rows.schedule:
        change.put[rows.schedule.failing] = new_id()[:8]

"""What a record means: whether its process is alive, the Run it stands for, what it forbids."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from cronroute.core.occurrence import Outcome
from cronroute.core.report import Run, Status
from cronroute.errors import RecordedError
from cronroute.fleet.format import NOBODY, Record, TaskRows, name_in_folder, session_key, time_of
from cronroute.fleet.transactions import Steps
from cronroute.runtime.secrets import hide_secrets
from cronroute.stores.protocol import Change

MISSED = Record(Status.MISSED, NOBODY)

_REASONS = {
    Status.LOST: "its process died, froze or lost the store before it ended",
    Status.MISSED: "no replica took it",
    Status.CANCELLED: "it was cancelled",
}


def settle(
    change: Change,
    rows: Iterable[tuple[str, str | None]],
    is_own: Callable[[str], bool] = lambda owner: False,
) -> Steps[dict[str, Record]]:
    """The records in these rows, which have been read, as they truly stand.

    A dead session's run is marked `lost`, or reads as `missed` if its group never started. The
    mark is a write, so it fails, and the step runs again, if the run has just ended.
    """
    records = {key: Record.read(row) for key, row in rows if row is not None}
    running = [k for k, r in records.items() if r.status == Status.RUNNING and not is_own(r.owner)]
    if running:
        sessions = yield [session_key(records[key].owner) for key in running]
        for key, is_alive in zip(running, sessions, strict=True):
            if not is_alive:
                records[key] = records[key]._replace(status=Status.LOST)
                if not records[key].queued:
                    change.put[key] = str(records[key])
    return {key: MISSED if never_started(record) else record for key, record in records.items()}


def never_started(record: Record) -> bool:
    return record.status == Status.LOST and record.queued is not None


def outcome_after(earlier: Record, is_busy: bool, is_silent: bool = False) -> Outcome:
    """What it means for a run that this record was there first."""
    status = Status(earlier.standing)
    outcome = Outcome(Status.SKIPPED, "", None, True, is_busy, is_silent)
    match status:
        case Status.SUCCEEDED:
            return outcome._replace(reason="it has already run")
        case Status.RUNNING:
            return outcome._replace(reason="it is already claimed, and running elsewhere")
        case Status.MISSED:
            why = "its key is held" if is_busy else "part of its group has already run"
            return outcome._replace(reason=f"it was missed, and can't run now: {why}")
    reason = _reason_of(earlier) or "see its rerun"
    if status is Status.SKIPPED:
        return outcome._replace(reason=reason)
    reason = f"an earlier run is on record as {status}: {reason}"
    return outcome._replace(status=Status.FAILED, reason=reason, error=RecordedError(reason))


def _reason_of(record: Record) -> str | None:
    details = record.details
    if reason := details.get("reason"):
        return hide_secrets(reason)  # release 0.1 stored them
    earlier = details.get("missed_before")
    others = f", nor the {earlier:,} before it" if earlier else ""
    reason = _REASONS.get(Status(record.status))
    return reason and reason + others


def run_of(key: str, record: Record, rows: TaskRows | None = None) -> Run:
    rows = rows or TaskRows.of_record(key)
    status, details, name = Status(record.status), record.details, name_in_folder(key)
    reason, started = _reason_of(record), details.get("started")
    return Run(
        task=rows.name,
        scheduled_at=datetime.fromtimestamp(time_of(name), UTC),
        status=status,
        reason=reason,
        result=None if "temporary" in details else details.get("result"),
        error=RecordedError(reason) if status is Status.FAILED else None,
        attempts=details.get("attempts", 1 if started else 0),
        started_at=None if started is None else datetime.fromtimestamp(started, UTC),
        duration=details.get("duration"),
        trace_id=details.get("trace", ""),
        source=details.get("source", "cron"),
        event=details.get("event", "tick"),
        event_id=details.get("id"),
        cursor=f"{name}_{rows.escaped}",
        schedule_id=rows.schedule.id if rows.schedule else None,
    )

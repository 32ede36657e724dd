"""Translates between runs and a store's records."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from cronroute.core.report import Run, Status
from cronroute.core.triggers import Event, Tick
from cronroute.core.verdict import Verdict
from cronroute.errors import RecordedError, ValidationError
from cronroute.fleet.history import Entry, read_history, read_latest
from cronroute.fleet.rows import Record, digest, escape, slot, to_json, unescape
from cronroute.runtime.arguments import count
from cronroute.runtime.clock import clock
from cronroute.stores.protocol import Store

_REASONS = {
    Status.LOST: "its process died, froze or lost the store before it ended",
    Status.MISSED: "no replica took it",
    Status.CANCELLED: "it was cancelled",
}


class Details:
    """Writes the JSON of one dispatch's records, by hand: a tick may have thousands."""

    def __init__(self, trigger: Tick | Event, trace_id: str) -> None:
        shared = {"trace": trace_id, "claimed": round(clock().time(), 3)}
        if isinstance(trigger, Event):
            shared |= {"source": trigger.source, "event": trigger.name, "id": trigger.id}
            shared["digest"] = digest(trigger.source, trigger.id)
        self._shared = to_json(shared)[1:-1]

    def _with(self, *members: str) -> str:
        return "{" + ",".join((self._shared, *members)) + "}"

    def claimed(self) -> str:
        return self._with()

    def started(self) -> str:
        return self._with(f'"started":{clock().time():.6f}')

    def ended(self, run: Run, longest_result: int) -> str:
        members = []
        if run.started_at is not None:
            members.append(f'"started":{run.started_at.timestamp():.6f}')
            members.append(f'"duration":{run.duration:.6f},"attempts":{run.attempts}')
        if run.reason:
            members.append(f'"reason":{to_json(run.reason)}')
        if run.result is not None:
            text = _exact_json(run.result, longest_result)
            members.append('"unrecorded":true' if text is None else f'"result":{text}')
        return self._with(*members)


def _exact_json(value: object, longest: int) -> str | None:
    """Its JSON, if that is short and reads back as the same value."""
    text = ""
    try:
        for piece in json.JSONEncoder(separators=(",", ":"), allow_nan=False).iterencode(value):
            text += piece
            if len(text) > longest:
                return None
        return text if json.loads(text) == value else None
    except Exception:  # encoding or comparing may run any code
        return None


def verdict_after(earlier: Record) -> Verdict:
    """What it means for a run that this record was there first."""
    status = Status(earlier.status)
    reason = earlier.details.get("reason") or _REASONS.get(status)
    match status:
        case Status.SUCCEEDED:
            return Verdict(Status.SKIPPED, "it has already run")
        case Status.RUNNING:
            return Verdict(Status.SKIPPED, "it is already claimed, and running elsewhere")
        case Status.SKIPPED:
            return Verdict(Status.SKIPPED, str(reason))
        case Status.MISSED:
            return Verdict(
                Status.SKIPPED, "it was missed, and its key is held or its group has run"
            )
    reason = f"an earlier run is on record as {status}: {reason}"
    return Verdict(Status.FAILED, reason, RecordedError(reason))


async def history(
    store: Store,
    tasks: Iterable[str],
    task: str | None,
    status: str | None,
    source: str | None,
    since: datetime | None,
    until: datetime | None,
    before: str | None,
    limit: int,
) -> list[Run]:
    if status is not None and status not in list(Status):
        raise ValidationError(f"status is one of {', '.join(Status)}, not {status!r:.60}.")
    if not isinstance(task, str | None):
        raise ValidationError(f"history() takes a task's name, not {task!r:.60}.")
    if not (isinstance(since, datetime | None) and isinstance(until, datetime | None)):
        raise ValidationError("`since` and `until` are datetimes.")

    def wanted(entry: Entry) -> bool:
        return status in (None, entry.record.status) and (
            source is None or source == entry.record.details.get("source", "cron")
        )

    bounds = [("~" if until is None else _name_at(until), "")]
    if before is not None:
        name, _, cursor_task = str(before).partition("_")
        if not (name[:12].isdigit() and cursor_task and name.replace(".", "").isalnum()):
            raise ValidationError(f"{before!r:.60} isn't a cursor: pass a run's `cursor`.")
        bounds.append((escape(name), unescape(cursor_task)))
    entries = await read_history(
        store,
        tasks if task is None else [task],
        every_task=task is None,
        wanted=wanted,
        since="" if since is None else _name_at(since),
        before=min(bounds),
        limit=count(limit, "limit", least=0),
    )
    return [_as_run(entry) for entry in entries]


async def latest_of_each(store: Store, tasks: list[str], limit: int) -> dict[str, list[Run]]:
    found = await read_latest(store, tasks, limit)
    return {task: list(map(_as_run, entries)) for task, entries in found.items()}


def event_record_name(at: float, unique: str) -> str:
    return f"{at:019.6f}{unique[:8]}"


def _name_at(moment: datetime) -> str:
    at = max(0, (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp())
    return event_record_name(at, "") if moment.microsecond else slot(at)


def _as_run(entry: Entry) -> Run:
    status, details = Status(entry.record.status), entry.record.details
    reason: Any = details.get("reason") or _REASONS.get(status)
    started = details.get("started")
    return Run(
        task=entry.task,
        scheduled_at=datetime.fromtimestamp(float(entry.name[:19]), UTC),
        status=status,
        reason=reason,
        result=details.get("result"),
        error=RecordedError(reason) if status is Status.FAILED else None,
        attempts=details.get("attempts", 1 if started else 0),
        started_at=None if started is None else datetime.fromtimestamp(started, UTC),
        duration=details.get("duration"),
        trace_id=details.get("trace", ""),
        source=details.get("source", "cron"),
        event=details.get("event", "tick"),
        event_id=details.get("id"),
        cursor=f"{entry.name}_{escape(entry.task)}",
    )

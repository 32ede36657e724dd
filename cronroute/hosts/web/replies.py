"""Runs and stored schedules as JSON, with the app's secrets hidden."""

import json
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from starlette.responses import Response

from cronroute import Report, Run, StoredSchedule, StoreUnavailable, describe_cron
from cronroute.hosts.web.messages import reply
from cronroute.hosts.web.site import Site
from cronroute.schedule.zones import zone_name


def iso(moment: datetime | None) -> str | None:
    """Write a time as ISO 8601."""
    return moment.isoformat() if moment else None


def reply_with_runs(site: Site, reports: Iterable[Report], status: int = 200) -> Response:
    """Reply with these reports' runs. A failure overrides `status`."""
    runs = [run for report in reports for run in report.all_runs()]
    status = failure_status(runs) or status
    listed = [run_as_json(site, run) | _result(site, run) for run in runs]
    return reply({"ok": status == 200, "runs": listed}, status)


def failure_status(runs: Iterable[Run]) -> int | None:
    """Return 500 if a task failed, 503 if only the store did, and else None."""
    errors = [run.error for run in runs if run.status == "failed"]
    if not errors:
        return None
    return 503 if all(isinstance(error, StoreUnavailable) for error in errors) else 500


def run_as_json(site: Site, run: Run) -> dict[str, Any]:
    """Everything about a run but its result."""
    return {
        "task": run.task,
        "schedule_id": run.schedule_id,
        "status": run.status,
        "reason": run.reason and site.redact(run.reason),
        "scheduled_at": iso(run.scheduled_at),
        "started_at": iso(run.started_at),
        "duration": run.duration,
        "attempts": run.attempts,
        "source": run.source,
        "event": run.event,
        "event_id": run.event_id,
        "trace_id": run.trace_id,
    }


def schedule_as_json(site: Site, stored: StoredSchedule) -> dict[str, Any]:
    """A stored schedule, with its description."""
    schedule = stored.schedule
    return {
        "id": stored.id,
        "schedule": schedule.expression,
        "description": describe_cron(schedule.expression),
        "timezone": zone_name(schedule.timezone or site.handler.timezone),
        "payload": _without_secrets(site, stored.payload),
        "paused": bool(stored.paused),
        "next_run": iso(stored.next_run),
    }


def _result(site: Site, run: Run) -> dict[str, Any]:
    """What the task returned, if it has `keep_result`. Other tasks' results may be secret."""
    task = site.handler.tasks.get(run.task)
    result = _without_secrets(site, run.result) if task and task.keep_result else None
    # JavaScript rounds long numbers as it parses them, so the page shows the text.
    text = None if result is None else json.dumps(result, ensure_ascii=False, separators=(",", ":"))
    return {"result": result, "result_text": text}


def _without_secrets(site: Site, value: Any) -> Any:
    """Return None if the value isn't JSON."""
    try:
        return json.loads(site.redact(json.dumps(value, allow_nan=False)))
    except Exception:  # encoding may run any code
        return None

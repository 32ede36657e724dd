"""The JSON routes."""

import asyncio
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from cronroute import (
    Report,
    Run,
    Status,
    StoreUnavailable,
    Tick,
    UnroutedTick,
    ValidationError,
    parse_cron,
)
from cronroute.core.triggers import CLOCK_SKEW
from cronroute.hosts.overview import overview
from cronroute.hosts.web import vercel
from cronroute.hosts.web.messages import parse_json, read_body, reply
from cronroute.hosts.web.site import Site

MOST_RUNS = 1000
RUN_FILTERS = ("task", "status", "source", "since", "until", "cursor", "limit")


async def tick(site: Site, request: Request) -> Response:
    """`/tick`: run the tasks that are due, and reply with their runs."""
    with _as_client_error():
        calls = [site.handler(each, site.env) for each in _read_ticks(site, request)]
        reports = await asyncio.gather(*map(site.run, calls))
    return _reply_with_runs(site, reports)


def _read_ticks(site: Site, request: Request) -> list[Tick]:
    query, headers = request.query_params, request.headers
    # Google Cloud Scheduler and Vercel Schedules each send the scheduled time.
    sent_time = headers.get("x-cloudscheduler-scheduletime", headers.get("ce-vssscheduledat"))
    at = _moment(query.get("at", sent_time), "The tick's time")
    tick = Tick(at=at)
    if (tick.at - Tick().at).total_seconds() > CLOCK_SKEW and _remembers_instants(site):
        raise ValidationError(
            f"The tick's time, {tick.at.isoformat()}, is in the future: running it now would use"
            " up that instant. To run a task now, fire it."
        )
    expression = query.get("cron", headers.get("x-vercel-cron-schedule"))
    if expression is None:
        return [tick]
    # In a query, the "+" of "UTC+02:00" arrives as a space unless it was escaped.
    if zone := query.get("timezone", "").strip().replace(" ", "+"):
        return [Tick(at=at, cron=parse_cron(expression, timezone=zone))]
    if "x-vercel-cron-schedule" in headers:
        return vercel.ticks_for(site.handler, expression, at)
    return [Tick(at=at, cron=expression)]


def _remembers_instants(site: Site) -> bool:
    return site.handler.store is not None or site.handler.view.has_locks


async def fire(site: Site, request: Request) -> Response:
    """`/fire`: run one task now, with the JSON body as its payload."""
    name = request.path_params.get("task_name", request.query_params.get("task", ""))
    with _as_client_error(404):
        site.handler.view.task(name)
    body = await read_body(request, site.max_body)
    payload = parse_json(body) if body.strip() else None
    report = await site.run(site.handler.fire(name, payload, env=site.env))
    return _reply_with_runs(site, [report], 409 if report[name].status is Status.SKIPPED else 200)


async def tasks(site: Site, request: Request) -> Response:
    """`/tasks`: list each task, with its next and latest run."""
    listed = []
    for view in await overview(site.handler, site.env):
        task = view._asdict() | {"next_run": _iso(view.next_run)}
        del task["recent"]
        listed.append(
            task | {"last_run": _run_as_json(site, view.recent[0]) if view.recent else None}
        )
    return reply({"tasks": listed})


async def runs(site: Site, request: Request) -> Response:
    """`/runs`: list one page of history, newest first."""
    if site.handler.store is None:
        raise HTTPException(501, "This handler has no store, so it keeps no runs. Give it store=.")
    query = {name: value for name, value in request.query_params.items() if value}
    with _as_client_error():
        if unknown := query.keys() - RUN_FILTERS:
            raise ValidationError(f"{min(unknown)!r:.60} is none of {', '.join(RUN_FILTERS)}.")
        text = query.get("limit", "100")
        if not re.fullmatch("[0-9]{1,4}", text) or not 0 < (limit := int(text)) <= MOST_RUNS:
            raise ValidationError(f"limit is a number from 1 to {MOST_RUNS}, not {text!r:.60}.")
        found = await site.handler.history(
            query.get("task"),
            status=query.get("status", "").lower() or None,
            source=query.get("source"),
            since=_moment(query.get("since"), "since"),
            until=_moment(query.get("until"), "until"),
            before=query.get("cursor"),
            limit=limit + 1,
            env=site.env,
        )
    cursor = found[limit - 1].cursor if len(found) > limit else None
    return reply(
        {"runs": [_run_as_json(site, run) for run in found[:limit]], "next_cursor": cursor}
    )


async def explain(site: Site, request: Request) -> Response:
    """`/explain`: describe an expression, and give its next three runs."""
    query = request.query_params
    with _as_client_error():
        zone = query.get("timezone", "").strip() or None
        schedule = parse_cron(query.get("cron", ""), timezone=zone)
        instants = islice(schedule.iter(Tick().at.astimezone(site.handler.timezone)), 3)
        return reply({"description": schedule.describe(), "next_runs": list(map(_iso, instants))})


@contextmanager
def _as_client_error(status: int = 400) -> Iterator[None]:
    """Turn an error that the request's input caused into a reply with this status."""
    try:
        yield
    except (ValidationError, UnroutedTick) as error:
        raise HTTPException(status, str(error)) from None


def _moment(text: str | None, what: str) -> datetime | None:
    if text is None:
        return None
    try:
        if re.fullmatch(r"[0-9]{9,10}(\.[0-9]+)?", text := text.strip().upper()):
            return datetime.fromtimestamp(float(text), UTC)
        # In a query, the "+" of an offset that wasn't escaped arrives as a space.
        moment = datetime.fromisoformat(re.sub(r"(:[0-9.]+) (?=[0-9:]{2,5}$)", r"\1+", text))
        if 1970 <= moment.year < 2200:
            return moment
    except ValueError:
        pass
    raise ValidationError(
        f"{what} is a time such as 2027-01-31T09:00:00Z, or epoch seconds, not {text!r:.60}."
    )


def _iso(moment: datetime | None) -> str | None:
    return moment.isoformat() if moment else None


def _reply_with_runs(site: Site, reports: list[Report], status: int = 200) -> Response:
    if failures := [run for report in reports for run in report.failures]:
        status = 503 if all(isinstance(run.error, StoreUnavailable) for run in failures) else 500
    listed = [
        _run_as_json(site, run) | {"result": _result(site, run)}
        for report in reports
        for run in report.all_runs()
    ]
    return reply({"ok": status == 200, "runs": listed}, status)


def _run_as_json(site: Site, run: Run) -> dict[str, Any]:
    return {
        "task": run.task,
        "status": run.status,
        "reason": run.reason and site.redact(run.reason),
        "scheduled_at": _iso(run.scheduled_at),
        "started_at": _iso(run.started_at),
        "duration": run.duration,
        "attempts": run.attempts,
        "source": run.source,
        "event": run.event,
        "event_id": run.event_id,
        "trace_id": run.trace_id,
    }


def _result(site: Site, run: Run) -> Any:
    """What the task returned, if it has `keep_result` and that is JSON. Others may be secret."""
    task = site.handler.tasks.get(run.task)
    if run.result is None or task is None or not task.keep_result:
        return None
    try:
        return json.loads(site.redact(json.dumps(run.result, allow_nan=False)))
    except Exception:  # encoding may run any code
        return None

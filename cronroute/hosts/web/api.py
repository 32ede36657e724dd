"""The JSON routes. One that is about a task takes its name in the path, or as `task`."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from cronroute import CronrouteError, InvalidCron, Run, Status, Tick, ValidationError, parse_cron
from cronroute.hosts.overview import WENT_WRONG, Json, overview
from cronroute.hosts.web import vercel
from cronroute.hosts.web.messages import Arguments, read_json, read_moment, reply, to_json
from cronroute.hosts.web.page import moment
from cronroute.hosts.web.site import Site
from cronroute.runtime.clock import CLOCK_SKEW, clock
from cronroute.schedule import DIALECTS

RUN_FILTERS = ("task", "schedule_id", "status", "source", "since", "until", "cursor", "limit")
SCHEDULE_FILTERS = ("task", "prefix", "failing", "cursor", "limit")
JSON_LINES = "application/x-ndjson"
KEEP_ALIVE_SECONDS = 10  # a proxy closes a connection that is silent for long
PREVIEW_SIZE = 1000

log = logging.getLogger("cronroute")


async def tick(site: Site, request: Request) -> Response:
    calls = [site.handler(each, site.env) for each in _read_ticks(site, request)]
    reports = await asyncio.gather(*map(site.run, calls))
    return site.reply_with_runs([run for report in reports for run in report.all_runs()])


def _read_ticks(site: Site, request: Request) -> list[Tick]:
    query, headers = request.query_params, request.headers
    # Google Cloud Scheduler and Vercel Schedules each send the scheduled time.
    sent_time = headers.get("x-cloudscheduler-scheduletime", headers.get("ce-vssscheduledat"))
    text = query.get("at", sent_time)
    at = None if text is None else read_moment(text, "The tick's time")
    tick = Tick(at=at)
    if site.handler.view.remembers_instants and tick.at.timestamp() > clock().time() + CLOCK_SKEW:
        raise ValidationError(
            f"The tick's time, {tick.at.isoformat()}, is in the future: running it now would use"
            " up that instant. To run a task now, fire it."
        )
    expression = query.get("cron", headers.get("x-vercel-cron-schedule"))
    if expression is None:
        return [tick]
    if zone := Arguments(query).zone():
        return [Tick(at=at, cron=parse_cron(expression, timezone=zone))]
    if "x-vercel-cron-schedule" in headers:
        return vercel.ticks_for(site.handler, expression, at)
    return [Tick(at=at, cron=expression)]


async def tasks(site: Site, request: Request) -> Response:
    """List the tasks, with each one's next and latest run. `limit` gives one page."""
    arguments, handler = Arguments(request.query_params), site.handler
    names, cursor = list(handler.tasks), None
    if after := arguments.text("cursor"):
        names = names[names.index(handler.view.task(after).name) + 1 :]
    if len(names) > (limit := arguments.limit(default=len(names))):
        names, cursor = names[:limit], names[limit - 1]
    listed = list(map(site.as_json.task, await overview(handler, names, site.env)))
    return reply({"tasks": listed, "next_cursor": cursor})


async def runs(site: Site, request: Request) -> Response:
    arguments = Arguments(request.query_params, RUN_FILTERS)
    limit, since, until = arguments.limit(), arguments.text("since"), arguments.text("until")
    found = await site.handler.history(
        arguments.text("task"),
        schedule_id=arguments.text("schedule_id"),
        status=(arguments.text("status") or "").lower() or None,
        source=arguments.text("source"),
        since=read_moment(since, "since") if since else None,
        until=read_moment(until, "until") if until else None,
        before=arguments.text("cursor"),
        limit=limit + 1,
        env=site.env,
    )
    cursor = found[limit - 1].cursor if len(found) > limit else None
    return reply({"runs": [site.as_json.run(run) for run in found[:limit]], "next_cursor": cursor})


async def schedules(site: Site, request: Request) -> Response:
    arguments = Arguments(request.query_params, SCHEDULE_FILTERS)
    name = request.path_params.get("task_name", arguments.text("task"))
    # A task that has left the code may still have schedules.
    if name not in await site.handler.schedules.tasks(env=site.env):
        name = site.task_named(request, name)
    limit = arguments.limit()
    found = await site.handler.schedules.list(
        name,
        after=arguments.text("cursor"),
        prefix=arguments.text("prefix") or "",
        failing=arguments.flag("failing"),
        limit=limit + 1,
        env=site.env,
    )
    listed = [
        site.as_json.schedule(replace(each, problems=tuple(site.problems_of(each))))
        for each in found[:limit]
    ]
    cursor = found[limit - 1].id if len(found) > limit else None
    return reply({"schedules": listed, "next_cursor": cursor})


async def health(site: Site, request: Request) -> Response:
    """Reply 200 if nothing is failing, stuck or overdue, and else 503."""
    checked_at = datetime.fromtimestamp(clock().time(), UTC)
    if name := request.query_params.get("task"):
        asked = [site.task_named(request, name)]
        found = await site.handler.health(grace=site.overdue_after, tasks=asked, env=site.env)
    else:
        found = await site.read_health()
    content = site.as_json.health(found) | {"checked_at": checked_at}
    return reply(content, 200 if found.ok else 503)


async def explain(site: Site, request: Request) -> Response:
    arguments = Arguments(request.query_params)
    try:
        schedule = parse_cron(
            arguments.text("cron") or "",
            timezone=arguments.zone(),
            dialect=arguments.text("dialect") or "standard",
            seed=arguments.text("seed"),
        )
    except InvalidCron as error:
        refusal = {
            "error": site.redact(str(error)),
            "field": error.field,
            "span": error.span,
            "hint": error.hint and site.redact(error.hint),
            "dialects": [name for name in DIALECTS if f"the {name} dialect" in (error.hint or "")],
        }
        return reply(refusal, 400)
    now = datetime.fromtimestamp(clock().time(), site.handler.timezone)
    instants, note = list(islice(schedule.iter(now), 3)), None
    if not instants:
        last = next(schedule.iter(now, reverse=True), None)
        note = f"It has ended. Its last run was {moment(last)}." if last else "It never runs."
    return reply({"description": schedule.describe(), "next_runs": instants, "note": note})


async def fire(site: Site, request: Request) -> Response:
    query = Arguments(request.query_params, ("task", "upstream", "schedule_id"))
    name = site.task_named(request, query.text("task"))
    upstream, schedule_id = query.flag("upstream"), query.text("schedule_id")
    if schedule_id is not None:
        site.require_store()
    payload = await read_json(request, site.max_body)
    await site.refuse_repeat(request, "fire", name)
    report = await site.run(
        site.handler.fire(name, payload, env=site.env, upstream=upstream, schedule_id=schedule_id)
    )
    was_busy = report.deferred and report[name].status is Status.SKIPPED
    return site.reply_with_runs(report.all_runs(), 409 if was_busy else 200)


async def _read_control(site: Site, request: Request, *known: str) -> tuple[str, Arguments]:
    """Return the task's name, and the other arguments from the query and the body."""
    members = await read_json(request, site.max_body, if_empty={})
    if not isinstance(members, dict):
        raise ValidationError("The body is a JSON object, or empty.")
    arguments = Arguments({**request.query_params, **members}, ("task", *known))
    return site.task_named(request, arguments.text("task")), arguments


async def cancel(site: Site, request: Request) -> Response:
    """Ask a task's runs to stop, and reply at once with those that were asked."""
    name, arguments = await _read_control(site, request, "schedule_id")
    schedule_id = arguments.text("schedule_id")
    asked = await site.handler.cancel(name, schedule_id=schedule_id, env=site.env)
    if not asked:
        whose = "of its own" if schedule_id is None else f"for {schedule_id!r}"
        raise HTTPException(409, f"{name!r} has no run {whose} that is running or waiting.")
    return reply({"ok": True, "runs": [site.as_json.run(run) for run in asked]})


async def pause(site: Site, request: Request) -> Response:
    name, arguments = await _read_control(site, request, "reason", "schedule_id")
    reason, schedule_id = arguments.text("reason"), arguments.text("schedule_id")
    await site.handler.pause(name, reason, schedule_id=schedule_id, env=site.env)
    return reply({"ok": True})


async def resume(site: Site, request: Request) -> Response:
    name, arguments = await _read_control(site, request, "schedule_id")
    await site.handler.resume(name, schedule_id=arguments.text("schedule_id"), env=site.env)
    return reply({"ok": True})


async def rerun(site: Site, request: Request) -> Response:
    name, arguments = await _read_control(
        site, request, "at", "timezone", "upstream", "schedule_id"
    )
    at, upstream = arguments.moment("at"), arguments.flag("upstream")
    schedule_id = arguments.text("schedule_id")
    await site.refuse_repeat(request, "rerun", name)
    report = await site.run(
        site.handler.rerun(name, at, upstream=upstream, schedule_id=schedule_id, env=site.env)
    )
    return site.reply_with_runs(report.all_runs())


async def backfill(site: Site, request: Request) -> Response:
    """GET lists a range's instants that have no success, and POST runs them."""
    name, arguments = await _read_control(site, request, "start", "end", "timezone", "upstream")
    start, end = arguments.moment("start"), arguments.moment("end")
    upstream = arguments.flag("upstream")
    zone = arguments.zone() or site.handler.view.task(name).timezone
    plan = await site.handler.plan_backfill(name, start, end, env=site.env)
    if request.method == "GET":
        shown = [at.astimezone(zone) for at in plan[:PREVIEW_SIZE]]
        return reply({"total": len(plan), "instants": shown})
    await site.refuse_repeat(request, "backfill", name)
    progress: asyncio.Queue[Json] = asyncio.Queue()
    has_progress = False  # if not, what the page shows may belong to another backfill

    def listed(run: Run) -> Json:
        return site.as_json.run(run) | {"local_time": run.scheduled_at.astimezone(zone)}

    def on_progress(run: Run, done: int, total: int) -> None:
        nonlocal has_progress
        has_progress, site.backfills[name] = True, (done, total)
        progress.put_nowait({"done": done, "total": total, "run": listed(run)})

    def on_end(work: asyncio.Task[list[Run]]) -> None:
        if has_progress:
            site.backfills.pop(name, None)
        if is_streamed:
            progress.put_nowait(_last_line(site, work, listed))

    is_streamed = JSON_LINES in request.headers.get("accept", "")
    call = site.handler.backfill(
        name, start, end, upstream=upstream, on_progress=on_progress, env=site.env
    )
    (work := site.track(call)).add_done_callback(on_end)
    if not is_streamed:
        return site.reply_with_runs(await asyncio.shield(work))
    lines = _lines({"done": 0, "total": len(plan)}, progress)
    return StreamingResponse(lines, headers={"X-Accel-Buffering": "no"}, media_type=JSON_LINES)


def _last_line(site: Site, work: asyncio.Task[list[Run]], listed: Callable[[Run], Json]) -> Json:
    try:
        failed = [listed(run) for run in work.result() if run.status in WENT_WRONG]
        return {"ok": not failed, "failures": failed}
    except CronrouteError as error:
        return {"error": site.redact(str(error))}
    except (Exception, asyncio.CancelledError):
        log.exception("a backfill stopped")
        return {"error": "The backfill stopped. The server's log says why."}


async def _lines(line: Json, later: asyncio.Queue[Json]) -> AsyncIterator[str]:
    """A line for each run as it ends, and a last one with `ok` or `error`."""
    while "done" in line:
        yield to_json(line) + "\n"
        try:
            line = await asyncio.wait_for(later.get(), KEEP_ALIVE_SECONDS)
        except TimeoutError:
            line.pop("run", None)
    yield to_json(line) + "\n"

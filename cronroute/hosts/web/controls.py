"""The JSON routes that act on one task. Each takes its name in the path, or as `task`."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from cronroute import CronrouteError, Run, Status
from cronroute.hosts.overview import WENT_WRONG, Json, iso
from cronroute.hosts.web.arguments import Arguments, task_named
from cronroute.hosts.web.messages import parse_json, read_body, reply
from cronroute.hosts.web.site import Site

JSON_LINES = "application/x-ndjson"
KEEP_ALIVE_SECONDS = 10  # a proxy closes a connection that is silent for long
PREVIEW_SIZE = 1000


log = logging.getLogger("cronroute")


async def fire(site: Site, request: Request) -> Response:
    """`/fire`: run a task now, with the JSON body as its payload."""
    query = Arguments(request.query_params, ("task", "upstream", "schedule_id"))
    name = task_named(site, request, query.text("task"))
    upstream, schedule_id = query.flag("upstream"), query.text("schedule_id")
    if schedule_id is not None:
        site.require_store()
    body = await read_body(request, site.max_body)
    payload = parse_json(body, strict=True) if body.strip() else None
    await site.refuse_repeat(request, "fire", name)
    report = await site.run(
        site.handler.fire(name, payload, env=site.env, upstream=upstream, schedule_id=schedule_id)
    )
    was_busy = report.deferred and report[name].status is Status.SKIPPED
    return site.reply_with_runs(report.all_runs(), 409 if was_busy else 200)


async def cancel(site: Site, request: Request) -> Response:
    """`/cancel`: ask a task's runs to stop, and reply at once with those that were asked."""
    name, arguments = await Arguments.for_task(site, request, "schedule_id")
    schedule_id = arguments.text("schedule_id")
    asked = await site.handler.cancel(name, schedule_id=schedule_id, env=site.env)
    if not asked:
        whose = "of its own" if schedule_id is None else f"for {schedule_id!r}"
        raise HTTPException(409, f"{name!r} has no run {whose} that is running or waiting.")
    return reply({"ok": True, "runs": [site.as_json.run(run) for run in asked]})


async def pause(site: Site, request: Request) -> Response:
    """`/pause`: pause a task, or one of its stored schedules."""
    name, arguments = await Arguments.for_task(site, request, "reason", "schedule_id")
    reason, schedule_id = arguments.text("reason"), arguments.text("schedule_id")
    await site.handler.pause(name, reason, schedule_id=schedule_id, env=site.env)
    return reply({"ok": True})


async def resume(site: Site, request: Request) -> Response:
    """`/resume`: undo a pause."""
    name, arguments = await Arguments.for_task(site, request, "schedule_id")
    await site.handler.resume(name, schedule_id=arguments.text("schedule_id"), env=site.env)
    return reply({"ok": True})


async def rerun(site: Site, request: Request) -> Response:
    """`/rerun`: run one past instant of a task again."""
    name, arguments = await Arguments.for_task(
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
    """`/backfill`: GET lists a range's instants that have no success, and POST runs them."""
    name, arguments = await Arguments.for_task(
        site, request, "start", "end", "timezone", "upstream"
    )
    start, end = arguments.moment("start"), arguments.moment("end")
    upstream = arguments.flag("upstream")
    zone = arguments.zone() or site.handler.view.task(name).timezone
    plan = await site.handler.plan_backfill(name, start, end, env=site.env)
    if request.method == "GET":
        shown = [at.astimezone(zone) for at in plan[:PREVIEW_SIZE]]
        return reply({"total": len(plan), "instants": list(map(iso, shown))})
    await site.refuse_repeat(request, "backfill", name)
    progress: asyncio.Queue[Json] = asyncio.Queue()
    has_progress = False  # if not, what the page shows may belong to another backfill

    def listed(run: Run) -> Json:
        return site.as_json.run(run) | {"local_time": iso(run.scheduled_at.astimezone(zone))}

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
    (work := site.track(asyncio.create_task(call))).add_done_callback(on_end)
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
        yield json.dumps(line) + "\n"
        try:
            line = await asyncio.wait_for(later.get(), KEEP_ALIVE_SECONDS)
        except TimeoutError:
            line.pop("run", None)
    yield json.dumps(line) + "\n"

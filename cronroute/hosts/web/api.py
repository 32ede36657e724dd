"""The JSON routes that tick and that read."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice

from starlette.requests import Request
from starlette.responses import Response

from cronroute import InvalidCron, Schedule, Tick, ValidationError, parse_cron
from cronroute.hosts.overview import iso, view_of
from cronroute.hosts.web import vercel
from cronroute.hosts.web.arguments import Arguments, read_moment, task_named
from cronroute.hosts.web.messages import reply
from cronroute.hosts.web.rendering import moment
from cronroute.hosts.web.site import Site
from cronroute.runtime.clock import CLOCK_SKEW, clock
from cronroute.schedule import DIALECTS

RUN_FILTERS = ("task", "schedule_id", "status", "source", "since", "until", "cursor", "limit")
SCHEDULE_FILTERS = ("task", "prefix", "failing", "cursor", "limit")


async def tick(site: Site, request: Request) -> Response:
    """`/tick`: run the tasks that are due, and reply with their runs."""
    calls = [site.handler(each, site.env) for each in _read_ticks(site, request)]
    reports = await asyncio.gather(*map(site.run, calls))
    return site.reply_with_runs([run for report in reports for run in report.all_runs()])


def _read_ticks(site: Site, request: Request) -> list[Tick]:
    query, headers = request.query_params, request.headers
    # Google Cloud Scheduler and Vercel Schedules each send the scheduled time.
    sent_time = headers.get("x-cloudscheduler-scheduletime", headers.get("ce-vssscheduledat"))
    at = read_moment(query.get("at", sent_time), "The tick's time")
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


async def tasks(site: Site, request: Request) -> Response:
    """`/tasks`: list the tasks, with each one's next and latest run. `limit` gives one page."""
    arguments, handler = Arguments(request.query_params), site.handler
    names, cursor = list(handler.tasks), None
    if after := arguments.text("cursor"):
        names = names[names.index(handler.view.task(after).name) + 1 :]
    if len(names) > (limit := arguments.limit(default=len(names))):
        names, cursor = names[:limit], names[limit - 1]
    nodes = [handler.view.task(name) for name in names]
    latest = {} if handler.store is None else await handler.latest_runs(names, env=site.env)
    now = datetime.fromtimestamp(clock().time(), UTC)
    listed = [site.as_json.task(view_of(node, now, latest.get(node.name, []))) for node in nodes]
    return reply({"tasks": listed, "next_cursor": cursor})


async def runs(site: Site, request: Request) -> Response:
    """`/runs`: list one page of history, newest first."""
    arguments = Arguments(request.query_params, RUN_FILTERS)
    limit = arguments.limit()
    found = await site.handler.history(
        arguments.text("task"),
        schedule_id=arguments.text("schedule_id"),
        status=(arguments.text("status") or "").lower() or None,
        source=arguments.text("source"),
        since=read_moment(arguments.text("since"), "since"),
        until=read_moment(arguments.text("until"), "until"),
        before=arguments.text("cursor"),
        limit=limit + 1,
        env=site.env,
    )
    cursor = found[limit - 1].cursor if len(found) > limit else None
    return reply({"runs": [site.as_json.run(run) for run in found[:limit]], "next_cursor": cursor})


async def schedules(site: Site, request: Request) -> Response:
    """`/schedules`: list one page of a task's stored schedules, in the order of their ids."""
    arguments = Arguments(request.query_params, SCHEDULE_FILTERS)
    name = request.path_params.get("task_name", arguments.text("task"))
    # A task that has left the code may still have schedules.
    if name not in await site.handler.schedules.tasks(env=site.env):
        name = task_named(site, request, name)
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
    """`/health`: reply 200 if nothing is failing, stuck or overdue, and else 503."""
    checked_at = datetime.fromtimestamp(clock().time(), UTC)
    if name := request.query_params.get("task"):
        asked = [task_named(site, request, name)]
        found = await site.handler.health(grace=site.overdue_after, tasks=asked, env=site.env)
    else:
        found = await site.read_health()
    content = site.as_json.health(found) | {"checked_at": iso(checked_at)}
    return reply(content, 200 if found.ok else 503)


async def explain(site: Site, request: Request) -> Response:
    """`/explain`: describe an expression, and give its next three runs or why it has none."""
    arguments = Arguments(request.query_params)
    try:
        schedule = parse_cron(
            arguments.text("cron") or "",
            timezone=arguments.zone(),
            dialect=arguments.text("dialect") or "standard",
            seed=arguments.text("seed"),
        )
    except InvalidCron as error:
        return _refusal(site, error)
    now = Tick().at.astimezone(site.handler.timezone)
    instants = list(islice(schedule.iter(now), 3))
    return reply(
        {
            "description": schedule.describe(),
            "next_runs": list(map(iso, instants)),
            "note": None if instants else _why_no_runs(schedule, now),
        }
    )


def _refusal(site: Site, error: InvalidCron) -> Response:
    return reply(
        {
            "error": site.redact(str(error)),
            "field": error.field,
            "span": error.span,
            "hint": error.hint and site.redact(error.hint),
            "dialects": [name for name in DIALECTS if f"the {name} dialect" in (error.hint or "")],
        },
        400,
    )


def _why_no_runs(schedule: Schedule, now: datetime) -> str:
    last = next(schedule.iter(now, reverse=True), None)
    return f"It has ended. Its last run was {moment(last)}." if last else "It never runs."

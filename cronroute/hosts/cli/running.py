"""`run`, `tick` and `fire`."""

import json
import re
from argparse import Namespace
from collections.abc import Awaitable
from datetime import UTC, datetime
from typing import Any

from cronroute.core.report import Report, report_of
from cronroute.core.triggers import CLOCK_SKEW, Tick
from cronroute.errors import ValidationError
from cronroute.hosts.cli import output
from cronroute.hosts.cli.loading import App, load_app, load_env
from cronroute.hosts.cli.logs import set_up_logging
from cronroute.hosts.cli.runs import as_data, show_runs
from cronroute.hosts.cli.signals import exit_on_signal, log, run_until_signal
from cronroute.hosts.cli.storage import attach_store, store_name
from cronroute.hosts.cli.values import read_time
from cronroute.runtime.arguments import seconds
from cronroute.schedule import parse_cron
from cronroute.schedule.zones import resolve_zone
from cronroute.stores import MemoryStore

OLDEST_JOB = datetime(2021, 1, 1, tzinfo=UTC)  # a name that ends in a date, 20270131, means 2008
CANCELLING = "waiting for the cancelled tasks to end"


def run_command(args: Namespace) -> int:
    grace = seconds(args.grace, "--grace")
    app = _load(args, serving=True)

    async def serve() -> int:
        handler, env = app.handler, await _prepare(app, args)
        if handler.store is None:
            handler.store = MemoryStore()
        tasks = output.counted(len(handler.tasks), "task")
        log.info("serving %s with %s", tasks, store_name(handler, env))
        await handler.serve(env, grace=grace)
        return output.OK

    return run_until_signal(serve(), f"giving running tasks {grace:g} s to finish", output.OK)


def tick_command(args: Namespace) -> int:
    wanted = _read_tick(args)
    app = _load(args)

    async def deliver() -> int:
        env = await _prepare(app, args)
        if app.handler.store is not None and wanted.at.timestamp() > args.started + CLOCK_SKEW:
            raise ValidationError(
                f"{output.clock(wanted.at)} is in the future, and recording it would suppress the"
                " real run. To try tasks out, use --store none or `cronroute fire`."
            )
        report = await _reported(app.handler(wanted, env), app, args)
        return output.OK if report.ok else output.FAILED

    return run_until_signal(deliver(), CANCELLING, None)


def fire_command(args: Namespace) -> int:
    try:
        payload = None if args.payload is None else json.loads(args.payload)
    except (ValueError, RecursionError) as error:
        raise ValidationError(
            f"--payload is not JSON ({error}). Quote it for the shell, as in '{{\"id\": 7}}'."
        ) from None
    app = _load(args)
    app.handler.view.task(args.task)

    async def deliver() -> int:
        env = await _prepare(app, args)
        report = await _reported(app.handler.fire(args.task, payload, env=env), app, args)
        return output.OK if report.ok and not report.deferred else output.FAILED

    return run_until_signal(deliver(), CANCELLING, None)


def _load(args: Namespace, *, serving: bool = False) -> App:
    exit_on_signal(output.OK if serving else None)
    if args.json:
        output.reserve_stdout()
    app = load_app(args.app)
    app.handler.validate()
    set_up_logging(quiet=args.quiet, each_run=serving, as_json=serving and args.json)
    return app


async def _prepare(app: App, args: Namespace) -> Any:
    env = await load_env(args.env)
    await attach_store(app, args, writes=True)
    return env


async def _reported(call: Awaitable[Report], app: App, args: Namespace) -> Report:
    report = await report_of(call)
    runs = report.all_runs()
    if args.json:
        output.show_json([as_data(run) for run in runs])
    elif not args.quiet or not report.ok or report.deferred:
        if runs:
            show_runs(runs, app.handler.timezone)
        else:
            output.show(str(report))
    return report


def _read_tick(args: Namespace) -> Tick:
    zone = None if args.timezone is None else resolve_zone(args.timezone)
    schedule = None
    if args.cron is not None:
        if not args.cron.strip():
            raise ValidationError(
                "--cron is empty, as it is in a workflow that was started by hand."
                " Give the trigger's expression, or run one task with `cronroute fire`."
            )
        schedule = parse_cron(args.cron, dialect=args.dialect, timezone=zone)
        zone = schedule.timezone
    at = now = datetime.fromtimestamp(args.started, UTC)
    if args.at is not None:
        at = read_time(args.at, "--at", zone)
    elif args.kubernetes_job is not None:
        at = _scheduled_time(args.kubernetes_job, now)
    return Tick(at=at, cron=schedule)


def _scheduled_time(job: str, now: datetime) -> datetime:
    """A CronJob names each Job after itself and the scheduled minute since 1970."""
    if not re.fullmatch(r"[a-z0-9.-]+", job):
        raise ValidationError(
            f"--kubernetes-job {job!r:.70} is no Job's name. Fill its variable from the pod's"
            " label batch.kubernetes.io/job-name."
        )
    if minutes := re.search(r"-(\d{8})$", job):
        at = datetime.fromtimestamp(int(minutes[1]) * 60, UTC)
        if at >= OLDEST_JOB and (at - now).total_seconds() <= CLOCK_SKEW:
            return at
    output.note(f"The Job {job!r} has no scheduled time in its name, so this tick is for now.")
    return now

"""The commands that run tasks: `tick`, `fire`, `rerun` and `backfill`, and the two servers."""

import asyncio
import logging
import os
import re
import socket
from argparse import Namespace
from collections.abc import Awaitable, Iterable
from datetime import UTC, datetime, time, timedelta, tzinfo
from itertools import islice
from typing import Any

from cronroute import (
    CronHandler,
    MissingDependency,
    Report,
    Run,
    Status,
    Tick,
    UnroutedTick,
    ValidationError,
)
from cronroute.core.report import report_of
from cronroute.hosts.cli import output
from cronroute.hosts.cli.arguments import TOKEN_VARIABLE, read_payload, read_trigger
from cronroute.hosts.cli.loading import App
from cronroute.hosts.cli.operating import find_schedule, outcome_lines, show_runs, show_runs_as_json
from cronroute.hosts.cli.process import log
from cronroute.hosts.cli.storage import load_env_and_store, store_name
from cronroute.hosts.overview import WENT_WRONG, AsJson
from cronroute.hosts.times import read_time, read_time_as_typed
from cronroute.runtime.clock import CLOCK_SKEW
from cronroute.schedule import resolve_zone
from cronroute.stores import MemoryStore

# A Job made by hand may end in a date. Read as minutes, 20270131 is in 2008, which this rules out.
OLDEST_JOB = datetime(2021, 1, 1, tzinfo=UTC)
POLL_SECONDS = 0.5
MOST_SUGGESTIONS = 3


async def tick_command(app: App, args: Namespace) -> int:
    handler, tick = app.handler, _read_tick(args)
    env = await load_env_and_store(app, args, create=True, required=False)
    if handler.view.remembers_instants and tick.at.timestamp() > args.started + CLOCK_SKEW:
        raise ValidationError(
            f"{output.format_time(tick.at)} is in the future, and recording it would suppress"
            " the real run. To try a task out, use `cronroute fire`."
        )
    try:
        runs = (await report_of(handler(tick, env))).all_runs()
    except UnroutedTick as error:
        raise UnroutedTick(f"{error} --cron is read with --dialect and --timezone.") from None
    # An earlier pod may have died holding these runs. Exiting with 0 would complete the Job, and
    # hide the loss. Once they have ended or their lease has expired, a tick tells how they went.
    while args.kubernetes_job and (awaited := await _wait_for_others(handler, runs, env)):
        again = await report_of(handler(tick, env))
        runs = [again.get(run.task, run) if run in awaited else run for run in runs]
    return _show_outcome(runs, handler, args, handler.timezone)


async def _wait_for_others(handler: CronHandler[Any], runs: list[Run], env: Any) -> list[Run]:
    """Wait for the runs that were skipped because another process has them, and return those."""

    async def find_running(run: Run) -> Run | None:
        span: Any = {"since": run.scheduled_at, "until": run.scheduled_at + timedelta(seconds=1)}
        return next(iter(await handler.history(run.task, status="running", env=env, **span)), None)

    skipped = [run for run in runs if run.status is Status.SKIPPED and run.schedule_id is None]
    awaited = [run for run in skipped if handler.store is not None and await find_running(run)]
    for run in awaited:
        log.info("waiting for %r, which another process has claimed", run.task)
        while running := await find_running(run):
            await asyncio.sleep(POLL_SECONDS)
            if running.retry_at and running.retry_at <= datetime.now(UTC):
                return awaited  # if its process has died, it takes a tick to resume it
    return awaited


def _read_tick(args: Namespace) -> Tick:
    zone = None if args.timezone is None else resolve_zone(args.timezone)
    schedule = None
    if args.cron:
        if len(args.cron) > 1:
            raise ValidationError("Each tick has one schedule, so give --cron once.")
        if not args.cron[0].strip():
            raise ValidationError(
                "--cron is empty, as it is in a workflow that was started by hand."
                " Give the trigger's expression, or run one task with `cronroute fire`."
            )
        schedule = read_trigger(args.cron[0], args.dialect, zone)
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


async def fire_command(app: App, args: Namespace) -> int:
    handler, payload = app.handler, read_payload(args.payload)
    env = await load_env_and_store(app, args, create=True, required=False)
    call = handler.fire(
        args.task, payload, env=env, upstream=args.upstream, schedule_id=args.schedule_id
    )
    return await _run_by_hand(call, handler, args, handler.timezone)


async def rerun_command(app: App, args: Namespace) -> int:
    handler, task, text = app.handler, app.handler.view.task(args.task), " ".join(args.time)
    env = await load_env_and_store(app, args, create=True)
    schedule, zone = None, task.timezone
    if args.schedule_id is not None:
        schedule = (await find_schedule(handler, args.task, args.schedule_id, env)).schedule
        zone = schedule.timezone or zone
    at = read_time_as_typed(text, "TIME", zone, handler.timezone)  # `history` prints the second
    is_day = at.tzinfo is None and at.time() == time() and ":" not in text
    if is_day and (schedule or task.schedules):
        start, end = at.replace(tzinfo=zone), at.replace(tzinfo=zone) + timedelta(days=1)
        instants = task.instants(int(start.timestamp()), int(end.timestamp()) - 1, forward=True)
        in_code = (datetime.fromtimestamp(instant, zone) for instant in instants)
        at = _only_run(args.task, start, schedule.between(start, end) if schedule else in_code)
    call = handler.rerun(
        args.task, at, upstream=args.upstream, schedule_id=args.schedule_id, env=env
    )
    return await _run_by_hand(call, handler, args, zone)


def _only_run(task: str, day: datetime, times: Iterable[datetime]) -> datetime:
    """The one time at which a task is due on a day, or a ValidationError with the choices."""
    due = list(islice(times, MOST_SUGGESTIONS))
    if not due:
        raise ValidationError(f"{task!r} isn't due on {day:%a %Y-%m-%d}, in {day.tzinfo}.")
    if len(due) > 1:
        choices = " or ".join(f'"{output.format_time(each)}"' for each in due)
        raise ValidationError(
            f"{task!r} is due more than once on {day:%Y-%m-%d}. Give the time too, such as"
            f" {choices}, or use `cronroute backfill`."
        )
    return due[0]


async def _run_by_hand(
    call: Awaitable[Report], handler: CronHandler[Any], args: Namespace, zone: tzinfo
) -> int:
    report = await report_of(call)
    code = _show_outcome(report.all_runs(), handler, args, zone, report.deferred)
    lacks_result = any(isinstance(run.error, KeyError) for run in report.failures)
    if lacks_result and handler.view.task(args.task).after and not args.upstream:
        output.note("To run its dependencies first, add --upstream.")
    return code


def _show_outcome(
    runs: list[Run], handler: CronHandler[Any], args: Namespace, zone: tzinfo, is_busy: bool = False
) -> int:
    """Print the runs as `--json` and `--quiet` ask, and return the exit code."""
    failed = is_busy or any(run.status in WENT_WRONG for run in runs)
    if args.json:
        show_runs_as_json(runs, handler)
    elif runs and (failed or not args.quiet):
        show_runs(runs, zone)
    elif not args.quiet:
        output.show("Nothing was due.")
    return output.FAILED if failed else output.OK


async def backfill_command(app: App, args: Namespace) -> int:
    handler, zone = app.handler, app.handler.view.task(args.task).timezone
    start = read_time_as_typed(args.start, "START", zone, handler.timezone)
    end = read_time_as_typed(args.end, "END", zone, handler.timezone)
    env = await load_env_and_store(app, args, create=not args.dry_run)
    if args.dry_run:
        planned = await handler.plan_backfill(args.task, start, end, env=env)
        times = [at.astimezone(zone) for at in planned]
        if args.json:
            output.show_json(times)
        else:
            output.show(*map(output.format_time, times))
            output.note(f"{args.task!r} would run {output.counted(len(times), 'time')}.")
        return output.OK

    def show_progress(run: Run, done: int, total: int) -> None:
        if run.status is not Status.SUCCEEDED or not args.quiet:
            at = output.format_time(run.scheduled_at.astimezone(zone))
            show = output.note if args.json else output.show
            show(f"[{done}/{total}] {at}  {run.task}  {outcome_lines(run)[0]}")

    try:
        runs = await handler.backfill(
            args.task, start, end, upstream=args.upstream, on_progress=show_progress, env=env
        )
    except asyncio.CancelledError:
        output.note("The backfill was interrupted. The same command does what is left.")
        raise
    failures = [run for run in runs if run.status in WENT_WRONG]
    failed = {run.scheduled_at for run in failures}
    if args.json:
        show_runs_as_json(runs, handler)
    elif failed or not args.quiet:
        if failures:  # the lines above were about this task alone, and not its dependents
            show_runs(failures, zone)
        total = len({run.scheduled_at for run in runs})
        output.show(f"{total - len(failed)} of {total} done." if total else "Nothing to run.")
    return output.FAILED if failed else output.OK


async def run_command(app: App, args: Namespace) -> int:
    handler = app.handler
    env = await load_env_and_store(app, args, create=True, required=False)
    if handler.store is None and args.handler is None:  # the user asked for `--store none`
        handler.store = MemoryStore()
    if args.json:
        library = logging.getLogger("cronroute")
        library.addHandler(printer := _JsonRunPrinter(handler))
        args.undo.callback(library.removeHandler, printer)
    tasks = output.counted(len(handler.tasks), "task")
    log.info("serving %s with %s", tasks, store_name(handler, env))
    await handler.serve(env, grace=args.grace)
    return output.OK


class _JsonRunPrinter(logging.Handler):
    """Prints a line of JSON for each run that is logged."""

    def __init__(self, handler: CronHandler[Any]) -> None:
        super().__init__()
        self._as_json = AsJson(handler)

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "cronroute" and (run := getattr(record, "run", None)):
            output.show_json(self._as_json.run(run), indent=None)


async def web_command(app: App, args: Namespace) -> int:
    from cronroute.hosts.web import create_app

    try:
        import uvicorn
    except ImportError:
        raise MissingDependency("This command needs uvicorn, from the `web` extra.") from None
    if not (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        raise ValidationError(
            f"Set ${TOKEN_VARIABLE} to the secret that signs you in. Make one with:"
            ' python -c "import secrets; print(secrets.token_urlsafe())"'
        )
    env = await load_env_and_store(app, args, create=True, required=False)
    config = uvicorn.Config(
        create_app(app.handler, token=token, env=env),
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=args.grace,
    )
    with _listen(args.host, args.port) as listener:
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
        log.info("serving the status page of %s at %s", store_name(app.handler, env), url)
        if args.json:
            output.show_json({"url": url}, indent=None)
        await uvicorn.Server(config).serve([listener])  # it handles signals while it serves
    return output.OK


def _listen(host: str, port: int) -> socket.socket:
    try:
        # Unlike bind(), this refuses an empty host, which would mean every interface.
        family, *_, address = socket.getaddrinfo(host.strip(" []"), port)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise ValidationError(f"Can't listen on --host {host!r} --port {port}: {error}") from None

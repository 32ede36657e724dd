"""`rerun` and `backfill`: running a task for times that have passed."""

from argparse import Namespace
from datetime import datetime

from cronroute.core.report import Run, Status, outcome
from cronroute.errors import ValidationError
from cronroute.hosts.cli import output
from cronroute.hosts.cli.instants import Timetable
from cronroute.hosts.cli.running import CANCELLING, load_for_running
from cronroute.hosts.cli.runs import run_data, show_report, show_runs
from cronroute.hosts.cli.schedules import find_schedule
from cronroute.hosts.cli.signals import run_until_signal
from cronroute.hosts.cli.storage import load_env_and_store


def rerun_command(args: Namespace) -> int:
    """Run a task again for one of its past times."""
    app = load_for_running(args)
    handler, schedule_id = app.handler, args.schedule_id

    async def rerun() -> int:
        timetable = Timetable.of_task(handler, args.task, args.started)
        env = await load_env_and_store(app, args, create=True, needed_for="history")
        if schedule_id is not None:
            stored = await find_schedule(handler, args.task, schedule_id, env)
            timetable = timetable.of_schedule(stored.schedule)
        at = timetable.read_run(" ".join(args.time))
        call = handler.rerun(
            args.task, at, upstream=args.upstream, schedule_id=schedule_id, env=env
        )
        report = await show_report(call, handler, args, timetable.zone)
        return output.OK if report.ok and not report.deferred else output.FAILED

    return run_until_signal(rerun(), CANCELLING, None)


def backfill_command(args: Namespace) -> int:
    """Run a task for each time in a range at which it hasn't succeeded, or list those times."""
    app = load_for_running(args)
    handler = app.handler
    timetable = Timetable.of_task(handler, args.task, args.started)
    start, end = timetable.read_bound(args.start, "START"), timetable.read_bound(args.end, "END")
    span = f"from {output.format_time(start)} until {output.format_time(end)}"
    if end.timestamp() <= start.timestamp():
        raise ValidationError(f"There is no time {span}. END is left out, so it must be later.")

    def show_progress(run: Run, done: int, total: int) -> None:
        if run.status is not Status.SUCCEEDED or not args.quiet:
            at = output.format_time(run.scheduled_at.astimezone(timetable.zone))
            show = output.note if args.json else output.show
            show(f"[{done}/{total}] {at}  {run.task}  {outcome(run)}")

    async def backfill() -> int:
        env = await load_env_and_store(app, args, create=not args.dry_run, needed_for="history")
        if args.dry_run:
            planned = await handler.plan_backfill(args.task, start, end, env=env)
            _show_plan([at.astimezone(timetable.zone) for at in planned], span, args)
            return output.OK
        runs = await handler.backfill(
            args.task, start, end, upstream=args.upstream, on_progress=show_progress, env=env
        )
        failures = [run for run in runs if run.status is Status.FAILED]
        failed = {run.scheduled_at for run in failures}
        if args.json:
            output.show_json([run_data(run, handler) for run in runs])
        elif failed or not args.quiet:
            if failures:  # the lines above were about this task alone, and not its dependents
                show_runs(failures, timetable.zone)
            total = len({run.scheduled_at for run in runs})
            summary = f"{total - len(failed)} of {total} succeeded" if total else "Nothing to run"
            output.show(f"{summary}, {span}.")
        return output.FAILED if failed else output.OK

    code = run_until_signal(backfill(), CANCELLING, None)
    if code not in (output.OK, output.FAILED):
        output.note("The backfill was interrupted. The same command does what is left.")
    return code


def _show_plan(times: list[datetime], span: str, args: Namespace) -> None:
    if args.json:
        output.show_json(times)
    else:
        output.show(*map(output.format_time, times))
        output.note(f"{args.task!r} would run {output.counted(len(times), 'time')}, {span}.")

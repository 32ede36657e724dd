"""The commands that read or steer the store, and run no task. A change names its store."""

import re
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, tzinfo
from typing import Any

from cronroute import (
    CronHandler,
    Paused,
    Problem,
    Run,
    StoredSchedule,
    StoreUnavailable,
    ValidationError,
)
from cronroute.core.report import outcome
from cronroute.hosts.cli import output
from cronroute.hosts.cli.arguments import join_expression, read_payload
from cronroute.hosts.cli.loading import App
from cronroute.hosts.cli.storage import load_env_and_store, store_exists, store_name
from cronroute.hosts.overview import AsJson, TaskView, overview
from cronroute.hosts.times import read_time, read_time_as_typed
from cronroute.runtime.arguments import seconds

MOST_STORED_COUNTED = 100


async def list_command(app: App, args: Namespace) -> int:
    handler, env = app.handler, await load_env_and_store(app, args, create=False, required=False)
    handler.validate()
    views = await overview(handler, list(handler.tasks), env)
    paused: dict[str, Paused] = {}
    stored: dict[str, str] = {}
    if store_exists(handler, env):  # health() would create it
        paused.update((await handler.health(env=env)).paused)
        for name in await handler.schedules.tasks(env=env):
            if page := await handler.schedules.list(name, limit=MOST_STORED_COUNTED + 1, env=env):
                stored[name] = output.counted(len(page), "stored schedule")
                if len(page) > MOST_STORED_COUNTED:
                    stored[name] = f"over {MOST_STORED_COUNTED} stored schedules"
    if args.json:
        as_json, listed = AsJson(handler), []
        for view in views:
            pause = paused.get(view.name)
            data = as_json.task(view) | {"paused": pause and as_json.pause(pause)}
            listed.append(data | {"has_stored_schedules": view.name in stored})
        output.show_json(listed)
    elif views:
        zone = handler.timezone
        output.show_table(_task_row(v, paused.get(v.name), stored.get(v.name), zone) for v in views)
    else:
        output.note("The handler has no tasks.")
    for name in sorted(stored.keys() - handler.tasks.keys()):
        output.note(f"{name!r} has {stored[name]}, but this handler has no such task.")
    return output.OK


def _task_row(view: TaskView, pause: Paused | None, stored: str | None, zone: tzinfo) -> output.Row:
    when, last = view.description, ""
    if view.timezone not in (None, "UTC"):
        when += f" ({view.timezone})"
    if (events := ", ".join(view.events)) not in when:
        when += f"; on {events}"
    if stored:
        when = f"{when}; {stored}" if view.schedule or view.after or events else stored
    zone = (view.next_run and view.next_run.tzinfo) or zone
    for run in view.recent:
        last = f"{run.status}, {output.format_time(run.scheduled_at.astimezone(zone))}"
    return {
        "TASK": view.name,
        "SCHEDULE": view.schedule,
        "WHEN": when,
        "AFTER": ", ".join(view.after),
        "NEXT RUN": "paused" if pause else output.format_time(view.next_run),
        "LAST RUN": last,
        "PAUSED": pause and _pause_text(pause, zone),
    }


def _pause_text(pause: Paused, zone: tzinfo) -> str:
    since = f"since {output.format_time(pause.since.astimezone(zone))}"
    return f"{since}: {pause.reason}" if pause.reason else since


async def history_command(app: App, args: Namespace) -> int:
    if args.schedule_id is not None and args.task is None:
        raise ValidationError("--schedule-id needs the name of its task too.")
    handler, env = app.handler, await load_env_and_store(app, args, create=False)
    runs = await handler.history(
        args.task,
        status=args.status,
        source=args.source,
        since=_time_or_age(args.since, "--since", handler.timezone, args.started),
        until=_time_or_age(args.until, "--until", handler.timezone, args.started),
        limit=args.limit,
        schedule_id=args.schedule_id,
        env=env,
    )
    # A task that has been removed still has its history, so only a name with none is a mistake.
    if args.schedule_id is not None and not runs:
        await find_schedule(handler, args.task, args.schedule_id, env)
    elif args.task and not runs and not await handler.history(args.task, limit=1, env=env):
        handler.view.task(args.task)
    if args.json:
        show_runs_as_json(runs, handler)
    elif runs:
        show_runs(runs, handler.timezone, with_replica=True)
    else:
        output.note(f"Found no runs in {store_name(handler, env)}.")
        await _note_stored_schedules(handler, args, env)
    return output.OK


def _time_or_age(text: str | None, option: str, zone: tzinfo, now: float) -> datetime | None:
    if text is None:
        return None
    age = text.strip().removesuffix("ago").strip()
    if age[-1:].isalpha():  # a bare number is Unix seconds
        with suppress(ValidationError):
            return datetime.fromtimestamp(max(0, now - seconds(age, option)), UTC)
    try:
        return read_time(text, option, zone)
    except ValidationError as error:
        raise ValidationError(f"{error} Or say how long ago: 90m, 36h, 7d.") from None


async def health_command(app: App, args: Namespace) -> int:
    handler = app.handler
    try:
        # If nothing has ever served, the store notes this look, and runs are overdue from then on.
        env = await load_env_and_store(app, args, create=True)
        health = await handler.health(grace=args.grace, tasks=args.tasks, env=env)
    except StoreUnavailable as error:
        if args.json:
            output.show_json({"ok": False, "problems": [], "error": str(error)})
        raise
    if args.json:
        output.show_json(AsJson(handler).health(health))
        return output.OK if health.ok else output.FAILED
    if health.ok:
        checked = output.counted(len(set(args.tasks or handler.tasks)), "task")
        output.show(f"OK: {checked} in {store_name(handler, env)}.")
    else:
        output.show_table(
            {
                "TASK": each.task,
                "SCHEDULE ID": each.schedule_id,
                "PROBLEM": each.kind,
                "SINCE": output.format_time(each.since.astimezone(handler.timezone)),
                "REPLICA": each.run.replica if each.run and each.kind == "stuck" else None,
                "DETAIL": problem_lines(each),
            }
            for each in sorted(health.problems, key=lambda problem: problem.task)
        )
    if any(each.schedule_id and each.kind != "overdue" for each in health.problems):
        output.note("`cronroute schedules list --failing` shows all that are failing or stuck.")
    for name, pause in health.paused.items():
        output.show(f"{name!r} is paused, {_pause_text(pause, handler.timezone)}")
    return output.OK if health.ok else output.FAILED


async def pause_command(app: App, args: Namespace) -> int:
    env = await load_env_and_store(app, args, create=True)
    await app.handler.pause(args.task, args.reason, schedule_id=args.schedule_id, env=env)
    return _confirm(args, "Paused", store_name(app.handler, env), paused=True)


async def resume_command(app: App, args: Namespace) -> int:
    handler, env = app.handler, await load_env_and_store(app, args, create=False)

    async def is_paused() -> bool:
        if args.schedule_id is not None:
            return (await find_schedule(handler, args.task, args.schedule_id, env)).paused
        if not store_exists(handler, env):  # health() would create it
            return False
        return args.task in (await handler.health(tasks=[args.task], env=env)).paused

    verb = "Resumed" if await is_paused() else "Found no pause on"
    await handler.resume(args.task, schedule_id=args.schedule_id, env=env)
    if still_paused := await is_paused():
        output.note(f"The whole of {args.task!r} is paused too, so it won't run yet.")
    return _confirm(args, verb, store_name(handler, env), paused=still_paused)


async def cancel_command(app: App, args: Namespace) -> int:
    handler, env = app.handler, await load_env_and_store(app, args, create=False)
    runs = await handler.cancel(args.task, schedule_id=args.schedule_id, env=env)
    if args.json:
        show_runs_as_json(runs, handler)
    elif runs:
        show_runs(runs, handler.timezone, with_replica=True)
        output.show(f"Asked {output.counted(len(runs), 'run')} to stop. That takes up to 15 s.")
    else:
        _confirm(args, "Cancelled nothing: found no unfinished run of", store_name(handler, env))
        await _note_stored_schedules(handler, args, env)
    return output.OK


async def forget_command(app: App, args: Namespace) -> int:
    env = await load_env_and_store(app, args, create=False)
    await app.handler.forget(args.task, env=env)
    return _confirm(args, "Forgot", store_name(app.handler, env), forgotten=True)


async def list_schedules_command(app: App, args: Namespace) -> int:
    env = await load_env_and_store(app, args, create=False)
    page = await app.handler.schedules.list(
        args.task,
        after=args.after,
        limit=args.limit,
        prefix=args.prefix,
        failing=args.failing,
        env=env,
    )
    if args.json:
        output.show_json([_schedule_data(each, app.handler) for each in page])
    elif page:
        output.show_table(map(_schedule_row, page))
    else:
        output.note(f"Found no {'failing ' * args.failing}stored schedules of {args.task!r}.")
    if len(page) == args.limit:
        output.note(f"There may be more: add --after {page[-1].id!r}.")
    return output.OK


async def put_command(app: App, args: Namespace) -> int:
    payload, text = read_payload(args.payload), join_expression(args.expression)
    is_time = re.match(r"\s*\d{4}-\d", text)  # no cron expression starts like a date
    schedule = read_time_as_typed(text, "EXPR") if is_time else text
    starts = None if args.starts is None else read_time_as_typed(args.starts, "--starts")
    ends = None if args.ends is None else read_time_as_typed(args.ends, "--ends")
    env = await load_env_and_store(app, args, create=True)
    await app.handler.schedules.put(
        args.task,
        args.schedule_id,
        schedule,
        timezone=args.timezone,
        payload=payload,
        starts=starts,
        ends=ends,
        env=env,
    )
    stored = await find_schedule(app.handler, args.task, args.schedule_id, env)
    if args.json:
        output.show_json(_schedule_data(stored, app.handler))
    else:
        output.show_table([_schedule_row(stored)])
    return output.OK


async def delete_command(app: App, args: Namespace) -> int:
    env = await load_env_and_store(app, args, create=False)
    if not await app.handler.schedules.delete(args.task, args.schedule_id, env=env):
        raise _no_such_schedule(args.task, args.schedule_id)
    return _confirm(args, "Deleted", store_name(app.handler, env), deleted=True)


async def _note_stored_schedules(handler: CronHandler[Any], args: Namespace, env: Any) -> None:
    """After finding no runs: say so if the command left out those of stored schedules."""
    if args.schedule_id is None and args.task in await handler.schedules.tasks(env=env):
        output.note("For the runs of a stored schedule, add --schedule-id.")


async def find_schedule(handler: CronHandler[Any], task: str, id: str, env: Any) -> StoredSchedule:
    """The stored schedule with this id that the task runs for, or a ValidationError."""
    owner = handler.view.task(task).origin if task in handler.tasks else task
    stored = await handler.schedules.get(owner, id, env=env)
    if stored is None:
        raise _no_such_schedule(task, id)
    return stored


def _no_such_schedule(task: str, id: str) -> ValidationError:
    return ValidationError(
        f"{task!r} has no stored schedule {id!r}. `cronroute schedules list` shows them."
    )


def _confirm(args: Namespace, verb: str, store: str, **facts: object) -> int:
    task, schedule_id = args.task, args.schedule_id
    if args.json:
        output.show_json({"task": task, "schedule_id": schedule_id, **facts, "store": store})
    else:
        part = "" if schedule_id is None else f"the schedule {schedule_id!r} of "
        output.show(f"{verb} {part}{task!r} in {store}.")
    return output.OK


def _schedule_data(stored: StoredSchedule, handler: CronHandler[Any]) -> dict[str, Any]:
    return AsJson(handler).schedule(stored) | {"description": stored.schedule.describe()}


def _schedule_row(stored: StoredSchedule) -> output.Row:
    upcoming = output.format_time(stored.next_run) or "none left"
    notes = stored.pause and stored.pause.reason, stored.waiting and f"waiting: {stored.waiting}"
    problems = (f"{each.task} is {each.kind}: {problem_lines(each)[0]}" for each in stored.problems)
    return {
        "ID": stored.id,
        "SCHEDULE": stored.schedule.expression,
        "WHEN": stored.schedule.describe(),
        "STARTS": output.format_time(stored.starts),
        "ENDS": output.format_time(stored.ends),
        "NEXT RUN": "paused" if stored.paused else upcoming,
        "NOTE": [*filter(None, notes), *problems],
    }


def show_runs(runs: Sequence[Run], zone: tzinfo, *, with_replica: bool = False) -> None:
    """Print a table of runs, with their times in `zone`."""
    seconds = any(run.scheduled_at.second for run in runs)
    output.show_table(
        {
            "TIME": output.format_time(run.scheduled_at.astimezone(zone), seconds=seconds),
            "TASK": run.task,
            "SCHEDULE ID": run.schedule_id,
            "EVENT": _cause(run),
            "REPLICA": run.replica if with_replica else None,
            "RETRY AT": output.format_time(run.retry_at and run.retry_at.astimezone(zone)),
            "OUTCOME": outcome_lines(run),
        }
        for run in runs
    )


def _cause(run: Run) -> str:
    if run.source == "cron":
        return ""
    return run.event if run.source == "rerun" else f"{run.source} {run.event}"


def outcome_lines(run: Run) -> list[str]:
    """Such as "failed in 1.2 s: OSError: disk full", and then any more lines of the error."""
    text = outcome(replace(run, reason=None))
    return f"{text}: {run.reason}".splitlines() if run.reason else [text]


def show_runs_as_json(runs: Sequence[Run], handler: CronHandler[Any]) -> None:
    output.show_json(list(map(AsJson(handler).run, runs)))


def problem_lines(problem: Problem) -> list[str]:
    """What is wrong, with all the lines of a failure's error."""
    if problem.kind == "failing" and problem.run:
        return outcome_lines(problem.run)
    return [problem.detail]

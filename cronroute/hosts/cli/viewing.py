"""`list` and `history`. Neither creates a store."""

import asyncio
from argparse import Namespace
from contextlib import suppress
from datetime import UTC, datetime, tzinfo

from cronroute.errors import ValidationError
from cronroute.hosts.cli import output
from cronroute.hosts.cli.loading import App, load_app, load_env
from cronroute.hosts.cli.runs import as_data, show_runs
from cronroute.hosts.cli.storage import attach_store, store_name
from cronroute.hosts.cli.values import read_time
from cronroute.hosts.overview import TaskView, overview
from cronroute.runtime.arguments import seconds


def list_command(args: Namespace) -> int:
    output.reserve_stdout()
    return asyncio.run(_list(load_app(args.app), args))


async def _list(app: App, args: Namespace) -> int:
    env = await load_env(args.env)
    await attach_store(app, args, writes=False)
    views = await overview(app.handler, env)
    if args.json:
        output.show_json([_view_data(view) for view in views])
    elif views:
        heads = "TASK", "SCHEDULE", "WHEN", "AFTER", "NEXT RUN", "LAST RUN"
        output.show_table(heads, [_view_row(view, app.handler.timezone) for view in views])
    else:
        output.note("The handler has no tasks.")
    return output.OK


def _view_data(view: TaskView) -> dict[str, object]:
    data = view._asdict()
    data["last_run"] = next(map(as_data, data.pop("recent")), None)
    return data


def _view_row(view: TaskView, zone: tzinfo) -> tuple[str, ...]:
    when, last = view.description, ""
    if view.timezone not in (None, "UTC"):
        when += f" ({view.timezone})"
    if (events := ", ".join(view.events)) not in when:
        when += f"; on {events}"
    for run in view.recent:
        at = run.scheduled_at.astimezone(view.next_run.tzinfo if view.next_run else zone)
        last = f"{run.status}, {output.clock(at)}"
    after = ", ".join(view.after)
    return view.name, view.schedule or "", when, after, output.clock(view.next_run), last


def history_command(args: Namespace) -> int:
    output.reserve_stdout()
    return asyncio.run(_history(load_app(args.app), args))


async def _history(app: App, args: Namespace) -> int:
    handler, env = app.handler, await load_env(args.env)
    await attach_store(app, args, writes=False)
    if handler.store is None:
        raise ValidationError("A store of none keeps no history. Name the one that the runs used.")
    runs = await handler.history(
        args.task,
        status=args.status,
        source=args.source,
        since=_time_or_age(args.since, "--since", handler.timezone, args.started),
        until=_time_or_age(args.until, "--until", handler.timezone, args.started),
        limit=args.limit,
        env=env,
    )
    # A task that has been removed still has its history.
    if args.task is not None and not await handler.history(args.task, limit=1, env=env):
        handler.view.task(args.task)
    if args.json:
        output.show_json([as_data(run) for run in runs])
    elif runs:
        show_runs(runs, handler.timezone)
    else:
        output.note(f"Found no runs in {store_name(handler, env)}.")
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

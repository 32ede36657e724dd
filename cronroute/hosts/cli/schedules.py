"""`schedules list`, `put` and `delete`: the schedules that live in the store."""

from __future__ import annotations

import asyncio
import re
from argparse import Namespace
from datetime import UTC
from typing import TYPE_CHECKING, Any

from cronroute.errors import ValidationError
from cronroute.handler import CronHandler
from cronroute.hosts.cli import output
from cronroute.hosts.cli.controlling import load_app_with_task
from cronroute.hosts.cli.storage import load_env_and_store
from cronroute.hosts.cli.values import join_expression, read_payload, read_time_as_typed
from cronroute.schedule.text import quote
from cronroute.schedule.zones import zone_name

if TYPE_CHECKING:
    from cronroute import StoredSchedule


def list_command(args: Namespace) -> int:
    """Print a page of a task's stored schedules."""
    app = load_app_with_task(args)

    async def read_page() -> list[StoredSchedule]:
        env = await load_env_and_store(app, args, create=False, needed_for="schedules")
        return await app.handler.schedules.list(
            args.task, after=args.after, limit=args.limit, prefix=args.prefix, env=env
        )

    page = asyncio.run(read_page())
    if args.json:
        output.show_json(list(map(_schedule_data, page)))
    elif page:
        _show_schedules(page)
    else:
        output.note(f"Found no stored schedules of {args.task!r}.")
    if len(page) == args.limit:
        output.note(f"There may be more: add --after {page[-1].id!r}.")
    return output.OK


def put_command(args: Namespace) -> int:
    """Add or change a stored schedule, and print it."""
    payload, text = read_payload(args.payload), join_expression(args.expression)
    is_time = re.match(r"\s*\d{4}-\d", text)  # no cron expression starts like a date
    schedule = read_time_as_typed(text, "EXPR") if is_time else text
    app = load_app_with_task(args)

    async def put() -> StoredSchedule:
        env = await load_env_and_store(app, args, create=True, needed_for="schedules")
        await app.handler.schedules.put(
            args.task, args.id, schedule, timezone=args.timezone, payload=payload, env=env
        )
        return await find_schedule(app.handler, args.task, args.id, env)

    stored = asyncio.run(put())
    if args.json:
        output.show_json(_schedule_data(stored))
    else:
        _show_schedules([stored])
    return output.OK


def delete_command(args: Namespace) -> int:
    """Delete a stored schedule, with its history."""
    app = load_app_with_task(args)

    async def delete() -> None:
        env = await load_env_and_store(app, args, create=False, needed_for="schedules")
        await find_schedule(app.handler, args.task, args.id, env)
        await app.handler.schedules.delete(args.task, args.id, env=env)

    asyncio.run(delete())
    if args.json:
        output.show_json({"task": args.task, "schedule_id": args.id, "deleted": True})
    else:
        output.show(f"Deleted the schedule {args.id!r} of {args.task!r}.")
    return output.OK


async def find_schedule(handler: CronHandler[Any], task: str, id: str, env: Any) -> StoredSchedule:
    """The task's stored schedule with this id, or a ValidationError."""
    stored = await handler.schedules.get(task, id, env=env)
    if stored is None:
        raise ValidationError(
            f"{task!r} has no stored schedule {quote(id)}. `cronroute schedules list` shows them."
        )
    return stored


def _schedule_data(stored: StoredSchedule) -> dict[str, Any]:
    return {
        "id": stored.id,
        "schedule": stored.schedule.expression,
        "description": stored.schedule.describe(),
        "timezone": zone_name(stored.schedule.timezone or UTC),
        "payload": stored.payload,
        "paused": stored.paused,
        "next_run": stored.next_run,
    }


def _show_schedules(page: list[StoredSchedule]) -> None:
    rows = [
        (
            each.id,
            each.schedule.expression,
            each.schedule.describe(),
            "paused" if each.paused else output.format_time(each.next_run) or "none left",
        )
        for each in page
    ]
    output.show_table(("ID", "SCHEDULE", "WHEN", "NEXT RUN"), rows)

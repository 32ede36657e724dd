"""Runs a handler's real runner over any stretch of virtual time."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from cronroute import StoredSchedule
from cronroute.core.report import Run
from cronroute.errors import ValidationError
from cronroute.handler import CronHandler
from cronroute.stores.memory import MemoryStore
from cronroute.stores.source import simulated_store
from cronroute.testing.virtual_time import run_virtual

GRACE = timedelta(days=7)  # for tasks that still run at the end


def simulate(
    handler: CronHandler[Any], start: datetime, end: datetime, env: Any = None
) -> list[Run]:
    """Every run for the instants from `start` up to, but not including, `end`, oldest first.

    The tasks really run. Their stores don't: an empty MemoryStore stands in for them all. It gets
    a copy of the stored schedules if the handler's store is a MemoryStore, or the handler has been
    used to put any.
    A naive datetime is wall time in the handler's zone.
    """
    if not (isinstance(start, datetime) and isinstance(end, datetime)):
        raise ValidationError("simulate(handler, start, end) takes two datetimes.")
    zone = handler.timezone
    start, end = ((t if t.tzinfo else t.replace(tzinfo=zone)).astimezone(UTC) for t in (start, end))
    if end < start:
        raise ValidationError(f"The end, {end}, is before the start, {start}.")
    runs: list[Run] = []
    stored = list(_stored_schedules(handler, env))

    async def serve() -> None:
        simulated_store.set(MemoryStore())
        for task, each in stored:
            first, last = max(start, each.starts or start), min(end, each.ends or end)
            if task in handler.tasks and first < last and any(each.schedule.between(first, last)):
                options = {"payload": each.payload, "starts": each.starts, "ends": each.ends}
                await handler.schedules.put(task, each.id, each.schedule, **options)
                if each.paused:
                    await handler.pause(task, schedule_id=each.id)
        await handler.serve(
            env, grace=GRACE, until=end, on_report=lambda report: runs.extend(report.all_runs())
        )

    run_virtual(serve(), start - timedelta(microseconds=1))
    return sorted(runs, key=lambda run: run.scheduled_at)


def _stored_schedules(handler: CronHandler[Any], env: Any) -> Iterator[tuple[str, StoredSchedule]]:
    # Any other store may well be production's, which a test must not need.
    is_local = isinstance(handler.store, MemoryStore) or handler.schedules.has_been_put
    if handler.store is None or not is_local:
        return
    for task in handler.sync.schedules.tasks(env=env):
        after = None
        while page := handler.sync.schedules.list(task, after=after, limit=1000, env=env):
            yield from ((task, each) for each in page)
            after = page[-1].id

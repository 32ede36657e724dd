"""Runs a handler's real runner over any stretch of virtual time."""

from datetime import UTC, datetime, timedelta
from typing import Any

from cronroute.core.report import Run
from cronroute.errors import ValidationError
from cronroute.handler import CronHandler
from cronroute.stores.memory import MemoryStore
from cronroute.testing.virtual_time import run_virtual

GRACE = timedelta(days=7)  # for tasks that still run at the end


def simulate(
    handler: CronHandler[Any], start: datetime, end: datetime, env: Any = None
) -> list[Run]:
    """Every run for the instants from `start` up to, but not including, `end`, oldest first.

    The tasks really run. Their stores don't: an empty MemoryStore stands in for them all.
    A naive datetime is wall time in the handler's zone.
    """
    if not (isinstance(start, datetime) and isinstance(end, datetime)):
        raise ValidationError("simulate(handler, start, end) takes two datetimes.")
    zone = handler.timezone
    start, end = ((t if t.tzinfo else t.replace(tzinfo=zone)).astimezone(UTC) for t in (start, end))
    if end < start:
        raise ValidationError(f"The end, {end}, is before the start, {start}.")
    store = MemoryStore()
    runs: list[Run] = []
    serving = handler.serve(
        env, grace=GRACE, until=end, on_report=lambda report: runs.extend(report.all_runs())
    )
    run_virtual(serving, start - timedelta(microseconds=1), stand_in=store)
    return sorted(runs, key=lambda run: run.scheduled_at)

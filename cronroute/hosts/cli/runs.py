"""Prints runs, as a table or as JSON."""

import json
from argparse import Namespace
from collections.abc import Awaitable, Sequence
from dataclasses import fields
from datetime import tzinfo
from typing import Any

from cronroute.core.report import Report, Run, outcome, report_of
from cronroute.handler import CronHandler
from cronroute.hosts.cli import output

_JSON_FIELDS = [field.name for field in fields(Run) if field.name not in ("error", "cursor")]


async def show_report(
    call: Awaitable[Report], handler: CronHandler[Any], args: Namespace, zone: tzinfo
) -> Report:
    """Await a handler's call, print its runs as `--json` and `--quiet` ask, and return them."""
    report = await report_of(call)
    runs = report.all_runs()
    if args.json:
        output.show_json([run_data(run, handler) for run in runs])
    elif not args.quiet or not report.ok or report.deferred:
        if runs:
            show_runs(runs, zone)
        else:
            output.show(str(report))
    lacks_result = any("upstream=True" in (run.reason or "") for run in report.failures)
    if lacks_result and not getattr(args, "upstream", True):
        output.note("To run its dependencies first, add --upstream.")
    return report


def show_runs(runs: Sequence[Run], zone: tzinfo) -> None:
    """Print a table of runs, with their times in `zone`."""
    seconds = any(run.scheduled_at.second for run in runs)
    rows = [
        (
            output.format_time(run.scheduled_at.astimezone(zone), seconds=seconds),
            run.task,
            _cause(run),
            outcome(run),
        )
        for run in runs
    ]
    output.show_table(("TIME", "TASK", "EVENT", "OUTCOME"), rows)


def _cause(run: Run) -> str:
    if run.source == "cron":
        return ""
    return run.event if run.source == "rerun" else f"{run.source} {run.event}"


def run_data(run: Run, handler: CronHandler[Any]) -> dict[str, Any]:
    """A run as JSON data. A result may hold secrets, so it is null without `keep_result=True`."""
    data = {name: getattr(run, name) for name in _JSON_FIELDS}
    task = handler.tasks.get(run.task)
    result = run.result if task and task.keep_result else None
    try:
        data["result"] = json.loads(json.dumps(result, allow_nan=False))
    except (TypeError, ValueError, RecursionError):  # history keeps no such result either
        data["result"] = None
    return data

"""Runs, as a table and as JSON."""

import json
from collections.abc import Sequence
from dataclasses import fields
from datetime import tzinfo
from typing import Any

from cronroute.core.report import Run, outcome
from cronroute.hosts.cli import output

_FIELDS = [field.name for field in fields(Run) if field.name not in ("error", "cursor")]


def show_runs(runs: Sequence[Run], zone: tzinfo) -> None:
    seconds = any(run.scheduled_at.second for run in runs)
    rows = [
        (
            output.clock(run.scheduled_at.astimezone(zone), seconds=seconds),
            run.task,
            "" if run.source == "cron" else f"{run.source} {run.event}",
            outcome(run),
        )
        for run in runs
    ]
    output.show_table(("TIME", "TASK", "EVENT", "OUTCOME"), rows)


def as_data(run: Run) -> dict[str, Any]:
    data = {name: getattr(run, name) for name in _FIELDS}
    try:
        data["result"] = json.loads(json.dumps(run.result, allow_nan=False))
    except (TypeError, ValueError, RecursionError):  # as in history
        data["result"] = None
    return data

"""Tasks, runs, problems and stored schedules, as the command line and the web app give them."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

from cronroute import CronHandler, Health, Paused, Problem, Run, Status, StoredSchedule
from cronroute.runtime.clock import clock
from cronroute.schedule import describe_cron, zone_name
from cronroute.view import TaskInfo

Json = dict[str, Any]  # it may hold datetimes, which each host writes in ISO 8601

FAR_FUTURE = 2**33  # in the year 2242
WENT_WRONG = Status.FAILED, Status.LOST, Status.MISSED, Status.CANCELLED


class TaskView(NamedTuple):
    """One task, in the words and times that a person reads."""

    name: str
    schedule: str | None  # the expression, without its zone
    description: str
    timezone: str | None
    after: tuple[str, ...]
    events: tuple[str, ...]  # each is "source name"
    next_run: datetime | None  # in the task's zone
    recent: list[Run]  # newest first


async def overview(handler: CronHandler[Any], names: list[str], env: Any) -> list[TaskView]:
    """These tasks, each with its latest run if the handler has a store."""
    nodes = [handler.view.task(name) for name in names]
    runs = {} if handler.store is None else await handler.latest_runs(names, env=env)
    now = datetime.fromtimestamp(clock().time(), UTC)
    return [view_of(node, now, runs.get(node.name, [])) for node in nodes]


def view_of(node: TaskInfo, now: datetime, recent: list[Run]) -> TaskView:
    """Describe one task, with its first run at or after `now`."""
    schedule = node.task.schedule
    events = tuple(f"{each.source} {each.name}" for each in node.task.listeners)
    expression = zone = None
    if schedule is not None:
        expression = schedule.expression
        zone = zone_name(schedule.timezone or UTC)
        description = describe_cron(expression)
    elif node.follows:
        description = f"After {', '.join(node.after)}"
    else:
        description = f"On {', '.join(events)}" if events else "Only when fired"
    instant = next(node.instants(math.ceil(now.timestamp()), FAR_FUTURE, forward=True), None)
    next_run = None if instant is None else datetime.fromtimestamp(instant, node.timezone)
    return TaskView(node.name, expression, description, zone, node.after, events, next_run, recent)


@dataclass(repr=False)
class AsJson:
    handler: CronHandler[Any]
    redact: Callable[[str], str] = str  # hides the secrets that a host knows by value

    def task(self, view: TaskView) -> Json:
        data = view._asdict()
        last_run = next(map(self.run, data.pop("recent")), None)
        return data | {"last_run": last_run}

    def run(self, run: Run) -> Json:
        """Without `keep_result`, a result may be a secret for a dependent, and is left out."""
        task = self.handler.tasks.get(run.task)
        result = self._without_secrets(run.result) if task and task.keep_result else None
        # JavaScript rounds long numbers as it parses them, so the page shows the text.
        text = json.dumps(result, ensure_ascii=False, separators=(",", ":"))
        return replace(run, result=None).to_dict() | {
            "reason": run.reason and self.redact(run.reason),
            "result": result,
            "result_text": None if result is None else text,
        }

    def health(self, health: Health) -> Json:
        return {
            "ok": health.ok,
            "problems": list(map(self.problem, health.problems)),
            "paused": {task: self.pause(pause) for task, pause in health.paused.items()},
            "running": sorted(health.running),
        }

    def problem(self, problem: Problem) -> Json:
        return {
            "task": problem.task,
            "schedule_id": problem.schedule_id,
            "kind": problem.kind,
            "since": problem.since,
            "detail": self.redact(problem.detail),
            "run": problem.run and self.run(problem.run),
        }

    def pause(self, pause: Paused) -> Json:
        return {"since": pause.since, "reason": pause.reason and self.redact(pause.reason)}

    def schedule(self, stored: StoredSchedule) -> Json:
        return {
            "id": stored.id,
            "schedule": stored.schedule.expression,
            "description": describe_cron(stored.schedule.expression),
            "timezone": zone_name(stored.schedule.timezone or UTC),
            "payload": self._without_secrets(stored.payload),
            "starts": stored.starts,
            "ends": stored.ends,
            "paused": stored.paused,
            "pause": stored.pause and self.pause(stored.pause),
            "next_run": stored.next_run,
            "waiting": stored.waiting and self.redact(stored.waiting),
            "problems": list(map(self.problem, stored.problems)),
        }

    def _without_secrets(self, value: Any) -> Any:
        """None if the value isn't JSON."""
        try:
            return json.loads(self.redact(json.dumps(value, allow_nan=False)))
        except Exception:  # encoding may run any code
            return None

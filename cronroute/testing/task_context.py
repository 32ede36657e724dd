"""A `ctx` for calling one task's function in a unit test, with no handler and no store."""

import asyncio
import inspect
from collections.abc import Awaitable, Mapping
from datetime import UTC, datetime
from typing import Any

from cronroute.core.context import Context
from cronroute.core.node import Node
from cronroute.core.occurrence import Occurrence
from cronroute.core.report import Status
from cronroute.core.stack import Stack
from cronroute.core.task import Task
from cronroute.core.task_run import TaskRun
from cronroute.core.triggers import Event, Tick
from cronroute.errors import ValidationError

TASK_NAME = "task"


class RecordingContext(Context[Any]):
    """What `context()` returns: a real Context that also shows what the task set in motion.

    Attributes:
        emitted: The events that the task sent with `ctx.emit`, in order. Nothing runs for them.
        background: What an async task passed to `ctx.wait_until`, already started. Finish it with
            `await asyncio.gather(*ctx.background)`. A sync task's work runs before the call to
            `wait_until` returns.
    """

    def __init__(self, occurrence: Occurrence, node: Node) -> None:
        super().__init__(TaskRun(occurrence, node))
        occurrence.background = _Recorder()
        self.emitted: list[Event] = []
        self.background: list[asyncio.Task[Any]] = []


class _Recorder:
    def emit(self, ctx: Any, event: Event, has_id: bool, delay: float) -> None:
        ctx.emitted.append(event)

    def wait_until(self, ctx: Any, work: Awaitable[Any]) -> None:
        if not inspect.isawaitable(work):
            raise ValidationError(f"wait_until takes an awaitable, not {work!r:.60}.")

        async def finish() -> Any:
            return await work

        if loop := asyncio._get_running_loop():
            ctx.background.append(loop.create_task(finish()))
        else:
            asyncio.run(finish())


def context(
    *,
    at: datetime | None = None,
    env: Any = None,
    results: Mapping[str, Any] | None = None,
    payload: Any = None,
) -> RecordingContext:
    """Make a `ctx` to call a task's function with. No middleware runs.

    To try another case, set an attribute: `ctx.attempt = 2`, `ctx.last_success = yesterday`,
    `ctx.trigger = Event(...)`. Call `ctx.cancelled.set()` to act out a timeout.

    Args:
        at: Becomes `ctx.scheduled_at`, and `ctx.local_time` keeps its zone. A naive one is UTC.
            The default is now.
        env: Becomes `ctx.env`.
        results: What each dependency returned, by name. It fills `ctx.results` and `ctx.runs`.
        payload: Becomes `ctx.trigger.payload`, as when the task is fired. Without one, the
            trigger is a Tick.

    Raises:
        ValidationError: `at` is no datetime, or `results` doesn't map names to values.

    Example:
        >>> def publish(ctx):
        ...     return f"{len(ctx.results['fetch'])} orders on {ctx.local_time:%A}"
        >>> publish(context(at=datetime(2027, 1, 4), results={"fetch": ["a", "b"]}))
        '2 orders on Monday'
    """
    results = {} if results is None else results
    if not isinstance(results, Mapping) or not all(isinstance(name, str) for name in results):
        raise ValidationError('results= maps task names to what they returned: {"fetch": 7}.')
    tick = Tick(at=at)
    instant = int(tick.at.timestamp())
    if payload is None:
        occurrence = Occurrence.of_instant(tick, instant, env)
    else:
        occurrence = Occurrence.of_fire(payload, instant, env)
    for name, result in results.items():
        occurrence.runs[name] = run = occurrence.new_run(name, Status.SUCCEEDED)
        occurrence.results[name] = run.result = result
        run.attempts = 1
    zone = (at and at.tzinfo) or UTC
    node = Node(TASK_NAME, Task(lambda: None), Stack((), ()), zone, is_limited=False)
    node.dependencies = dict.fromkeys(results, context)
    return RecordingContext(occurrence, node)

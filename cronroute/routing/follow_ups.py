"""Work that a task starts and the call waits for: emitted events and background awaitables."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine
from itertools import count
from typing import TYPE_CHECKING, Any

from cronroute.errors import EmitLoop, ValidationError
from cronroute.routing.report import Report, one_line
from cronroute.routing.slots import leave_slot
from cronroute.routing.triggers import Event
from cronroute.routing.verdict import Verdict
from cronroute.runtime.tasks import cancel_and_wait, is_cancelling

if TYPE_CHECKING:
    from cronroute.routing.dispatch import Dispatch

DEPTH_LIMIT = 10

log = logging.getLogger("cronroute")


class FollowUps:
    def __init__(self, dispatch: Dispatch) -> None:
        self._dispatch = dispatch
        self._tasks: list[asyncio.Task[Report]] = []
        self._numbers = count(1)
        self._open = True

    def emit(self, event: Event, delay: float) -> None:
        dispatch = self._dispatch
        chain = (*dispatch.chain, f"{event.source}/{event.name}")
        if len(chain) > DEPTH_LIMIT:
            raise EmitLoop(
                f"Events have emitted events past the depth limit of {DEPTH_LIMIT}:"
                f" {one_line(' -> '.join(chain))}. Is this a loop?"
            )
        trace_id = f"{dispatch.trace_id}.{next(self._numbers)}"

        async def deliver() -> Report:
            leave_slot()
            await asyncio.sleep(delay)
            return await dispatch.pipeline.event(event, dispatch.env, trace_id, chain)

        self._start(deliver)

    def wait_until(self, task: str, work: Awaitable[Any]) -> None:
        if not inspect.isawaitable(work):
            raise ValidationError(f"wait_until takes an awaitable, not {work!r:.60}.")

        async def watch() -> Report:
            try:
                await work
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if is_cancelling():
                    raise
                log.error("%r: its background work failed", task, exc_info=error)
                verdict = Verdict.failure(error, "its background work raised ")
                return Report({task: self._dispatch.new_run(task, *verdict)})
            return Report()

        self._start(watch)

    def _start(self, work: Callable[[], Coroutine[Any, Any, Report]]) -> None:
        if not self._open:
            raise ValidationError("This run's call has ended, so nothing would wait for the work.")
        loop = self._dispatch.loop
        if asyncio._get_running_loop() is loop:
            self._tasks.append(loop.create_task(work()))
        else:
            loop.call_soon_threadsafe(self._start, work)

    async def finish(self, report: Report) -> None:
        for task in self._tasks:  # it may grow meanwhile
            if follow_up := await task:
                report.follow_ups.append(follow_up)

    async def close(self) -> None:
        self._open = False
        await cancel_and_wait(self._tasks)

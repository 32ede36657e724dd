"""Work that a task starts and the call waits for: emitted events and background awaitables."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from itertools import count
from typing import TYPE_CHECKING, Any

from cronroute.core.report import Report, one_line
from cronroute.core.slots import leave_slot
from cronroute.core.triggers import Event
from cronroute.core.verdict import Verdict
from cronroute.errors import EmitLoop, ValidationError
from cronroute.fleet.rows import digest
from cronroute.runtime.tasks import cancel_and_wait

if TYPE_CHECKING:
    from cronroute.core.context import Context
    from cronroute.core.dispatch import Dispatch

DEPTH_LIMIT = 10

log = logging.getLogger("cronroute")


class FollowUps:
    def __init__(self, dispatch: Dispatch) -> None:
        self._dispatch = dispatch
        self.starters: dict[str, int] = {}  # by task: how much of what it started is yet to succeed
        self._tasks: list[tuple[str, asyncio.Task[Report]]] = []
        self._emitted: dict[str, Counter[int]] = {}  # by content: how many times in each attempt
        self._numbers = count(1)
        self._open = True

    def emit(
        self, ctx: Context[Any], source: str, name: str, payload: Any, id: str | None, delay: float
    ) -> None:
        dispatch = self._dispatch
        event = Event(source, name, payload, id=id)
        chain = (*dispatch.chain, f"{source}/{name}")
        if len(chain) > DEPTH_LIMIT:
            raise EmitLoop(
                f"Events have emitted events past the depth limit of {DEPTH_LIMIT}:"
                f" {one_line(' -> '.join(chain))}. Is this a loop?"
            )
        if id is None and (content := _content(ctx, event)):
            # The same id on each attempt and redelivery, so that what has succeeded isn't repeated.
            times = self._emitted.setdefault(content, Counter())
            sent_before = max(times.values(), default=0)
            times[ctx.attempt] += 1
            if times[ctx.attempt] <= sent_before:
                return
            event = Event(source, name, payload, id=f"{content}.{times[ctx.attempt]}")
        trace_id = f"{dispatch.trace_id}.{next(self._numbers)}"

        async def deliver() -> Report:
            leave_slot()
            await asyncio.sleep(delay)
            return await dispatch.pipeline.event(event, dispatch.env, trace_id, chain)

        self._start(ctx.task, deliver)

    def wait_until(self, task: str, work: Awaitable[Any]) -> None:
        if not inspect.isawaitable(work):
            raise ValidationError(f"wait_until takes an awaitable, not {work!r:.60}.")

        async def watch() -> Report:
            try:
                await work
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if not self._open:
                    raise
                log.error("%r: its background work failed", task, exc_info=error)
                verdict = Verdict.failure(error, "its background work raised ")
                return Report({task: self._dispatch.new_run(task, *verdict)})
            return Report()

        self._start(task, watch)

    def _start(self, task: str, work: Callable[[], Coroutine[Any, Any, Report]]) -> None:
        if not self._open:
            raise ValidationError("This run's call has ended, so nothing would wait for the work.")
        loop = self._dispatch.loop
        if asyncio._get_running_loop() is loop:
            self._tasks.append((task, loop.create_task(work())))
            self.starters[task] = self.starters.get(task, 0) + 1
        else:
            loop.call_soon_threadsafe(self._start, task, work)

    async def finish(self, report: Report) -> None:
        for task, work in self._tasks:  # it may grow meanwhile
            await asyncio.wait([work])  # only close() cancels it
            if follow_up := work.result():
                report.follow_ups.append(follow_up)
                report.deferred |= follow_up.deferred
            self.starters[task] -= follow_up.ok and not follow_up.deferred

    async def close(self) -> None:
        self._open = False
        await cancel_and_wait(work for _, work in self._tasks)


def _content(ctx: Context[Any], event: Event) -> str | None:
    try:
        return digest(ctx.idempotency_key, event.source, event.name, event.payload)
    except (TypeError, ValueError, RecursionError):  # the payload isn't JSON
        return None

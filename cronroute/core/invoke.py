"""The innermost layer: calls the task's function, on the loop, in a thread or in a process."""

import asyncio
import contextvars
import inspect
from typing import Any

from cronroute.core.context import Context
from cronroute.core.task import Task
from cronroute.fleet.leases import lost
from cronroute.runtime.clock import HAS_THREADS, clock
from cronroute.runtime.threads import Threads

MOMENT = 0.05  # for a thread that heeds ctx.cancelled to end, so that its key is free at once

threads = Threads()


async def invoke(ctx: Context[Any]) -> Any:
    task = ctx._job.node.task
    try:
        if task.isolate:
            from cronroute.core.isolation import run_isolated

            return await run_isolated(task, ctx, threads)
        if task.is_async:
            return await task.call(ctx)
        if HAS_THREADS:
            ctx._thread = threads.submit(contextvars.copy_context().run, _attempt, task, ctx)
            result, error = await clock().join(ctx._thread)
            if error is not None:
                raise error
        else:
            result = task.call(ctx)
        return await result if inspect.isawaitable(result) else result
    except asyncio.CancelledError:
        ctx.cancelled.set()
        if (thread := ctx._busy_thread()) and not thread.cancel():
            ending = clock().join(thread)
            await asyncio.wait([ending], timeout=MOMENT)
            ending.cancel()
        if ctx._lock_lost:
            raise lost(ctx.task) from None
        raise


def _attempt(task: Task, ctx: Context[Any]) -> tuple[Any, BaseException | None]:
    # As a value, since futures refuse or translate some errors, such as StopIteration.
    try:
        return task.call(ctx), None
    except BaseException as error:
        return None, error

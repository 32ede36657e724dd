"""The innermost layer: calls the task's function, on the loop, in a thread or in a process."""

import asyncio
import contextvars
import inspect
from typing import Any

from cronroute.ledger.leases import lost
from cronroute.routing.context import Context
from cronroute.routing.task import Task
from cronroute.runtime.threads import Threads
from cronroute.runtime.world import HAS_THREADS, world

MOMENT = 0.05  # for a thread that heeds ctx.cancelled to end, so that its key is free at once

threads = Threads()


async def invoke(ctx: Context[Any]) -> Any:
    task = ctx._job.node.task
    try:
        if task.isolate:
            from cronroute.routing.isolation import run_isolated

            return await run_isolated(task, ctx, threads)
        if task.is_async:
            return await task.call(ctx)
        if HAS_THREADS:
            ctx._thread = threads.submit(contextvars.copy_context().run, _attempt, task, ctx)
            result, error = await world().join(ctx._thread)
            if error is not None:
                raise error
        else:
            result = task.call(ctx)
        return await result if inspect.isawaitable(result) else result
    except asyncio.CancelledError:
        ctx.cancelled.set()
        if (thread := ctx._busy_thread()) and not thread.cancel():
            ending = world().join(thread)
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

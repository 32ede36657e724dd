"""The innermost layer: calls the task's function on the loop, in a thread or in a child process."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import Any

from cronroute.core.context import Context, detached_context
from cronroute.core.signature import name_of
from cronroute.core.task import Task
from cronroute.core.task_run import TaskRun, task_run_of
from cronroute.errors import ValidationError
from cronroute.runtime.clock import clock
from cronroute.runtime.django import recover_async_connection
from cronroute.runtime.threads import HAS_THREADS
from cronroute.runtime.user_code import result_of, start_in_thread, task_threads

# Seconds for a thread that heeds ctx.cancelled to end, so that its key is free at once.
THREAD_EXIT_GRACE = 0.05

_SENT_TO_CHILD = (
    *("task", "scheduled_at", "local_time", "trigger", "trace_id", "idempotency_key", "env"),
    *("attempt", "resumed", "lease", "last_success", "results", "runs", "schedule_id"),
)


async def invoke(ctx: Context[Any]) -> Any:
    """One attempt."""
    task_run = task_run_of(ctx)
    task = task_run.node.task
    if task_run.has_called or (task_run.place is None and task_run.node.needs_place):
        await task_run.begin_attempt()  # middleware has made it wait
    task_run.has_called = True
    try:
        if task.is_async and not task.isolate:
            if ctx.scopes:
                return await _await_in_scopes(partial(task.call, ctx), ctx)
            return await task.call(ctx)
        result = await (_in_child(task, ctx) if task.isolate else _in_thread(task_run, ctx))
        if result is not None and inspect.isawaitable(result):  # it only wrapped an async function
            if task_run.place and not task_run.place.places.limits_all:
                task_run.release_place()
            return await _await_in_scopes(lambda: result, ctx)
        return result
    except asyncio.CancelledError:
        ctx.cancelled.set()
        if task_run.stopped_by is not None:
            raise task_run.stopped_by from None
        raise
    except Exception as error:
        if task.is_async and not task.isolate:
            await recover_async_connection(error)
        raise
    finally:
        if task_run.place:
            task_run.release_place()


async def _in_thread(task_run: TaskRun, ctx: Context[Any]) -> Any:
    call = partial(_call_in_scopes, task_run.node.task, ctx)
    if not HAS_THREADS:
        return call()
    task_run.thread = thread = start_in_thread(task_threads, call)
    try:
        ending = await clock().join(thread)
    except asyncio.CancelledError:
        flag = task_run.stop_flag
        flag.set()
        if thread.cancel():
            raise
        joined = clock().join(thread)
        await asyncio.wait([joined], timeout=THREAD_EXIT_GRACE)
        joined.cancel()
        if not thread.done() or flag.was_seen or task_run.stopped_by is None:
            raise
        task_run.was_interrupted = False  # it ran to its end unaware, so that is how it ended
        ending = thread.result()
    if ending[1] is None:
        task_run.thread = None
    return result_of(ending)


def _call_in_scopes(task: Task, ctx: Context[Any]) -> Any:
    if not ctx.scopes:
        return task.call(ctx)
    with ExitStack() as stack:
        for factory in ctx.scopes:
            scope = factory()
            if not hasattr(scope, "__enter__"):
                raise ValidationError(
                    f"{name_of(factory)}() gave a {type(scope).__name__}, but a sync task's scope"
                    " must work in a plain `with`."
                )
            stack.enter_context(scope)
        return task.call(ctx)


async def _await_in_scopes(start: Callable[[], Awaitable[Any]], ctx: Context[Any]) -> Any:
    async with AsyncExitStack() as stack:
        for factory in ctx.scopes:
            if hasattr(scope := factory(), "__aenter__"):
                await stack.enter_async_context(scope)
            else:
                stack.enter_context(scope)
        return await start()


async def _in_child(task: Task, ctx: Context[Any]) -> Any:
    from cronroute.runtime.child_process import call_in_child

    sent = ("scopes", *(_SENT_TO_CHILD if task.ctx_parameter else ()))
    parts = {name_of(task.fn): task.fn, **{f"ctx.{name}": getattr(ctx, name) for name in sent}}
    if task.ctx_parameter:  # pickle can't copy every error
        parts["ctx.runs"] = {name: run.without_error() for name, run in ctx.runs.items()}
    answer = await call_in_child(ctx.task, _child_entry, parts)
    if answer.notes or not answer.can_repeat:
        ctx.no_retry()
    if answer.error is not None:
        raise answer.error
    return answer.result


def _child_entry(parts: dict[str, Any], notes: list[str]) -> Any:
    """In the child: rebuild as much of `ctx` as was sent, and call the task."""
    (_, fn), *members = parts.items()
    ctx = detached_context({name.removeprefix("ctx."): value for name, value in members})
    task = Task(fn)
    try:
        result = task.call(ctx) if task.is_async else _call_in_scopes(task, ctx)
        if inspect.isawaitable(result):
            return asyncio.run(_await_in_scopes(lambda: result, ctx))
        return result
    finally:
        if not ctx.may_retry:
            notes.append("no_retry")

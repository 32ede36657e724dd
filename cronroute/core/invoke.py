"""The innermost layer: calls the task's function on the loop, in a thread or in a child process."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import Any

from cronroute.core.context import Context
from cronroute.core.signature import name_of
from cronroute.core.task import DEFAULT_CATCH_UP, Task
from cronroute.errors import NoFreePlace, ValidationError
from cronroute.runtime.clock import HAS_THREADS, clock
from cronroute.runtime.django import recover_async_connection
from cronroute.runtime.places import current_place
from cronroute.runtime.user_code import result_of, start_in_thread, task_threads

# Seconds for a thread that heeds ctx.cancelled to end, so that its key is free at once.
THREAD_EXIT_GRACE = 0.05

_SENT_TO_CHILD = (
    *("task", "scheduled_at", "local_time", "trigger", "trace_id", "idempotency_key", "env"),
    *("attempt", "lease", "last_success", "results", "runs", "schedule_id"),
)


async def invoke(ctx: Context[Any]) -> Any:
    """One attempt."""
    task = ctx.node.task
    try:
        if task.is_async and not task.isolate:
            if ctx.scopes:
                return await _await_in_scopes(partial(task.call, ctx), ctx)
            return await task.call(ctx)
        if ctx._place is None:
            await take_place(ctx)
        try:
            result = await (_in_child if task.isolate else _in_thread)(task, ctx)
        finally:
            if ctx._places and not ctx._places.limits_all:
                release_place(ctx)
        if result is not None and inspect.isawaitable(result):  # it only wrapped an async function
            return await _await_in_scopes(lambda: result, ctx)
        return result
    except asyncio.CancelledError:
        ctx.cancelled.set()
        if ctx._stopped_by is not None:
            raise ctx._stopped_by from None
        raise
    except Exception as error:
        if task.is_async and not task.isolate:
            await recover_async_connection(error)
        raise


async def take_place(ctx: Context[Any]) -> None:
    """Wait until the run has a place, if it needs one."""
    if ctx._places and ctx._place is None:
        try:
            with ctx.waiting():
                limit = ctx.node.catch_up or DEFAULT_CATCH_UP
                ctx._place = await ctx._places.take(ctx.task, limit)
        except NoFreePlace:
            if ctx.ticket:  # it is no failure if another replica has taken the task over
                await ctx.ticket.admit(ctx)
            raise
    if ctx._place:
        current_place.set(ctx._place)


def release_place(ctx: Context[Any]) -> None:
    """Give up the run's place. A thread that still runs keeps it until it ends."""
    place, ctx._place = ctx._place, None
    if place and ctx._thread and not ctx._thread.done():
        ctx._thread.add_done_callback(lambda _: place.release())
    elif place:
        place.release()


async def _in_thread(task: Task, ctx: Context[Any]) -> Any:
    if not HAS_THREADS:
        return _call_in_scopes(task, ctx)
    ctx._thread = thread = start_in_thread(task_threads, partial(_call_in_scopes, task, ctx))
    try:
        ending = await clock().join(thread)
    except asyncio.CancelledError:
        flag = ctx.cancelled
        flag.set()
        if thread.cancel():
            raise
        joined = clock().join(thread)
        await asyncio.wait([joined], timeout=THREAD_EXIT_GRACE)
        joined.cancel()
        if not thread.done() or flag.was_seen or ctx._stopped_by is None:
            raise
        ctx._was_told_to_stop = False  # it ran to its end unaware, so that is how it ended
        ending = thread.result()
    if ending[1] is None:
        ctx._thread = None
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
    ctx: Context[Any] = object.__new__(Context)
    vars(ctx).update((name.removeprefix("ctx."), value) for name, value in members)
    task = Task(fn)
    try:
        result = task.call(ctx) if task.is_async else _call_in_scopes(task, ctx)
        if inspect.isawaitable(result):
            return asyncio.run(_await_in_scopes(lambda: result, ctx))
        return result
    finally:
        if not ctx.may_retry:
            notes.append("no_retry")

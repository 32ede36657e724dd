"""Tells the log, and a task's error reporters, how a run ended."""

import asyncio
import logging
from dataclasses import replace
from typing import Any

from cronroute.core.context import Context
from cronroute.core.report import Run, RunIncomplete, Status, heading, outcome
from cronroute.errors import RecordedError
from cronroute.runtime.failures import free_locals, log

REPORTER_LIMIT = 10  # seconds, so that a reporter that hangs can't hold up a shutdown


def log_run(run: Run, with_result: bool = False) -> None:
    """One log record: INFO, or WARNING for an overlap, or ERROR with the traceback."""
    is_news = run.error is not None and not isinstance(run.error, RecordedError)
    failed = is_news and run.status is Status.FAILED
    level = logging.ERROR if failed else logging.WARNING if is_news else logging.INFO
    if log.isEnabledFor(level):
        shown = run if with_result or run.result is None else replace(run, result=None)
        error = run.error if failed else None
        log.log(level, "%s %s", heading(run), outcome(run), exc_info=error, extra={"run": shown})


async def report_failure(ctx: Context[Any], run: Run) -> None:
    """Tell the reporters that haven't heard of a failure yet, and then free what it holds."""
    if run.error is not None and not isinstance(run.error, RecordedError):
        await _call_hooks(ctx, run.error)
        free_locals(run.error)


async def announce(ctx: Context[Any] | None, run: Run, count: int = 1) -> None:
    """Log and report a run that was lost, missed or cancelled. An unknown task has no `ctx`."""
    news = RunIncomplete(run, count)
    level = logging.ERROR if run.status is Status.LOST else logging.WARNING
    log.log(level, "%s", news, extra={"run": run})
    if ctx is not None and ctx.node.stack.failure_hooks:
        try:
            async with asyncio.timeout(REPORTER_LIMIT):
                await _call_hooks(ctx, news)
        except TimeoutError:
            ctx.log.error("the error reporter didn't return within %d s", REPORTER_LIMIT)


async def _call_hooks(ctx: Context[Any], error: BaseException) -> None:
    for hook in reversed(ctx.node.stack.failure_hooks):
        try:
            await hook(error, ctx)
        except (Exception, SystemExit):
            ctx.log.exception("the error reporter failed")

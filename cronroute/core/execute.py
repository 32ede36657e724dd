"""Runs the groups of one occurrence: each task as soon as its dependencies have ended."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Mapping, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import replace
from datetime import UTC, datetime
from types import CoroutineType
from typing import Any

from cronroute.core.announce import announce, log_run, report_failure
from cronroute.core.context import Context
from cronroute.core.invoke import invoke, release_place, take_place
from cronroute.core.ledger import Ticket
from cronroute.core.occurrence import Occurrence, Once, Outcome, Settled
from cronroute.core.plan import Group, Job
from cronroute.core.report import Run, Status, explain
from cronroute.core.stack import CallNext
from cronroute.errors import ValidationError
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import log
from cronroute.runtime.places import Place, Places
from cronroute.runtime.tasks import cancel_and_wait
from cronroute.runtime.thread_call import ThreadCall

# Looking a member up on its enum is slow enough to show in a tick of thousands.
SUCCEEDED, FAILED, RUNNING = Status.SUCCEEDED, Status.FAILED, Status.RUNNING
CANCELLED = Status.CANCELLED


class Execution:
    """Use it in a `with` block, which sets places aside for the tasks that can start at once."""

    def __init__(self, occurrence: Occurrence, groups: Sequence[Group], places: Places) -> None:
        self.placed: dict[str, Place | None] = {}
        self._occurrence = occurrence
        self._jobs = [job for group in groups for job in group]
        self._places = places.for_caller()
        self._loop = asyncio.get_running_loop()
        self._clock = clock()
        self._tickets: Mapping[str, Ticket] = {}
        self._running: dict[str, Context[Any]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._dependencies_left: dict[str, int] = {}
        self._jobs_left = len(self._jobs)
        self._failed: set[str] = set()  # or were skipped because a task before them failed
        self._settled: dict[str, Outcome] = {}  # the tasks that ended without running
        self._logs_successes = log.isEnabledFor(logging.INFO)
        self._cancelled: dict[Context[Any], Run] = {}
        self._ended = self._loop.create_future()

    def __enter__(self) -> Execution:
        for job in self._jobs:
            if job.node.needs_place_first and not job.after:
                place = self._places.try_take(job.node.name) if self._places else None
                if self._places and place is None:
                    break
                self.placed[job.node.name] = place
        return self

    def __exit__(self, *_: object) -> None:
        for place in filter(None, self.placed.values()):
            place.release()

    async def run(self, tickets: Mapping[str, Ticket]) -> None:
        """Fill in the occurrence's report. Cancelling this cancels the tasks."""
        occurrence, self._tickets = self._occurrence, tickets
        # Dependents start from this, so that they don't inherit their dependency's variables.
        self._context = copy_context()
        for job in self._jobs:  # the report lists them in this order
            name = job.node.name
            occurrence.runs[name] = occurrence.new_run(name, RUNNING)
        for name, outcome in occurrence.settled.items():
            if name not in occurrence.runs:
                occurrence.runs[name] = occurrence.new_run(name, *outcome[:3])
        try:
            self._tasks += [
                self._loop.create_task(self._run(job)) for job in self._jobs if not job.after
            ]
            if self._jobs:
                await self._ended
        except BaseException:
            self._ended.cancel()
            await asyncio.shield(self._abandon())  # a second cancellation frees nothing early
            raise
        for name, outcome in self._settled.items():
            if outcome.silent:
                del occurrence.runs[name]

    async def _run(self, job: Job) -> None:
        """One task, from its turn to its record."""
        name = job.node.name
        run = self._occurrence.runs[name]
        self._running[name] = ctx = Context(self._occurrence, job.node)
        outcome = self._occurrence.settled.get(name)
        if name in self.placed:
            ctx._place = self.placed.pop(name)
        try:
            if ticket := self._tickets.get(name):
                ctx.ticket = ticket
                outcome = ticket.open(ctx) or outcome
            if outcome is None and job.node.after:
                outcome = self._blocked(job)
            try:
                if outcome is None:
                    outcome = await self._call(ctx, run)
                if outcome is not None:
                    self._settle(run, outcome)
            finally:
                recorded = self._conclude(ctx, run)
            if run.status is FAILED:
                self._failed.add(name)
                await report_failure(ctx, run)
            if recorded and job.dependents:  # they may need its keys
                await recorded
        finally:
            self._start_dependents(job)

    async def _call(self, ctx: Context[Any], run: Run) -> Outcome | None:
        """Take a place, start the ticket, and call the middleware. Fills in `run` if it ran."""
        node, stack = ctx.node, ctx.node.stack
        ctx._running_in = asyncio.current_task(self._loop)
        if node.needs_place:
            ctx._places = self._places
        try:
            if node.needs_place_first:
                await take_place(ctx)
            if ctx.ticket:
                await (ctx.ticket.admit(ctx) if stack.start_delay else ctx.ticket.start(ctx))
            run.started_at = datetime.fromtimestamp(self._clock.time(), UTC)
            began = self._clock.monotonic()
            try:
                result = await (stack.call or stack.nest(_start_after_delays, invoke))(ctx)
            finally:
                run.duration, run.attempts = self._clock.monotonic() - began, ctx.attempt
            if ctx._stopped_by is not None and not self._ended.cancelled() and _cut_short(ctx):
                raise ctx._stopped_by
            if type(result) is CoroutineType:
                result.close()
                raise ValidationError("It or its middleware returned a coroutine: add an `await`.")
            run.status, run.result = SUCCEEDED, result
            self._occurrence.results[ctx.task] = result
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and ctx._stopped_by is not None:
                error = ctx._stopped_by
            if isinstance(error, Settled):
                return error.outcome
            if isinstance(error, asyncio.CancelledError) and self._ended.cancelled():
                run.status, run.reason, run.error = CANCELLED, "it was cancelled", error
            else:
                run.status, run.reason, run.error = FAILED, explain(error), error
            if isinstance(error, KeyboardInterrupt):
                raise
        finally:
            ctx._running_in = None
        return None

    def _blocked(self, job: Job) -> Outcome | None:
        """Why `run_if` keeps the task from running, now that its dependencies have ended."""
        name, run_if, results = job.node.name, job.node.task.run_if, self._occurrence.results
        if not job.after and (run_if != "failed" or self._occurrence.once is Once.PER_CALL):
            return None
        unsuccessful = [each for each in job.after if each not in results]
        has_failure = not self._failed.isdisjoint(unsuccessful)
        elsewhere = bool(job.after) and all(map(self._is_elsewhere, job.after))
        if run_if == "succeeded" and unsuccessful:
            first = self._occurrence.runs[unsuccessful[0]]
            how = "was skipped" if first.status is Status.SKIPPED else "failed"
            if has_failure:
                self._failed.add(name)
            elsewhere = all(map(self._is_elsewhere, unsuccessful))
            return Outcome(Status.SKIPPED, f"its dependency {first.task!r} {how}", None, elsewhere)
        if run_if != "succeeded" and unsuccessful and elsewhere:
            reason = "its dependencies are paused, or run elsewhere"
            return Outcome(Status.SKIPPED, reason, elsewhere=True)
        if run_if == "failed" and not has_failure:
            return Outcome(Status.SKIPPED, "none of its dependencies failed")
        return None

    def _settle(self, run: Run, outcome: Outcome) -> None:
        run.status, run.reason, run.error = outcome[:3]
        run.started_at, run.duration, run.attempts = None, None, 0
        self._occurrence.report.deferred |= outcome.deferred
        self._settled[run.task] = outcome

    def _is_elsewhere(self, name: str) -> bool:
        """Whether it is paused or another run has it, or the same goes for all before it."""
        outcome = self._settled.get(name)
        return outcome is not None and outcome.elsewhere and name not in self._occurrence.results

    def _conclude(self, ctx: Context[Any], run: Run) -> Awaitable[object] | None:
        """Free its place, and record and log the run."""
        if ctx._place:
            release_place(ctx)
        recorded = None
        if ctx.ticket:
            is_running = ctx._thread is not None and not ctx._thread.done()
            recorded = ctx.ticket.finish(run, _real_ending(ctx, run) if is_running else None)
        del self._running[ctx.task]
        if run.status is CANCELLED:
            self._cancelled[ctx] = run
        elif self._logs_successes or run.error:
            outcome = self._settled.get(ctx.task)
            if not (outcome and outcome.silent):
                log_run(run, ctx.node.task.keep_result)
        return recorded

    def _start_dependents(self, job: Job) -> None:
        if self._ended.cancelled():
            return
        left = self._dependencies_left
        for dependent in job.dependents:
            name = dependent.node.name
            left[name] = left.get(name, len(dependent.after)) - 1
            if not left[name]:
                self._tasks.append(self._context.run(self._loop.create_task, self._run(dependent)))
        self._jobs_left -= 1
        if not self._jobs_left and not self._ended.done():
            self._ended.set_result(None)

    async def _abandon(self) -> None:
        """The call was cancelled: stop what runs, then record and announce all that didn't end."""
        for ctx in self._running.values():
            ctx._stopped_by = ctx._stopped_by or asyncio.CancelledError()
            ctx._was_told_to_stop = True
        try:
            await cancel_and_wait(self._tasks)
        finally:
            for job in self._jobs:
                run = self._occurrence.runs[job.node.name]
                if run.status is RUNNING:
                    self._running[run.task] = ctx = Context(self._occurrence, job.node)
                    ctx.ticket = self._tickets.get(run.task)
                    cancelled = Outcome(CANCELLED, "cancelled before it began")
                    self._settle(run, (ctx.ticket and ctx.ticket.open(ctx)) or cancelled)
                    self._conclude(ctx, run)
        await asyncio.gather(*(announce(ctx, run) for ctx, run in self._cancelled.items()))


async def _start_after_delays(ctx: Context[Any], call_next: CallNext) -> Any:
    """Stands inside jitter and lock waits, where the run really begins."""
    await take_place(ctx)
    if ctx.ticket:
        with ctx.waiting():
            await ctx.ticket.start(ctx)
    return await call_next(ctx)


def _cut_short(ctx: Context[Any]) -> bool:
    """Whether a function that returned did so because it was told to stop."""
    return ctx._was_told_to_stop or ctx.cancelled.was_seen


def _real_ending(ctx: Context[Any], run: Run) -> Future[Run]:
    """The run as it stands when its thread ends. One that never knew of its stop ends by itself."""
    ending: Future[Run] = Future()
    flag, time, background_work = ctx.cancelled, clock().time, ctx.occurrence.background_work

    def on_end(thread: ThreadCall[Any]) -> None:
        result, error = thread.result()
        is_whole = not (flag.was_seen or inspect.isawaitable(result) or ctx.task in background_work)
        if ctx._stopped_by is None or not is_whole or run.started_at is None:
            ending.set_result(run)
            return
        ended = replace(run, duration=time() - run.started_at.timestamp(), error=error)
        if error is None:
            ending.set_result(replace(ended, status=SUCCEEDED, reason=None, result=result))
        else:
            ending.set_result(replace(ended, status=FAILED, reason=explain(error)))

    assert ctx._thread
    ctx._thread.add_done_callback(on_end)
    return ending

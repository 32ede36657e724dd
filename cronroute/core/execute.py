"""Runs groups of tasks: each task as soon as its dependencies have ended."""

import asyncio
import inspect
import logging
from collections.abc import Mapping
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import replace
from datetime import UTC, datetime
from types import CoroutineType
from typing import Any, Protocol

from cronroute.core.announce import announce, log_run, report_failure, tell_end_hooks
from cronroute.core.context import CallNext, Context
from cronroute.core.invoke import invoke
from cronroute.core.occurrence import Background, Occurrence, Once, Outcome, Settled
from cronroute.core.plan import Group
from cronroute.core.report import Run, Status, this_replica
from cronroute.core.task_run import Ledger, TaskRun, Ticket, task_run_of
from cronroute.errors import ValidationError
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import drop_library_frames, explain, log
from cronroute.runtime.places import Place, Places
from cronroute.runtime.process import note_late
from cronroute.runtime.tasks import cancel_and_wait

# Looking a member up on its enum is slow enough to show in a tick of thousands.
SUCCEEDED, FAILED, RUNNING = Status.SUCCEEDED, Status.FAILED, Status.RUNNING
CANCELLED = Status.CANCELLED


class BackgroundWork(Background, Protocol):
    async def finish(self) -> None:
        """Wait for all the work that the tasks have started."""

    async def close(self) -> None:
        """Cancel what is left of it, and accept no more."""


class Execution:
    """`add` groups, of any number of occurrences, and then `run` them all."""

    def __init__(self, places: Places | None, background: BackgroundWork) -> None:
        self.places = places
        self.ledger: Ledger | None = None
        self._replica = this_replica()
        self._background = background
        self._loop = asyncio.get_running_loop()
        self._task_runs: list[TaskRun] = []
        self._joined: list[TaskRun] = []
        self._clock = clock()
        self._asyncio_tasks: list[asyncio.Task[None]] = []
        self._runs_left = 0
        self._logs_successes = log.isEnabledFor(logging.INFO)
        self._ended = self._loop.create_future()

    def add(
        self,
        occurrence: Occurrence,
        group: Group,
        tickets: Mapping[str, Ticket] | None = None,
        place: Place | None = None,
    ) -> None:
        """`place` is one that has been set aside for the task that it names."""
        occurrence.background = self._background
        for job in group:
            self._task_runs.append(task_run := TaskRun(occurrence, node := job.node))
            occurrence.runs[node.name], task_run.shared = task_run.run, self
            if tickets and node.name in tickets:
                task_run.tickets = (tickets[node.name],)
            if place and place.task == node.name:
                task_run.place = place
        if len(group) > 1:
            members = self._task_runs[-len(group) :]
            self._joined += members
            by_name = {each.name: each for each in members}
            for job, task_run in zip(group, members, strict=True):
                task_run.group, task_run.dependencies_left = members, len(job.after)
                task_run.after = [by_name[name] for name in job.after]
                task_run.dependents = [by_name[each.node.name] for each in job.dependents]

    async def run(self) -> None:
        """Fill in the occurrences' reports. Cancelling this cancels the tasks."""
        # Dependents start from this, so that they don't inherit their dependency's variables.
        self._context = copy_context()
        self._runs_left = len(self._task_runs)
        try:
            start = self._loop.create_task
            self._asyncio_tasks += [start(self._run(r)) for r in self._task_runs if not r.after]
            if self._task_runs:
                await self._ended
            await self._background.finish()
        except BaseException:
            self._ended.cancel()
            await asyncio.shield(self._abandon())  # a second cancellation frees nothing early
            raise
        await self._close()

    async def _run(self, task_run: TaskRun) -> None:
        """One task, from its turn to its record."""
        task_run.ctx = ctx = Context(task_run)
        run, outcome = task_run.run, task_run.occurrence.settled.get(task_run.name)
        recordings = []
        try:
            for ticket in task_run.tickets:
                outcome = ticket.open(task_run) or outcome
            if outcome is None and self._ended.cancelled():
                outcome = _cancellation(task_run, "cancelled before it began")
            if outcome is None and task_run.node.after:
                outcome = _blocked(task_run)
            try:
                if outcome := outcome or await self._call(task_run, ctx):
                    _settle(task_run, outcome)
            finally:
                if task_run.place:
                    task_run.release_place()
                late_ending = _late_ending(task_run) if task_run.thread else None
                for ticket in task_run.tickets:
                    recordings.append(ticket.finish(run, late_ending))
            if outcome or run.error or self._logs_successes or task_run.node.stack.end_hooks:
                await _tell_of(task_run, ctx)
            if recordings and task_run.dependents:  # they may need its keys
                for recording in filter(None, recordings):
                    await recording
        finally:
            task_run.ctx = None
            self._start_dependents(task_run)

    async def _call(self, task_run: TaskRun, ctx: Context[Any]) -> Outcome | None:
        """Call the middleware, and fill in the run. Returns an outcome if that decides instead."""
        run, stack = task_run.run, task_run.node.stack
        task_run.asyncio_task = asyncio.current_task(self._loop)
        try:
            if (task_run.tickets or task_run.node.needs_place) and not stack.start_delay:
                await task_run.begin_attempt()
            run.started_at = run.started_at or datetime.fromtimestamp(self._clock.time(), UTC)
            run.replica, began = self._replica, self._clock.monotonic()
            try:
                result = await (stack.call or stack.nest(_begin_after_delays, invoke))(ctx)
            finally:
                run.duration, run.attempts = self._clock.monotonic() - began, ctx.attempt
            if task_run.stopped_by and not self._ended.cancelled() and _was_cut_short(task_run):
                raise task_run.stopped_by
            if type(result) is CoroutineType:
                result.close()
                raise ValidationError("It or its middleware returned a coroutine: add an `await`.")
            run.status, run.result = SUCCEEDED, result
            task_run.occurrence.results[task_run.name] = result
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and task_run.stopped_by is not None:
                error = task_run.stopped_by
            while isinstance(error, BaseExceptionGroup) and not error.split(Settled)[1]:
                error = error.exceptions[0]  # `ctx.skip` was called inside a TaskGroup
            if isinstance(error, Settled):
                return error.outcome
            if isinstance(error, asyncio.CancelledError) and self._ended.cancelled():
                return _cancellation(task_run, "it was cancelled", error)
            run.status, run.reason, run.error = FAILED, explain(error), drop_library_frames(error)
            if isinstance(error, KeyboardInterrupt):
                raise
        finally:
            task_run.asyncio_task = None
        return None

    def _start_dependents(self, task_run: TaskRun) -> None:
        if self._ended.done():
            return
        for dependent in task_run.dependents:
            dependent.dependencies_left -= 1
            if not dependent.dependencies_left:
                work = self._run(dependent)
                self._asyncio_tasks.append(self._context.run(self._loop.create_task, work))
        self._runs_left -= 1
        if not self._runs_left:
            self._ended.set_result(None)

    async def _abandon(self) -> None:
        """The call was cancelled: stop what runs, and give the rest a turn to be recorded."""
        for task_run in self._task_runs:
            if task_run.ctx:
                task_run.stopped_by = task_run.stopped_by or asyncio.CancelledError()
                task_run.was_interrupted = True
        try:
            await cancel_and_wait(self._asyncio_tasks)
            unbegun = [each for each in self._task_runs if each.run.status is RUNNING]
            await asyncio.gather(*map(self._run, unbegun))
        finally:
            await self._close()

    async def _close(self) -> None:
        for task_run in self._joined:  # so that no cycle keeps their results in memory
            task_run.group = task_run.after = task_run.dependents = ()
        self._task_runs, self._joined, self._asyncio_tasks = [], [], []
        await self._background.close()
        if self.ledger:
            await self.ledger.close()


async def _begin_after_delays(ctx: Context[Any], call_next: CallNext) -> Any:
    """Stands inside jitter and lock waits, where the run really begins."""
    await task_run_of(ctx).begin_attempt()
    return await call_next(ctx)


def _blocked(task_run: TaskRun) -> Outcome | None:
    """Why `run_if` keeps the task from running, now that its dependencies have ended."""
    run_if, occurrence = task_run.node.task.run_if, task_run.occurrence
    if not task_run.after and (run_if != "failed" or occurrence.once is Once.PER_CALL):
        return None
    unsuccessful = [each for each in task_run.after if each.name not in occurrence.results]
    has_failure = any(each.has_failed for each in unsuccessful)
    if run_if == "succeeded" and unsuccessful:
        task_run.has_failed, first = has_failure, unsuccessful[0].run
        how = "failed" if first.status is FAILED else f"was {first.status}"
        outcomes = [each.outcome for each in unsuccessful]
        return Outcome(
            Status.SKIPPED,
            f"its dependency {first.task!r} {how}",
            elsewhere=all(each and each.elsewhere for each in outcomes),
            is_echo=not task_run.tickets and all(each and each.is_echo for each in outcomes),
        )
    are_elsewhere = all(each.outcome and each.outcome.elsewhere for each in task_run.after)
    if unsuccessful and unsuccessful == task_run.after and are_elsewhere:
        reason = "its dependencies are paused, or run elsewhere"
        return Outcome(Status.SKIPPED, reason, elsewhere=True)
    if run_if == "failed" and not has_failure:
        return Outcome(Status.SKIPPED, "none of its dependencies failed")
    return None


def _cancellation(task_run: TaskRun, reason: str, error: BaseException | None = None) -> Outcome:
    outcomes = [ticket.outcome_if_cancelled() for ticket in task_run.tickets]
    return next(filter(None, outcomes), Outcome(CANCELLED, reason, error))


def _settle(task_run: TaskRun, outcome: Outcome) -> None:
    run, occurrence = task_run.run, task_run.occurrence
    task_run.outcome = outcome
    run.status, run.reason, run.error = outcome[:3]
    if not task_run.has_called:
        run.started_at, run.duration, run.attempts = None, None, 0
    occurrence.report.deferred |= outcome.deferred


async def _tell_of(task_run: TaskRun, ctx: Context[Any]) -> None:
    """Tell the log, the reporters and the `on_end` hooks how it ended."""
    run, is_echo = task_run.run, bool(task_run.outcome and task_run.outcome.is_echo)
    task_run.has_failed |= run.status is FAILED or run.status is CANCELLED
    if run.status is CANCELLED:
        await announce(task_run.node, ctx, run)
    else:
        log_run(run, task_run.node.task.keep_result, is_echo)
    if run.status is FAILED:
        await report_failure(task_run.node, ctx, run)
    if not is_echo:
        await tell_end_hooks(task_run.node, run)


def _was_cut_short(task_run: TaskRun) -> bool:
    """Whether a function that returned did so because it was told to stop."""
    return task_run.was_interrupted or task_run.stop_flag.was_seen


def _late_ending(task_run: TaskRun) -> Future[Run] | None:
    """If a thread has outlived its run, the run as it stands when that thread ends."""
    if not (task_run.thread and task_run.thread_may_succeed):
        return None
    ending: Future[Run] = Future()
    run, flag, time = task_run.run, task_run.stop_flag, clock().time
    was_stopped, background_work = bool(task_run.stopped_by), task_run.occurrence.background_work

    def on_end(thread: Future[Any]) -> None:
        result, error = thread.result()
        is_whole = not (flag.was_seen or inspect.isawaitable(result) or run.task in background_work)
        if not is_whole or run.started_at is None or (error and not was_stopped):
            ending.set_result(run)
            return
        ended = replace(run, duration=time() - run.started_at.timestamp(), error=error)
        if error is None:
            ending.set_result(replace(ended, status=SUCCEEDED, reason=None, result=result))
        else:
            ending.set_result(replace(ended, status=FAILED, reason=explain(error)))

    note_late(ending)
    task_run.thread.add_done_callback(on_end)
    return ending

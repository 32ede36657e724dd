"""Runs the groups of one instant or event: each task as soon as its dependencies have ended."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Mapping, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from datetime import UTC, datetime
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from cronroute.core.context import Context
from cronroute.core.follow_ups import FollowUps
from cronroute.core.guard import Guard
from cronroute.core.plan import Group, Job
from cronroute.core.report import Report, Run, Status, explain, one_line, outcome
from cronroute.core.triggers import MANUAL, Event, Tick
from cronroute.core.verdict import Settled, Verdict
from cronroute.errors import LockHeld, RecordedError, ValidationError
from cronroute.fleet.leases import lost
from cronroute.fleet.session import new_id
from cronroute.runtime.clock import clock
from cronroute.runtime.tasks import cancel_and_wait

if TYPE_CHECKING:
    from cronroute.core.catch_up import CatchUp
    from cronroute.core.pipeline import Pipeline

log = logging.getLogger("cronroute")

SUCCEEDED = Status.SUCCEEDED


class Dispatch:
    def __init__(
        self,
        pipeline: Pipeline,
        trigger: Tick | Event,
        at: float,
        env: Any,
        *,
        trace_id: str | None = None,
        chain: tuple[str, ...] = (),
        catch_up: CatchUp | None = None,
        late: bool = False,
    ) -> None:
        """With `catch_up`, missed instants are recorded. If `late`, this is one of them."""
        self.pipeline = pipeline
        self.trigger = trigger
        self.at = at
        self.scheduled_at = datetime.fromtimestamp(at, UTC)
        self.env = env
        self.trace_id = trace_id or new_id()
        self.chain = chain  # the events whose tasks emitted this one
        self.results: dict[str, Any] = {}  # of the tasks that have succeeded
        self.loop = asyncio.get_running_loop()
        self.catch_up = catch_up
        self.is_outside_event = isinstance(trigger, Event) and trigger.source != MANUAL
        self.guard = Guard(self)
        self._late = late
        self._context = copy_context()  # so that no task inherits what its dependency has set
        self._clock = clock()
        self._runs: dict[str, Any] = {}
        self.report = Report(self._runs)
        self._verdicts: dict[str, Verdict] = {}
        self._waiting: dict[str, int] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._ended = self.loop.create_future()
        self._unended = 0
        self.follow_ups = FollowUps(self)

    @property
    def abandoned(self) -> bool:
        """Whether the call was cancelled before its tasks had ended."""
        return self._ended.cancelled()

    async def run(self, groups: Sequence[Group], verdicts: Mapping[str, Verdict] = {}) -> Report:
        """`verdicts` settle tasks without running them. Those not in `groups` aren't recorded."""
        jobs = [job for group in groups for job in group]
        self._runs.update(dict.fromkeys([job.node.name for job in jobs]))
        self._unended = len(jobs)
        for name, verdict in verdicts.items():
            if name not in self._runs:
                self._runs[name] = self.new_run(name, *verdict)
        try:
            self._verdicts = {**verdicts, **await self.guard.claim(groups)}
            clock = self._clock
            while self.pipeline.claims_ahead and 0 < (left := self.at - clock.time()) <= clock.lead:
                if pause := clock.timer_for(left):
                    await asyncio.sleep(pause)
            for job in jobs:
                if not job.after:
                    self._tasks.append(self.loop.create_task(self._run(job)))
            if jobs:
                await self._ended
            await self.follow_ups.finish(self.report)
        except BaseException:
            self._ended.cancel()
            await asyncio.shield(self._abandon(jobs))  # a second cancellation frees nothing early
            raise
        await self._close()
        return self.report

    async def _abandon(self, jobs: list[Job]) -> None:
        try:
            await cancel_and_wait(self._tasks)
        finally:
            for job in jobs:
                if self._runs[job.node.name] is None:
                    run = self.new_run(job.node.name, Status.CANCELLED, "cancelled before it began")
                    self._runs[run.task] = run
                    self._conclude(job, run, None)
            await self._close()

    async def _close(self) -> None:
        try:
            await self.follow_ups.close()
        finally:
            await self.guard.close()
        if self._late:  # what another replica got to first is nothing to report
            for name in self.guard.claimer.refused:
                del self._runs[name]
        if self.pipeline.on_report and not self.chain:
            self.pipeline.on_report(self.report)

    def new_run(
        self,
        task: str,
        status: Status,
        reason: str | None = None,
        error: BaseException | None = None,
    ) -> Run:
        run = Run(
            task, self.scheduled_at, status, reason, None, error, 0, None, None, self.trace_id
        )
        if isinstance(trigger := self.trigger, Event):
            run.source, run.event, run.event_id = trigger.source, trigger.name, trigger.id
        return run

    async def _run(self, job: Job) -> None:
        name = job.node.name
        ctx: Context[Any] = Context(self, job)
        verdict = self._verdicts.get(name) or (self._blocked(job) if job.after else None)
        run = self._runs[name] = self.new_run(name, *verdict or (SUCCEEDED,))
        try:
            try:
                if verdict is None:
                    await self._execute(ctx, run)
                if run.error is not None and not run.attempts:
                    await self._report_unstarted(ctx, run.error)
            finally:
                recorded = self._conclude(job, run, ctx._busy_thread())
            for record in recorded:  # its keys are then free for the tasks that follow
                await record
        finally:
            self._end(job)

    def _conclude(
        self, job: Job, run: Run, thread: Future[Any] | None
    ) -> Sequence[Awaitable[None]]:
        refusal = self.guard.claimer.refused.get(run.task)
        if not (self._late and refusal):
            _log(run)
        if self.catch_up and run.status is not SUCCEEDED:
            self.catch_up.take_note(job.node, run, refusal, self._late)
        return self.guard.finish(job, run, thread) if self.guard.claims else ()

    def _blocked(self, job: Job) -> Verdict | None:
        for name in job.after:
            if name not in self.results:
                how = "was skipped" if self._runs[name].status is Status.SKIPPED else "failed"
                return Verdict(Status.SKIPPED, f"its dependency {name!r} {how}")
        return None

    async def _execute(self, ctx: Context[Any], run: Run) -> None:
        guard, slots, clock = self.guard, self.pipeline.slots, self._clock
        began = 0.0
        try:
            if ctx.task in guard.claims:
                await guard.start(ctx)
            slot = slots and await slots.take()
            try:
                run.started_at = datetime.fromtimestamp(clock.time(), UTC)
                began = clock.monotonic()
                run.result = await ctx._job.node.call(ctx)
            finally:
                run.duration, run.attempts = clock.monotonic() - began, ctx.attempt
                if slot:
                    slot.release()
            if ctx._lock_lost:
                raise lost(ctx.task)
            if type(run.result) is CoroutineType:
                run.result.close()
                raise ValidationError("It or its middleware returned a coroutine: add an `await`.")
            self.results[ctx.task] = run.result
        except Settled as settled:
            run.status, run.reason, run.error = settled.verdict
            run.started_at, run.duration, run.attempts = None, None, 0
        except asyncio.CancelledError as error:
            if self.abandoned:
                run.status, run.reason, run.error = Status.CANCELLED, "it was cancelled", error
            else:
                _fail(run, lost(ctx.task) if ctx._lock_lost else error)
        except BaseException as error:
            _fail(run, error)
            if isinstance(error, KeyboardInterrupt):
                raise
        finally:
            guard.stop_watching(ctx.task)

    async def _report_unstarted(self, ctx: Context[Any], error: BaseException) -> None:
        """A task that failed before its middleware ran is still reported."""
        if not isinstance(error, LockHeld | RecordedError | asyncio.CancelledError):
            for reporting in ctx._job.node.reporters:
                await reporting.report(error, ctx)

    def _end(self, job: Job) -> None:
        if self.abandoned:
            return
        for dependent in job.dependents:
            name = dependent.node.name
            self._waiting[name] = self._waiting.get(name, len(dependent.after)) - 1
            if not self._waiting[name]:
                self._tasks.append(self._context.run(self.loop.create_task, self._run(dependent)))
        self._unended -= 1
        if not self._unended and not self._ended.done():
            self._ended.set_result(None)


def _fail(run: Run, error: BaseException) -> None:
    run.status, run.reason, run.error, run.result = Status.FAILED, explain(error), error, None


def _log(run: Run) -> None:
    is_news = run.error is not None and not isinstance(run.error, RecordedError)
    failed = is_news and run.status is Status.FAILED
    level = logging.ERROR if failed else logging.WARNING if is_news else logging.INFO
    if log.isEnabledFor(level):
        cause = f"{run.scheduled_at:%Y-%m-%dT%H:%M:%SZ}"
        if run.event_id is not None:
            cause = one_line(f"{run.source} {run.event}")
        error = run.error if failed else None
        log.log(
            level, "%r (%s) %s", run.task, cause, outcome(run), exc_info=error, extra={"run": run}
        )

"""Around each claimed task: takes its leases, stops it if they are lost, and records its run."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from cronroute.core.claimer import Claimer
from cronroute.core.context import UNRECORDED, Context
from cronroute.core.plan import Group, Job
from cronroute.core.report import Run, Status
from cronroute.core.verdict import Settled, Verdict
from cronroute.errors import LockHeld, LockLost
from cronroute.fleet.claims import Claim
from cronroute.fleet.leases import lost
from cronroute.fleet.session import Session
from cronroute.fleet.transactions import Step
from cronroute.middleware.lock import Lock
from cronroute.runtime.tasks import call_on

if TYPE_CHECKING:
    from cronroute.core.dispatch import Dispatch

RESULT_LIMIT = 2048  # characters of JSON that history keeps of a result
HANDOVER_LIMIT = 65536  # the same, where an event's redelivery will need it for a dependent


class Guard:
    def __init__(self, dispatch: Dispatch) -> None:
        self.claimer = Claimer(dispatch, self._interrupt)
        self.claims = self.claimer.claims
        self._dispatch = dispatch
        self._running: dict[str, tuple[Context[Any], asyncio.Task[Any] | None]] = {}
        self._held_back: list[tuple[Job, Run]] = []

    async def claim(self, groups: Sequence[Group]) -> dict[str, Verdict]:
        dispatch = self._dispatch
        verdicts = await self.claimer.claim(groups)
        for name, claim in self.claimer.refused.items():
            dispatch.report.deferred |= claim.busy
            earlier = claim.earlier
            if dispatch.is_outside_event and earlier and earlier.status == Status.SUCCEEDED:
                details = earlier.details  # its dependents may be yet to succeed
                known = "unrecorded" not in details
                dispatch.results[name] = details.get("result") if known else UNRECORDED
        return verdicts

    async def start(self, ctx: Context[Any]) -> None:
        """Just before a task's middleware: be sure of its claims, and take its own lease."""
        self._running[ctx.task] = ctx, asyncio.current_task()
        for claim in self.claims[ctx.task]:
            session = claim.session
            if not claim.starts_at_once and session.alive:
                await session.insist(partial(claim.starting, self.claimer.details.started()))
            if not session.alive or (not claim.won and claim.repeats is None):
                raise lost(ctx.task)
            if not claim.won:
                raise Settled(Verdict(Status.SKIPPED, "a later instant has started"))
            if claim.leases_at_start:
                ctx.lease = claim.leases.get(claim.rows.lease)
                if ctx.lease is None:
                    await self.hold_own_key(ctx)

    async def hold_own_key(self, ctx: Context[Any]) -> None:
        """Take the lease that `store=` gives every task, if the run lacks it."""
        for claim in self.claims.get(ctx.task, ()):
            if claim.needs_own_lease:
                wait = max([lock.wait for lock in ctx._job.node.locks], default=0)
                await self._acquire(ctx, claim, ctx.task, wait)

    async def hold(self, ctx: Context[Any], lock: Lock) -> None:
        """Take a lock's lease, until the run ends."""
        store = self.claimer.store(lock.store)
        if not any(claim.session.store is store for claim in self.claims.get(ctx.task, ())):
            # Inside a user's own middleware, the lock was out of the handler's sight until now.
            (refusal,) = await self.claimer.claim_shares([(store, [ctx._job])], {}, lock.ttl)
            if refusal:
                raise Settled(refusal)
            self._running[ctx.task] = ctx, asyncio.current_task()
        claim = next(claim for claim in self.claims[ctx.task] if claim.session.store is store)
        await self._acquire(ctx, claim, lock.key or ctx.task, lock.wait)

    async def _acquire(self, ctx: Context[Any], claim: Claim, key: str, wait: float) -> None:
        try:  # an overlap that jitter has caused is waited out
            ctx.lease = await claim.acquire(key, wait + ctx._job.node.jitter)
        except LockHeld as held:
            self._dispatch.report.deferred = True
            raise Settled(Verdict(Status.SKIPPED, str(held), held)) from None

    def _interrupt(self, session: Session) -> None:
        """Called from the heartbeat's thread, so that sync code hears of it on a blocked loop."""
        for name, (ctx, task) in self._running.copy().items():
            if task and any(claim.session is session for claim in self.claims[name]):
                ctx._lock_lost = True
                ctx.cancelled.set()
                call_on(self._dispatch.loop, self._cancel, name, task)

    def _cancel(self, name: str, task: asyncio.Task[Any]) -> None:
        if name in self._running:
            task.cancel()

    def stop_watching(self, name: str) -> None:
        self._running.pop(name, None)

    def finish(self, job: Job, run: Run, thread: Future[Any] | None) -> list[asyncio.Future[None]]:
        """Record a run and free its keys; those of a `thread` that still runs, when it ends."""
        is_event = self._dispatch.is_outside_event
        claims = self.claims.get(run.task, [])
        started_more = run.task in self._dispatch.follow_ups.starters
        if claims and is_event and started_more and run.status is Status.SUCCEEDED:
            # Once its success is on record, no redelivery would start that work again.
            self._held_back.append((job, run))
            return [claim.session.submit(claim.releasing, persist=True) for claim in claims]
        recorded = []
        for claim in claims:
            if thread:
                claim.session.enter()
                last = self._recording(claim, job, run, release=True)
                thread.add_done_callback(partial(_leave_after, claim.session, last))
            if not (thread and is_event):  # on record as failed, its redelivery would overlap it
                step = self._recording(claim, job, run, release=not thread)
                recorded.append(claim.session.submit(step, persist=True))
        return recorded

    def _recording(self, claim: Claim, job: Job, run: Run, *, release: bool) -> Step:
        status = Status.LOST if isinstance(run.error, LockLost) else run.status
        if run.task in self.claimer.unanswered:  # if the claim did land, give it back
            status = Status.MISSED
        is_event = self._dispatch.is_outside_event
        longest = HANDOVER_LIMIT * bool(job.dependents) if is_event else RESULT_LIMIT
        return partial(claim.finishing, status, self.claimer.details.ended(run, longest), release)

    async def close(self) -> None:
        for job, run in self._held_back:
            if self._dispatch.follow_ups.starters[run.task]:
                run = replace(
                    run, status=Status.FAILED, reason="work that it started didn't succeed"
                )
            for claim in self.claims[run.task]:
                claim.session.submit(self._recording(claim, job, run, release=True), persist=True)
        sessions = list(self.claimer.sessions.values())
        if len(sessions) == 1:
            await sessions[0].close()
        elif sessions:
            await asyncio.gather(*(session.close() for session in sessions))


def _leave_after(session: Session, step: Step, _thread: Future[Any]) -> None:
    session.leave_after(step)

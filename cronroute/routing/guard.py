"""The store's side of one dispatch: claims before it, leases during each run, records after."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from cronroute.errors import LockHeld, LockLost, StoreUnavailable
from cronroute.ledger.claims import Claim, Terms
from cronroute.ledger.deliveries import claiming_event
from cronroute.ledger.instants import claiming
from cronroute.ledger.leases import lost
from cronroute.ledger.rows import Record, digest, slot, to_json
from cronroute.ledger.session import DEFAULT_TTL, Session, new_id
from cronroute.ledger.transactions import Step
from cronroute.middleware.lock import Lock
from cronroute.routing.context import UNRECORDED, Context
from cronroute.routing.plan import Group, Job
from cronroute.routing.records import event_record_name, outcome_details, verdict_after
from cronroute.routing.report import Run, Status
from cronroute.routing.triggers import MANUAL, Event, Tick
from cronroute.routing.verdict import Settled, Verdict
from cronroute.runtime.world import world
from cronroute.stores.protocol import Store
from cronroute.stores.source import StoreSource, resolve_store

if TYPE_CHECKING:
    from cronroute.routing.dispatch import Dispatch

RESULT_LIMIT = 2048  # characters of JSON that history keeps of a result
HANDOVER_LIMIT = 65536  # the same, where an event's redelivery will need it for a dependent

Share = tuple[Store, list[Job]]  # the part of a group that one store guards


class Guard:
    def __init__(self, dispatch: Dispatch, served_since: Mapping[str, int] | None) -> None:
        """With `served_since`, claims also record the instants that were missed before them."""
        self.claims: dict[str, list[Claim]] = {}  # by task: those that are, or may be, ours
        self.deferred = False
        self._dispatch = dispatch
        self._served_since = served_since
        self._stores: dict[int, Store] = {}
        self._sessions: dict[tuple[int, float], Session] = {}
        self._running: dict[str, tuple[Context[Any], asyncio.Task[Any] | None]] = {}
        self._unanswered: set[str] = set()
        self._held_back: list[tuple[Job, Run]] = []
        trigger = dispatch.trigger
        self._is_outside_event = isinstance(trigger, Event) and trigger.source != MANUAL

    async def claim(self, groups: Sequence[Group]) -> dict[str, Verdict]:
        """Claim each group for this replica. Gives the verdicts of the tasks that mustn't run."""
        verdicts: dict[str, Verdict] = {}
        pending = []
        has_store = self._dispatch.pipeline.store is not None
        for group in groups:
            if has_store or group[0].node.locks or len(group) > 1:
                try:
                    pending.append(self._shares(group))
                except StoreUnavailable as error:
                    guarded = (job.node.name for job in group if has_store or job.node.locks)
                    verdicts.update(dict.fromkeys(guarded, Verdict.failure(error)))
        # Every replica asks a group's stores in the same order, and stops at the first refusal.
        while pending := [shares for shares in pending if shares]:
            refusals = await self._claim_shares([shares.pop(0) for shares in pending], verdicts)
            for shares, refusal in zip(pending, refusals, strict=True):
                while refusal and shares:
                    for job in shares.pop()[1]:
                        verdicts.setdefault(job.node.name, refusal)
        return verdicts

    def _store(self, source: StoreSource) -> Store:
        if id(source) not in self._stores:
            self._stores[id(source)] = resolve_store(source, self._dispatch.env)
        return self._stores[id(source)]

    @cached_property
    def _main_store(self) -> Store | None:
        source = self._dispatch.pipeline.store
        return None if source is None else self._store(source)

    def _shares(self, group: Group) -> list[Share]:
        main = self._main_store
        shares: list[Share] = [] if main is None else [(main, group)]
        for job in group:
            for lock in job.node.locks:
                store = self._store(lock.store)
                jobs = next((jobs for known, jobs in shares if known is store), None)
                if jobs is None:
                    shares.append((store, [job]))
                elif store is not main and jobs[-1] is not job:
                    jobs.append(job)
        return shares

    async def _claim_shares(
        self, shares: list[Share], verdicts: dict[str, Verdict], ttl: float | None = None
    ) -> list[Verdict | None]:
        """For each share, a verdict that stands for its refusal, or None if it is ours."""
        steps: dict[Session, list[Step]] = {}
        claimed = []
        for store, jobs in shares:
            ttls = [lock.ttl for job in jobs for lock in job.node.locks]
            session = self._session(store, ttl or min(ttls or [DEFAULT_TTL]))
            claims = [self._new_claim(session, job) for job in jobs]
            steps.setdefault(session, []).append(self._claiming(jobs, claims))
            claimed.append(claims)
        errors: dict[Session, StoreUnavailable] = {}
        for session, its_steps in steps.items():
            try:
                await session.submit(*its_steps)
            except StoreUnavailable as error:
                errors[session] = error
        return [self._judge(claims, errors.get(claims[0].session), verdicts) for claims in claimed]

    def _judge(
        self, claims: list[Claim], error: StoreUnavailable | None, verdicts: dict[str, Verdict]
    ) -> Verdict | None:
        for claim in claims:
            name = claim.rows.name
            if error:
                self._unanswered.add(name)
                verdicts[name] = Verdict.failure(error)
            elif not claim.won and claim.earlier:
                verdicts[name] = verdict_after(claim.earlier)
                self._take_note(name, claim.earlier)
                self.claims[name].remove(claim)
        refused = error or not any(claim.won for claim in claims)
        return verdicts[claims[0].rows.name] if refused else None

    def _take_note(self, name: str, earlier: Record) -> None:
        self.deferred |= earlier.status == Status.RUNNING
        if earlier.status == Status.SUCCEEDED and self._is_outside_event:
            details = earlier.details  # its dependents may be yet to succeed
            result = UNRECORDED if "unrecorded" in details else details.get("result")
            self._dispatch.results[name] = result

    def _session(self, store: Store, ttl: float) -> Session:
        key = id(store), ttl
        if key not in self._sessions:
            self._sessions[key] = Session(store, self._caller, ttl)
            self._sessions[key].on_lost = self._interrupt
        return self._sessions[key]

    @cached_property
    def _caller(self) -> str:
        return new_id()

    @cached_property
    def _record_name(self) -> str:
        if isinstance(self._dispatch.trigger, Tick):
            return slot(self._dispatch.at)
        return event_record_name(self._dispatch.at, self._caller)

    @cached_property
    def _details(self) -> str:
        """What all its records say: a JSON object, still open."""
        details = {"trace": self._dispatch.trace_id, "claimed": round(world().time(), 3)}
        if isinstance(event := self._dispatch.trigger, Event):
            details |= {"source": event.source, "event": event.name, "id": event.id}
            details["digest"] = digest(event.source, event.id)
        return to_json(details)[:-1]

    def _started_details(self) -> str:
        return f'{self._details},"started":{world().time():.6f}}}'

    @cached_property
    def _terms(self) -> Terms:
        return Terms(int(self._dispatch.at), self._details + "}", self._started_details())

    def _needs_own_lease(self, session: Session) -> bool:
        return session.store is self._main_store and not self._is_outside_event

    def _new_claim(self, session: Session, job: Job) -> Claim:
        rows = job.node.stored[0]
        is_tick = isinstance(self._dispatch.trigger, Tick)
        claim = Claim(
            session,
            rows.escaped,
            rows=rows,
            key=(rows.runs if is_tick else rows.events) + self._record_name,
            starts_at_once=not job.after,
            lease_at_once=is_tick and not job.after and self._needs_own_lease(session),
        )
        self.claims.setdefault(rows.name, []).append(claim)
        return claim

    def _claiming(self, jobs: list[Job], claims: list[Claim]) -> Step:
        trigger = self._dispatch.trigger
        if isinstance(trigger, Event):
            event = digest(trigger.source, trigger.id)
            return partial(claiming_event, event, self._record_name, self._terms, claims)
        since = self._served_since if claims[0].session.store is self._main_store else None
        timings = [job.node.timing(since) for job in jobs]
        repeat_since = None
        if all(job.node.task.idempotent for job in jobs):
            window = min(job.node.catch_up for job in jobs)
            if trigger.at.timestamp() - self._dispatch.at <= window:
                repeat_since = world().time() - window
        return partial(claiming, self._terms, since is not None, claims, timings, repeat_since)

    async def start(self, ctx: Context[Any]) -> None:
        """Just before a task's middleware: be sure of its claims, and take its own lease."""
        self._running[ctx.task] = ctx, asyncio.current_task()
        for claim in self.claims[ctx.task]:
            session = claim.session
            needs_lease = self._needs_own_lease(session)
            if not claim.starts_at_once and session.alive:
                await session.insist(partial(claim.starting, self._started_details(), needs_lease))
            if not session.alive or (not claim.won and claim.repeats is None):
                raise lost(ctx.task)
            if not claim.won:
                raise Settled(Verdict(Status.SKIPPED, "a later instant has started"))
            if needs_lease:
                ctx.lease = claim.leases.get(claim.rows.lease)
                if ctx.lease is None:
                    wait = max([lock.wait for lock in ctx._job.node.locks], default=0)
                    await self._acquire(ctx, claim, ctx.task, wait)

    async def hold(self, ctx: Context[Any], lock: Lock) -> None:
        """Take a lock's lease, until the run ends."""
        store = self._store(lock.store)
        if not any(claim.session.store is store for claim in self.claims.get(ctx.task, ())):
            # Inside a user's own middleware, the lock was out of the handler's sight until now.
            (refusal,) = await self._claim_shares([(store, [ctx._job])], {}, lock.ttl)
            if refusal:
                raise Settled(refusal)
            self._running[ctx.task] = ctx, asyncio.current_task()
        claim = next(claim for claim in self.claims[ctx.task] if claim.session.store is store)
        await self._acquire(ctx, claim, lock.key or ctx.task, lock.wait)

    async def _acquire(self, ctx: Context[Any], claim: Claim, key: str, wait: float) -> None:
        try:
            ctx.lease = await claim.acquire(key, wait)
        except LockHeld as held:
            self.deferred = True
            raise Settled(Verdict(Status.SKIPPED, str(held), held)) from None

    def _interrupt(self, session: Session) -> None:
        """Called from the heartbeat's thread, so that sync code hears of it on a blocked loop."""
        for name, (ctx, task) in self._running.copy().items():
            if task and any(claim.session is session for claim in self.claims[name]):
                ctx._lock_lost = True
                ctx.cancelled.set()
                with suppress(RuntimeError):  # the loop has closed
                    self._dispatch.loop.call_soon_threadsafe(self._cancel, name, task)

    def _cancel(self, name: str, task: asyncio.Task[Any]) -> None:
        if name in self._running:
            task.cancel()

    def stop_watching(self, name: str) -> None:
        self._running.pop(name, None)

    def finish(self, job: Job, run: Run, thread: Future[Any] | None) -> list[asyncio.Future[None]]:
        """Record a run and free its keys; those of a `thread` that still runs, when it ends."""
        claims = self.claims.get(run.task)
        if not claims:
            return []
        started_more = run.task in self._dispatch.follow_ups.starters
        if started_more and self._is_outside_event and run.status is Status.SUCCEEDED:
            # Once its success is on record, no redelivery would start that work again.
            self._held_back.append((job, run))
            return [claim.session.submit(claim.releasing, persist=True) for claim in claims]
        return self._record(job, run, thread)

    def _record(self, job: Job, run: Run, thread: Future[Any] | None) -> list[asyncio.Future[None]]:
        status = Status.LOST if isinstance(run.error, LockLost) else run.status
        if run.task in self._unanswered:  # if the claim did land, give it back
            status = Status.MISSED
        longest = HANDOVER_LIMIT * bool(job.dependents) if self._is_outside_event else RESULT_LIMIT
        details = f"{self._details}{outcome_details(run, longest)}}}"
        recorded = []
        for claim in self.claims[run.task]:
            step = partial(claim.finishing, status, details, thread is None)
            recorded.append(claim.session.submit(step, persist=True))
            if thread:
                claim.session.enter()
                thread.add_done_callback(partial(_release, claim))
        return recorded

    async def close(self) -> None:
        for job, run in self._held_back:
            if self._dispatch.follow_ups.starters[run.task]:
                run = replace(
                    run, status=Status.FAILED, reason="work that it started didn't succeed"
                )
            self._record(job, run, None)
        sessions = list(self._sessions.values())
        if len(sessions) == 1:
            await sessions[0].close()
        elif sessions:
            await asyncio.gather(*(session.close() for session in sessions))


def _release(claim: Claim, _thread: Future[Any]) -> None:
    claim.session.leave_after(claim.releasing)

"""Before a dispatch starts anything: claims each of its groups for this replica."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from cronroute.core.plan import Group, Job
from cronroute.core.records import Details, event_record_name, verdict_after
from cronroute.core.triggers import Event, Tick
from cronroute.core.verdict import Verdict
from cronroute.errors import StoreUnavailable
from cronroute.fleet.claims import Claim, Terms
from cronroute.fleet.deliveries import claiming_event
from cronroute.fleet.instants import claiming
from cronroute.fleet.rows import digest, slot
from cronroute.fleet.session import DEFAULT_TTL, Session, new_id
from cronroute.fleet.transactions import Step
from cronroute.runtime.clock import clock
from cronroute.stores.protocol import Store
from cronroute.stores.source import StoreSource, resolve_store

if TYPE_CHECKING:
    from cronroute.core.dispatch import Dispatch

Share = tuple[Store, list[Job]]  # the part of a group that one store guards


class Claimer:
    def __init__(self, dispatch: Dispatch, on_lost: Callable[[Session], None]) -> None:
        self.claims: dict[str, list[Claim]] = {}  # by task: those that are, or may be, ours
        self.refused: dict[str, Claim] = {}
        self.unanswered: set[str] = set()
        self.sessions: dict[tuple[int, float], Session] = {}
        self._dispatch = dispatch
        self._on_lost = on_lost
        self._stores: dict[int, Store] = {}

    async def claim(self, groups: Sequence[Group]) -> dict[str, Verdict]:
        """The verdicts of the tasks that mustn't run."""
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
            refusals = await self.claim_shares([shares.pop(0) for shares in pending], verdicts)
            for shares, refusal in zip(pending, refusals, strict=True):
                while refusal and shares:
                    for job in shares.pop()[1]:
                        verdicts.setdefault(job.node.name, refusal)
        return verdicts

    def store(self, source: StoreSource) -> Store:
        if id(source) not in self._stores:
            self._stores[id(source)] = resolve_store(source, self._dispatch.env)
        return self._stores[id(source)]

    @cached_property
    def _main_store(self) -> Store | None:
        source = self._dispatch.pipeline.store
        return None if source is None else self.store(source)

    def _shares(self, group: Group) -> list[Share]:
        main = self._main_store
        shares: list[Share] = [] if main is None else [(main, group)]
        for job in group:
            for lock in job.node.locks:
                store = self.store(lock.store)
                jobs = next((jobs for known, jobs in shares if known is store), None)
                if jobs is None:
                    shares.append((store, [job]))
                elif store is not main and jobs[-1] is not job:
                    jobs.append(job)
        return shares

    async def claim_shares(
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
                self.unanswered.add(name)
                verdicts[name] = Verdict.failure(error)
            elif not claim.won and claim.earlier:
                verdicts[name] = verdict_after(claim.earlier)
                self.refused[name] = claim
                self.claims[name].remove(claim)
        refused = error or not any(claim.won for claim in claims)
        return verdicts[claims[0].rows.name] if refused else None

    def _session(self, store: Store, ttl: float) -> Session:
        key = id(store), ttl
        if key not in self.sessions:
            self.sessions[key] = Session(store, self._caller, ttl)
            self.sessions[key].on_lost = self._on_lost
        return self.sessions[key]

    @cached_property
    def _caller(self) -> str:
        return new_id()

    @cached_property
    def details(self) -> Details:
        return Details(self._dispatch.trigger, self._dispatch.trace_id)

    @cached_property
    def _terms(self) -> Terms:
        at, is_tick = self._dispatch.at, isinstance(self._dispatch.trigger, Tick)
        name = slot(at) if is_tick else event_record_name(at, self._caller)
        return Terms(int(at), name, self.details.claimed(), self.details.started())

    def _new_claim(self, session: Session, job: Job) -> Claim:
        node, rows = job.node, job.node.stored[0]
        is_tick = isinstance(self._dispatch.trigger, Tick)
        # Different events run side by side. Jitter takes the lease when it has slept.
        own_lease = session.store is self._main_store and not self._dispatch.is_outside_event
        claim = Claim(
            session,
            rows.escaped,
            rows=rows,
            key=(rows.runs if is_tick else rows.events) + self._terms.name,
            starts_at_once=not job.after and (is_tick or not own_lease),
            needs_own_lease=own_lease,
            leases_at_start=own_lease and not node.jitter,
            other_keys=[lock.key for lock in node.locks if lock.key],
        )
        self.claims.setdefault(rows.name, []).append(claim)
        return claim

    def _claiming(self, jobs: list[Job], claims: list[Claim]) -> Step:
        dispatch, trigger = self._dispatch, self._dispatch.trigger
        if isinstance(trigger, Event):
            return partial(claiming_event, digest(trigger.source, trigger.id), self._terms, claims)
        catch_up = dispatch.catch_up if claims[0].session.store is self._main_store else None
        timings = [job.node.timing(catch_up.served_since if catch_up else None) for job in jobs]
        repeat_since = None
        if all(job.node.task.idempotent for job in jobs):
            window = min(job.node.catch_up for job in jobs)
            if trigger.at.timestamp() - dispatch.at <= window:
                repeat_since = clock().time() - window
        return partial(claiming, self._terms, bool(catch_up), claims, timings, repeat_since)

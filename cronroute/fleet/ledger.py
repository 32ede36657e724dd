"""The fleet's side of the core's seam: claims an occurrence's groups, and gives out tickets."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cronroute.core.announce import announce
from cronroute.core.context import Context
from cronroute.core.node import Node
from cronroute.core.occurrence import Occurrence, Once, Outcome, Settled
from cronroute.core.plan import Group, Job
from cronroute.core.report import Report, Run, Status
from cronroute.errors import StoreUnavailable
from cronroute.fleet.batches import Batch
from cronroute.fleet.claims import Claim, GroupClaim, Request
from cronroute.fleet.declarations import shortest_ttl
from cronroute.fleet.deliveries import EventClaim, FireClaim
from cronroute.fleet.format import ScheduleRows
from cronroute.fleet.instants import HANDED_BACK, InstantClaim
from cronroute.fleet.leases import lease_lost
from cronroute.fleet.news import announce_news, warn_of_data_loss
from cronroute.fleet.progress import Watch
from cronroute.fleet.session import DEFAULT_TTL, Session
from cronroute.fleet.tickets import Ticket
from cronroute.runtime.text import new_id
from cronroute.stores.protocol import Store
from cronroute.stores.source import StoreSource, resolve_store

KINDS: dict[Once, type[GroupClaim]] = {
    Once.PER_INSTANT: InstantClaim,
    Once.UNTIL_SUCCESS: EventClaim,
    Once.PER_CALL: FireClaim,
}

Share = tuple[Store, list[Job]]  # the part of a group that one store guards


@dataclass(slots=True)
class Ledger:
    """Implements `core.ledger.Ledger`."""

    store: StoreSource | None
    nodes: Mapping[str, Node]
    kind: type[GroupClaim] | None = None  # by default, the one for the occurrence's `once`
    is_late: bool = False
    is_early: bool = False
    """Whether an instant may be claimed just before it comes."""
    watches: dict[str, Watch] = field(default_factory=dict)
    recheck: Callable[[str], None] = lambda task: None
    on_claimed: Callable[[Claims], object] = lambda claims: None
    on_session: Callable[[Session], object] = lambda session: None
    shared_session: Session | None = None
    """One that many occurrences use together, in the handler's store. Its owner waits for it."""
    schedule: ScheduleRows | None = None
    """The stored schedule that the tasks run for, which has rows of its own for each."""
    detail: Any = None
    """Whatever else `kind` needs to know."""

    def claim(
        self, occurrence: Occurrence, groups: Sequence[Group], placed: Collection[str]
    ) -> Claims:
        return Claims(self, occurrence, groups, placed)


RunOccurrence = Callable[[Occurrence, Sequence[Group], Ledger | None], Awaitable[Report]]
"""The handler's way to run groups under a ledger."""


class Claims:
    """One occurrence's claims, from before its first task starts until its last is recorded."""

    def __init__(
        self,
        ledger: Ledger,
        occurrence: Occurrence,
        groups: Sequence[Group],
        placed: Collection[str],
    ) -> None:
        self.ledger = ledger
        self.occurrence = occurrence
        self.tickets: dict[str, Ticket] = {}
        self.groups: list[GroupClaim] = []
        self.open_tickets = 0
        self.on_lock_taken: Callable[[str, object], None] | None = None
        self._plan = groups
        self._kind = ledger.kind or KINDS[occurrence.once]
        caller = ledger.shared_session.caller if ledger.shared_session else new_id()
        self._request = Request(
            occurrence,
            caller,
            placed,
            ledger.watches,
            ledger.is_late,
            ledger.schedule,
            ledger.detail,
        )
        self._kind.prepare(self._request)
        self._stores: dict[int, Store] = {}
        self._main: Store | None = None
        self._sessions: dict[tuple[int, float], Session] = {}
        self._announcing: list[asyncio.Task[None]] = []
        self._is_exiting = False

    async def __aenter__(self) -> dict[str, Ticket]:
        try:
            for groups in self._rounds():
                await self._commit(groups)
            self.ledger.on_claimed(self)
            clock, at = self._request.clock, self.occurrence.at
            while self.ledger.is_early and 0 < (left := at - clock.time()) <= clock.lead:
                if pause := clock.timer_for(left):
                    await asyncio.sleep(pause)
        except BaseException:
            await self.__aexit__()
            raise
        return self.tickets

    async def __aexit__(self, *_: object) -> None:
        self._is_exiting = True
        if self.open_tickets:  # a second cancellation: the last task to stop will close it
            return
        self._close()
        for session in self._sessions.values():
            if session is not self.ledger.shared_session:
                await session.wait_until_written()
        if self._announcing:
            await asyncio.wait(self._announcing)
            for session in self._sessions.values():
                await session.wait_until_written()

    @property
    def has_one_claim(self) -> bool:
        return len(self.groups) == 1 == len(self.groups[0].claims)

    def when_sure_to_run(self, callback: Callable[[], object]) -> None:
        """Call it once the first tasks hold their keys, unless any task has been turned away."""
        jobs = [job for group in self._plan for job in group]
        tickets = (self.tickets.get(job.node.name) for job in jobs)
        outcomes = [ticket.refusal() if ticket else None for ticket in tickets]
        if None not in outcomes or any(each and (each.deferred or each.error) for each in outcomes):
            return
        awaited_locks = {
            (job.node.name, id(lock))
            for job, outcome in zip(jobs, outcomes, strict=True)
            if not (job.after or outcome or job.node.name in self.occurrence.settled)
            for lock in job.node.stack.locks
        }

        def note_lock(task: str, lock: object) -> None:
            awaited_locks.discard((task, id(lock)))
            if not awaited_locks:
                callback()

        self.on_lock_taken = note_lock
        note_lock("", None)

    def store(self, source: StoreSource) -> Store:
        if id(source) not in self._stores:
            self._stores[id(source)] = resolve_store(source, self.occurrence.env)
        return self._stores[id(source)]

    def _rounds(self) -> Iterator[list[GroupClaim]]:
        """Every replica asks a group's stores in the same order, and stops at the first refusal."""
        first: list[GroupClaim] = []
        unfinished: list[tuple[GroupClaim, list[Share]]] = []
        for group in self._plan:
            try:
                shares = self._shares(group)
            except StoreUnavailable as error:
                has_store = self.ledger.store is not None
                guarded = [job for job in group if has_store or job.node.stack.locks]
                self._settle(guarded, Outcome.failure(error))
                continue
            if shares:
                store, jobs = shares.pop(0)
                first.append(claimed := self._new_group(store, jobs, is_sole=not shares))
                if shares:
                    unfinished.append((claimed, shares))
        yield first
        while unfinished:
            asked, unfinished = unfinished, []
            for claimed, shares in asked:
                while shares and (refusal := claimed.refusal):
                    self._settle(shares.pop()[1], refusal)
                if shares:
                    unfinished.append((self._new_group(*shares.pop(0), is_sole=False), shares))
            yield [claimed for claimed, _ in unfinished]

    def _shares(self, group: Group) -> list[Share]:
        shares: list[Share] = []
        if self.ledger.store is not None:
            if self._main is None:
                self._main = self.store(self.ledger.store)
            shares.append((self._main, group))
        for job in group:
            for lock in job.node.stack.locks:
                store = self.store(lock.store)
                jobs = next((jobs for known, jobs in shares if known is store), None)
                if jobs is None:
                    shares.append((store, [job]))
                elif store is not self._main and jobs[-1] is not job:
                    jobs.append(job)
        return shares

    def _ticket(self, name: str) -> Ticket:
        return self.tickets.get(name) or self.tickets.setdefault(name, Ticket(self))

    def _settle(self, jobs: list[Job], outcome: Outcome) -> None:
        for job in jobs:
            ticket = self._ticket(job.node.name)
            ticket.outcome = ticket.outcome or outcome

    def _new_group(
        self, store: Store, jobs: list[Job], is_sole: bool, ttl: float | None = None
    ) -> GroupClaim:
        if ttl is None:
            locked = [job.node for job in jobs if job.node.stack.locks]
            ttl = shortest_ttl(locked) if locked else DEFAULT_TTL
        if (session := self._sessions.get((id(store), ttl))) is None:
            session = self.ledger.shared_session
            if session and session.store is store and session.ttl == ttl:
                session.enter()
            else:
                session = Session(store, self._request.caller, ttl)
                self.ledger.on_session(session)
            self._sessions[id(store), ttl] = session
            session.on_lost.add(self._stop_tasks_of)
        group = self._kind(self._request, session, jobs, store is self._main)
        group.may_stand_by = is_sole and (
            group.is_main or (len(jobs) == 1 and not jobs[0].after and not jobs[0].dependents)
        )
        self.groups.append(group)
        for claim in group.claims:
            self._ticket(claim.node.name).claims.append((group, claim))
        return group

    async def _commit(self, groups: list[GroupClaim]) -> None:
        batches: dict[Session, Batch] = {}
        for group in groups:
            batches[group.session] = batch = group.session.batch()
            group.submit(batch)
        failures: dict[Session, Outcome] = {}
        for session, batch in batches.items():
            try:
                await batch.committed()
            except StoreUnavailable as error:
                failures[session] = Outcome.failure(error)
        wiped_store = None
        for group in groups:
            if failures and group.session in failures:
                group.outcome = failures[group.session]
            elif group.after_commit():
                wiped_store = group.session.store
        if wiped_store:
            warn_of_data_loss(wiped_store)
        self._announce_news()

    async def claim_late(
        self, ctx: Context[Any], store: Store, ttl: float
    ) -> tuple[GroupClaim, Claim]:
        """Claim a task that is already in its middleware, in one more store."""
        group = self._new_group(store, [Job(ctx.node, (), [])], is_sole=False, ttl=ttl)
        await self._commit([group])
        if refusal := group.outcome or group.claims[0].outcome:
            raise Settled(refusal)
        await group.start(group.claims[0])
        return group, group.claims[0]

    def adopt(self, ctx: Context[Any]) -> Ticket:
        """Give a running task a ticket. The claims close when that task ends."""
        ticket = self._ticket(ctx.task)
        ticket.open(ctx)
        self._is_exiting = True
        return ticket

    def withdraw(self) -> None:
        """At a shutdown: hand back the groups that haven't begun, for other replicas to run."""
        for group in self.groups:
            if group.withdraw():
                for claim in group.claims:
                    if ctx := self.tickets[claim.node.name].ctx:
                        ctx.stop(Settled(HANDED_BACK))

    def _stop_tasks_of(self, session: Session) -> None:
        """Called from the heartbeat's thread, so that sync code hears of it on a blocked loop."""
        for ticket in list(self.tickets.values()):
            ctx = ticket.ctx
            if ctx and any(each.session is session for _, each in ticket.claims):
                ctx.stop(lease_lost(ctx.task))

    def ticket_closed(self) -> None:
        self.open_tickets -= 1
        if self._is_exiting and not self.open_tickets:
            self._close()

    def _close(self) -> None:
        tickets, self.tickets = self.tickets, {}
        for name, ticket in tickets.items():
            if not ticket.is_finished:
                reason = "cancelled before it began"
                ticket.finish(self.occurrence.new_run(name, Status.CANCELLED, reason), None)
            elif ticket.held_back:
                ticket.record_held_back()
        for group in self.groups:
            group.close()
        self.groups = []
        self._announce_news()
        for session in self._sessions.values():
            session.on_lost.discard(self._stop_tasks_of)
            session.leave()

    def _announce_news(self) -> None:
        for session in self._sessions.values():
            if session.unannounced:
                news = announce_news(session, self.ledger.nodes, self.occurrence.env)
                self._announcing.append(news)

    def announce_later(self, run: Run) -> None:
        node = self.ledger.nodes.get(run.task)
        ctx: Context[Any] | None = Context(self.occurrence, node) if node else None
        self._announcing.append(asyncio.create_task(announce(ctx, run)))

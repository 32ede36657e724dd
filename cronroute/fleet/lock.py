"""The distributed lock, as middleware and by hand."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from cronroute.core.context import CallNext, Context, Lease, Middleware
from cronroute.core.occurrence import Occurrence, Once, Outcome, Settled
from cronroute.core.plan import Group, Job
from cronroute.core.report import Status
from cronroute.core.task_run import TaskRun, task_run_of
from cronroute.errors import StoreUnavailable, ValidationError
from cronroute.fleet.format import RecordWriter, TaskRows, escape, lease_key
from cronroute.fleet.instants import Claiming
from cronroute.fleet.leases import Holder, lease_lost
from cronroute.fleet.ledger import Ledger
from cronroute.fleet.runs import Claim, Ticket
from cronroute.fleet.series import Series
from cronroute.fleet.session import DEFAULT_TTL, Session
from cronroute.fleet.timing import declared, shortest_ttl
from cronroute.fleet.transactions import Steps
from cronroute.fleet.unscheduled import commit_claims, new_claim, schedule_of
from cronroute.runtime.arguments import Duration, seconds
from cronroute.runtime.tasks import call_on
from cronroute.runtime.text import new_id
from cronroute.stores.protocol import Change, Store
from cronroute.stores.source import StoreSource, check_source, resolve_store


def with_lock(
    store: StoreSource, *, key: str | None = None, ttl: Duration = DEFAULT_TTL, wait: Duration = 0
) -> Middleware:
    """Run the task once per instant across replicas, and never while `key` is held.

    `CronHandler(store=...)` does this for every task. There, use it to set the options below.

    Args:
        store: A store, or a function from `env` to one.
        key: Tasks that share a key never run at the same time. The default is the task's name.
        ttl: How long the key stays held after its holder has died. It is renewed meanwhile.
        wait: How long to wait for a held key before the run is skipped.

    Raises:
        ValidationError: An argument is wrong.

    Example:
        >>> from cronroute.stores import MemoryStore
        >>> one_at_a_time = with_lock(MemoryStore(), key="database", wait="5m")
    """
    return Lock.checked(store, key, ttl, wait)


@dataclass(frozen=True, slots=True, eq=False)
class Lock:
    """The scheduler reads these fields too, to know a task's keys before it claims the task."""

    is_lock: ClassVar[bool] = True
    store: StoreSource
    key: str | None
    ttl: float
    start_delay: float

    @classmethod
    def checked(cls, store: StoreSource, key: str | None, ttl: Duration, wait: Duration) -> "Lock":
        if key is not None and not (isinstance(key, str) and key):
            raise ValidationError(f"A lock's key is text, and not empty; got {key!r:.60}.")
        lifetime = seconds(ttl, "ttl", allow_zero=False)
        return cls(check_source(store), key, lifetime, seconds(wait, "wait"))

    async def __call__(self, ctx: Context[Any], call_next: CallNext) -> Any:
        task_run = task_run_of(ctx)
        if not isinstance(ledger := task_run.shared.ledger, Ledger):
            ledger = task_run.shared.ledger = Ledger({ctx.task: task_run.node}, ctx.env)
        with task_run.limits_paused():
            ticket = await self._ticket(task_run, ledger)
            key = lease_key(escape(self.key)) if self.key else ticket.rows.lease
            # An overlap that jitter has caused is waited out.
            wait = max(self.start_delay, task_run.node.stack.start_delay)
            ctx.lease = await ticket.acquire(self.key or ctx.task, key, wait)
        if ledger.on_lock_taken:
            ledger.on_lock_taken(ctx.task, self)
        return await call_next(ctx)

    async def _ticket(self, task_run: TaskRun, ledger: Ledger) -> Ticket:
        """The task's ticket in this lock's store. Unless that is the handler's, it claims now."""
        try:
            store = ledger.store(self.store)
        except StoreUnavailable as error:
            raise Settled(Outcome.failure(error)) from None
        if ticket := _ticket_in(store, task_run):
            return ticket
        members = task_run.group or [task_run]
        if self not in task_run.node.stack.locks:  # it is inside a user's own middleware
            _refuse_in_unclaimed_group(task_run)
            refusals = await _claim_in(store, self.ttl, [task_run], ledger)
        else:  # whichever of the group comes first claims for all, so that it can't be split
            if members[0] not in ledger.lock_claims:
                ledger.lock_claims[members[0]] = ledger.spawn(_claim_locked(members, ledger))
            refusals = await asyncio.shield(ledger.lock_claims[members[0]])
        if (ticket := _ticket_in(store, task_run)) is None or task_run.name in refusals:
            raise Settled(refusals[task_run.name])
        if refusal := ticket.open(task_run):
            raise Settled(refusal)
        if not task_run.node.stack.start_delay or self not in task_run.node.stack.locks:
            await ticket.start()
        return ticket


def _ticket_in(store: Store, task_run: TaskRun) -> Ticket | None:
    tickets = (each for each in task_run.tickets if isinstance(each, Ticket))
    return next((ticket for ticket in tickets if ticket.session.store is store), None)


def _refuse_in_unclaimed_group(task_run: TaskRun) -> None:
    if task_run.group and not task_run.tickets:
        error = ValidationError(
            f"{task_run.name!r} is joined to others by `after`, so its with_lock can't be inside"
            " your own middleware: two replicas could each take part of the group. Put with_lock in"
            " the middleware list, or give the handler store=."
        )
        raise Settled(Outcome.failure(error))


async def _claim_locked(members: Sequence[TaskRun], ledger: Ledger) -> dict[str, Outcome]:
    """Every replica asks a group's stores in the same order, and stops at the first refusal."""
    locked = [each for each in members if each.node.stack.locks]
    shares: dict[int, tuple[Store, list[TaskRun]]] = {}
    try:
        for task_run in locked:
            for lock in task_run.node.stack.locks:
                store = ledger.store(lock.store)
                _, share = shares.setdefault(id(store), (store, []))
                if not (_ticket_in(store, task_run) or task_run in share):
                    share.append(task_run)
    except StoreUnavailable as error:
        return {each.name: Outcome.failure(error) for each in locked}
    refusals: dict[str, Outcome] = {}
    for store, share in shares.values():
        if share := [each for each in share if each.run.status is Status.RUNNING]:
            refusals |= await _claim_in(store, shortest_ttl(r.node for r in share), share, ledger)
            if all(each.name in refusals for each in share):
                return dict.fromkeys((r.name for r in locked), refusals[share[0].name]) | refusals
    return refusals


async def _claim_in(
    store: Store, ttl: float, share: list[TaskRun], ledger: Ledger
) -> dict[str, Outcome]:
    """Give these runs their tickets in a lock's store. Returns the outcomes of the others."""
    session, occurrence = ledger.session(store, ttl), share[0].occurrence
    # One that hasn't reached its turn is given a dependency, so that it doesn't count as started.
    group = [Job(each.node, () if each.ctx else ("",), []) for each in share]
    claim: Claim | None
    if occurrence.once is Once.PER_INSTANT:
        claim, refusals = await InstantInLockStore(ledger, session, share[0], group).claim()
    else:
        claim = unscheduled = new_claim(ledger, session, occurrence, group, False)
        await commit_claims(ledger, [unscheduled])
        refusals = unscheduled.refusals
    for task_run in share:
        if claim and (ticket := claim.tickets.get(task_run.name)):
            task_run.tickets = (*task_run.tickets, ticket)
            if task_run.run.status is not Status.RUNNING:  # it has ended meanwhile
                ticket.finish(task_run.run, None)
            elif task_run.ctx:
                ticket.open(task_run)
    return refusals


class InstantInLockStore(Claiming):
    """Nothing is caught up here, and no place is taken."""

    is_main = False

    def __init__(self, ledger: Ledger, session: Session, first: TaskRun, group: Group) -> None:
        self.ledger, self.session, self._occurrence = ledger, session, first.occurrence
        self.asked = [group]
        self.now = self.found_at = self.live_instant = int(first.occurrence.at)
        self._main = next((each for each in first.tickets if isinstance(each, Ticket)), None)

    def occurrence_at(self, instant: int) -> tuple[Occurrence, RecordWriter]:
        return self._occurrence, RecordWriter(self._occurrence.trace_id)

    def schedule_version(self, series: Series) -> str:
        return self._main.schedule_version if self._main else ""

    def _claiming(self, change: Change) -> Steps[None]:
        nodes, schedule = [job.node for job in self.asked[0]], schedule_of(self._occurrence)
        timing = self._main.claim.timing if schedule and self._main else None
        tasks = [TaskRows(node.name, schedule) for node in nodes]
        found = yield [key for rows in tasks for key in (rows.head, rows.state, rows.run(self.now))]
        family = {}
        for node, rows, head, state in zip(nodes, tasks, found[::3], found[1::3], strict=True):
            keep = rows.keep(self.session.store)
            series = Series(node, rows, timing or declared(node).timing, keep, head, state)
            series.with_pauses([series.state], {})
            family[node.name] = series
        yield from self.plan_and_claim(family, change)
        for series in family.values():
            series.save(change)
        if self.ledger.is_closed:  # the call was cancelled while this step waited for the store
            change.put.clear()

    async def claim(self) -> tuple[Claim | None, dict[str, Outcome]]:
        """The claim, and the outcomes of the tasks that it leaves out."""
        (batch := self.session.batch()).steps.append(self._claiming)
        try:
            await self.ledger.commit(batch)
        except StoreUnavailable as error:
            self.conclude(False)
            return None, {job.node.name: Outcome.failure(error) for job in self.asked[0]}
        self.conclude(True)
        return self.result.claim, self.result.answers[0].outcomes if self.result.answers else {}


@asynccontextmanager
async def acquire_lock(
    store: Store, key: str, *, ttl: Duration = DEFAULT_TTL, wait: Duration = 0
) -> AsyncIterator[Lease]:
    """Hold a key for an `async with` block, which gets its Lease.

    Args:
        store: The store that the other holders use.
        key: Any text. A task's own key is its name.
        ttl: How long the key stays held if this process dies. It is renewed meanwhile.
        wait: How long to wait for a held key.

    Raises:
        LockHeld: The key is still held after `wait`.
        LockLost: The lease couldn't be renewed, which also cancels the block.
        StoreUnavailable: The store can't be reached.

    Example:
        >>> from cronroute.stores import MemoryStore
        >>> async def migrate(store):
        ...     async with acquire_lock(store, "migration", wait="10s") as lease:
        ...         return lease.key
        >>> asyncio.run(migrate(MemoryStore()))
        'migration'
    """
    lock = Lock.checked(store, "" if key is None else key, ttl, wait)
    async with holding(resolve_store(store, None), key, None, lock.ttl, lock.start_delay) as lease:
        yield lease


@asynccontextmanager
async def holding(
    store: Store, name: str, row: str | None, ttl: float, wait: float
) -> AsyncIterator[Lease]:
    """`acquire_lock`, with the arguments checked. `row` replaces the key's usual lease row."""
    session = Session(store, new_id(), ttl)
    holder = Holder(session, "acquire_lock")
    loop = asyncio.get_running_loop()
    interrupt = asyncio.timeout(None)
    is_inside = False

    def interrupt_block() -> None:
        if is_inside:
            interrupt.reschedule(0)

    session.on_lost = lambda _: call_on(loop, interrupt_block)
    try:
        key = row or lease_key(escape(name))
        lease = await holder.try_to_acquire(name, key) or await holder.wait_for(name, key, wait)
        is_inside = True
        async with interrupt:
            yield lease
    except TimeoutError:
        if not interrupt.expired():
            raise
    finally:
        is_inside, holder.is_closed, was_kept = False, True, session.is_alive
        if holder.leases:
            session.record(holder.releasing)
        session.leave()
        await session.wait_until_written()
    if not was_kept:
        raise lease_lost(name)

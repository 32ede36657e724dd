"""The distributed lock, as middleware and by hand."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from cronroute.core.context import Context, Lease
from cronroute.core.occurrence import Outcome, Settled
from cronroute.core.stack import CallNext, Middleware
from cronroute.errors import ValidationError
from cronroute.fleet.format import escape, lease_key
from cronroute.fleet.leases import Holder, lease_lost
from cronroute.fleet.ledger import Ledger
from cronroute.fleet.session import DEFAULT_TTL, Session
from cronroute.fleet.tickets import Ticket
from cronroute.runtime.arguments import Duration, seconds
from cronroute.runtime.tasks import call_on
from cronroute.runtime.text import new_id
from cronroute.stores.protocol import Store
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


@dataclass(frozen=True, slots=True)
class Lock:
    """The ledger reads these fields too: it claims a whole group before any of it starts."""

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
        with ctx.waiting():
            ticket = ctx.ticket if isinstance(ctx.ticket, Ticket) else _new_ticket(ctx)
            store = ticket.owner.store(self.store)
            found = next((each for each in ticket.claims if each[1].session.store is store), None)
            if found is None:  # inside a user's own middleware, it was out of the ledger's sight
                _refuse_in_unclaimed_group(ctx, ticket)
                found = await ticket.owner.claim_late(ctx, store, self.ttl)
            group, claim = found
            key = lease_key(escape(self.key)) if self.key else claim.rows.lease
            # An overlap that jitter has caused is waited out.
            wait = max(self.start_delay, ctx.node.stack.start_delay)
            await group.acquire(claim, self.key or ctx.task, wait, key)
        ctx.lease = claim.leases[key]
        if ticket.owner.on_lock_taken:
            ticket.owner.on_lock_taken(ctx.task, self)
        return await call_next(ctx)


def _new_ticket(ctx: Context[Any]) -> Ticket:
    claims = Ledger(None, {ctx.task: ctx.node}).claim(ctx.occurrence, [], [ctx.task])
    ctx.ticket = ticket = claims.adopt(ctx)
    return ticket


def _refuse_in_unclaimed_group(ctx: Context[Any], ticket: Ticket) -> None:
    is_joined = not ctx.occurrence.runs.keys().isdisjoint((*ctx.node.after, *ctx.node.dependents))
    if is_joined and not ticket.claims:
        error = ValidationError(
            f"{ctx.task!r} is joined to others by `after`, so its with_lock can't be inside your"
            " own middleware: two replicas could each take part of the group. Put with_lock in"
            " the middleware list, or give the handler store=."
        )
        raise Settled(Outcome.failure(error))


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

    session.on_lost.add(lambda _: call_on(loop, interrupt_block))
    try:
        lease = await holder.acquire(name, wait, row)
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

"""The distributed lock, as middleware and by hand."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cronroute.errors import ValidationError
from cronroute.fleet.leases import Holder, Lease, lost
from cronroute.fleet.session import DEFAULT_TTL, Session, new_id
from cronroute.middleware.stack import CallNext, Middleware
from cronroute.runtime.arguments import Duration, seconds
from cronroute.runtime.tasks import call_on
from cronroute.stores.protocol import Store
from cronroute.stores.source import StoreSource, check_source, resolve_store

if TYPE_CHECKING:
    from cronroute.core.context import Context


def with_lock(
    store: StoreSource, *, key: str | None = None, ttl: Duration = DEFAULT_TTL, wait: Duration = 0
) -> Middleware:
    """Run the task once per instant across replicas, and never while `key` is held.

    `key` defaults to the task's name. If it is still held after `wait`, the run is skipped.
    `ttl` is how long the key stays held after its holder has died.
    """
    return Lock.checked(store, key, ttl, wait)


@dataclass(frozen=True, slots=True)
class Lock:
    """The handler reads these fields too: it claims a whole group before any of it starts."""

    store: StoreSource
    key: str | None
    ttl: float
    wait: float

    @classmethod
    def checked(cls, store: StoreSource, key: str | None, ttl: Duration, wait: Duration) -> "Lock":
        if key is not None and not (isinstance(key, str) and key):
            raise ValidationError(f"A lock's key is text, and not empty; got {key!r:.60}.")
        lifetime = seconds(ttl, "ttl", allow_zero=False)
        return cls(check_source(store), key, lifetime, seconds(wait, "wait"))

    async def __call__(self, ctx: "Context[Any]", call_next: CallNext) -> Any:
        await ctx._dispatch.guard.hold(ctx, self)
        return await call_next(ctx)


@asynccontextmanager
async def acquire_lock(
    store: Store, key: str, *, ttl: Duration = DEFAULT_TTL, wait: Duration = 0
) -> AsyncIterator[Lease]:
    """Hold `key` for the block, or raise LockHeld. A lost lease ends the block with LockLost."""
    lock = Lock.checked(store, "" if key is None else key, ttl, wait)
    holder = Holder(Session(resolve_store(store, None), new_id(), lock.ttl), "acquire_lock")
    session = holder.session
    loop = asyncio.get_running_loop()
    interrupt = asyncio.timeout(None)
    inside = False

    def interrupt_block() -> None:
        if inside:
            interrupt.reschedule(0)

    session.on_lost = lambda _: call_on(loop, interrupt_block)
    try:
        lease = await holder.acquire(key, lock.wait)
        inside = True
        async with interrupt:
            yield lease
    except TimeoutError:
        if not interrupt.expired():
            raise
    finally:
        inside, kept = False, session.alive
        if holder.leases:
            session.submit(holder.releasing, persist=True)
        await session.close()
    if not kept:
        raise lost(key)

"""A random delay before a task, to spread load."""

import asyncio
import random
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cronroute.middleware.stack import CallNext, Middleware, Policy
from cronroute.runtime.arguments import Duration, seconds

if TYPE_CHECKING:
    from cronroute.core.context import Context


def with_jitter(max_delay: Duration) -> Middleware:
    """Wait between 0 and `max_delay`, uniformly. `ctx.scheduled_at` stays as it is."""
    return Jitter(seconds(max_delay, "max_delay"))


@dataclass(frozen=True, slots=True)
class Jitter(Policy):
    max_delay: float

    async def __call__(self, ctx: "Context[Any]", call_next: CallNext) -> Any:
        await asyncio.sleep(random.uniform(0, self.max_delay))
        await ctx._dispatch.guard.hold_own_key(ctx)  # a sleep mustn't hold up other instants
        return await call_next(ctx)

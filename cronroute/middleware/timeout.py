"""A time limit."""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cronroute.errors import TaskTimeout
from cronroute.middleware.stack import CallNext, Middleware, Policy
from cronroute.runtime.arguments import Duration, seconds

if TYPE_CHECKING:
    from cronroute.routing.context import Context


def with_timeout(limit: Duration) -> Middleware:
    """Cancel the task after `limit`, and raise TaskTimeout.

    A thread can't be killed: `ctx.cancelled` is set, and the thread is left to end by itself.
    """
    return Timeout(seconds(limit, "limit", allow_zero=False))


@dataclass(frozen=True, slots=True)
class Timeout(Policy):
    limit: float

    async def __call__(self, ctx: "Context[Any]", call_next: CallNext) -> Any:
        cause = None
        deadline = asyncio.timeout(self.limit)
        try:
            async with deadline:
                result = await call_next(ctx)
        except Exception as error:
            if not deadline.expired():
                raise
            cause = error.__cause__ or error  # its traceback shows where the task was stuck
        if deadline.expired():  # also when the task swallowed its cancellation
            raise TaskTimeout(f"{ctx.task!r} didn't end within {self.limit:g} s.") from cause
        return result

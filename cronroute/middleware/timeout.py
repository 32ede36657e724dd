"""A time limit."""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cronroute.errors import TaskTimeout
from cronroute.middleware.stack import CallNext, Middleware, Policy
from cronroute.runtime.arguments import Duration, seconds

if TYPE_CHECKING:
    from cronroute.core.context import Context


def with_timeout(limit: Duration) -> Middleware:
    """Cancel the task after `limit`, and raise TaskTimeout.

    A thread can't be killed: `ctx.cancelled` is set, and the thread is left to end by itself.
    """
    return Timeout(seconds(limit, "limit", allow_zero=False))


@dataclass(frozen=True, slots=True)
class Timeout(Policy):
    limit: float

    async def __call__(self, ctx: "Context[Any]", call_next: CallNext) -> Any:
        task: Any = asyncio.current_task()
        expired = False

        def expire() -> None:
            nonlocal expired
            expired = True
            ctx._expired_timeouts += 1
            task.cancel()

        cause = None
        timer = asyncio.get_running_loop().call_later(self.limit, expire)
        try:
            result = await call_next(ctx)
        except (Exception, asyncio.CancelledError) as error:
            if not expired:
                raise
            cause = error  # its traceback shows where the task was stuck
        finally:
            timer.cancel()
            if expired:
                task.uncancel()
                ctx._expired_timeouts -= 1
        if not expired:  # if it has, a task that swallowed its cancellation still failed
            return result
        if cause and ctx._is_stopping():
            raise cause
        raise TaskTimeout(f"{ctx.task!r} didn't end within {self.limit:g} s.") from cause

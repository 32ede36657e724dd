"""Hands a task's error to a reporter."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cronroute.errors import ValidationError
from cronroute.middleware.stack import CallNext, Middleware

if TYPE_CHECKING:
    from cronroute.core.context import Context

Reporter = Callable[[BaseException, "Context[Any]"], object]


def with_error_reporting(reporter: Reporter) -> Middleware:
    """Call `reporter(error, ctx)`, sync or async, when the task fails. The error goes on."""
    try:
        inspect.signature(reporter).bind("error", "ctx")
    except (TypeError, ValueError):
        raise ValidationError(
            f"A reporter is called as reporter(error, ctx), which {reporter!r:.60} can't take."
        ) from None
    return Reporting(reporter)


@dataclass(frozen=True, slots=True)
class Reporting:
    reporter: Reporter

    async def __call__(self, ctx: "Context[Any]", call_next: CallNext) -> Any:
        try:
            return await call_next(ctx)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if not (isinstance(error, asyncio.CancelledError) and ctx._is_stopping()):
                await self.report(error, ctx)
            raise

    async def report(self, error: BaseException, ctx: "Context[Any]") -> None:
        try:
            if inspect.isawaitable(pending := self.reporter(error, ctx)):
                await pending
        except (Exception, SystemExit):
            ctx.log.exception("the error reporter failed")

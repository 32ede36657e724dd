"""Trying again after a failure."""

import asyncio
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, get_args

from cronroute.errors import LockLost, ValidationError
from cronroute.middleware.stack import CallNext, Middleware, Policy, is_async
from cronroute.runtime.arguments import Duration, count, seconds

if TYPE_CHECKING:
    from cronroute.core.context import Context

RetryOn = (
    type[BaseException] | UnionType | Iterable[type[BaseException]] | Callable[[Exception], object]
)

DEFAULT_MAX_DELAY = 60.0

_GROWTH: dict[str, Callable[[int], float]] = {
    "exponential": lambda retry: 2.0 ** min(retry - 1, 64),
    "linear": lambda retry: retry,
    "fixed": lambda _: 1,
}


def with_retry(
    max_retries: int = 3,
    *,
    delay: Duration = 1,
    backoff: Literal["exponential", "linear", "fixed"] = "exponential",
    max_delay: Duration = DEFAULT_MAX_DELAY,
    jitter: bool = True,
    on: RetryOn = Exception,
) -> Middleware:
    """Run the task up to `max_retries` more times while it raises an error that `on` accepts.

    The pause grows from `delay` to `max_delay`. `jitter` shortens each by up to half, at random.
    """
    if not isinstance(backoff, str) or backoff not in _GROWTH:
        raise ValidationError(f"backoff is one of {', '.join(_GROWTH)}, not {backoff!r:.60}.")
    first = seconds(delay, "delay")
    longest = seconds(max_delay, "max_delay")
    if max_delay is DEFAULT_MAX_DELAY:  # it caps growth, and mustn't cut short a delay="5m"
        longest = max(first, longest)
    retries = count(max_retries, "max_retries", least=0)
    return Retry(retries, first, _GROWTH[backoff], longest, jitter, _predicate(on))


def _predicate(on: Any) -> Callable[[Exception], object]:
    if callable(on) and not isinstance(on, type) and not is_async(on):
        return on  # type: ignore[no-any-return]
    on = get_args(on) or on  # OSError | KeyError
    kinds = tuple(on) if isinstance(on, tuple | list | set | frozenset) else (on,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise ValidationError(
            f"on= takes exception types, or a plain function of the error, not {on!r:.60}."
        )
    return lambda error: isinstance(error, kinds)


@dataclass(frozen=True, slots=True)
class Retry(Policy):
    max_retries: int
    delay: float
    growth: Callable[[int], float]
    max_delay: float
    jitter: bool
    accepts: Callable[[Exception], object]

    async def __call__(self, ctx: "Context[Any]", call_next: CallNext) -> Any:
        for retry in range(1, self.max_retries + 1):
            try:
                return await call_next(ctx)
            except Exception as error:
                if _is_final(ctx, error) or not self.accepts(error):
                    raise
                pause = min(self.delay * self.growth(retry), self.max_delay)
                pause *= random.uniform(0.5, 1) if self.jitter else 1
                ctx.log.warning(
                    "attempt %d raised %r; retrying in %.3g s", ctx.attempt, error, pause
                )
                await asyncio.sleep(pause)
                if ctx._busy_thread():
                    error.add_note("The retry was given up: the last attempt's thread still runs.")
                    raise
            ctx._next_attempt()
        return await call_next(ctx)


def _is_final(ctx: "Context[Any]", error: Exception) -> bool:
    # A task may have turned its cancellation into another error.
    return ctx._is_stopping() or isinstance(error, LockLost) or not ctx._retryable

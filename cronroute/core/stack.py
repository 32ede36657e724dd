"""Checks lists of middleware, merges a handler's with a task's, and nests them.

A middleware is any `async (ctx, call_next)` callable. It may also declare these attributes:

- `one_per_task = True`: a task's own takes the place of the handler's of the same class.
- `start_delay`: the most seconds that it waits before `call_next`. Until then the run hasn't begun.
- `async on_failure(error, ctx)`: hears of each run that ends badly, also outside the middleware.
- `async on_end(run)`: hears of each run that this process is the first to record as ended.
- `time_limit`: the most seconds that it lets a run take. No run is stuck before that.
- `is_lock = True`: the ledger must know of it before any task starts.
"""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from cronroute.core.context import CallNext, Middleware
from cronroute.errors import ValidationError

_SHAPE = "async def middleware(ctx, call_next)"


class Stack:
    """A task's middleware in its final order, and what it declares."""

    __slots__ = ("call", "end_hooks", "failure_hooks", "layers", "locks", "start_delay")

    def __init__(self, outer: Sequence[Middleware], own: Sequence[Middleware]) -> None:
        self.layers = layers = merge(outer, own)
        self.locks: list[Any] = [layer for layer in layers if getattr(layer, "is_lock", False)]
        self.start_delay: float = sum(map(_start_delay, layers))
        self.failure_hooks = [layer.on_failure for layer in layers if hasattr(layer, "on_failure")]
        self.end_hooks = [layer.on_end for layer in layers if hasattr(layer, "on_end")]
        self.call: CallNext | None = None

    @property
    def time_limit(self) -> float:
        return max((getattr(layer, "time_limit", 0) for layer in self.layers), default=0)

    def nest(self, after_delays: Middleware, innermost: CallNext) -> CallNext:
        """One function for it all. `after_delays` goes inside the last layer that waits."""
        call, is_placed = innermost, False
        for layer in reversed(self.layers):
            # A lock waits out an overlap that jitter has caused.
            waits = _start_delay(layer) or (self.start_delay and layer in self.locks)
            if waits and not is_placed:
                call, is_placed = _wrap(after_delays, call), True
            call = _wrap(layer, call)
        self.call = call
        return call


def _start_delay(layer: Middleware) -> float:
    return getattr(layer, "start_delay", 0)


def _wrap(layer: Middleware, call_next: CallNext) -> CallNext:
    return lambda ctx: layer(ctx, call_next)


def is_async(fn: object) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def check_stack(stack: Iterable[Middleware]) -> tuple[Middleware, ...]:
    """The list as a tuple, or ValidationError. One middleware by itself counts as a list of one."""
    if stack == ():
        return ()
    layers = (stack,) if isinstance(stack, str) or not isinstance(stack, Iterable) else tuple(stack)
    for layer in layers:
        if not callable(layer):
            raise ValidationError(f"Middleware is `{_SHAPE}`, not a {type(layer).__name__}.")
        name = getattr(layer, "__name__", type(layer).__name__)
        if inspect.isfunction(layer) and layer.__module__.startswith("cronroute."):
            raise ValidationError(f"{name} makes middleware, so call it: {name}(...).")
        try:
            inspect.signature(layer).bind("ctx", "call_next")
        except (TypeError, ValueError):
            raise ValidationError(f"The middleware {name} must be `{_SHAPE}`.") from None
        # A lambda or a partial may well return an awaitable. A plain def has lost its `async`.
        if inspect.isfunction(layer) and name != "<lambda>" and not is_async(inspect.unwrap(layer)):
            raise ValidationError(f"The middleware {name} isn't async: write `{_SHAPE}`.")
    return layers


def merge(outer: Sequence[Middleware], own: Sequence[Middleware]) -> list[Middleware]:
    """The handler's middleware around a task's own."""
    inner = list(own)
    replaced = {type(layer) for layer in own if _is_one_per_task(layer)}
    stays = [place for place, layer in enumerate(outer) if type(layer) not in replaced]
    merged = []
    for layer in outer[: stays[-1] + 1] if stays else ():
        if type(layer) not in replaced:
            merged.append(layer)
        # The task's replacements keep their order, so any listed before this one move out with it.
        while any(type(mine) is type(layer) and type(mine) in replaced for mine in inner):
            merged.append(inner.pop(next(i for i, m in enumerate(inner) if _is_one_per_task(m))))
    return merged + inner


def _is_one_per_task(layer: Middleware) -> bool:
    return getattr(layer, "one_per_task", False)

"""Checks lists of middleware, merges a handler's with a task's, and nests them."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from cronroute.errors import ValidationError

if TYPE_CHECKING:
    from cronroute.core.context import Context

CallNext = Callable[["Context[Any]"], Awaitable[Any]]
Middleware = Callable[["Context[Any]", CallNext], Awaitable[Any]]

_SHAPE = "async def middleware(ctx, call_next)"


class Policy:
    """Middleware of which a task has one at most: its own takes the place of the handler's."""

    __slots__ = ()


def is_async(fn: object) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def check_stack(stack: Iterable[Middleware]) -> tuple[Middleware, ...]:
    """The list as a tuple. One middleware by itself counts as a list of one."""
    if stack == ():
        return ()
    layers = (stack,) if isinstance(stack, str) or not isinstance(stack, Iterable) else tuple(stack)
    for layer in layers:
        if not callable(layer):
            raise ValidationError(f"Middleware is `{_SHAPE}`, not a {type(layer).__name__}.")
        if type(layer).__module__.startswith(__package__):
            continue
        name = getattr(layer, "__name__", type(layer).__name__)
        if getattr(layer, "__module__", "").startswith(__package__):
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
    replaced = {type(layer) for layer in own if isinstance(layer, Policy)}
    stays = [place for place, layer in enumerate(outer) if type(layer) not in replaced]
    merged = []
    for layer in outer[: stays[-1] + 1] if stays else ():
        if type(layer) not in replaced:
            merged.append(layer)
        # The task's policies keep their order, so those listed before this one move out with it.
        while any(type(mine) is type(layer) and type(mine) in replaced for mine in inner):
            merged.append(inner.pop(next(i for i, m in enumerate(inner) if isinstance(m, Policy))))
    return merged + inner


def nest(stack: Sequence[Middleware], innermost: CallNext) -> CallNext:
    call = innermost
    for layer in reversed(stack):
        call = _wrap(layer, call)
    return call


def _wrap(layer: Middleware, call_next: CallNext) -> CallNext:
    return lambda ctx: layer(ctx, call_next)

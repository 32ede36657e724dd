"""Calls to a store: each under a time limit, and only a few at once."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from cronroute.errors import CronrouteError, StoreUnavailable
from cronroute.stores.protocol import CALL_LIMIT, Store

T = TypeVar("T")

AT_ONCE = 3  # renewals don't wait in line


async def ask(store: Store, call: Awaitable[T], limit: float = CALL_LIMIT) -> T:
    """One call to a store, with any fault as StoreUnavailable."""
    try:
        async with asyncio.timeout(limit):
            return await call
    except StoreUnavailable:
        raise
    except TimeoutError:
        raise StoreUnavailable(f"{store!r} didn't answer within {limit:.2g} s.") from None
    except Exception as error:
        cause = error if isinstance(error, CronrouteError) else f"{type(error).__name__}: {error}"
        raise StoreUnavailable(f"{store!r} is unavailable: {cause}") from error


@dataclass(slots=True)
class _Line:
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(AT_ONCE))
    length: int = 0
    fault: StoreUnavailable | None = None


_lines: dict[tuple[int, int], _Line] = {}


async def in_turn(store: Store, calls: Callable[[], Awaitable[T]]) -> T:
    """Make calls when their turn comes. In a burst, the wait then isn't taken for an outage.

    An outage fails the whole line at once, and not one time limit after another.
    """
    key = id(store), id(asyncio.get_running_loop())
    line = _lines.get(key) or _lines.setdefault(key, _Line())
    line.length += 1
    old_fault = line.fault
    try:
        async with line.turns:
            if line.fault is not None and line.fault is not old_fault:
                raise type(line.fault)(*line.fault.args)
            try:
                result = await calls()
            except StoreUnavailable as fault:
                line.fault = fault
                raise
            line.fault = None
            return result
    finally:
        line.length -= 1
        if not line.length:
            del _lines[key]

"""Stopping asyncio tasks, and reaching their loop from another thread."""

import asyncio
import math
from collections.abc import Callable, Iterable
from typing import Any


async def cancel_and_wait(tasks: Iterable["asyncio.Task[Any]"]) -> None:
    """Cancel those that still run, and let them clean up."""
    if running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running)


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> bool:
    """Have the loop call it soon. False if the loop has closed."""
    try:
        loop.call_soon_threadsafe(callback, *args)
    except RuntimeError:
        return False
    return True


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    """Wait until the event is set, and set it after `seconds` if nothing else has."""
    loop = asyncio.get_running_loop()
    timer = loop.call_later(seconds, event.set) if seconds < math.inf else None
    try:
        await event.wait()
    finally:
        if timer:
            timer.cancel()

"""Stopping asyncio tasks."""

import asyncio
from collections.abc import Iterable
from typing import Any


async def cancel_and_wait(tasks: Iterable["asyncio.Task[Any]"]) -> None:
    """Cancel those that still run, and let them clean up."""
    if running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running)

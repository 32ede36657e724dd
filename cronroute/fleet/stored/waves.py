"""A wave is some runs that are claimed in one write. The next one waits until they have places."""

from __future__ import annotations

import asyncio
from enum import IntEnum

from cronroute.errors import StoreUnavailable


class Stage(IntEnum):
    """How far a run has got."""

    CLAIMED = 0  # or refused
    PLACED = 1  # it has a thread, or its turn under `concurrency=`, if it needs one
    ENDED = 2


class Wave:
    def __init__(self, size: int) -> None:
        self.has_moved_index = False
        self.error: StoreUnavailable | None = None
        self._stages = [-1] * size
        self._yet_to_reach = [size for _ in Stage]
        self._all_have_reached = [asyncio.Event() for _ in Stage]

    def note(self, number: int, stage: Stage) -> None:
        """The run with this number has reached a stage, and so any before it."""
        while self._stages[number] < stage:
            reached = self._stages[number] = self._stages[number] + 1
            self._yet_to_reach[reached] -= 1
            if not self._yet_to_reach[reached]:
                self._all_have_reached[reached].set()

    async def wait_until(self, stage: Stage, seconds: float | None = None) -> None:
        """Wait until all its runs have reached a stage, or for `seconds` if that is sooner."""
        try:
            async with asyncio.timeout(seconds):
                await self._all_have_reached[stage].wait()
        except TimeoutError:
            return

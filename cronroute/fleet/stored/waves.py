"""A wave is some runs that are claimed in one write. The next one waits until they have places."""

from __future__ import annotations

import asyncio

from cronroute.errors import StoreUnavailable
from cronroute.fleet.stored.due import Due

# How far a run has got. It is placed once it has a thread, or its turn under `concurrency=`.
STAGES = CLAIMED, PLACED, ENDED = range(3)


class Wave:
    def __init__(self, size: int) -> None:
        self.has_moved_index = False
        self.error: StoreUnavailable | None = None
        self.yet_to_reach = [size for _ in STAGES]
        self.all_have_reached = [asyncio.Event() for _ in STAGES]

    async def wait_until(self, stage: int, seconds: float | None = None) -> None:
        """Wait until all its runs have reached a stage, or for `seconds` if that is sooner."""
        try:
            async with asyncio.timeout(seconds):
                await self.all_have_reached[stage].wait()
        except TimeoutError:
            return


class Start:
    """One run of a wave."""

    __slots__ = ("_next_stage", "due", "instant", "is_backlog", "wave")

    def __init__(self, due: Due, instant: int, wave: Wave) -> None:
        self.due = due
        self.instant = instant
        self.is_backlog = due.is_backlog(instant)
        self.wave = wave
        self._next_stage = CLAIMED

    def reach(self, stage: int) -> None:
        """It has reached this stage, and so any before it. A refused run counts as claimed."""
        while (reached := self._next_stage) <= stage:
            self._next_stage += 1
            self.wave.yet_to_reach[reached] -= 1
            if not self.wave.yet_to_reach[reached]:
                self.wave.all_have_reached[reached].set()

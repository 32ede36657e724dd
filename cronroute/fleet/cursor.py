"""How far a series has got. All that concerns wrong clocks is here, and it is pure.

An instant never runs twice because it has a record, or else because the cursor knows that its
record may have been dropped. Nobody can tell a clock that jumps from an outage, so a wrong one
carries the cursor into the future. A replica that finds it there takes it back.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from cronroute.fleet.format import NEVER, NOBODY, State
from cronroute.fleet.timing import Timing

ON_TIME = 5  # seconds by which an instant may be late, or a clock ahead, without that counting
WIDE_GAPS = RECENT_GAPS = 2

Gap = tuple[int, int]


class Cursor(NamedTuple):
    """The gaps are stored in the series' state, and the rest in its head."""

    seen: int = NEVER  # every instant up to here has run, been skipped or been announced
    claimed: int = NEVER  # the latest instant that a replica took to run
    floor: int = NEVER  # the latest taken instant whose record has been dropped
    kept: int = 0  # how many of its instants have a record
    schedule: str = NOBODY  # a digest
    gaps: tuple[Gap, ...] = ()
    """No record strictly inside one of these has been dropped, though it is below the floor."""

    @staticmethod
    @lru_cache(256)  # series that share a schedule mostly have the same rows
    def read(head: str | None, state: str | None = None) -> Cursor:
        seen, claimed, floor, kept, schedule = (head or Cursor().head).split()
        gaps = tuple((each[0], each[2]) for each in State.read(state).bookmarks)
        return Cursor(int(seen), int(claimed), int(floor), int(kept), schedule, gaps)

    @property
    @lru_cache(256)
    def head(self) -> str:
        return f"{self.seen} {self.claimed} {self.floor} {self.kept} {self.schedule}"

    def may_have_dropped(self, instant: int) -> bool:
        """Whether an instant that has no record may have had one."""
        return instant <= self.floor and not any(low < instant < high for low, high in self.gaps)

    def after_claiming(self, instant: int, adds_record: bool) -> Cursor:
        seen, claimed, floor, kept, schedule, gaps = self
        seen, claimed = max(seen, instant), max(claimed, instant)
        return Cursor(seen, claimed, floor, kept + adds_record, schedule, gaps)

    def after_dropping(self, instant: int, timing: Timing) -> Cursor:
        """The record of an instant that ran is gone."""
        floor = self.floor
        # Above the floor is one more gap, and the instant splits whichever it falls in.
        pieces = [(floor, instant)] if instant > floor else []
        gaps = []
        for low, high in self.gaps:
            if low < instant < high:
                pieces += (low, instant), (instant, high)
            else:
                gaps.append((low, high))
        gaps += (gap for gap in pieces if timing.first(gap[0] + 1, gap[1] - 1) is not None)
        return self._replace(floor=max(floor, instant), kept=self.kept - 1, gaps=_few_of(gaps))

    def is_ahead_of(self, now: float, timing: Timing) -> bool:
        """Whether it has passed over instants that are due now, or are yet to come."""
        if self.seen <= now + ON_TIME:
            return False
        return timing.first(int(now) - ON_TIME, self.seen - (not timing.is_one_off)) is not None

    def taken_back(self, taken: Iterable[int], start: int) -> Cursor:
        """At the latest of the past instants that were `taken`, or with none at `start`."""
        latest = max(taken, default=NEVER)
        return self._replace(seen=start if latest == NEVER else latest, claimed=latest)


def _few_of(gaps: list[Gap]) -> tuple[Gap, ...]:
    """Forgetting a gap is safe. The widest are where a wrong clock would stop a series longest."""
    older, recent = gaps[:-RECENT_GAPS], gaps[-RECENT_GAPS:]
    return (*sorted(older, key=lambda gap: gap[1] - gap[0])[-WIDE_GAPS:], *recent)

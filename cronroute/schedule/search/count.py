"""Counting runs without visiting them. It keeps the rule for clock changes that `seek` has."""

from __future__ import annotations

from cronroute.schedule.search.changes import DAY, EARLIEST, LATEST, changes, offset_at, year_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from datetime import tzinfo

    from cronroute.schedule.search.seek import WallTimes


def count_runs(times: WallTimes, zone: tzinfo, first: int, last: int) -> int:
    """How many runs there are from `first` to `last`, both included."""
    first, last = max(first, EARLIEST + 3 * DAY), min(last, LATEST - DAY)
    if first > last:
        return 0
    # A change just before `first` matters too, as `first` may be in its repeated hour.
    lookback = first - 2 * DAY
    years = range(max(year_of(lookback), 2), min(year_of(last), 9998) + 1)
    total, start, offset = 0, first, offset_at(zone, lookback)
    for change, before, after in changes(zone, years):
        if not lookback < change <= last:
            continue
        total += times.count_walls(start + before, change - 1 + before)
        start, offset = max(start, change), after
        if times.follows_clock:
            continue
        if after < before:  # fixed times don't run in the second copy of a repeated hour
            start = max(start, change + before - after)
        elif change >= first:  # those in a gap, and the one at its end, share one run
            total += times.count_walls(change + before, change + after) > 0
            start = change + 1
    return total + times.count_walls(start + offset, last + offset)

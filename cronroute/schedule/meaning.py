"""A key that is the same for two schedules when their instants are, whatever their spelling.

Zones count as they are from 2026 on, or in the years of a year field.
"""

from __future__ import annotations

from datetime import UTC

from cronroute.schedule.bits import lowest, span
from cronroute.schedule.changes import DAY, changes, offset_at, per_zone, year_start
from cronroute.schedule.memo import Memo
from cronroute.schedule.pattern import FORWARD, Pattern
from cronroute.schedule.search import wall_from
from cronroute.schedule.timetable import (
    PRESENT,
    clock_map,
    inner_days,
    local_days,
    local_times,
    own_years,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from datetime import tzinfo

MINUTES = 1440
WHOLE_DAY = span(0, MINUTES - 1)
_INNER = Memo(inner_days, 256)


def meaning(pattern: Pattern, zone: tzinfo) -> tuple[object, ...]:
    years = own_years(pattern.years) if pattern.years else PRESENT
    inner = _INNER[years]
    days, times = local_days(pattern, years), local_times(pattern, 60)
    every_day = not pattern.years and days & inner == inner
    offset, clock = (0, None) if zone is UTC else _clock(pattern, zone, years, days & inner, times)
    offset, odd_seconds = divmod(offset, 60)
    if every_day:
        times, offset = _rotate(times, offset), 0
    # Describe the day's times from the first of them, and put that one on its UTC date.
    first = lowest(times)
    shift, start = divmod(first - offset, MINUTES)
    days = days << 1 + shift >> 1
    if pattern.years:
        first_day = lowest(days)
        dates: object = year_start(years[0]) // DAY + first_day, days >> first_day
    else:
        dates = every_day or days & inner
    return dates, start, times >> first, pattern.seconds.bits, odd_seconds, clock


def _rotate(times: int, minutes: int) -> int:
    return (times << MINUTES | times) >> minutes % MINUTES & WHOLE_DAY


def _clock(
    pattern: Pattern, zone: tzinfo, years: range, days: int, times: int
) -> tuple[int, object]:
    """An offset to count from, and what else about the zone shows in the runs, if anything."""
    days_near, shifts, touched = _survey(zone, years)
    offsets = [offset for offset, near in days_near.items() if near & days]
    base = offsets[0]
    if len(offsets) == 1:
        return base, None
    follows_clock = pattern.follows_clock
    every_day = not pattern.years and days == _INNER[years]
    if follows_clock and every_day:
        steps = [divmod(offset - base, 60) for offset in offsets]
        if all(not odd and _rotate(times, minutes) == times for minutes, odd in steps):
            return base, None
    kind_shows = follows_clock and bool(times & touched) and _meets_change(pattern, zone, years)
    return next(iter(days_near)), (shifts, kind_shows)


def _meets_change(pattern: Pattern, zone: tzinfo, years: range) -> bool:
    """Whether following the clock ever gives other runs than keeping fixed times would."""
    for instant, before, after in changes(zone, years[1:-1]):
        start, end = sorted((instant + before, instant + after))
        wall = wall_from(pattern, start, FORWARD)
        # A run moved to the end of a gap is no extra run if there is one there anyway.
        meets = wall is not None and wall < end
        if meets and (before > after or wall_from(pattern, end, FORWARD) != end):
            return True
    return False


def _survey_zone(zone: tzinfo, years: range) -> tuple[dict[int, int], bytes, int]:
    """The days that each offset touches; the zone's shifts; the minutes of day that they touch."""
    inner = _INNER[years]
    days_near = {offset_at(zone, year_start(years[1]) - 1): 0}
    for (_, _, offset, is_gap), days in clock_map(zone, years, True).items():
        if days & inner and not is_gap:
            days_near[offset] = days_near.get(offset, 0) | days & inner
    shifts, touched = [], 0
    for instant, before, after in changes(zone, years[1:-1]):
        shifts.append((instant, after - before))
        start, end = sorted((instant + before, instant + after))
        touched |= _rotate(span(0, (end - start) // 60) & WHOLE_DAY, -(start // 60))
        for day in range(start // DAY, end // DAY + 1):
            for offset in (before, after):
                bit = 1 << day - year_start(years[0]) // DAY
                days_near[offset] = days_near.get(offset, 0) | bit
    # As bytes, which keep their hash.
    return days_near, repr(shifts).encode(), touched


_survey = per_zone(_survey_zone, 1024)

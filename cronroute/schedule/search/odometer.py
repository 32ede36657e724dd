"""Listing the runs of cron fields.

Stepping through each field's values, as an odometer does, is several times quicker than a search
for each run. Near a clock change it hands over to the search, which knows the rule.
"""

from collections.abc import Generator
from datetime import MAXYEAR, UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from itertools import product

from cronroute.schedule.bits import lowest, members
from cronroute.schedule.search.changes import ONE_DAY
from cronroute.schedule.search.months import ALL_DAYS, IS_LEAP, LENGTHS, SHAPE
from cronroute.schedule.search.pattern import BEYOND, Pattern
from cronroute.schedule.zones import READY

Steps = Generator[datetime, None, datetime]

TWO_DAYS = timedelta(2)


def can_step_from(pattern: Pattern, zone: tzinfo, run: datetime) -> bool:
    """Whether the run is one of the pattern's own times, and the clock shows it once."""
    return zone is UTC or (type(zone) in READY and pattern.holds(run) and _is_shown_once(zone, run))


def is_yearly(pattern: Pattern) -> bool:
    """Whether it runs at one date and time, which is the same in every year."""
    fields = pattern.months, pattern.days, pattern.hours, pattern.minutes, pattern.seconds
    if pattern.years or any(field.bits.bit_count() > 1 for field in fields):
        return False
    every_year_has_it = lowest(pattern.days.bits) <= LENGTHS[lowest(pattern.months.bits)]
    return every_year_has_it and pattern.picks == pattern.days.picks


def _is_shown_once(zone: tzinfo, wall: datetime) -> bool:
    """Whether the clock shows this time exactly once."""
    return zone.utcoffset(wall) == zone.utcoffset(wall.replace(fold=1 - wall.fold))


@lru_cache(4096)
def _in_order(bits: int, forward: int) -> tuple[int, ...]:
    """A set's members in the order of travel."""
    return members(bits) if forward else members(bits)[::-1]


def step_years(pattern: Pattern, zone: tzinfo, run: datetime, forward: int) -> Steps:
    """`step_times` for one date and time, where only the year moves."""
    offset, step = zone.utcoffset, 1 if forward else -1
    common_year, leap_year = timedelta(365 * step), timedelta(366 * step)
    # Each step passes the end of one February: in the year that it reaches, or the one it leaves.
    to_february = 0 if (run.month > 2) == forward else -step
    for year in range(run.year + step, MAXYEAR if forward else 0, step):
        wall = run + (leap_year if IS_LEAP[(year + to_february) % 400] else common_year)
        no_change_near = zone is UTC or offset(wall) == offset(wall + ONE_DAY)
        if not no_change_near and not _is_shown_once(zone, wall):
            return run
        yield (run := wall)
    return run


@lru_cache(128)
def _times_in_hour(minutes: int, seconds: int, forward: int) -> list[timedelta]:
    times = product(_in_order(minutes, forward), _in_order(seconds, forward))
    return [timedelta(0, minute * 60 + second) for minute, second in times]


_HOURS = [timedelta(0, hour * 3600) for hour in range(24)]
_DAYS = [timedelta(day - 1) for day in range(367)]
# _DATES[is_leap][month][day] is that date's distance from 1 January.
_DATES = [
    [_DAYS[sum(LENGTHS[:month]) + (leap and month > 2) :] for month in range(13)]
    for leap in (False, True)
]


def step_times(pattern: Pattern, zone: tzinfo, run: datetime, forward: int) -> Steps:
    """Yield the runs beyond `run`, up to a skipped or repeated time. Return the last of them."""
    beyond, picks = BEYOND[forward], pattern.picks
    all_months = _in_order(pattern.months.bits, forward)
    all_hours = _in_order(pattern.hours.bits, forward)
    all_times = _times_in_hour(pattern.minutes.bits, pattern.seconds.bits, forward)
    offset = zone.utcoffset
    year, allowed_days = run.year, beyond[run.day] & ALL_DAYS | 1 << run.day
    months = all_months[all_months.index(run.month) :]
    hours = all_hours[all_hours.index(run.hour) :]
    times = all_times[all_times.index(timedelta(0, run.minute * 60 + run.second)) + 1 :]
    while 0 < year < MAXYEAR:
        shapes, new_year = SHAPE[year % 400], datetime(year, 1, 1, 0, 0, 0, 0, zone)
        dates = _DATES[IS_LEAP[year % 400]]
        for month in months:
            for day in _in_order(picks >> shapes[month] & allowed_days, forward):
                midnight = new_year + dates[month][day]
                no_change_near = zone is UTC or offset(midnight) == offset(midnight + TWO_DAYS)
                for hour in hours:
                    on_the_hour = midnight + _HOURS[hour]
                    for time in times:
                        if not no_change_near and not _is_shown_once(zone, on_the_hour + time):
                            return run
                        yield (run := on_the_hour + time)
                    times = all_times
                hours = all_hours
            allowed_days = ALL_DAYS
        months = all_months
        year = pattern.year_beyond(year, forward)
    return run

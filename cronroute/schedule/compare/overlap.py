"""Questions about several schedules at once."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, timedelta

from cronroute.schedule.bits import lowest
from cronroute.schedule.compare.timetable import (
    PRESENT,
    inner_days,
    own_years,
    timetable,
    whole_minutes,
)
from cronroute.schedule.core import Schedule
from cronroute.schedule.search.changes import DAY, EPOCH, year_start

Timetable = dict[int, int]


def _timetables(schedules: Sequence[Schedule], years: range) -> tuple[list[Timetable], int]:
    """Their timetables, and the seconds that one bit of a time of day stands for."""
    parts = [(schedule._pattern, schedule.timezone or UTC) for schedule in schedules]
    unit = 60 if all(whole_minutes(*part, years) for part in parts) else 1
    return [timetable(*part, years, unit) for part in parts], unit


def _add(table: Timetable, times: int, days: int) -> None:
    if times and days:
        table[times] = table.get(times, 0) | days


def subtract(table: Timetable, other: Timetable) -> Timetable:
    for other_times, other_days in other.items():
        rest: Timetable = {}
        for times, days in table.items():
            shared = days & other_days if times & other_times else 0
            _add(rest, times, days ^ shared)
            _add(rest, shared and times & ~other_times, shared)
        table = rest
    return table


def ever_together(schedules: Sequence[Schedule]) -> bool:
    """Whether there is an instant at which all are due: from 2026 on, or in their own years."""
    limited = [own_years(s._pattern.years) for s in schedules if s._pattern.years]
    years = min(limited, key=len, default=PRESENT)
    tables, _ = _timetables(schedules, years)
    common = {-1: -1 if limited else inner_days(years)}
    for table in tables:
        shared: Timetable = {}
        for times, days in common.items():
            for other_times, other_days in table.items():
                _add(shared, times & other_times, days & other_days)
        common = shared
    return bool(common)


def first_uncovered(schedule: Schedule, drivers: Sequence[Schedule], after: int) -> int | None:
    """The first run after `after` at which no driver is due.

    It looks 28 years ahead, and that far past the end of any year field.
    """
    this_year = (EPOCH + timedelta(0, after)).year
    last_year = max(this_year, *(s._pattern.years.bit_length() for s in (schedule, *drivers)))
    years = range(this_year - 1, last_year + 30)
    (left, *covers), unit = _timetables([schedule, *drivers], years)
    for cover in covers:
        left = subtract(left, cover)
    origin = year_start(years[0])
    today, now = divmod(after - origin, DAY)
    found = []
    for times, days in left.items():
        if days >> today & 1 and (later := times & -2 << now // unit):
            found.append(origin + today * DAY + lowest(later) * unit)
        elif ahead := days & inner_days(years) & -2 << today:
            found.append(origin + lowest(ahead) * DAY + lowest(times) * unit)
    return min(found, default=None)

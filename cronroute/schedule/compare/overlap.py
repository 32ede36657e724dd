"""Questions about several schedules at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, timedelta, timezone, tzinfo
from itertools import pairwise

from cronroute.schedule.bits import lowest, span
from cronroute.schedule.compare.timetable import (
    Timetable,
    inner_days,
    timetable,
    whole_minutes,
    years_to_compare,
)
from cronroute.schedule.forms.interval import ElapsedInterval
from cronroute.schedule.schedule import Schedule
from cronroute.schedule.search.changes import DAY, changes, offset_at, year_of, year_start
from cronroute.schedule.zones import zone_name


def _timetables(schedules: Sequence[Schedule], years: range) -> tuple[list[Timetable], int]:
    """Their timetables, and the seconds that one bit of a time of day stands for."""
    parts = [(schedule._form, schedule.timezone or UTC) for schedule in schedules]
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


def _days_together(tables: Iterable[Timetable], years: range) -> int:
    """The days that have an instant which is in all of the tables."""
    common = {-1: inner_days(years)}
    for table in tables:
        shared: Timetable = {}
        for times, days in common.items():
            for other_times, other_days in table.items():
                if both := days & other_days:
                    _add(shared, times & other_times, both)
        common = shared
    together = 0
    for days in common.values():
        together |= days
    return together


def ever_together(schedules: Sequence[Schedule]) -> bool:
    """Whether there is an instant at which all are due: from 2026 on, or in their own years."""
    years = years_to_compare(schedule._form for schedule in schedules)
    return bool(_days_together(_timetables(schedules, years)[0], years))


def together_only_part_of_year(schedules: Sequence[Schedule]) -> bool:
    """Whether clock changes bring the schedules together for part of the year, and then apart.

    That is so for 02:00 in UTC and 02:00 in London. It isn't for a daily and a weekly schedule,
    nor for an hourly one in UTC and 02:00 in London.
    """
    zones = [schedule.timezone or UTC for schedule in schedules]
    forms = [schedule._form for schedule in schedules]
    in_real_time = any(isinstance(p, ElapsedInterval) for form in forms for p in form.parts)
    if len({*map(zone_name, zones)}) < 2 and not in_real_time:
        return False  # they all keep one clock
    years = years_to_compare(forms)
    tables, unit = _timetables(schedules, years)
    together = _days_together(tables, years)
    seasons = _seasons(zones, years)
    days_apart = sum(days for days in seasons.values() if not days & together)
    # Would a season with no shared run have one, if the clocks had stayed as in another season?
    for offsets, days in seasons.items():
        if days_apart and days & together:
            unchanged = (
                timetable(form, zone, years, unit, timezone(timedelta(0, offset)))
                for form, zone, offset in zip(forms, zones, offsets, strict=True)
            )
            if _days_together(unchanged, years) & days_apart:
                return True
    return False


def _seasons(zones: Sequence[tzinfo], years: range) -> dict[tuple[int, ...], int]:
    """For each set of offsets that the zones have at once, the days that are wholly under it."""
    origin = year_start(years[0])
    edges = {change[0] for zone in zones for change in changes(zone, years)}
    seasons: dict[tuple[int, ...], int] = defaultdict(int)
    for start, end in pairwise(sorted({origin, *edges, year_start(years[-1] + 1)})):
        # A change can move or repeat runs on the next day too.
        first, last = (start - origin) // DAY + 2, (end - origin) // DAY - 1
        if first <= last:
            seasons[tuple(offset_at(zone, start) for zone in zones)] |= span(first, last)
    return seasons


def first_uncovered(schedule: Schedule, drivers: Sequence[Schedule], after: int) -> int | None:
    """The first run after `after` at which no driver is due.

    It looks 28 years ahead, and that far past the end of any year that they name.
    """
    this_year = year_of(after)
    last_year = max(this_year, *(s._form.years.bit_length() for s in (schedule, *drivers)))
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

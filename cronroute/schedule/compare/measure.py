"""Numbers that take a schedule's whole timetable to work out."""

from __future__ import annotations

from datetime import tzinfo

from cronroute.schedule.bits import lowest, span
from cronroute.schedule.compare.day_by_day import each_day
from cronroute.schedule.compare.timetable import inner_range, whole_minutes, years_to_compare
from cronroute.schedule.forms.form import Form
from cronroute.schedule.forms.interval import ElapsedInterval
from cronroute.schedule.search.changes import DAY, year_of, year_start


def count_shared_once(form: Form, zone: tzinfo, first: int, last: int) -> int:
    """How many runs a list has from `first` to `last`, where its parts may share some."""
    # A timetable needs a year to spare at each end.
    first, last = max(first, year_start(3)), min(last, year_start(9997))
    counts = [count for part in form.parts if (count := part.count(zone, first, last))]
    if len(counts) < 2:
        return sum(counts)
    years = range(year_of(first) - 1, year_of(last) + 2)
    unit = 60 if whole_minutes(form, zone, years) else 1
    origin, width = year_start(years[0]), DAY // unit
    first_day, first_bit = divmod(-((origin - first) // unit), width)  # rounded up
    last_day, last_bit = divmod((last - origin) // unit, width)
    total = 0
    for day, times, _ in each_day(form, zone, years, unit, range(first_day, last_day + 1)):
        if day == first_day:
            times &= -1 << first_bit
        if day == last_day:
            times &= span(0, last_bit)
        total += times.bit_count()
    return total


def shortest_gap(form: Form, zone: tzinfo) -> int | None:
    """The fewest seconds between two runs in a row, or None if there is only one run."""
    if isinstance(form, ElapsedInterval):
        return form.period
    years = years_to_compare([form])
    years = range(years.start, years.stop + 28)  # the rarest dates come once in 28 years
    unit = 60 if whole_minutes(form, zone, years) else 1
    days, width = inner_range(years), DAY // unit
    shortest = no_gap = days.stop * width
    previous_run = -no_gap
    first_time: dict[object, int] = {}  # for each kind of day met so far
    for day, times, kind in each_day(form, zone, years, unit, days):
        if kind not in first_time:
            first_time[kind] = lowest(times)
            if _has_gap_below(times, min(shortest, width)):
                shortest = min(map(len, bin(times).split("1")[1:-1])) + 1  # zeros between ones
        shortest = min(shortest, day * width + first_time[kind] - previous_run)
        previous_run = day * width + times.bit_length() - 1
        if shortest == 1:
            break
    return None if shortest == no_gap else shortest * unit


def _has_gap_below(times: int, limit: int) -> bool:
    """Whether two of the times are less than `limit` apart."""
    soon_after, reach = times << 1, 1  # the times from 1 to `reach` after any run
    while reach < limit - 1:
        step = min(reach, limit - 1 - reach)
        soon_after |= soon_after << step
        reach += step
    return limit > 1 and bool(times & soon_after)

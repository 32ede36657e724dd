"""Numbers that take a schedule's whole timetable to work out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from datetime import tzinfo
from functools import reduce
from itertools import pairwise
from operator import or_

from cronroute.schedule.bits import lowest, span
from cronroute.schedule.compare.timetable import (
    Timetable,
    inner_days,
    timetable,
    whole_minutes,
    years_to_compare,
)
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
    for days, times in _by_day(timetable(form, zone, years, unit), span(first_day, last_day)):
        total += len(days) * times.bit_count()
        if days[0] == first_day:
            total -= (times & (1 << first_bit) - 1).bit_count()
        if days[-1] == last_day:
            total -= (times >> last_bit + 1).bit_count()
    return total


def shortest_gap(form: Form, zone: tzinfo) -> int | None:
    """The fewest seconds between two runs in a row, or None if there is only one run."""
    if isinstance(form, ElapsedInterval):
        return form.period
    years = years_to_compare([form])
    years = range(years.start, years.stop + 28)  # the rarest dates come once in 28 years
    unit = 60 if whole_minutes(form, zone, years) else 1
    gaps, first_and_last = [], []
    for days, times in _by_day(timetable(form, zone, years, unit), inner_days(years)):
        if times.bit_count() > 1:
            zeros_between_runs = bin(times)[2:].split("1")[1:-1]
            gaps.append(min(map(len, zeros_between_runs)) + 1)
        first, last = lowest(times), times.bit_length() - 1
        first_and_last += [(day * DAY // unit + first, day * DAY // unit + last) for day in days]
    first_and_last.sort()
    gaps += [later[0] - earlier[1] for earlier, later in pairwise(first_and_last)]
    return min(gaps) * unit if gaps else None


def _by_day(table: Timetable, wanted_days: int) -> Iterator[tuple[list[int], int]]:
    """Groups of days that are alike, each with all of its times. No day is in two groups."""
    all_times = list(table)
    rows_of_day = defaultdict(list)
    for row, days in enumerate(table.values()):
        digits = bin(days & wanted_days)[:1:-1]
        day = -1
        while (day := digits.find("1", day + 1)) >= 0:
            rows_of_day[day].append(row)
    groups = defaultdict(list)
    for day in sorted(rows_of_day):
        groups[tuple(rows_of_day[day])].append(day)
    for rows, alike in groups.items():
        yield alike, reduce(or_, (all_times[row] for row in rows))

"""A schedule's runs, one day at a time, for when its timetable would be too large.

An interval such as `@every 3601s` runs at other times on each day for years, so its timetable has
thousands of rows, and a list of such intervals would fill the memory.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import tzinfo
from itertools import groupby
from math import gcd
from operator import itemgetter

from cronroute.schedule.bits import span
from cronroute.schedule.compare.timetable import every, timetable
from cronroute.schedule.forms.form import Form
from cronroute.schedule.forms.interval import ElapsedInterval
from cronroute.schedule.memo import Memo
from cronroute.schedule.search.changes import DAY, year_start

_MOST_ROWS = 20  # comparing timetables multiplies their rows


def has_large_timetable(form: Form) -> bool:
    """Whether its intervals take many days to come back to the same times of day."""
    periods = (part.period for part in form.parts if isinstance(part, ElapsedInterval))
    return sum(period // gcd(period, DAY) for period in periods) > _MOST_ROWS


def side_by_side(
    sources: Sequence[tuple[Form, tzinfo, tzinfo | None]], years: range, unit: int, days: range
) -> Iterator[tuple[int, list[int]]]:
    """Each of `days` on which any source runs, and each source's times on it.

    A source is the form, the zone and the clock that `timetable` takes.
    """

    def walk(number: int) -> Iterator[tuple[int, int, int]]:
        form, zone, clock = sources[number]
        for day, times, _ in each_day(form, zone, years, unit, days, clock):
            yield day, number, times

    for day, entries in groupby(heapq.merge(*map(walk, range(len(sources)))), itemgetter(0)):
        by_source = [0] * len(sources)
        for _, number, times in entries:
            by_source[number] = times
        yield day, by_source


def each_day(
    form: Form, zone: tzinfo, years: range, unit: int, days: range, clock: tzinfo | None = None
) -> Iterator[tuple[int, int, object]]:
    """Each of `days` that has runs, its times, and a key that it shares only with days like it.

    The other arguments are those of `timetable`.
    """
    origin, width, wanted = year_start(years[0]), DAY // unit, span(days[0], days[-1])
    whole_day = span(0, width - 1)
    intervals = [part for part in form.parts if isinstance(part, ElapsedInterval)]
    # For each interval: its first run, its period, and whether it has a `from`.
    starts = [(each.origin(zone) - origin, each.period, each.start) for each in intervals]
    from_midnight = [every(each.period // unit, 0, width) for each in intervals]
    row_times: list[int] = []
    rows_of_day: dict[int, tuple[int, ...]] = defaultdict(tuple)
    for part in {*form.parts} - {*intervals}:
        for times, own_days in timetable(part, zone, years, unit, clock).items():
            digits, day = bin(own_days & wanted)[:1:-1], -1
            while (day := digits.find("1", day + 1)) >= 0:
                rows_of_day[day] += (len(row_times),)
            row_times.append(times)

    def times_of(kind: tuple[tuple[int, ...], tuple[int, ...]]) -> int:
        rows, first_runs = kind
        times = 0
        for row in rows:
            times |= row_times[row]
        for pattern, first_run in zip(from_midnight, first_runs, strict=True):
            times |= pattern << first_run // unit
        return times & whole_day

    def first_run_on(day: int, start: int, period: int, has_start: object) -> int:
        ahead = start - day * DAY
        return min(DAY, ahead if has_start and ahead > 0 else ahead % period)

    times_by_kind = Memo(times_of, 64)
    for day in days:
        kind = rows_of_day[day], tuple([first_run_on(day, *start) for start in starts])
        if times := times_by_kind[kind]:
            yield day, times, kind

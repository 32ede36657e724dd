"""Decades of runs as a few bit sets, so that whole schedules can be compared at once.

A timetable maps a set of times of the UTC day to the set of days on which they run. Day 0 is
the first of `years`. Offsets move runs across either end, so the outer two years are margins.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import tzinfo
from functools import cache, lru_cache
from math import gcd, inf

from cronroute.schedule.bits import lowest, members, span
from cronroute.schedule.memo import per_zone
from cronroute.schedule.parse.form import Form
from cronroute.schedule.parse.timed import CalendarInterval, ElapsedInterval
from cronroute.schedule.search.changes import DAY, changes, offset_at, year_start
from cronroute.schedule.search.months import ALL_DAYS, ALL_MONTHS, SHAPE, WHOLE, month_length
from cronroute.schedule.search.pattern import Pattern

Timetable = dict[int, int]

# 28 years hold every arrangement of weekdays and leap days.
PRESENT = range(2025, 2055)


def inner_range(years: range) -> range:
    """The days of all but the margins."""
    origin = year_start(years[0])
    return range((year_start(years[1]) - origin) // DAY, (year_start(years[-1]) - origin) // DAY)


@lru_cache(256)
def inner_days(years: range) -> int:
    """`inner_range` as a set."""
    days = inner_range(years)
    return span(days[0], days[-1])


def years_to_compare(forms: Iterable[Form]) -> range:
    """The present, widened to hold every year that the forms name and 28 more, with margins."""
    named = 0
    for form in forms:
        named |= form.years
    if not named:
        return PRESENT
    return range(min(PRESENT.start, lowest(named) - 2), max(PRESENT.stop, named.bit_length() + 29))


@lru_cache(2048)
def days_of(picks: int, months: int, years: range) -> int:
    """The days that `picks` picks in those months."""

    @cache
    def one_year(shapes: tuple[int, ...]) -> tuple[int, int]:
        days = length = 0
        for month in range(1, 13):
            if months >> month & 1:
                days |= (picks >> shapes[month] & ALL_DAYS) >> 1 << length
            length += month_length(shapes[month])
        return days, length

    total = 0
    for year in reversed(years):
        days, length = one_year(SHAPE[year % 400])
        total = total << length | days
    return total


def local_days(pattern: Pattern, years: range) -> int:
    """The dates on which it runs, on its own clock."""
    # Field by field, as schedules share far more fields than combinations of them.
    by_date = days_of(pattern.days.picks, ALL_MONTHS, years)
    by_weekday = days_of(pattern.weekdays.picks, ALL_MONTHS, years)
    days = by_date | by_weekday if pattern.either_day else by_date & by_weekday
    days &= days_of(WHOLE, pattern.months.bits, years)
    return days & _year_days(pattern.years, years) if pattern.years else days


@lru_cache(256)
def _year_days(allowed: int, years: range) -> int:
    origin = year_start(years[0])
    return sum(
        span((year_start(year) - origin) // DAY, (year_start(year + 1) - origin) // DAY - 1)
        for year in years
        if allowed >> year & 1
    )


@lru_cache(1024)
def _spread(bits: int, spacing: int) -> int:
    return sum(1 << value * spacing for value in members(bits))


def local_times(pattern: Pattern, unit: int) -> int:
    """Its times of day, one bit a minute (`unit` 60) or a second (`unit` 1)."""
    minutes = pattern.minutes.bits * _spread(pattern.hours.bits, 60)
    if unit == 60:
        return minutes
    in_hour = pattern.seconds.bits * _spread(pattern.minutes.bits, 60)
    return sum(in_hour << hour * 3600 for hour in members(pattern.hours.bits))


def _split_by_day(start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """A stretch of wall time as (from, until, days): part of a day, whole days, part of a day."""
    (first, since), (last, until) = divmod(start, DAY), divmod(end, DAY)
    if first == last:
        yield since, until, 1 << first
    else:
        yield since, DAY, 1 << first
        yield 0, DAY, (1 << last) - (2 << first)
        yield 0, until, 1 << last


def _map_clock(
    zone: tzinfo, years: range, follows_clock: bool
) -> dict[tuple[int, int, int, bool], int]:
    """`WallTimes.seek`'s rule for whole stretches of wall time.

    The keys are (from, until, offset, is_gap) in seconds of the local day, and the values are
    the days on which that holds. All the times in a gap run at `from - offset`.
    """
    origin = year_start(years[0])
    parts: dict[tuple[int, int, int, bool], int] = {}

    def add(start: int, end: int, offset: int, is_gap: bool) -> None:
        for since, until, days in _split_by_day(max(start, 0), max(end, 0)):
            if days and since < until:
                # A gap that crosses midnight is further from its change on its second day.
                late = (days.bit_length() - 1) * DAY + since - start if is_gap else 0
                key = since, until, offset + late, is_gap
                parts[key] = parts.get(key, 0) | days

    start, offset = 0, offset_at(zone, origin - 1)
    for instant, before, offset in changes(zone, years):
        left, resumed = instant - origin + before, instant - origin + offset
        add(start, left, before, False)
        if not follows_clock and left < resumed:
            add(left, resumed, before, True)
        start = resumed if follows_clock else max(left, resumed)
    add(start, max(start, year_start(years[-1] + 1) - origin), offset, False)
    return parts


clock_map = per_zone(_map_clock, 256)


def timetable(
    form: Form, zone: tzinfo, years: range, unit: int, clock: tzinfo | None = None
) -> Timetable:
    """Its runs in UTC. `unit` may be 60 only if `whole_minutes` says so.

    With `clock`, they are the runs that it would have if its zone kept that clock instead.
    """
    table: Timetable = {}
    for part in form.parts:
        if isinstance(part, ElapsedInterval):
            rows = elapsed_rows(part, zone, years, unit)
        else:
            on_its_clock = own_days(part, zone, years), *own_times(part, zone, unit)
            rows = wall_rows(*on_its_clock, clock or zone, years, unit)
        for times, days in rows:
            table[times] = table.get(times, 0) | days
    return table


def kinds_of_day(rows: Iterable[tuple[int, int]], wanted: int, most: float = inf) -> Timetable:
    """The `wanted` days of these rows, as a timetable in which no day is in two rows.

    Rather than have more than `most` rows, it gives some days more times than they have.
    """
    kinds = [(0, wanted)]
    for row_times, row_days in rows:
        for index, (times, days) in enumerate(kinds[:]):
            if shared := row_times and days & row_days:
                if shared != days and len(kinds) < most:
                    kinds.append((times, days ^ shared))
                    days = shared
                kinds[index] = times | row_times, days
    table: Timetable = {}
    for times, days in kinds:
        if times:
            table[times] = table.get(times, 0) | days
    return table


def every(step: int, first: int, end: int) -> int:
    """The set of first, first + step, ... that are at least 0 and below `end`."""
    bits, reach = 1 << max(first, first % step), step
    while reach < end:  # doubling is far quicker than `span` for sets this large
        bits |= bits << reach
        reach *= 2
    return bits & (1 << end) - 1


def _days_in(years: range) -> int:
    return (year_start(years[-1] + 1) - year_start(years[0])) // DAY


def elapsed_rows(
    interval: ElapsedInterval, zone: tzinfo, years: range, unit: int
) -> Iterator[tuple[int, int]]:
    period, all_days = interval.period, _days_in(years)
    first_run = interval.origin(zone) - year_start(years[0])
    if interval.start is None or first_run < 0:
        first_run %= period
    from_midnight, whole_day = every(period // unit, 0, DAY // unit), span(0, DAY // unit - 1)
    first_day, first_time = divmod(first_run, DAY)
    yield from_midnight << first_time // unit & whole_day, 1 << first_day
    cycle = period // gcd(period, DAY)  # after this many days, the times of day repeat
    for day in range(first_day + 1, min(first_day + 1 + cycle, all_days)):
        if (time := (first_run - day * DAY) % period) < DAY:
            yield from_midnight << time // unit & whole_day, every(cycle, day, all_days)


def own_days(form: Form, zone: tzinfo, years: range) -> int:
    """The dates of any form that keeps to a clock."""
    if fields := form.as_cron(zone):
        return local_days(fields[0], years)
    assert isinstance(form, CalendarInterval)
    first_day = (form.start_wall - year_start(years[0])) // DAY
    return every(form.period // DAY, first_day, _days_in(years))


def own_times(form: Form, zone: tzinfo, unit: int) -> tuple[int, bool]:
    """The times of day of any form that keeps to a clock, and whether it follows that clock."""
    if fields := form.as_cron(zone):
        return local_times(fields[0], unit), fields[0].follows_clock
    assert isinstance(form, CalendarInterval)
    return 1 << form.start_wall % DAY // unit, False


def wall_rows(
    dates: int, times_of_day: int, follows_clock: bool, zone: tzinfo, years: range, unit: int
) -> Iterator[tuple[int, int]]:
    width = DAY // unit
    whole_day = (1 << width) - 1
    for (since, until, offset, is_gap), days in clock_map(zone, years, follows_clock).items():
        days &= dates
        times = days and times_of_day & ((1 << until // unit) - (1 << since // unit))
        if times:
            times = (1 << since // unit if is_gap else times) << 2 * width - offset // unit
            for shift in range(-2, 2):
                if part := times >> (shift + 2) * width & whole_day:
                    yield part, days << 2 + shift >> 2


def whole_minutes(form: Form, zone: tzinfo, years: range) -> bool:
    """Whether every run in those years is on a minute of UTC."""
    return form.on_whole_minutes(zone) and not any(
        since % 60 or until % 60 or offset % 60
        for since, until, offset, _ in clock_map(zone, years, False)
    )


_MOST_ROWS = 20  # comparing timetables multiplies their rows


def has_large_timetable(form: Form) -> bool:
    """Whether it must be walked with `each_day`, as its timetable could fill the memory.

    An interval such as `@every 3601s` runs at other times on each day for years: a row for each.
    """
    periods = (part.period for part in form.parts if isinstance(part, ElapsedInterval))
    return sum(period // gcd(period, DAY) for period in periods) > _MOST_ROWS


def each_day(
    form: Form, zone: tzinfo, years: range, unit: int, days: range, clock: tzinfo | None = None
) -> Iterator[tuple[int, int]]:
    """Each of `days` that has runs, and its times.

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

    @lru_cache(64)
    def times_of(rows: tuple[int, ...], first_runs: tuple[int, ...]) -> int:
        times = 0
        for row in rows:
            times |= row_times[row]
        for pattern, first_run in zip(from_midnight, first_runs, strict=True):
            times |= pattern << first_run // unit
        return times & whole_day

    def first_run_on(day: int, start: int, period: int, has_start: object) -> int:
        ahead = start - day * DAY
        return min(DAY, ahead if has_start and ahead > 0 else ahead % period)

    for day in days:
        first_runs = tuple([first_run_on(day, *start) for start in starts])
        if times := times_of(rows_of_day[day], first_runs):
            yield day, times

"""Decades of runs as a few bit sets, so that whole schedules can be compared at once.

A timetable maps a set of times of the UTC day to the set of days on which they run. Day 0 is
the first of `years`. Offsets move runs across either end, so the outer two years are margins.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import tzinfo
from functools import cache, lru_cache, reduce
from math import gcd, inf
from operator import or_

from cronroute.schedule.bits import lowest, members, span
from cronroute.schedule.memo import per_zone
from cronroute.schedule.parse.form import Cron, Form
from cronroute.schedule.parse.parser import read_fields
from cronroute.schedule.parse.timed import WEEK, CalendarInterval, ElapsedInterval
from cronroute.schedule.search.changes import DAY, changes, offset_at, year_start
from cronroute.schedule.search.months import ALL_DAYS, ALL_MONTHS, SHAPE, WHOLE, month_length

Timetable = dict[int, int]
Row = tuple[int, int]  # times and days

# 28 years hold every arrangement of weekdays and leap days.
PRESENT = range(2025, 2055)


def _last_day(year: int, years: range) -> int:
    return (year_start(year + 1) - year_start(years[0])) // DAY - 1


def inner_range(years: range) -> range:
    """The days of all but the margins."""
    return range(_last_day(years[0], years) + 1, _last_day(years[-2], years) + 1)


@lru_cache(256)
def inner_days(years: range) -> int:
    """`inner_range` as a set."""
    days = inner_range(years)
    return span(days[0], days[-1])


def years_to_compare(forms: Iterable[Form]) -> range:
    """The present, widened to hold every year that the forms name and 28 more, with margins."""
    named = reduce(or_, (form.years for form in forms), 0)
    if not named:
        return PRESENT
    return range(min(PRESENT.start, lowest(named) - 2), max(PRESENT.stop, named.bit_length() + 29))


@lru_cache(2048)
def days_of(picks: int, months: int, years: range, named_years: int = 0) -> int:
    """The days that `picks` picks in those months, and in `named_years` if there are any."""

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
        total = total << length | (days if not named_years or named_years >> year & 1 else 0)
    return total


def fields_of(part: Form) -> Cron:
    """Cron fields for a part that keeps to a clock. An interval has only some of their dates."""
    if cron := part.as_cron():
        return cron
    assert isinstance(part, CalendarInterval)
    weekday = "%w" if part.period % WEEK == 0 else "*"
    return read_fields(f"{part.start:%S %M %H * * {weekday}}")


def local_days(part: Form, years: range) -> int:
    """The dates on which a part that keeps to a clock runs, on that clock."""
    if isinstance(part, CalendarInterval):
        first, step = (part.start_wall - year_start(years[0])) // DAY, part.period // DAY
        return span(max(first, first % step), _last_day(years[-1], years), step)
    cron = fields_of(part)
    # Field by field, as schedules share far more fields than combinations of them.
    by_date = days_of(cron.days.picks, ALL_MONTHS, years)
    by_weekday = days_of(cron.weekdays.picks, ALL_MONTHS, years)
    days = by_date | by_weekday if cron.either_day else by_date & by_weekday
    return days & days_of(WHOLE, cron.months.bits, years, cron.years)


@lru_cache(1024)
def _spread(bits: int, spacing: int) -> int:
    return sum(1 << value * spacing for value in members(bits))


def local_times(cron: Cron, unit: int) -> int:
    """Its times of day, one bit a minute (`unit` 60) or a second (`unit` 1)."""
    minutes = cron.minutes.bits * _spread(cron.hours.bits, 60)
    if unit == 60:
        return minutes
    in_hour = cron.seconds.bits * _spread(cron.minutes.bits, 60)
    return sum(in_hour << hour * 3600 for hour in members(cron.hours.bits))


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
    add(start, max(start, year_start(years.stop) - origin), offset, False)
    return parts


clock_map = per_zone(_map_clock, 256)


def tabulate(rows: Iterable[Row]) -> Timetable:
    """The rows that have any runs, with those that have the same times joined."""
    table: Timetable = {}
    for times, days in rows:
        if times and days:
            table[times] = table.get(times, 0) | days
    return table


def timetable(
    form: Form, zone: tzinfo, years: range, unit: int, clock: tzinfo | None = None
) -> Timetable:
    """Its runs in UTC. `unit` may be 60 only if `unit_for` says so.

    With `clock`, they are the runs that it would have if its zone kept that clock instead.
    """
    rows: list[Row] = []
    for part in form.parts:
        if isinstance(part, ElapsedInterval):
            rows += elapsed_rows(part, zone, years, unit)
        else:
            cron = fields_of(part)
            dates, times = local_days(part, years), local_times(cron, unit)
            rows += wall_rows(dates, times, cron.follows_clock, clock or zone, years, unit)
    return tabulate(rows)


def kinds_of_day(rows: Iterable[Row], wanted: int, most: float = inf) -> Timetable:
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
    return tabulate(kinds)


def _elapsed_days(
    interval: ElapsedInterval, zone: tzinfo, years: range, unit: int
) -> tuple[int, Callable[[int], int]]:
    """The day of the interval's first run in these years, and a function for any day's times."""
    first_run = interval.origin(zone) - year_start(years[0])
    if interval.start is None or first_run < 0:
        first_run %= interval.period
    whole_day = span(0, DAY // unit - 1)
    from_midnight = span(0, DAY // unit - 1, interval.period // unit)

    def times_on(day: int) -> int:
        ahead = first_run - day * DAY
        first_time = ahead if ahead > 0 else ahead % interval.period
        return from_midnight << first_time // unit & whole_day if first_time < DAY else 0

    return first_run // DAY, times_on


def _cycle(interval: ElapsedInterval) -> int:
    """After this many days, its times of day repeat."""
    return interval.period // gcd(interval.period, DAY)


def elapsed_rows(interval: ElapsedInterval, zone: tzinfo, years: range, unit: int) -> Iterator[Row]:
    first_day, times_on = _elapsed_days(interval, zone, years, unit)
    cycle, last_day = _cycle(interval), _last_day(years[-1], years)
    yield times_on(first_day), 1 << first_day
    for day in range(first_day + 1, min(first_day + cycle, last_day) + 1):
        if times := times_on(day):
            yield times, span(day, last_day, cycle)


def wall_rows(
    dates: int, times_of_day: int, follows_clock: bool, zone: tzinfo, years: range, unit: int
) -> Iterator[Row]:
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


def unit_for(form: Form, zone: tzinfo, years: range) -> int:
    """The seconds that one bit of a time of day can stand for: 60 if every run is on a minute."""
    whole_minutes = form.on_whole_minutes(zone) and not any(
        since % 60 or until % 60 or offset % 60
        for since, until, offset, _ in clock_map(zone, years, False)
    )
    return 60 if whole_minutes else 1


_MOST_ROWS = 20  # comparing timetables multiplies their rows


def has_large_timetable(form: Form) -> bool:
    """Whether it must be walked with `each_day`, as its timetable could fill the memory.

    An interval such as `@every 3601s` runs at other times on each day for years: a row for each.
    """
    return sum(_cycle(p) for p in form.parts if isinstance(p, ElapsedInterval)) > _MOST_ROWS


def each_day(
    form: Form, zone: tzinfo, years: range, unit: int, days: range, clock: tzinfo | None = None
) -> Iterator[int]:
    """The times of each of `days`. The other arguments are those of `timetable`."""
    wanted, intervals = span(days[0], days[-1]), []
    row_times: list[int] = []
    rows_of_day: dict[int, tuple[int, ...]] = defaultdict(tuple)
    for part in form.parts:
        if isinstance(part, ElapsedInterval):
            intervals.append(_elapsed_days(part, zone, years, unit))
            continue
        for times, own_days in timetable(part, zone, years, unit, clock).items():
            digits, day = bin(own_days & wanted)[:1:-1], -1
            while (day := digits.find("1", day + 1)) >= 0:
                rows_of_day[day] += (len(row_times),)
            row_times.append(times)

    @lru_cache(64)
    def times_of(rows: tuple[int, ...]) -> int:
        return reduce(or_, (row_times[row] for row in rows), 0)

    for day in days:
        times = times_of(rows_of_day[day])
        for _, times_on in intervals:
            times |= times_on(day)
        yield times

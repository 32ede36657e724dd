"""Facts that take decades of one schedule's runs to work out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, tzinfo
from itertools import combinations_with_replacement, pairwise, product
from math import gcd

from cronroute.schedule.bits import lowest, span
from cronroute.schedule.parse.form import Cron, Form
from cronroute.schedule.parse.timed import ElapsedInterval
from cronroute.schedule.search.changes import DAY, year_of, year_start
from cronroute.schedule.search.pattern import FORWARD
from cronroute.schedule.timetable import (
    PRESENT,
    Row,
    Timetable,
    clock_map,
    days_of,
    each_day,
    elapsed_rows,
    fields_of,
    has_large_timetable,
    inner_days,
    kinds_of_day,
    local_days,
    local_times,
    timetable,
    unit_for,
    wall_rows,
)
from cronroute.schedule.zones import zone_name


def meaning(form: Form, zone: tzinfo) -> object:
    """A key that is the same for two schedules when their instants are, whatever their spelling.

    Zones count as they are from 2026 on, or in the years of a year field. Beyond cron fields the
    key is cautious: two lists are equal only if their parts are.
    """
    if cron := form.as_cron():
        return _cron_meaning(cron, UTC if isinstance(form, ElapsedInterval) else zone)
    if len(form.parts) > 1:
        keys = frozenset(meaning(part, zone) for part in form.parts)
        return keys if len(keys) > 1 else next(iter(keys))
    if isinstance(form, ElapsedInterval):
        return form.period, form.start and form.origin(zone)
    return form.fingerprint(), zone_name(zone)


def _cron_meaning(cron: Cron, zone: tzinfo) -> object:
    """Its timetable, with days counted from the first that has a run."""
    years = range(lowest(cron.years) - 1, cron.years.bit_length() + 1) if cron.years else PRESENT
    unit = unit_for(cron, zone, years)
    wanted = -1 if cron.years else inner_days(years)
    table = kinds_of_day(timetable(cron, zone, years, unit).items(), wanted)
    first_day = min(map(lowest, table.values()), default=0)
    # As text, since Python gives the same hash to bit sets that are 61 places apart.
    rows = frozenset((hex(times), hex(days >> first_day)) for times, days in table.items())
    return bool(cron.years), year_start(years[0]) // DAY + first_day, unit, rows


_STRETCH = 146_097 * DAY  # 400 years: a timetable's cost grows as the square of its length


def count_runs(form: Form, zone: tzinfo, first: int, last: int) -> int:
    """How many runs there are from `first` to `last`, both included."""
    # A timetable needs a year to spare at each end.
    first, last = max(first, year_start(3)), min(last, year_start(9997))
    if isinstance(form, ElapsedInterval):
        origin = form.origin(zone)
        first = max(first, origin) if form.start else first
        return max(0, (last - origin) // form.period - (first - 1 - origin) // form.period)
    starts = range(first, last + 1, _STRETCH)
    return sum(_count(form, zone, start, min(start + _STRETCH - 1, last)) for start in starts)


def _count(form: Form, zone: tzinfo, first: int, last: int) -> int:
    years = range(year_of(first) - 1, year_of(last) + 2)
    unit = unit_for(form, zone, years)
    origin, width = year_start(years[0]), DAY // unit
    first_day, first_bit = divmod(-((origin - first) // unit), width)  # rounded up
    last_day, last_bit = divmod((last - origin) // unit, width)
    if (first_day, first_bit) > (last_day, last_bit):
        return 0

    def count(times: int, days: int, on_first_day: int, on_last_day: int) -> int:
        too_early = (times & (1 << first_bit) - 1).bit_count() if on_first_day else 0
        too_late = (times >> last_bit + 1).bit_count() if on_last_day else 0
        return times.bit_count() * days - too_early - too_late

    if len(form.parts) > 1:  # a list may have thousands of kinds of day
        wanted = range(first_day, last_day + 1)
        walk = zip(wanted, each_day(form, zone, years, unit, wanted), strict=True)
        return sum(count(times, 1, day == first_day, day == last_day) for day, times in walk)
    table = kinds_of_day(timetable(form, zone, years, unit).items(), span(first_day, last_day))
    return sum(
        count(times, days.bit_count(), days >> first_day & 1, days >> last_day)
        for times, days in table.items()
    )


# Together these keep any `shortest_gap` to about 25 ms, in a zone that is new to the process.
_MOST_LISTED_RUNS = 250
_MOST_SETS_OF_DATES = 14
_MOST_ROWS = 160
_MOST_KINDS_OF_DAY = 32
_LAST_EXACT_YEAR = 2060
_LAST_YEAR = PRESENT[-1] + 28  # the rarest dates come once in 28 years


def shortest_gap(form: Form, zone: tzinfo) -> int | None:
    """The fewest seconds between two runs, or less. None if there is only one run.

    It guards forms, so no text may make it slow. Where the exact answer would be, the schedule is
    widened to one with more runs, whose gap can only be shorter.
    """
    intervals = [part for part in form.parts if isinstance(part, ElapsedInterval)]
    if len(intervals) == len(form.parts):
        pairs = combinations_with_replacement(intervals, 2)
        return min(_gap_between_intervals(a, b, zone) for a, b in pairs)
    if runs := _all_runs(form.parts, zone):
        return min((b - a for a, b in pairwise(runs)), default=None)
    first_year = min(PRESENT[0], lowest(form.years) - 2) if form.years else PRESENT[0]
    years = range(first_year, _LAST_YEAR + 1)
    unit = unit_for(form, zone, years)
    table = kinds_of_day(_rows(form, zone, years, unit), inner_days(years), _MOST_KINDS_OF_DAY)
    gap = _gap_in_days(table, DAY // unit)
    return gap and gap * unit


def _gap_between_intervals(a: ElapsedInterval, b: ElapsedInterval, zone: tzinfo) -> int:
    # Sooner or later their runs are any multiple of this apart, plus the distance of their origins.
    step = gcd(a.period, b.period)
    distance = (a.origin(zone) - b.origin(zone)) % step
    return min(distance or step, step - distance)


def _all_runs(parts: Sequence[Form], zone: tzinfo) -> list[int] | None:
    """Every run, if there are only a few."""
    runs: list[int] = []
    for part in parts:
        cron = part.as_cron()
        # A search for times that follow the clock is slow if the clock always skips them.
        if not cron or not cron.years or cron.follows_clock:
            return None
        run = -DAY
        while (found := part.seek(zone, run + 1, FORWARD)) is not None:
            runs.append(run := found)
            if len(runs) > _MOST_LISTED_RUNS:
                return None
    return sorted(set(runs))


def _rows(form: Form, zone: tzinfo, years: range, unit: int) -> Iterator[Row]:
    """Rows of a timetable that has all its runs, and perhaps more."""
    every_day, on_the_clock = inner_days(years), []
    daily_times, too_many_rows = 0, has_large_timetable(form)
    for part in form.parts:
        if not isinstance(part, ElapsedInterval):
            on_the_clock.append(part)
        elif too_many_rows or part.years >> _LAST_EXACT_YEAR:
            step = gcd(part.period, DAY)
            daily_times |= span(part.origin(zone) % step // unit, DAY // unit - 1, step // unit)
        else:
            yield from elapsed_rows(part, zone, years, unit)
    yield daily_times, every_day

    sets_of_dates = len({*map(_dates_key, on_the_clock)})
    rows = sets_of_dates * len(clock_map(zone, years, False))
    keeps_dates = sets_of_dates == 1 or (
        sets_of_dates <= _MOST_SETS_OF_DATES and rows <= _MOST_ROWS
    )
    times_by_days: dict[tuple[int, bool], int] = defaultdict(int)
    for part in on_the_clock:
        cron, days = fields_of(part), _dates(part, years) if keeps_dates else every_day
        times_by_days[days, cron.follows_clock] |= local_times(cron, unit)
    for (days, follows_clock), times in times_by_days.items():
        yield from wall_rows(days, times, follows_clock, zone, years, unit)


def _dates_key(part: Form) -> object:
    cron = part.as_cron()
    return (cron.picks, cron.months.bits, cron.years, cron.follows_clock) if cron else part


def _dates(part: Form, years: range) -> int:
    """The part's dates. If it names a late year, its fields' dates in any year, or else all."""
    if not part.years >> _LAST_EXACT_YEAR:
        return local_days(part, years)
    cron = part.as_cron()
    return days_of(cron.picks, cron.months.bits, years) if cron else inner_days(years)


def _gap_in_days(table: Timetable, width: int) -> int | None:
    """The least gap, in bits of a day that has `width` of them."""
    gaps, all_days = [], 0
    for days in table.values():
        all_days |= days
    if nearest := _least_distance(all_days, all_days.bit_length()):
        ends = [(lowest(times), times.bit_length() - 1, days) for times, days in table.items()]
        # Days that are further apart than these have no closer runs.
        for apart, (_, last, days) in product((nearest, nearest + 1), ends):
            later = days << apart
            gaps += [apart * width + first - last for first, _, others in ends if later & others]
    for times in table:
        if within_the_day := _least_distance(times, min([width, *gaps])):
            gaps = [within_the_day]
    return min(gaps, default=None)


def _least_distance(bits: int, limit: int) -> int | None:
    """The least distance between two members of a set, if that is below `limit`."""
    soon_after, reach = bits << 1, 1  # whatever is from 1 to `reach` above a member
    while not bits & soon_after:
        if reach >= limit - 1:
            return None
        step = min(reach, limit - 1 - reach)
        soon_after |= soon_after << step
        reach += step
    distance = 1 if reach == 1 else min(map(len, bin(bits).split("1")[1:-1])) + 1
    return distance if distance < limit else None

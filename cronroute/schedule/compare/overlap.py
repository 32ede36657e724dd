"""Whether schedules run at the same instants."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, timedelta, timezone, tzinfo
from functools import reduce
from itertools import pairwise, product
from operator import and_, or_

from cronroute.schedule.bits import lowest, span
from cronroute.schedule.parse.timed import ElapsedInterval
from cronroute.schedule.schedule import Schedule
from cronroute.schedule.search.changes import DAY, changes, offset_at, year_of, year_start
from cronroute.schedule.timetable import (
    Row,
    Timetable,
    each_day,
    has_large_timetable,
    inner_days,
    inner_range,
    tabulate,
    timetable,
    unit_for,
    years_to_compare,
)
from cronroute.schedule.zones import zone_name


def subtract(table: Timetable, other: Timetable) -> Timetable:
    for other_times, other_days in other.items():
        rest: list[Row] = []
        for times, days in table.items():
            shared = days & other_days if times & other_times else 0
            rest += (times, days ^ shared), (shared and times & ~other_times, shared)
        table = tabulate(rest)
    return table


def _intersect(table: Timetable, other: Timetable) -> Timetable:
    return tabulate(
        (times & other_times, shared)
        for (times, days), (other_times, other_days) in product(table.items(), other.items())
        if (shared := days & other_days)
    )


def _days_together(
    schedules: Sequence[Schedule], years: range, clocks: Sequence[tzinfo] | None = None
) -> Iterator[int]:
    """Sets of the days that have an instant at which all are due. None of the sets is empty.

    With `clocks`, each schedule keeps the clock given for it, in place of its zone's.
    """
    forms, zones = [s._form for s in schedules], [s.timezone or UTC for s in schedules]
    sources = list(zip(forms, zones, clocks or zones, strict=True))
    unit = min(unit_for(form, zone, years) for form, zone, _ in sources)
    if any(map(has_large_timetable, forms)):
        days = inner_range(years)
        walks = (each_day(form, zone, years, unit, days, clock) for form, zone, clock in sources)
        for day, *times in zip(days, *walks, strict=True):
            if reduce(and_, times):
                yield 1 << day
    else:
        tables = (timetable(form, zone, years, unit, clock) for form, zone, clock in sources)
        yield from reduce(_intersect, tables, {-1: inner_days(years)}).values()


def ever_together(schedules: Sequence[Schedule]) -> bool:
    """Whether there is an instant at which all are due: from 2026 on, or in their own years."""
    return any(_days_together(schedules, years_to_compare(s._form for s in schedules)))


def together_only_part_of_year(schedules: Sequence[Schedule]) -> bool:
    """Whether clock changes bring the schedules together for part of the year, and then apart.

    That is so for 02:00 in UTC and 02:00 in London. It isn't for a daily and a weekly schedule,
    nor for an hourly one in UTC and 02:00 in London.
    """
    zones = [schedule.timezone or UTC for schedule in schedules]
    forms = [schedule._form for schedule in schedules]
    in_real_time = {isinstance(part, ElapsedInterval) for form in forms for part in form.parts}
    if in_real_time == {True} or (in_real_time == {False} and len({*map(zone_name, zones)}) < 2):
        return False  # they all keep one clock
    years = years_to_compare(forms)
    seasons = _seasons(zones, years)
    if len(seasons) < 2:
        return False
    together = reduce(or_, _days_together(schedules, years), 0)
    days_apart = sum(days for days in seasons.values() if not days & together)
    # Would a season with no shared run have one, if the clocks had stayed as in another season?
    for offsets, days in seasons.items():
        if days_apart and days & together:
            clocks = [timezone(timedelta(0, offset)) for offset in offsets]
            if any(found & days_apart for found in _days_together(schedules, years, clocks)):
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
    sources = [(each._form, each.timezone or UTC) for each in (schedule, *drivers)]
    unit, origin = min(unit_for(*source, years) for source in sources), year_start(years[0])
    today, now = divmod(after - origin, DAY)
    later_today = -2 << now // unit
    if any(has_large_timetable(form) for form, _ in sources):
        from_today = range(today, inner_range(years).stop)
        walks = (each_day(*source, years, unit, from_today) for source in sources)
        for day, (own, *covers) in enumerate(zip(*walks, strict=True), today):
            if times := own & ~reduce(or_, covers, 0) & (later_today if day == today else -1):
                return origin + day * DAY + lowest(times) * unit
        return None
    left = reduce(subtract, (timetable(*source, years, unit) for source in sources))
    found = []
    for times, days in left.items():
        if days >> today & 1 and (later := times & later_today):
            found.append(origin + today * DAY + lowest(later) * unit)
        elif ahead := days & inner_days(years) & -2 << today:
            found.append(origin + lowest(ahead) * DAY + lowest(times) * unit)
    return min(found, default=None)

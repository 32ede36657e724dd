"""A few UTC triggers that are due at every run of many schedules."""

import heapq
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache, lru_cache
from itertools import combinations
from math import gcd
from typing import NamedTuple

from cronroute.errors import ValidationError
from cronroute.schedule.bits import members, span
from cronroute.schedule.compare.overlap import subtract
from cronroute.schedule.parse.dialects import STANDARD, Dialect, find_dialect
from cronroute.schedule.parse.fields import readers_of
from cronroute.schedule.parse.form import Form
from cronroute.schedule.parse.parser import read_fields
from cronroute.schedule.parse.timed import WEEK, ElapsedInterval
from cronroute.schedule.parse.writer import write_bits
from cronroute.schedule.schedule import Schedule
from cronroute.schedule.search.months import (
    ALL_DAYS,
    ALL_MONTHS,
    ALL_WEEKDAYS,
    FINAL,
    LAST,
    NEAREST,
    WHOLE,
    day_picks,
    day_text,
    weekday_picks,
    weekday_text,
)
from cronroute.schedule.text import quote
from cronroute.schedule.timetable import (
    PRESENT,
    Timetable,
    days_of,
    fields_of,
    inner_days,
    local_times,
    tabulate,
    timetable,
    unit_for,
    wall_rows,
)

# Morocco's and Palestine's changes follow Ramadan, and are listed up to 2087.
YEARS = range(PRESENT[0], 2118)
# Work that compares every pair is done for at most this many triggers.
MOST_TO_PAIR = 250


class Candidate(NamedTuple):
    """A trigger before it is written out: each field's values, as bits.

    `days`, `weekdays` and any one of `terms` each hold all of its dates, so it needs only one.
    """

    seconds: int
    minutes: int
    hours: int
    months: int
    days: int
    weekdays: int
    terms: int  # indexes into _terms(dialect)


def propose_triggers(schedules: Iterable[Schedule], dialect: str, limit: int | None) -> list[str]:
    """At most `limit` UTC expressions that cover every run from 2026 on, with few idle ticks."""
    target = find_dialect(dialect)
    if limit is not None and (type(limit) is not int or limit < 1):
        raise ValidationError(f"limit is a whole number above 0, or None, not {quote(limit)}.")
    has_seconds = "second" in target.layouts[-1]
    found: set[Candidate] = set()
    for schedule in dict.fromkeys(schedules):
        for trigger in _triggers_for(schedule, target):
            if trigger.seconds != 1 and not has_seconds:
                raise ValidationError(
                    f"{quote(str(schedule))} runs part-way through a minute, and {target.name} "
                    "triggers have no seconds: move it to second 0, or run it with serve()."
                )
            found.add(trigger)

    triggers = _join_alike(found)
    while limit is not None and len(triggers) > max(limit, MOST_TO_PAIR):
        triggers = sorted({_merge(*triggers[i : i + 2]) for i in range(0, len(triggers), 2)})
    if len(triggers) <= MOST_TO_PAIR:
        triggers = _merge_cheapest(_drop_covered(triggers, target), target, limit)
        triggers = _drop_covered(triggers, target)
    triggers.sort(key=lambda trigger: -_wake_ups(trigger, target))
    return list(dict.fromkeys(_text(trigger, target) for trigger in triggers))


def _simple_timetables(part: Form, zone: tzinfo) -> Iterator[tuple[Timetable, int]]:
    """Timetables, and their units, that together cover a part and that a trigger can follow.

    They have no first or last year, no OR of two day fields, and no cycle but the week's.
    """
    if isinstance(part, ElapsedInterval):
        period = gcd(part.period, WEEK)
        start = datetime(1970, 1, 1) + timedelta(0, part.origin(zone) % period)
        weekly = ElapsedInterval(period, "second", start)
        unit = unit_for(weekly, UTC, YEARS)
        yield timetable(weekly, UTC, YEARS, unit), unit
        return
    cron = fields_of(part)
    unit = unit_for(cron, zone, YEARS)
    for picks in (cron.days.picks, cron.weekdays.picks) if cron.either_day else (cron.picks,):
        dates, times = days_of(picks, cron.months.bits, YEARS), local_times(cron, unit)
        yield tabulate(wall_rows(dates, times, cron.follows_clock, zone, YEARS, unit)), unit


def _triggers_for(schedule: Schedule, dialect: Dialect) -> Iterator[Candidate]:
    parts, zone = schedule._form.parts, schedule.timezone or UTC
    for table, unit in (each for part in parts for each in _simple_timetables(part, zone)):
        width, whole_hour = 3600 // unit, span(0, 3600 // unit - 1)
        for hour in range(24):
            rows = ((times >> hour * width & whole_hour, days) for times, days in table.items())
            for in_hour, days in tabulate(rows).items():
                if days := days & inner_days(YEARS):
                    seconds, minutes = _seconds_and_minutes(in_hour, unit)
                    yield Candidate(seconds, minutes, 1 << hour, *_fields_that_hold(days, dialect))


@lru_cache(256)
def _seconds_and_minutes(in_hour: int, unit: int) -> tuple[int, int]:
    if unit == 60:
        return 1, in_hour
    seconds = minutes = 0
    for minute in range(60):
        if in_minute := in_hour >> minute * 60 & span(0, 59):
            seconds |= in_minute
            minutes |= 1 << minute
    return seconds, minutes


@cache
def _terms(dialect: Dialect) -> list[tuple[int, int]]:
    """The dialect's calendar terms, each as a day field and a weekday field."""
    day, weekday = readers_of(STANDARD)["day"], readers_of(STANDARD)["weekday"]
    return [
        (1 << term, ALL_WEEKDAYS)
        for term in (*range(LAST, LAST + 31), *range(NEAREST + 1, NEAREST + LAST + 31))
        if day.term(day_text(term))[0] in dialect.syntax
        and not dialect.last_nearest < term - NEAREST < LAST
    ] + [
        (ALL_DAYS, 1 << term)
        for term in range(7, FINAL + 7)
        if weekday.term(weekday_text(term))[0] in dialect.syntax
    ]


@lru_cache(1024)
def _fields_that_hold(days: int, dialect: Dialect) -> tuple[int, int, int, int]:
    """The months, days and weekdays that these days touch, and the terms that hold them all."""

    def shared(picks: int, months: int = ALL_MONTHS) -> int:
        return days & days_of(picks, months, YEARS)

    terms = enumerate(day_picks(day) & weekday_picks(weekday) for day, weekday in _terms(dialect))
    return (
        sum(1 << n for n in members(ALL_MONTHS) if shared(WHOLE, 1 << n)),
        sum(1 << n for n in members(ALL_DAYS) if shared(day_picks(1 << n))),
        sum(1 << n for n in members(ALL_WEEKDAYS) if shared(weekday_picks(1 << n))),
        sum(1 << n for n, picks in terms if shared(picks) == days),
    )


@lru_cache(4096)
def _day_fields(days: int, weekdays: int, terms: int, dialect: Dialect) -> tuple[int, int, int]:
    """Of the ways to name those days, the one that picks fewest: its count and its two fields."""
    ways = [(days, ALL_WEEKDAYS), (ALL_DAYS, weekdays)]
    ways += [_terms(dialect)[n] for n in members(terms)]
    return min(((day_picks(d) & weekday_picks(w)).bit_count(), d, w) for d, w in ways)


def _wake_ups(trigger: Candidate, dialect: Dialect) -> int:
    """How often it fires, on a scale that serves only for comparing."""
    count, _, _ = _day_fields(trigger.days, trigger.weekdays, trigger.terms, dialect)
    for bits in (trigger.seconds, trigger.minutes, trigger.hours, trigger.months):
        count *= bits.bit_count()
    return count


def _text(trigger: Candidate, dialect: Dialect) -> str:
    _, days, weekdays = _day_fields(trigger.days, trigger.weekdays, trigger.terms, dialect)
    bits = [trigger.seconds, trigger.minutes, trigger.hours, days, trigger.months, weekdays, 0]
    return write_bits(bits, dialect, either_day=False, follows_clock=None)


def _merge(a: Candidate, b: Candidate | None = None) -> Candidate:
    """One trigger that covers both: every value of either, but only the terms that hold both."""
    b = b or a
    values = (x | y for x, y in zip(a[:-1], b[:-1], strict=True))
    return Candidate._make((*values, a.terms & b.terms))


def _join_alike(triggers: Iterable[Candidate]) -> list[Candidate]:
    """Join those that differ in one field of the time or in the month, which adds no wake-up."""
    for field in map(Candidate._fields.index, ("hours", "minutes", "seconds", "months")):
        groups: dict[tuple[int, ...], Candidate] = {}
        for trigger in triggers:
            rest = trigger[:field] + trigger[field + 1 :]
            groups[rest] = _merge(trigger, groups.get(rest))
        triggers = groups.values()
    return sorted(triggers)


def _merge_cheapest(
    triggers: list[Candidate], dialect: Dialect, limit: int | None
) -> list[Candidate]:
    """Merge the pair that adds fewest wake-ups, while that is free or there are too many."""
    left = {trigger: _wake_ups(trigger, dialect) for trigger in triggers}

    def offer(a: Candidate, b: Candidate) -> tuple[int, Candidate, Candidate]:
        return _wake_ups(_merge(a, b), dialect) - left[a] - left[b], a, b

    offers = sorted(offer(a, b) for a, b in combinations(left, 2))
    while offers:
        added, a, b = heapq.heappop(offers)
        if a not in left or b not in left:
            continue
        if added > 0 and (limit is None or len(left) <= limit):
            break
        del left[a], left[b]
        merged = _merge(a, b)
        left[merged] = _wake_ups(merged, dialect)
        for other in left.keys() - {merged}:
            heapq.heappush(offers, offer(merged, other))
    return sorted(left)


def _drop_covered(triggers: list[Candidate], dialect: Dialect) -> list[Candidate]:
    """Leave out each trigger that the others cover between them, the busiest first."""
    unit = 60 if all(trigger.seconds == 1 for trigger in triggers) else 1
    tables = {}
    for trigger in sorted(triggers, key=lambda trigger: -_wake_ups(trigger, dialect)):
        pattern = read_fields(_text(trigger, dialect), dialect)
        tables[trigger] = timetable(pattern, UTC, PRESENT, unit)
    for trigger in list(tables):
        own = left = tables.pop(trigger)
        for other, table in tables.items():
            if other.minutes & trigger.minutes and other.hours & trigger.hours:
                left = subtract(left, table)
        if left:
            tables[trigger] = own
    return sorted(tables)

"""Which days of a month a day field or a weekday field picks.

That depends only on the month's *shape*: its length and the weekday that it starts on. There
are 28 shapes, so each field is worked out once, as 28 sets of days.

Calendar terms are members of a field's bit set, above its plain values.
"""

from __future__ import annotations

from operator import and_, or_

from cronroute.schedule.bits import members, span
from cronroute.schedule.memo import Memo

Picked = tuple[int, ...]  # a set of days for each shape

# In the day field: L-n is LAST + n, nW is NEAREST + n, and L-nW is LAST + NEAREST + n.
LAST, NEAREST = 32, 64
# In the weekday field: d#n is 7 * n + d, and dL is FINAL + d.
FINAL = 42

ALL_DAYS, ALL_MONTHS, ALL_WEEKDAYS = span(1, 31), span(1, 12), span(0, 6)
SATURDAY, SUNDAY = 6, 0

SHAPES = [(length, starts_on) for starts_on in range(7) for length in (28, 29, 30, 31)]
WHOLE = tuple(span(1, length) for length, _ in SHAPES)
UP_TO_28, UP_TO_29, UP_TO_30 = WHOLE[:3]


def _shapes_of_year(kind: tuple[bool, int]) -> tuple[int, ...]:
    leap, weekday = kind
    shapes = [-1]  # months count from 1
    for length in (31, 28 + leap, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31):
        shapes.append(weekday * 4 + length - 28)
        weekday = (weekday + length) % 7
    return tuple(shapes)


def _shapes_of_cycle() -> list[tuple[int, ...]]:
    shapes, years, weekday = Memo(_shapes_of_year), [], SATURDAY
    for year in range(400):
        leap = year % 4 == 0 and (year % 100 != 0 or year == 0)
        years.append(shapes[leap, weekday])
        weekday = (weekday + 365 + leap) % 7
    return years


# SHAPE[year % 400][month] is an index into SHAPES.
SHAPE = _shapes_of_cycle()


def _day_term(term: int, length: int, starts_on: int) -> int:
    day = length - term % 32 if term & LAST else term % 32
    if not 1 <= day <= length:
        return 0
    if term & NEAREST:
        weekday = (starts_on + day - 1) % 7
        if weekday == SATURDAY:
            day += 2 if day == 1 else -1
        elif weekday == SUNDAY:
            day += -2 if day == length else 1
    return 1 << day


def _weekday_term(term: int, length: int, starts_on: int) -> int:
    nth, weekday = divmod(term, 7)
    days = range((weekday - starts_on) % 7 + 1, length + 1, 7)
    if nth:
        days = days[-1:] if term >= FINAL else days[nth - 1 : nth]
    return sum(1 << day for day in days)


_DAY_TERMS: Memo[int, Picked] = Memo(lambda term: tuple(_day_term(term, *s) for s in SHAPES))
_WEEKDAY_TERMS: Memo[int, Picked] = Memo(
    lambda term: tuple(_weekday_term(term, *s) for s in SHAPES)
)


def _add_terms(picked: Picked, terms: int, table: Memo[int, Picked]) -> Picked:
    for term in members(terms):
        picked = tuple(map(or_, picked, table[term]))
    return picked


def _pick_days(bits: int) -> Picked:
    picked = (bits & UP_TO_28, bits & UP_TO_29, bits & UP_TO_30, bits & ALL_DAYS) * 7
    return _add_terms(picked, bits & ~ALL_DAYS, _DAY_TERMS) if bits > ALL_DAYS else picked


# From a field's bits to the days that it picks in each shape of month.
DAYS_PICKED = Memo(_pick_days)
WEEKDAYS_PICKED: Memo[int, Picked] = Memo(lambda bits: _add_terms((0,) * 28, bits, _WEEKDAY_TERMS))


def _pick_both(key: tuple[int, int, bool]) -> Picked:
    days, weekdays, either = key
    return tuple(map(or_ if either else and_, DAYS_PICKED[days], WEEKDAYS_PICKED[weekdays]))


BOTH_PICKED = Memo(_pick_both)


def day_text(term: int) -> str:
    """A day field's calendar term, as it is written."""
    number = term % 32
    base = (f"L-{number}" if number else "L") if term & LAST else str(number)
    return base + "W" if term & NEAREST else base


def weekday_text(term: int, names: str | tuple[str, ...] = "0123456") -> str:
    """A weekday field's calendar term, as it is written."""
    nth, weekday = divmod(term, 7)
    return names[weekday] + ("L" if term >= FINAL else f"#{nth}")

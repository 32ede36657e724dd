"""Which days of a month the day, month and weekday fields pick.

That depends only on the month's *shape*: its length and the weekday that it starts on. There
are 28 shapes, so a field's *picks* are 28 sets of days, side by side in one integer.

Calendar terms are members of a field's bit set, above its plain values.
"""

from __future__ import annotations

from datetime import date

from cronroute.schedule.bits import members, span
from cronroute.schedule.memo import remembered

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# In the day field: L-n is LAST + n, nW is NEAREST + n, and L-nW is LAST + NEAREST + n.
LAST, NEAREST = 32, 64
# In the weekday field: d#n is 7 * n + d, and dL is FINAL + d.
FINAL = 42

ALL_DAYS, ALL_MONTHS, ALL_WEEKDAYS = span(1, 31), span(1, 12), span(0, 6)
SATURDAY, SUNDAY = 6, 0

SHAPES = [(length, starts_on) for starts_on in range(7) for length in (28, 29, 30, 31)]
LENGTHS = (0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)


def _in_each_shape(days: Callable[[int, int], int]) -> int:
    return sum(days(*shape) << 32 * index for index, shape in enumerate(SHAPES))


WHOLE = _in_each_shape(lambda length, _: span(1, length))
_EACH_SHAPE = _in_each_shape(lambda *_: 1)


@remembered
def _shapes_of_year(kind: tuple[bool, int]) -> tuple[int, ...]:
    leap, weekday = kind
    shapes = [-1]  # months count from 1
    for month in range(1, 13):
        length = LENGTHS[month] + (leap and month == 2)
        shapes.append(32 * SHAPES.index((length, weekday)))
        weekday = (weekday + length) % 7
    return tuple(shapes)


# The calendar repeats every 400 years, so these go by `year % 400`.
IS_LEAP = [year % 4 == 0 and (year % 100 != 0 or year == 0) for year in range(400)]
# A month's days are `picks >> SHAPE[year % 400][month] & ALL_DAYS`.
SHAPE = [_shapes_of_year((IS_LEAP[n], date(2000 + n, 1, 1).isoweekday() % 7)) for n in range(400)]


def month_length(shape: int) -> int:
    return SHAPES[shape // 32][0]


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


def _month_term(month: int, length: int, _: int) -> int:
    return ALL_DAYS if length == LENGTHS[month] or (month, length) == (2, 29) else 0


def _picker(term_days: Callable[[int, int, int], int]) -> Callable[[int], int]:
    """From what one member picks in one shape, what a set of them picks in all."""

    @remembered
    def each(term: int) -> int:
        return _in_each_shape(lambda *shape: term_days(term, *shape))

    @remembered
    def picks(bits: int) -> int:
        total = 0
        for term in members(bits):
            total |= each(term)
        return total

    return picks


_term_picks = _picker(_day_term)
weekday_picks = _picker(_weekday_term)
month_picks = _picker(_month_term)  # every day of the shapes that they can have


def day_picks(bits: int) -> int:
    # Plain dates skip the picker, which is slow for a field that is new to the process.
    plain = (bits & ALL_DAYS) * _EACH_SHAPE & WHOLE
    return plain | _term_picks(bits & ~ALL_DAYS) if bits > ALL_DAYS else plain


def day_text(term: int) -> str:
    """A day field's calendar term, as it is written."""
    number = term % 32
    base = (f"L-{number}" if number else "L") if term & LAST else str(number)
    return base + "W" if term & NEAREST else base


def weekday_text(term: int, names: str | tuple[str, ...] = "0123456") -> str:
    """A weekday field's calendar term, as it is written."""
    nth, weekday = divmod(term, 7)
    return names[weekday] + ("L" if term >= FINAL else f"#{nth}")

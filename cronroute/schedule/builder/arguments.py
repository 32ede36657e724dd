"""The arguments of the builder's steps, read as people type them."""

from __future__ import annotations

from datetime import time

from cronroute.errors import ValidationError
from cronroute.schedule.parse.fields import NAMES
from cronroute.schedule.text import quote

# A month's length is an average, and odd, so that no count of a smaller unit equals it.
_SECONDS_IN = {
    "second": 1,
    "minute": 60,
    "hour": 3600,
    "day": 86400,
    "week": 604800,
    "month": 2629801,
}
_SIXTIETHS = (1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 30)
# An interval stays even only if it divides the next larger unit.
_EVEN_INTERVALS = {
    count * _SECONDS_IN[unit]: (count, unit)
    for unit, counts in (
        ("second", _SIXTIETHS),
        ("minute", _SIXTIETHS),
        ("hour", (1, 2, 3, 4, 6, 8, 12)),
        ("day", (1,)),
        ("week", (1,)),
        ("month", (1, 2, 3, 4, 6, 12)),
    )
    for count in counts
}


def read_number(value: object, what: str, low: int, high: int) -> int:
    if isinstance(value, str) and _is_short_number(value.strip()):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        # Python refuses to print an integer of thousands of digits.
        shown = "one so large" if isinstance(value, int) and abs(value) >> 64 else quote(value)
        raise ValidationError(f"{what} must be a whole number from {low} to {high}, not {shown}")
    return int(value)


def read_interval(count: int, unit: str) -> tuple[int, str]:
    """The interval in its largest unit: 120 minutes is `(2, "hour")`."""
    length = count * _SECONDS_IN[unit]
    if length in _EVEN_INTERVALS:
        return _EVEN_INTERVALS[length]
    shorter = [even for n, even in _EVEN_INTERVALS.items() if n < length]
    longer = [even for n, even in _EVEN_INTERVALS.items() if n > length]
    choices = " or ".join(_spelled(*even) for even in shorter[-1:] + longer[:1])
    raise ValidationError(
        f"cron can't keep {_spelled(count, unit)}: the gaps would be uneven. "
        f"The nearest it can keep is {choices}"
    )


def read_times(first: object, more: tuple[object, ...]) -> dict[str, str]:
    """The time fields for one time as numbers, or for any number of times as text."""
    if isinstance(first, int) and 1 <= len(more) <= 2:
        minute = read_number(more[0], "the minute", 0, 59)
        second = read_number(more[1], "the second", 0, 59) if more[1:] else 0
        times = {(read_number(first, "the hour", 0, 23), minute, second)}
    elif any(isinstance(other, int) for other in more):
        raise ValidationError("give one time, like at(9, 30), or several, like at('9:00', '17:00')")
    else:
        times = set(map(_read_time, (first, *more)))
    hours, minutes, seconds = map(set, zip(*times, strict=True))
    if len(hours) * len(minutes) * len(seconds) != len(times):
        raise ValidationError(
            "one expression can't hold just these times, as cron runs each of its minutes in "
            "each of its hours: use the same minutes, or a schedule for each time"
        )
    return {"hour": listed(hours), "minute": listed(minutes), "second": listed(seconds)}


def _read_time(value: object) -> tuple[int, int, int]:
    """The hour, minute and second of 9, "9:30", "9:30:15 pm", "noon" or a `datetime.time`."""
    if isinstance(value, time):
        if value.tzinfo or value.microsecond:
            raise ValidationError(
                f"the time {value} must be whole seconds with no zone: pass the zone as timezone="
            )
        return value.hour, value.minute, value.second
    if not isinstance(value, str):
        return read_number(value, "the hour", 0, 23), 0, 0

    text = value.strip().lower().replace(".m", "m").removesuffix(".")
    text = {"noon": "12pm", "midnight": "12am"}.get(text, text)
    half = text[-2:] if text.endswith(("am", "pm")) else ""
    hour, *rest = text.removesuffix(half).rstrip().split(":")
    if len(rest) > 2 or not _is_short_number(hour) or any(len(part) != 2 for part in rest):
        raise ValidationError(
            f"can't read the time {quote(value)}: write it like '09:30', '9:30 pm' or '09:30:15'"
        )
    minute, second, *_ = [*rest, "00", "00"]
    if half:
        hours = read_number(hour, f"the hour before {half}", 1, 12) % 12 + 12 * (half == "pm")
    else:
        hours = read_number(hour, "the hour", 0, 23)
    return hours, read_number(minute, "the minute", 0, 59), read_number(second, "the second", 0, 59)


def read_whole_hour(value: object) -> int:
    """One end of a window of hours; 24 is midnight."""
    is_midnight = isinstance(value, int | str) and value in (24, "24", "24:00")
    hour, minute, second = _read_time(0 if is_midnight else value)
    if minute or second:
        raise ValidationError(f"a window starts and ends on the hour, not at {quote(value)}")
    return hour


def read_days(days: tuple[object, ...]) -> tuple[str, str]:
    """The day-of-month and day-of-week fields for dates such as 1 and "last", or for names."""
    if not days:
        raise ValidationError("name at least one day, such as 15, 'last' or 'monday'")
    dates, weekdays, last = set(), set(), []
    for day in days:
        if not isinstance(day, str) or _is_short_number(day.strip()):
            dates.add(read_number(day, "the day of the month", 1, 31))
        elif day.strip().lower() == "last":
            last = ["L"]
        else:
            weekdays.add(read_weekday(day))
    if weekdays and (dates or last):
        raise ValidationError("give days of the month or days of the week, not both")
    return ",".join([*map(str, sorted(dates)), *last]) or "*", listed(weekdays) or "*"


def read_weekday(name: object) -> int:
    return _read_name(name, "weekday", "day of the week")


def read_month(month: object) -> int:
    if isinstance(month, str) and not _is_short_number(month.strip()):
        return _read_name(month, "month", "month") + 1
    return read_number(month, "the month", 1, 12)


def listed(values: set[int]) -> str:
    return ",".join(map(str, sorted(values)))


def _read_name(text: object, unit: str, what: str) -> int:
    names = NAMES[unit].lower().split()
    start = text.strip().lower() if isinstance(text, str) else ""
    for index, name in enumerate(names):
        if len(start) >= 3 and name.startswith(start):
            return index
    raise ValidationError(
        f"{quote(text)} is not a {what}: each argument is one name, "
        f"like {names[1]!r} or {names[1][:3]!r}"
    )


def _is_short_number(text: str) -> bool:
    return len(text) <= 2 and text.isascii() and text.isdigit()


def _spelled(count: int, unit: str) -> str:
    return f"every {unit}" if count == 1 else f"every {count} {unit}s"

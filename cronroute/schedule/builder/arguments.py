"""The arguments of the builder's steps, read as people type them."""

import re
from datetime import date, datetime, time, timedelta

from cronroute.errors import ValidationError
from cronroute.schedule.builder.plan import HOUR, comma_separated
from cronroute.schedule.parse.fields import NAMES
from cronroute.schedule.search.changes import DAY
from cronroute.schedule.text import quote

_NUMBER = re.compile(r"\s*:?([0-9]{1,7})(?:st|nd|rd|th)?\s*")  # "15", "15th" or ":15"
_CLOCK = re.compile(r"([0-9]{1,2})(?::([^:]{2}))?(?::([^:]{2}))?")
_OTHER_STEPS = {
    "weekday": ". For Monday to Friday, use on_weekdays(), first_weekday() or last_weekday()",
    "weekend": ". For Saturday and Sunday, use on_weekends()",
    **dict.fromkeys(["day", "first"], ". For a month's ends, use day(1) or last_day()"),
}
_FROM_THE_END = ". To count from the month's end, use last_day() or days_before_end(3)"


def read_number(value: object, what: str, low: int, high: int, hint: str = "") -> int:
    """A whole number from `low` to `high`, which may be typed as text."""
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, str) and (number := _NUMBER.fullmatch(value)):
        value = int(number[1])
    if isinstance(value, list | tuple | set | range):
        raise ValidationError(f"give each value as an argument of its own, not {quote(value)}")
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise ValidationError(
            f"{what} must be a whole number from {low} to {high}, not {quote(value)}{hint}"
        )
    return int(value)


def read_times(first: object, more: tuple[object, ...]) -> tuple[int, ...]:
    """One time given as numbers, or any number of times as text, in seconds since midnight."""
    if isinstance(first, int) and 1 <= len(more) <= 2 and not any(map(_names_a_time, more)):
        minute = read_number(more[0], "the minute", 0, 59)
        second = read_number(more[1], "the second", 0, 59) if more[1:] else 0
        return (read_number(first, "the hour", 0, 23) * HOUR + minute * 60 + second,)
    if any(isinstance(other, int) for other in more):
        raise ValidationError("give one time, like at(9, 30), or several, like at('9:00', '17:00')")
    return tuple(sorted(set(map(_read_time, (first, *more)))))


def _names_a_time(value: object) -> bool:
    return isinstance(value, time) or (isinstance(value, str) and not _NUMBER.fullmatch(value))


def _read_time(value: object) -> int:
    """The seconds since midnight of 9, "9:30", "9:30:15 pm", "noon" or a `datetime.time`."""
    if isinstance(value, date) or (isinstance(value, str) and value.strip()[4:5] == "-"):
        raise ValidationError(
            f"{quote(value)} is not a time of day: for one run on a date, use "
            "cron().once('2027-06-01T09:00')"
        )
    if isinstance(value, time):
        if value.tzinfo or value.microsecond:
            raise ValidationError(
                f"the time {value} must be whole seconds with no zone: use in_timezone(), or pass "
                "the zone as timezone="
            )
        return value.hour * HOUR + value.minute * 60 + value.second
    if not isinstance(value, str):
        return read_number(value, "the hour", 0, 23) * HOUR

    text = value.strip().lower().replace(".m", "m").removesuffix(".")
    text = {"noon": "12pm", "midnight": "12am"}.get(text, text)
    half = text[-2:] if text.endswith(("am", "pm")) else ""
    if not (clock := _CLOCK.fullmatch(text.removesuffix(half).rstrip())):
        raise ValidationError(
            f"can't read the time {quote(value)}: write it like '09:30', '9:30 pm' or '09:30:15', "
            "with each time as an argument of its own. A zone goes in in_timezone(), and a minute "
            "of each hour in every().hour().at_minute(30)"
        )
    hour, minute, second = clock.groups("00")
    if half:
        hours = read_number(hour, f"the hour before {half}", 1, 12) % 12 + 12 * (half == "pm")
    else:
        hours = read_number(hour, "the hour", 0, 23)
    minutes = hours * 60 + read_number(minute, "the minute", 0, 59)
    return minutes * 60 + read_number(second, "the second", 0, 59)


def read_window(start: object, end: object, inclusive: bool) -> range:
    """The window's seconds, counted from the midnight before it starts. 24 is midnight."""
    first, stop = (
        0 if isinstance(edge, int | str) and edge in (24, "24", "24:00") else _read_time(edge)
        for edge in (start, end)
    )
    if first == stop != 0:
        raise ValidationError("the window is empty: its end must differ from its start")
    length = (stop - first) % DAY or DAY
    return range(first, first + min(length + bool(inclusive), DAY))


def read_moment(value: object) -> datetime:
    """A date and time, to the second, from ISO text, a `datetime` or a `date`."""
    try:
        moment = value if isinstance(value, date) else _moment_from_text(value)
    except ValueError:
        raise ValidationError(
            f"can't read the date {quote(value)}: write it like '2027-01-04T09:00' or "
            "'2027-01-04'. To start at a minute past each hour, use at_minute(5), and at a time "
            "of each day, between('09:30', '17:00')"
        ) from None
    if not isinstance(moment, datetime):
        return datetime.combine(moment, time())
    return moment.replace(microsecond=0)


def _moment_from_text(value: object) -> datetime:
    text = value.strip() if isinstance(value, str) else ""
    try:
        return datetime.fromisoformat(text)
    except ValueError:  # not ISO, but it may be "2027-06-01 9:30 pm"
        midnight = datetime.combine(date.fromisoformat(text[:10]), time())
        return midnight + timedelta(seconds=_read_time(text[11:]))


def read_days(days: tuple[object, ...]) -> tuple[str, str]:
    """The day-of-month field for dates like 1 and "last", and the day-of-week field for names."""
    if not days:
        raise ValidationError("name at least one day, such as 15, 'last' or 'monday'")
    dates, weekdays, last = set(), set(), []
    for day in days:
        if not isinstance(day, str) or _NUMBER.fullmatch(day):
            dates.add(read_number(day, "the day of the month", 1, 31, _FROM_THE_END))
        elif day.strip().lower() == "last":
            last = ["L"]
        else:
            weekdays.add(read_weekday(day))
    if weekdays and (dates or last):
        raise ValidationError("give days of the month or days of the week, not both")
    return ",".join([*map(str, sorted(dates)), *last]), comma_separated(weekdays)


def read_weekday(name: object) -> int:
    """A day's name, or its start, as cron's number: Sunday is 0."""
    return _read_name(name, "weekday", "day of the week")


def read_months(months: tuple[object, ...]) -> str:
    """The month field for names, or numbers from 1."""
    if not months:
        raise ValidationError("name at least one month, such as 1 or 'january'")
    return comma_separated(set(map(_read_month, months)))


def _read_month(month: object) -> int:
    if isinstance(month, str) and not _NUMBER.fullmatch(month):
        return _read_name(month, "month", "month") + 1
    return read_number(month, "the month", 1, 12)


def _read_name(text: object, unit: str, what: str) -> int:
    names = NAMES[unit].lower().split()
    start = text.strip().lower() if isinstance(text, str) else ""
    for index, name in enumerate(names):
        if len(start) >= 3 and f"{name}s".startswith(start):
            return index
    raise ValidationError(
        f"{quote(text)} is not a {what}: each argument is one name, "
        f"like {names[1]!r} or {names[1][:3]!r}{_OTHER_STEPS.get(start.removesuffix('s'), '')}"
    )

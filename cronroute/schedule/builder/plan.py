"""What the steps have chosen, and its text.

The text is plain cron where that keeps the choices, and else a list, `@every` or `@at`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, time, timedelta, tzinfo
from typing import Any

from cronroute.errors import ValidationError
from cronroute.schedule.bits import step_around, step_of
from cronroute.schedule.parse.fields import EVEN_STEPS, SECONDS_IN
from cronroute.schedule.search.changes import DAY
from cronroute.schedule.text import wall_time_text
from cronroute.schedule.zones import resolve_zone, zone_name

HOUR = 3600
# A month's length is an average, and odd, so that no count of a smaller unit equals it.
MONTH = 2629801
LENGTHS = SECONDS_IN | {"month": MONTH}
CRON_INTERVALS = EVEN_STEPS | {count * MONTH: (count, "month") for count in (1, 2, 3, 4, 6, 12)}


class Plan:
    """The choices, as they were given. An empty value is one that no step has chosen.

    A plan never changes. It holds only what was chosen, as every step makes a copy.
    """

    amount: int = 1  # of the unit; 0 runs once
    unit: str = "day"
    times: tuple[int, ...] = ()  # in seconds since midnight
    minutes: tuple[int, ...] = ()  # past the hour
    window: range | None = None  # seconds since midnight; overnight, it goes past DAY
    days: str = ""  # this and the next two are cron fields
    weekdays: str = ""
    months: str = ""
    closing_months: str = ""  # where a quarter's or a year's "last day" falls
    start: datetime | None = None
    zone: tzinfo | None = None
    spread: bool = False

    def with_choices(self, choices: dict[str, Any]) -> Plan:
        """A copy that has these choices too."""
        plan = Plan()
        plan.__dict__ = self.__dict__ | choices
        return plan

    def values(self) -> tuple[object, ...]:
        """Every value, chosen or not, for comparing plans."""
        return tuple(getattr(self, name) for name in Plan.__annotations__)

    @property
    def length(self) -> int:
        """The interval in seconds."""
        return self.amount * LENGTHS[self.unit]

    @property
    def in_real_time(self) -> bool:
        """Whether the interval was given in seconds, minutes or hours."""
        return LENGTHS[self.unit] < DAY

    @property
    def in_words(self) -> str:
        """The interval, for a message."""
        return f"every {self.unit}" if self.amount == 1 else f"every {self.amount} {self.unit}s"


class StepMissing(ValidationError):
    """The plan is no schedule yet, but one more step can make it one."""


def write(plan: Plan) -> str:
    """The plan's expression. The ValidationError says why it has none."""
    if plan.start and plan.start.tzinfo:
        # A one-off stays on its own clock: on another, new zone rules would move it.
        is_exact_one_off = not plan.amount and not plan.times
        if is_exact_one_off or not plan.zone:
            plan = plan.with_choices({"zone": resolve_zone(plan.start.tzinfo)})
    if plan.start:
        parts = _from_start(plan, plan.start)
    elif (interval := CRON_INTERVALS.get(plan.length)) or plan.window:
        parts = _cron(plan, *interval or (0, ""))
    else:
        parts = [_from_epoch(plan)]
    return (f"CRON_TZ={zone_name(plan.zone)} " if plan.zone else "") + "; ".join(parts)


def _cron(plan: Plan, count: int, unit: str) -> list[str]:
    """`count` and `unit` are the interval as a step of cron, or 0 and "" if it is none."""
    days, weekdays, months = plan.days or "*", plan.weekdays or "*", plan.months or "*"
    if unit == "week" and plan.in_real_time and (plan.days or plan.weekdays):
        raise ValidationError("this interval is a week: use every().week().on() instead")
    if unit == "week":
        weekdays = plan.weekdays or "0"
    if unit == "month":
        days = plan.days or ("*" if plan.weekdays else "1")
        months = _months_of_interval(plan, count)
    parts = []
    for times, after_midnight in _time_fields(plan, count, unit):
        on = _a_day_later(plan) if after_midnight else weekdays
        parts.append(f"{times} {days} {months} {on}".removeprefix("0 "))
    return parts


def _months_of_interval(plan: Plan, count: int) -> str:
    if plan.months:
        if count != 1 and (count != 12 or "," in plan.months):
            raise ValidationError("the months are already chosen: use every().month() instead")
        return plan.months
    if plan.closing_months and "L" in plan.days + plan.weekdays:
        if "," in plan.days:
            raise ValidationError(
                "dates count from the start of a quarter or a year and 'last' from its end, so "
                "they fall in different months: use on().day(...).in_months(...) instead"
            )
        return plan.closing_months
    return {1: "*", 12: "1"}.get(count, f"*/{count}")


def _a_day_later(plan: Plan) -> str:
    """The weekday field for the small hours that end each chosen night."""
    if plan.days:
        raise ValidationError(
            "this window crosses midnight, so it can be limited to days of the week but not to "
            "dates: use a list of two schedules, one for each side of midnight"
        )
    later = {(weekday + 1) % 7 for weekday in _weekday_numbers(plan.weekdays)}
    return "2-6" if plan.weekdays == "1-5" else comma_separated(later)


def _weekday_numbers(field: str) -> list[int]:
    return [1, 2, 3, 4, 5] if field == "1-5" else [int(weekday) for weekday in field.split(",")]


def _from_epoch(plan: Plan) -> str:
    """An interval that cron can't keep, with no start and no window."""
    if plan.unit == "month":
        raise ValidationError(
            f"{plan.in_words} can't be kept: the count must divide a year, so it is 1, 2, 3, 4, 6 "
            "or 12. To name the months, use on().day(1).in_months(1, 6, 11)"
        )
    if not plan.in_real_time:
        raise StepMissing(
            f"{plan.in_words} needs a first run to count from: add .starting('2027-01-04T09:00')"
        )
    if plan.spread:
        raise ValidationError(
            f"spread() needs an interval that divides the hour or the day, not {plan.in_words}: "
            "give each task its own starting('2027-01-04T09:05') instead"
        )
    if plan.days or plan.weekdays or plan.months:
        raise StepMissing(
            f"{plan.in_words} has to start afresh each day to be limited to days or months: add "
            ".between(9, 17), or .between(0, 24) for the whole day"
        )
    if plan.minutes:
        raise StepMissing(
            f"{plan.in_words} needs a first run for at_minute() to count from: add "
            ".between(0, 24) to start afresh each day, or use .starting('2027-01-04T09:05') instead"
        )
    return f"@every {plan.amount}{plan.unit[0]}"


def _from_start(plan: Plan, start: datetime) -> list[str]:
    """One `@at`, or one `@every ... from`, for each chosen weekday and time."""
    in_a_month = plan.days or plan.months or plan.unit == "month" or set(plan.weekdays) & set("#L")
    limits_real_time = plan.in_real_time and (plan.weekdays or plan.window or plan.minutes)
    if in_a_month or limits_real_time or plan.spread:
        raise ValidationError(
            "a start goes only with a plain interval, like every(90).minutes().starting(...), or "
            "with days and times, like every(2).weeks().on().monday().at(9).starting(...)"
        )
    start = _wall_time(start, plan)
    midnight = datetime.combine(start, time())
    if not plan.amount and plan.times and start != midnight:
        raise ValidationError(
            "the time is given twice: give once() a date alone, or leave out at()"
        )
    unit = "week" if plan.weekdays else plan.unit
    weekdays = _weekday_numbers(plan.weekdays) if plan.weekdays else [start.isoweekday()]
    offsets = [
        (weekday - start.isoweekday()) % 7 * DAY + time_of_day
        for weekday in weekdays
        for time_of_day in plan.times or [(start - midnight).seconds]
    ]
    period = timedelta(**{f"{unit}s": plan.amount})
    try:
        firsts = [midnight + timedelta(seconds=offset) for offset in offsets]
        firsts = sorted(first if first >= start else first + period for first in firsts)
    except OverflowError:
        raise ValidationError("the first run would fall after the year 9999") from None
    form = f"@every {plan.amount}{unit[0]} from" if plan.amount else "@at"
    return [f"{form} {wall_time_text(run)}" for run in firsts]


def _wall_time(start: datetime, plan: Plan) -> datetime:
    """The start as the clock shows it in the schedule's zone."""
    if start.tzinfo is None:
        return start
    local = start.astimezone(plan.zone)
    if local.utcoffset() != local.replace(fold=0).utcoffset():
        raise ValidationError(
            f"{local:%Y-%m-%d %H:%M} comes twice in that zone, and a schedule means the first: "
            "for the second, give the time in UTC"
        )
    return local.replace(tzinfo=None)


Values = tuple[int, ...]


def _time_fields(plan: Plan, count: int, unit: str) -> list[tuple[str, bool]]:
    """Each part's three fields, and whether it belongs to the night of the day before."""
    if not plan.in_real_time:
        return _chosen_times(plan)
    if plan.minutes and (plan.length <= 60 or (len(plan.minutes) > 1 and plan.length % HOUR)):
        raise ValidationError(
            f"at_minute() can't give {plan.in_words} those minutes: for any minutes of each hour, "
            "use every().hour().at_minute(5, 20)"
        )
    if plan.spread and (plan.minutes or not unit or not _is_whole_hours(plan.window)):
        raise ValidationError(
            "spread() picks the minute itself, so it goes with no at_minute(), an interval that "
            "divides the hour or the day, and a window of whole hours, like between(9, 17)"
        )
    if plan.window is None:
        hours = _step("*", count) if unit == "hour" else "*" if plan.length < HOUR else "0"
        return [(f"{_within_the_hour(plan, count, unit)} {hours}", False)]
    if not unit and plan.length > DAY:
        raise ValidationError(f"a window starts afresh each day, so it can't keep {plan.in_words}")
    # Where days are chosen, the hours after midnight need a part of their own, a day later.
    splits_at_midnight = bool(plan.days or plan.weekdays)
    if not unit or not _is_whole_hours(plan.window):
        return _any_window(plan, plan.window, splits_at_midnight)
    within = _within_the_hour(plan, count, unit)
    every_hour = range(plan.window.start // HOUR, plan.window.stop // HOUR)
    sides = _split(every_hour[:: max(1, plan.length // HOUR)], 24)
    if splits_at_midnight:
        return [(f"{within} {_span(hours)}", late) for late, hours in sides.items()]
    return [(f"{within} {','.join(map(_span, sides.values()))}", False)]


def comma_separated(values: Iterable[int]) -> str:
    """Like "1,3,5"."""
    return ",".join(map(str, sorted(values)))


def _chosen_times(plan: Plan) -> list[tuple[str, bool]]:
    if plan.spread:
        if any(time % HOUR for time in plan.times):
            raise ValidationError("spread() picks the minute itself: give whole hours, like at(2)")
        return [(f"0 H {comma_separated(time // HOUR for time in plan.times) or 'H'}", False)]
    if len(plan.times) <= 1:
        time = plan.times[0] if plan.times else 0
        return [(f"{time % 60} {time // 60 % 60} {time // HOUR}", False)]
    return [(" ".join(map(comma_separated, grid)), False) for grid in _grids(plan.times)]


def _within_the_hour(plan: Plan, count: int, unit: str) -> str:
    """The second and minute fields of an interval that cron can keep."""
    if unit == "second" or plan.length == 60:  # every minute, only the second is free to spread
        once_a_minute = "H" if plan.spread else "0"
        pick = "H" if plan.spread and count > 1 else "*"
        return f"{_step(pick, count) if unit == 'second' else once_a_minute} *"
    if unit == "minute":
        offset = plan.minutes[0] % count if plan.minutes else 0
        return "0 " + _step("H" if plan.spread else f"{offset}-59" if offset else "*", count)
    return "0 " + ("H" if plan.spread else comma_separated(plan.minutes) or "0")


def _any_window(plan: Plan, window: range, splits_at_midnight: bool) -> list[tuple[str, bool]]:
    """Counts the runs out one by one, from the window's start or the first chosen minute in it."""
    cycle = plan.length if HOUR % plan.length == 0 else HOUR
    delays = [(minute * 60 - window.start) % cycle for minute in plan.minutes] or [0]
    times = [time for delay in delays for time in window[delay :: plan.length]]
    if not times:
        raise ValidationError("this would never run: the window holds none of those minutes")
    sides = _split(times, DAY) if splits_at_midnight else {False: [time % DAY for time in times]}
    # A starred minute runs in both copies of a repeated hour. An interval that cron can't keep has
    # several parts in each hour, so none is starred, and they all run once.
    minute_field = _second_or_minute_field if plan.length in CRON_INTERVALS else _brief
    return [
        (f"{_second_or_minute_field(seconds)} {minute_field(minutes)} {_span(hours)}", late)
        for late, side in sides.items()
        for seconds, minutes, hours in _grids(side)
    ]


def _grids(times: Iterable[int]) -> list[tuple[Values, Values, Values]]:
    """The times as (seconds, minutes, hours), in which every combination is one of the times."""
    seconds_by_minute = defaultdict(list)
    for second in sorted(times):
        seconds_by_minute[second // 60].append(second % 60)
    minutes_by_hour = defaultdict(list)
    for minute, seconds in seconds_by_minute.items():
        minutes_by_hour[minute // 60, tuple(seconds)].append(minute % 60)
    hours_by_pattern = defaultdict(list)
    for (hour, shared_seconds), minutes in minutes_by_hour.items():
        hours_by_pattern[shared_seconds, tuple(minutes)].append(hour)
    return [(*pattern, tuple(hours)) for pattern, hours in hours_by_pattern.items()]


def _split(values: Iterable[int], midnight: int) -> dict[bool, list[int]]:
    """The values before midnight under False, and those after it, counted afresh, under True."""
    sides = defaultdict(list)
    for value in values:
        sides[value >= midnight].append(value % midnight)
    return sides


def _is_whole_hours(window: range | None) -> bool:
    return window is None or window.start % HOUR == window.stop % HOUR == 0


def _step(first: str, count: int) -> str:
    return first if count == 1 else f"{first}/{count}"


def _second_or_minute_field(values: Values) -> str:
    """Seconds or minutes, as `*/15` if they are even all the way round."""
    if step := step_around(values, 60):
        return _step("*", step)
    return _brief(values)


def _brief(values: Values) -> str:
    return _span(values) if len(values) > 2 else comma_separated(values)


def _span(values: Sequence[int]) -> str:
    """Like "9-15/2" if the values are evenly spaced, else a list."""
    if step := step_of(values):
        return _step(f"{values[0]}-{values[-1]}", step)
    return comma_separated(values)

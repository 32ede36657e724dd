"""Writes a plan's times of day as the second, minute and hour fields of one or more expressions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from cronroute.errors import ValidationError
from cronroute.schedule.builder.plan import CRON_INTERVALS, DAY, HOUR, Plan
from cronroute.schedule.spacing import step_around, step_of

Values = tuple[int, ...]


def time_fields(plan: Plan, count: int, unit: str) -> list[tuple[str, bool]]:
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
    for time in sorted(times):
        seconds_by_minute[time // 60].append(time % 60)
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

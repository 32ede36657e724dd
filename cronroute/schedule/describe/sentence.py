"""A schedule in words.

The sentence is put together here from the schedule's values, because cron-descriptor words an
expression's spelling: to it `*/7` is "every 7 minutes", though minute 56 is followed by minute 0.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from itertools import product, starmap
from typing import TYPE_CHECKING

from cronroute.schedule.describe.phrases import Phrases, phrases_for
from cronroute.schedule.zones import zone_name

if TYPE_CHECKING:
    from cronroute.schedule.core import Schedule

_MOST_CACHED = 10_000
_MOST_IN_A_ROW = 3  # more neighbours than this are given as a range
_MOST_TIMES = 8  # more times of day than this are given as a pattern
_MOST_NUMBERS = 12  # a longer series is cut to "1, 3, 5, ..., 31"
_MOST_WINDOWS = 4

# Keyed by identity, as equal schedules can differ in zone. Holding each keeps its id from reuse.
_seen: OrderedDict[tuple[int, str, bool], tuple[str, Schedule]] = OrderedDict()


def describe(schedule: Schedule, locale: str = "en", use_24_hour: bool = True) -> str:
    key = (id(schedule), locale, use_24_hour)
    try:
        return _seen[key][0]
    except (KeyError, TypeError):  # phrases_for() explains a locale that isn't text
        pass
    text = _sentence(schedule, phrases_for(locale), use_24_hour)
    _seen[key] = text, schedule
    if len(_seen) > _MOST_CACHED:
        _seen.popitem(last=False)
    return text


def _sentence(schedule: Schedule, say: Phrases, use_24_hour: bool) -> str:
    days, months = _days(schedule, say), _months(schedule, say)
    # After "or on Monday", "only in June" would seem to limit just the Mondays.
    dates = months + days if schedule.either_day else days + months
    text = say.separator.join(_times(schedule, say, use_24_hour) + dates)
    zone = zone_name(schedule.timezone) if schedule.timezone else "UTC"
    return text[0].upper() + text[1:] + ("" if zone == "UTC" else f" ({zone})")


def _times(schedule: Schedule, say: Phrases, use_24_hour: bool) -> list[str]:
    hours, minutes, seconds = schedule.hours, schedule.minutes, schedule.seconds
    per_hour, runs = len(minutes) * len(seconds), _runs(hours)

    def clock(hour: int, minute: int, second: int) -> str:
        rest = f"{minute:02}" if seconds == (0,) else f"{minute:02}:{second:02}"
        if use_24_hour:
            return f"{hour:02}:{rest}"
        return f"{hour % 12 or 12:02}:{rest} {say.am_pm[hour >= 12]}"

    def at(some_hours: Sequence[int]) -> str:
        return say("at", say.listed([*starmap(clock, product(some_hours, minutes, seconds))]))

    def window(run: Sequence[int]) -> str:
        first = clock(run[0], minutes[0], seconds[0])
        return say("between", first, clock(run[-1], minutes[-1], seconds[-1]))

    if len(hours) == 24:
        return _within_the_hour(minutes, seconds, say) or [say("every hour")]
    if per_hour == 1:
        step = _step(hours)
        # Whoever writes `*/12` thinks of an interval, and whoever writes `0,12` of two times.
        if _cycle(hours, 24) and (schedule.follows_clock or len(hours) > 4):
            return [*_within_the_hour(minutes, seconds, say), _every(step, "hour", say)]
        if step > 1 and len(hours) > 5:
            return [_every(step, "hour", say), window(hours)]
        windows = [window(run) for run in runs if len(run) > _MOST_IN_A_ROW]
        others = [hour for run in runs if len(run) <= _MOST_IN_A_ROW for hour in run]
        if not windows:
            return [at(hours)]
        if not others:
            return [say("every hour"), say.listed(windows)]
        return [say.listed([at(others), f"{say('every hour')} {say.listed(windows)}"])]

    pace = _pace(minutes, seconds)
    if pace * per_hour != 3600 and len(runs) < len(hours):
        pace = 0  # it doesn't carry on from one hour into the next
    if len(hours) * per_hour <= (_MOST_IN_A_ROW if pace and len(runs) == 1 else _MOST_TIMES):
        return [at(hours)]
    windows = [window(run) for run in runs]
    if _step(hours) and len(windows) > _MOST_WINDOWS:
        windows = _cut(windows)
    if not pace:
        return [*_within_the_hour(minutes, seconds, say), say.listed(windows)]
    every = _every(pace // 60, "minute", say) if pace >= 60 else _every(pace, "second", say)
    return [every, say.listed(windows)]


def _within_the_hour(minutes: Sequence[int], seconds: Sequence[int], say: Phrases) -> list[str]:
    if seconds == (0,) and minutes == (0,):
        return []
    clauses = []
    if step := _cycle(seconds, 60):
        clauses.append(_every(step, "second", say))
    elif seconds != (0,):
        clauses.append(say.counted("at seconds", _numbers(seconds, say)))
    if clauses and len(minutes) == 60:
        return clauses
    # "Every 10 seconds, every 5 minutes" would contradict itself.
    if len(seconds) == 1 and (step := _cycle(minutes, 60)):
        return [*clauses, _every(step, "minute", say)]
    return [
        *clauses,
        say.counted("in minutes" if clauses else "at minutes", _numbers(minutes, say)),
    ]


def _pace(minutes: Sequence[int], seconds: Sequence[int]) -> int:
    """The seconds from each run to the next within an hour, or 0 if they vary."""
    if len(seconds) == 1:
        return 60 * _step(minutes)
    step = _step(seconds)
    return step if len(minutes) == 1 or (_step(minutes) == 1 and step * len(seconds) == 60) else 0


def _every(count: int, unit: str, say: Phrases) -> str:
    return say(f"every {unit}") if count == 1 else say(f"every n {unit}s", count)


def _days(schedule: Schedule, say: Phrases) -> list[str]:
    dates = [day for day in schedule.days if isinstance(day, int)]
    weekdays = [day for day in schedule.weekdays if isinstance(day, int)]
    if schedule.either_day and (len(dates) == 31 or len(weekdays) == 7):
        return []
    clauses = []
    if len(dates) < 31:
        items = [_date_term(term, say) for term in schedule.days if isinstance(term, str)]
        if len(dates) > _MOST_IN_A_ROW and _step(dates) == 1:
            items.insert(0, say("between days", dates[0], dates[-1]))
        elif dates:
            items.insert(0, say("on days", _numbers(dates, say)))
        clauses.append(say.listed(items))
    if len(weekdays) < 7:
        joiner = "or" if schedule.either_day else "only"
        items = [_weekday_term(term, say) for term in schedule.weekdays if isinstance(term, str)]
        if weekdays:
            names, is_range = _names(weekdays, say.weekdays, say, first=1)
            bare = is_range and not clauses and not items
            items.insert(0, names if bare else say(f"{joiner} on", names))
        elif clauses:
            items[0] = say(joiner, items[0])
        clauses.append(say.listed(items))
    return clauses


def _date_term(term: str, say: Phrases) -> str:
    if term == "L":
        return say("last day")
    if term == "LW":
        return say("last weekday")
    if term.startswith("L-"):
        before = say.counted("days before last", term[2:].removesuffix("W"))
        return say("weekday nearest that", before) if term.endswith("W") else before
    return say(
        "on the", say("first weekday") if term == "1W" else say("nearest weekday", term[:-1])
    )


def _weekday_term(term: str, say: Phrases) -> str:
    name = say.weekdays[int(term[0])]
    if term.endswith("L"):
        return say("on the last", name)
    return say("on the", say("nth", say(term[-1]), name))


def _months(schedule: Schedule, say: Phrases) -> list[str]:
    clauses = []
    if len(schedule.months) < 12:
        names, is_range = _names([month - 1 for month in schedule.months], say.months, say, first=0)
        clauses.append(names if is_range else say("only in", names))
    if years := schedule.years:
        if len(years) > 2 and _step(years) == 1:
            clauses.append(say("through", years[0], years[-1]))
        else:
            clauses.append(say("only in year", _numbers(years, say)))
    return clauses


def _names(values: list[int], names: list[str], say: Phrases, first: int) -> tuple[str, bool]:
    """Weekdays or months, and whether they make one range, like "November through February"."""
    size = len(names)
    starts = [value for value in values if (value - 1) % size not in values]
    if len(starts) == 1 and len(values) > 2:
        return say("through", names[starts[0]], names[(starts[0] + len(values) - 1) % size]), True
    ordered = sorted(values, key=lambda value: (value - first) % size)
    return say.listed([names[value] for value in ordered]), False


def _numbers(values: Sequence[int], say: Phrases) -> str:
    if _step(values) > 1 and len(values) > _MOST_NUMBERS:
        return say.listed(_cut(list(map(str, values))))
    items: list[str] = []
    for run in _runs(values):
        items += (
            [say("number range", run[0], run[-1])] if len(run) > _MOST_IN_A_ROW else map(str, run)
        )
    return say.listed(items)


def _cut(series: list[str]) -> list[str]:
    return [*series[:3], "...", series[-1]]


def _runs(values: Sequence[int]) -> list[list[int]]:
    """The stretches of consecutive values."""
    runs: list[list[int]] = []
    for value in values:
        if runs and runs[-1][-1] == value - 1:
            runs[-1].append(value)
        else:
            runs.append([value])
    return runs


def _step(values: Sequence[int]) -> int:
    """The distance between neighbours, or 0 if it varies or there is one value."""
    step = values[1] - values[0] if len(values) > 1 else 0
    return step if step and list(values) == list(range(values[0], values[-1] + 1, step)) else 0


def _cycle(values: Sequence[int], size: int) -> int:
    """The step of values that start at 0 and stay even as they wrap round, or 0."""
    step = _step(values)
    return step if values[0] == 0 and step * len(values) == size else 0

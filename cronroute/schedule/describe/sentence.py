"""A schedule as one sentence.

It is put together from the schedule's values and not from its spelling, so `*/7` isn't "every 7
minutes": minute 56 is followed by minute 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, tzinfo
from functools import cache
from itertools import product
from math import prod

from cronroute.schedule.bits import members, step_around, step_of, stretches
from cronroute.schedule.describe.phrases import (
    MOST_IN_A_ROW,
    Phrases,
    list_numbers,
    phrases_for,
    shorten,
)
from cronroute.schedule.parse.form import Cron, Form
from cronroute.schedule.parse.timed import Interval, OneOff, in_largest_unit
from cronroute.schedule.search.changes import DAY
from cronroute.schedule.search.months import ALL_DAYS, ALL_WEEKDAYS, FINAL, LAST, NEAREST
from cronroute.schedule.zones import zone_name

_TWO_DIGITS = [f"{number:02}" for number in range(60)]
_MOST_IN_SHORT_LIST = 5  # more evenly spaced times than this are given as a pace
_MOST_TIMES = 8  # more times of day than this are given as a pattern
_MOST_WINDOWS = 4  # a longer even series of "between" is cut short
_MOST_MERGED = 20_000  # a list with more runs a day than this is described part by part
_NAMED_TERMS = {LAST: "last_day", LAST + NEAREST: "last_weekday", NEAREST + 1: "first_weekday"}
_ALTERNATE_DATES = {tuple(range(1, 32, 2)): "odd_dates", tuple(range(2, 32, 2)): "even_dates"}

# The words, and whether they are a plain list of times, which some languages place differently.
Times = tuple[str, bool]
Values = tuple[int, ...]


def describe(form: Form, zone: tzinfo, locale: str, use_24_hour: bool) -> str:
    """The schedule in words. `Schedule.describe` documents the arguments."""
    say = phrases_for(locale)
    text = say("also").join(_clauses(form.parts, say, use_24_hour))
    name = zone_name(zone)
    return text[0].upper() + text[1:] + ("" if name == "UTC" else f" ({name})")


def _clauses(parts: Sequence[Form], say: Phrases, use_24_hour: bool) -> list[str]:
    """A clause for each part. Cron parts with the same days share one, if their times allow."""
    clauses = []
    by_days: dict[str, tuple[Days, list[Cron]]] = {}
    for part in parts:
        if isinstance(part, Cron):
            days = Days(part, say)
            by_days.setdefault(days.text, (days, []))[1].append(part)
        else:
            clauses.append(_interval_or_one_off(part, say, use_24_hour))
    for days, crons in by_days.values():
        options = say, use_24_hour, not days.text
        merged = _merge_times(crons, *options) if len(crons) > 1 else None
        for times in [merged] if merged else [_describe_times(cron, *options) for cron in crons]:
            clauses.append(_times_on_days(times, days, say))
    return clauses


def _interval_or_one_off(form: Form, say: Phrases, use_24_hour: bool) -> str:
    def at(moment: datetime) -> str:
        clock = Clock(say, use_24_hour, with_seconds=moment.second > 0)
        return clock.at([moment.hour * 3600 + moment.minute * 60 + moment.second])

    if isinstance(form, OneOff):
        return say("once", say.full_date(form.time), at(form.time))
    assert isinstance(form, Interval)
    # 24 hours is not "a day": only days and weeks keep the wall time when the clocks change.
    in_days = form.unit in ("day", "week")
    pace = say.counted(form.unit, form.length) if in_days else _describe_pace(form.period, say)
    if form.start is None:
        return pace
    date = say.full_date(form.start)
    if form.unit == "week":
        date = say("date_with_weekday", date, say.names["weekday"][form.start.isoweekday() % 7])
    return say("starting", pace, date, at(form.start))


def _times_on_days(times: Times, days: Days, say: Phrases) -> str:
    words, is_list = times
    if not days.text:
        return say("daily", words) if is_list else words
    if days.by_date and days.by_weekday:
        return say("times_on_two_rules", words, days.text)
    if days.is_bare and "times_on_bare_days" in say:
        return say("times_on_bare_days", words, days.text)
    if not is_list:
        return say("pace_on_days", words, days.text)
    if days.by_date or days.by_weekday:
        return say("times_on_days", words, days.text)
    # "At 09:00 in June" could be once.
    return say("times_on_days", words, days.limit(say.counted("day", 1)))


# The times of day. "Every" is said only where the gaps are even.


class Clock:
    """Writes times of day, given as seconds since midnight."""

    def __init__(self, say: Phrases, use_24_hour: bool, *, with_seconds: bool) -> None:
        self._say = say
        self._use_24_hour = use_24_hour
        self._with_seconds = with_seconds

    def at(self, times: Sequence[int]) -> str:
        """Like "at 08:30 and 17:00"."""
        return self._say("at", self._say.listed([*map(self._time, times)]))

    def between(self, first: int, last: int) -> str:
        """Like "between 09:00 and 17:45"."""
        return self._say("between", self._time(first), self._time(last))

    def _time(self, time: int) -> str:
        say, hour = self._say, time // 3600
        shown_hour = hour if self._use_24_hour else hour % 12 or 12
        text = f"{_TWO_DIGITS[shown_hour]}:{_TWO_DIGITS[time // 60 % 60]}"
        if self._with_seconds:
            text += f":{_TWO_DIGITS[time % 60]}"
        if not self._use_24_hour:
            text = say("twelve_hour", text, say.names["half_day"][hour >= 12])
        return say("time", text, number=shown_hour) if "time" in say else text


def _describe_pace(seconds: int, say: Phrases) -> str:
    """Like "every 90 minutes": in the largest unit that fits, up to hours."""
    count, unit = in_largest_unit(seconds)
    return say.counted(unit, count)


def _describe_times(cron: Cron, say: Phrases, use_24_hour: bool, every_day: bool) -> Times:
    """The times of one expression. Only on `every_day` can a window run on past midnight."""
    hours, minutes, seconds = _fields(cron)
    if len(hours) == 24:
        return _within_the_hour(minutes, seconds, say), False
    clock = Clock(say, use_24_hour, with_seconds=seconds != (0,))
    first, last = minutes[0] * 60 + seconds[0], minutes[-1] * 60 + seconds[-1]
    if first == last and len(hours) == 1:
        return clock.at([hours[0] * 3600 + first]), True
    blocks = stretches(hours, wrap_at=24 if every_day else 0)
    if first == last:
        return _once_an_hour(cron, blocks, first, clock, say)

    per_hour = len(minutes) * len(seconds)
    pace = _pace_within_the_hour(minutes, seconds)
    if pace * per_hour != 3600 and len(blocks) < len(hours):
        pace = 0  # it doesn't carry on from one hour into the next
    if len(hours) * per_hour <= (MOST_IN_A_ROW if pace and len(blocks) == 1 else _MOST_TIMES):
        return clock.at(_times_of_day(cron)), True
    windows = [clock.between(b[0] * 3600 + first, b[-1] * 3600 + last) for b in blocks]
    if len(windows) > _MOST_WINDOWS and step_of(hours):
        windows = shorten(windows)
    if pace:
        return say("pace_between", _describe_pace(pace, say), say.listed(windows)), False
    return _within_the_hour(minutes, seconds, say) + say.separator + say.listed(windows), False


def _merge_times(
    parts: Sequence[Cron], say: Phrases, use_24_hour: bool, every_day: bool
) -> Times | None:
    """The times of several expressions as one list or one pace, or None if they make neither."""
    if sum(prod(map(len, _fields(part))) for part in parts) > _MOST_MERGED:
        return None
    times = sorted({time for part in parts for time in _times_of_day(part)})
    clock = Clock(say, use_24_hour, with_seconds=any(time % 60 for time in times))
    if len(times) > _MOST_IN_SHORT_LIST:
        in_order = times if step_of(times) or not every_day else _from_longest_gap(times)
        if pace := step_of(in_order):
            window = clock.between(in_order[0], in_order[-1] % DAY)
            return say("pace_between", _describe_pace(pace, say), window), False
    return (clock.at(times), True) if len(times) <= max(_MOST_TIMES, 2 * len(parts)) else None


def _from_longest_gap(times: list[int]) -> list[int]:
    """The times as one stretch that runs on into the next day, like a night shift."""
    start = max(range(len(times)), key=lambda index: (times[index] - times[index - 1]) % DAY)
    return times[start:] + [time + DAY for time in times[:start]]


def _fields(cron: Cron) -> tuple[Values, ...]:
    return members(cron.hours.bits), members(cron.minutes.bits), members(cron.seconds.bits)


def _times_of_day(cron: Cron) -> list[int]:
    return [h * 3600 + m * 60 + s for h, m, s in product(*_fields(cron))]


def _once_an_hour(
    cron: Cron, blocks: list[list[int]], past_the_hour: int, clock: Clock, say: Phrases
) -> Times:
    hours = members(cron.hours.bits)
    step = step_of(hours)

    def window(block: Sequence[int]) -> str:
        return clock.between(block[0] * 3600 + past_the_hour, block[-1] * 3600 + past_the_hour)

    # Whoever writes `*/12` thinks of an interval, and whoever writes `0,12` of two times.
    thinks_of_interval = cron.follows_clock or len(hours) > 4
    if thinks_of_interval and not past_the_hour and step_around(hours, 24):
        return say.counted("hour", step), False
    if step > 1 and len(hours) > _MOST_IN_SHORT_LIST:
        return say("pace_between", say.counted("hour", step), window(hours)), False

    long_blocks = [block for block in blocks if len(block) > MOST_IN_A_ROW]
    lone_hours = sorted(set(hours).difference(*long_blocks))
    clauses = [clock.at([hour * 3600 + past_the_hour for hour in lone_hours])] if lone_hours else []
    if long_blocks:
        windows = say.listed([*map(window, long_blocks)])
        clauses.append(say("pace_between", say.counted("hour", 1), windows))
    if len(clauses) == 2 and "times_and_pace" in say:
        return say("times_and_pace", *clauses), False
    return say.listed(clauses), not long_blocks


def _within_the_hour(minutes: Sequence[int], seconds: Sequence[int], say: Phrases) -> str:
    """What happens in each hour, like "every 5 minutes" or "at 3 and 33 minutes past the hour"."""
    clauses = []
    if step := step_around(seconds, 60):
        clauses.append(say.counted("second", step))
    elif seconds != (0,):
        clauses.append(_past("second", seconds, say))
    elif minutes == (0,):
        return say.counted("hour", 1)
    if clauses and len(minutes) == 60:
        return clauses[0]
    # "Every 10 seconds, every 5 minutes" would contradict itself.
    if not clauses and (step := step_around(minutes, 60)):
        return say.counted("minute", step)
    if clauses and "in_minutes" in say:
        numbers = list_numbers(minutes, say, "minute_number")
        clauses.append(say("in_minutes", numbers, number=len(minutes)))
    else:
        clauses.append(_past("minute", minutes, say))
    return say.separator.join(clauses)


def _past(unit: str, values: Sequence[int], say: Phrases) -> str:
    """Like "at 3 and 33 minutes past the hour"."""
    if values == (1,) and f"at_{unit}_one" in say:
        return say(f"at_{unit}_one")
    return say(f"at_{unit}s", list_numbers(values, say, f"{unit}_number"), number=len(values))


def _pace_within_the_hour(minutes: Sequence[int], seconds: Sequence[int]) -> int:
    """The seconds from each run to the next within an hour, or 0 if they vary."""
    if len(seconds) == 1:
        return 60 * step_of(minutes)
    step = step_of(seconds)
    carries_on = step_of(minutes) == 1 and step * len(seconds) == 60
    return step if len(minutes) == 1 or carries_on else 0


# The days, months and years.


class Days:
    """Which days one expression runs on.

    Attributes:
        text: The words, or "" if it runs on every day of every year.
        by_date: Whether the day of the month matters.
        by_weekday: Whether the day of the week matters.
        is_bare: Whether the text starts with no preposition, as "Monday through Friday" does.
    """

    def __init__(self, cron: Cron, say: Phrases) -> None:
        self._say = say
        days, weekdays = cron.days.bits, cron.weekdays.bits
        self._dates, self._date_terms = members(days & ALL_DAYS), members(days & ~ALL_DAYS)
        self._weekdays = members(weekdays & ALL_WEEKDAYS)
        self._weekday_terms = members(weekdays & ~ALL_WEEKDAYS)
        self._months = members(cron.months.bits >> 1)  # from 0, as the lists of names are
        self._years = members(cron.years)
        self.by_date, self.by_weekday = len(self._dates) < 31, len(self._weekdays) < 7
        if cron.either_day and not (self.by_date and self.by_weekday):
            self.by_date = self.by_weekday = False  # one field alone takes in every day
        if self.by_date:
            self.is_bare = not self._dates and LAST < self._date_terms[0] < NEAREST  # L-3
        else:
            self.is_bare = self.by_weekday and bool(_as_range(self._weekdays, 7))
        self.text = self._describe(cron.either_day)

    def _describe(self, either_day: bool) -> str:
        say = self._say
        if not self.by_date and not self.by_weekday:
            return self.limit("")
        if not self.by_date:
            return self._weekdays_in_months()
        if self.by_weekday and either_day:
            # Each side names the months, or they would seem to limit just one.
            return say("either", self._dates_in_months(), self._weekdays_in_months())
        if self.by_weekday:
            return say("both", self._dates_in_months(), self._on_weekdays(""))
        one_date = len(self._dates) == len(self._months) == 1 and not self._date_terms
        if one_date and not self._years and "yearly" in say:
            date, month = self._dates[0], self._months[0]
            if (date, month) != (29, 1):  # February 29 doesn't come every year
                return say("yearly", say.counted("ordinal", date), say.names["month"][month], date)
        return self._dates_in_months()

    def _dates_in_months(self) -> str:
        of_months = self._of_months()
        return self.limit(self._on_dates(of_months), names_months=bool(of_months))

    def _weekdays_in_months(self) -> str:
        # "The last Friday" can take "of June", but "on Mondays" has no place for it.
        of_months = "" if self._weekdays else self._of_months()
        return self.limit(self._on_weekdays(of_months), names_months=bool(of_months))

    def limit(self, days: str, names_months: bool = False) -> str:
        """`days`, followed by the months and years if those are limited."""
        say, years = self._say, self._years
        if len(self._months) < 12 and not names_months:
            months = self._range_or_list("month", self._months, "in_month", 12)
            days = say("days_in_months", days, months) if days else months
        if not years:
            return days
        if len(years) > 2 and step_of(years) == 1:
            in_years = say("year_range", say("year", years[0]), say("year", years[-1]))
        else:
            in_years = say("years", list_numbers(years, say, "year"), number=len(years))
        return say("days_in_years", days, in_years) if days else in_years

    def _of_months(self) -> str:
        """What replaces "of the month", like "of March and June", or "" if nothing can."""
        say, months = self._say, self._months
        if len(months) == 12 or "of_months" not in say or _as_range(months, 12):
            return ""
        return say("of_months", say.listed([say.names["of_month"][month] for month in months]))

    def _on_dates(self, month: str) -> str:
        say, dates = self._say, self._dates
        items = []
        if len(dates) > MOST_IN_A_ROW and step_of(dates) == 1:
            first, last = say.counted("ordinal", dates[0]), say.counted("ordinal", dates[-1])
            items.append(say("date_range", first, last, month=month))
        elif (alternate := _ALTERNATE_DATES.get(dates, "")) in say:
            items.append(say(alternate, month=month))
        elif dates:
            ordinals = list_numbers(dates, say, "ordinal")
            if month and "dates_of_months" in say:
                months = say.listed([say.names["month"][index] for index in self._months])
                items.append(say("dates_of_months", ordinals, months, number=len(dates)))
            else:
                items.append(say("dates", ordinals, number=len(dates), month=month))
        return say.listed(items + [self._date_term(term, month) for term in self._date_terms])

    def _date_term(self, term: int, month: str) -> str:
        """One of L, LW, 1W, 15W, L-3 and L-3W."""
        say, number = self._say, term % 32
        if term in _NAMED_TERMS:
            return say(_NAMED_TERMS[term], month=month)
        if not term & LAST:
            return say("nearest_weekday", say.counted("ordinal", number), month=month)
        before_last = say.counted("before_last", number, month)
        return say("nearest_to", before_last) if term & NEAREST else before_last

    def _on_weekdays(self, month: str) -> str:
        say, weekdays = self._say, self._weekdays
        items = [self._range_or_list("weekday", weekdays, "on_weekday", 7)] if weekdays else []
        for term in self._weekday_terms:
            weekday, index = term % 7, -1 if term >= FINAL else term // 7 - 1
            name = say.names["nth_weekday"][weekday]
            items.append(say("nth_weekday", say.nth(index, weekday), name, month=month))
        return say.listed(items)

    def _range_or_list(self, unit: str, values: Values, list_names: str, size: int) -> str:
        """Like "from November through February", or "on Mondays and Fridays"."""
        say, names = self._say, self._say.names
        if span := _as_range(values, size):
            first, last = names[f"from_{unit}"][span[0]], names[f"to_{unit}"][span[-1]]
            return say(f"{unit}_range", first, last)
        if unit == "weekday" and values[0] == 0 and values != (0, 1):
            values = (*values[1:], 0)  # "Saturdays and Sundays"
        listed = say.listed([names[list_names][value] for value in values])
        return say(f"{unit}s", listed, number=len(values))


@cache  # there are only so many sets of weekdays or months
def _as_range(values: Values, size: int) -> list[int]:
    """The weekdays or months in order if they make one stretch of three or more, else nothing."""
    found = stretches(values, wrap_at=size) if len(values) > 2 else []
    return found[0] if len(found) == 1 else []

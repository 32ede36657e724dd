"""A schedule as one sentence.

It is put together from the schedule's values and not from its spelling, so `*/7` isn't "every 7
minutes": minute 56 is followed by minute 0.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

from cronroute.schedule.describe.days import Days
from cronroute.schedule.describe.phrases import Phrases, phrases_for
from cronroute.schedule.describe.times import (
    Clock,
    Times,
    describe_pace,
    describe_times,
    merge_times,
)
from cronroute.schedule.forms.cron import Cron
from cronroute.schedule.forms.interval import Interval
from cronroute.schedule.forms.one_off import OneOff
from cronroute.schedule.zones import zone_name

if TYPE_CHECKING:
    from collections.abc import Sequence
    from datetime import datetime

    from cronroute.schedule.core import Schedule
    from cronroute.schedule.forms.form import Form

_MOST_CACHED = 10_000

# Keyed by identity, as equal schedules can differ in zone. Holding each keeps its id from reuse.
_seen: OrderedDict[tuple[int, str, bool], tuple[str, Schedule]] = OrderedDict()


def describe(schedule: Schedule, locale: str = "en", use_24_hour: bool = True) -> str:
    """The schedule in words. `Schedule.describe` documents the arguments."""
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
    clauses = _clauses(schedule.parts, say, use_24_hour)
    text = clauses[0] if len(clauses) == 1 else say("also").join(clauses)
    zone = zone_name(schedule.timezone) if schedule.timezone else "UTC"
    return text[0].upper() + text[1:] + ("" if zone == "UTC" else f" ({zone})")


def _clauses(parts: Sequence[Schedule], say: Phrases, use_24_hour: bool) -> list[str]:
    """A clause for each part. Cron parts with the same days share one, if their times allow."""
    clauses = []
    by_days: dict[str, tuple[Days, list[Schedule]]] = {}
    for part in parts:
        if isinstance(part._form, Cron):
            days = Days(part._form, say)
            by_days.setdefault(days.text, (days, []))[1].append(part)
        else:
            clauses.append(_interval_or_one_off(part._form, say, use_24_hour))
    for days, crons in by_days.values():
        merged = merge_times(crons, say, use_24_hour, not days.text) if len(crons) > 1 else None
        if merged:
            clauses.append(_times_on_days(merged, days, say))
            continue
        for cron in crons:
            times = describe_times(cron, say, use_24_hour, not days.text)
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
    pace = say.counted(form.unit, form.length) if in_days else describe_pace(form.period, say)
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

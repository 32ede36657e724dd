"""A schedule as one sentence.

It is put together from the schedule's values and not from its spelling, so `*/7` isn't "every 7
minutes": minute 56 is followed by minute 0.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

from cronroute.schedule.describe.days import Days
from cronroute.schedule.describe.phrases import Phrases, phrases_for
from cronroute.schedule.describe.times import Times, describe_times
from cronroute.schedule.zones import zone_name

if TYPE_CHECKING:
    from cronroute.schedule.core import Schedule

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
    days = Days(schedule, say)
    text = _times_on_days(describe_times(schedule, say, use_24_hour, not days.text), days, say)
    zone = zone_name(schedule.timezone) if schedule.timezone else "UTC"
    return text[0].upper() + text[1:] + ("" if zone == "UTC" else f" ({zone})")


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

"""A pattern's runs in a zone. `seek` holds the rule for clock changes.

Away from a change, wall time and real time move together, and the others skip the rule.
"""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

from cronroute.schedule.bits import members
from cronroute.schedule.changes import EPOCH, SECOND, change_near
from cronroute.schedule.memo import Memo
from cronroute.schedule.pattern import BEYOND

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from datetime import tzinfo

    from cronroute.schedule.pattern import Pattern

ONE_DAY, TWO_DAYS = timedelta(1), timedelta(2)


def wall_from(pattern: Pattern, wall: int, forward: bool) -> int | None:
    """The nearest of the pattern's wall times at or beyond this one."""
    found = pattern.find(EPOCH + timedelta(0, wall - 1 if forward else wall + 1), forward, UTC)
    return None if found is None else (found - EPOCH) // SECOND


def seek(pattern: Pattern, zone: tzinfo, start: int, forward: bool) -> int | None:
    """The nearest run at or beyond `start`, in epoch seconds."""
    try:
        rule = _seek_real_time if pattern.follows_clock else _seek_fixed_time
        return rule(pattern, zone, start, forward)
    except OverflowError:  # past the years that datetime has
        return None


def _seek_fixed_time(pattern: Pattern, zone: tzinfo, start: int, forward: bool) -> int | None:
    """Each wall time runs once: as soon as the clock has reached it or jumped over it."""
    past = start - 1 if forward else start
    change, before, after = change_near(zone, past)
    reached = past + before if past < change else max(past + after, change - 1 + before)
    wall = wall_from(pattern, reached + 1 if forward else reached, forward)
    if wall is None:
        return None
    change, before, after = change_near(zone, wall)
    return wall - before if wall - before < change else max(change, wall - after)


def _seek_real_time(pattern: Pattern, zone: tzinfo, start: int, forward: bool) -> int | None:
    """It runs whenever the clock shows one of its wall times: twice, once or never."""
    while True:
        change, before, after = change_near(zone, start)
        early = start < change
        offset = before if early else after
        wall = wall_from(pattern, start + offset, forward)
        change_ahead = before != after and early == forward
        if not change_ahead or (wall is not None and (wall - offset < change) == early):
            if wall is None:
                return None
            change, before, after = change_near(zone, wall)
            first, second = wall - before, wall - after
            copies = [first] * (first < change) + [second] * (second >= change)
            for run in copies if forward else reversed(copies):
                if run >= start if forward else run <= start:
                    return run
        start = change if forward else change - 1


def nearest(pattern: Pattern, zone: tzinfo, start: datetime, forward: bool) -> datetime | None:
    """The nearest run strictly beyond `start`, which is in `zone`."""
    run = pattern.find(start, forward, zone)
    if zone is UTC:
        return run
    offset = zone.utcoffset
    try:
        if (
            run is not None
            and offset(start - ONE_DAY) == offset(start + ONE_DAY)
            and offset(run - ONE_DAY) == offset(run + ONE_DAY)
        ):
            return run
    except OverflowError:
        return run
    whole = (start - EPOCH) // SECOND
    found = seek(pattern, zone, whole + 1 if forward else whole - (not start.microsecond), forward)
    return None if found is None else (EPOCH + timedelta(0, found)).astimezone(zone)


def is_run(pattern: Pattern, zone: tzinfo, moment: datetime) -> bool:
    """Whether `moment`, which is in `zone`, is exactly a run."""
    if moment.microsecond:
        return False
    try:
        if zone is UTC or zone.utcoffset(moment - ONE_DAY) == zone.utcoffset(moment + ONE_DAY):
            return pattern.holds(moment)
    except OverflowError:
        return pattern.holds(moment)
    instant = (moment - EPOCH) // SECOND
    return seek(pattern, zone, instant, True) == instant


def _distances(key: tuple[int, int, bool]) -> list[timedelta]:
    bits, unit, forward = key
    return [timedelta(0, value * unit) for value in members(bits)[:: 1 if forward else -1]]


# A field's values as lengths of time, in the order of travel.
_DISTANCES = Memo(_distances, 1024)


def runs(pattern: Pattern, zone: tzinfo, start: datetime, forward: bool) -> Iterator[datetime]:
    """Every run strictly beyond `start`. From one run it counts on, like an odometer."""
    beyond, offset = BEYOND[forward], zone.utcoffset
    all_hours = _DISTANCES[pattern.hours.bits, 3600, forward]
    all_minutes = _DISTANCES[pattern.minutes.bits, 60, forward]
    all_seconds = _DISTANCES[pattern.seconds.bits, 1, forward]
    while (run := nearest(pattern, zone, start, forward)) is not None:
        yield (start := run)
        year, month = run.year, run.month
        days = pattern.days_in(year, month) & (beyond[run.day] | 1 << run.day)
        hours = all_hours[(pattern.hours.bits & ~beyond[run.hour]).bit_count() - 1 :]
        minutes = all_minutes[(pattern.minutes.bits & ~beyond[run.minute]).bit_count() - 1 :]
        seconds = all_seconds[(pattern.seconds.bits & ~beyond[run.second]).bit_count() :]
        while 1 < year < 9999:  # at either end, a day more would overflow
            day = (days & -days if forward else days).bit_length() - 1
            midnight = datetime(year, month, day, 0, 0, 0, 0, zone)
            if zone is not UTC and offset(midnight - ONE_DAY) != offset(midnight + TWO_DAYS):
                break
            for hour in hours:
                on_the_hour = midnight + hour
                for minute in minutes:
                    on_the_minute = on_the_hour + minute
                    for second in seconds:
                        yield (start := on_the_minute + second)
                    seconds = all_seconds
                minutes = all_minutes
            hours = all_hours
            days ^= 1 << day
            if not days:
                year, month, days = pattern.month_beyond(year, month, forward)

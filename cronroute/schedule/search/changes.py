"""When a zone's clocks change, and the rule for the runs around a change.

All times are whole seconds since the epoch.
"""

from datetime import UTC, date, datetime, timedelta, tzinfo

from cronroute.schedule.memo import per_zone

# The first instant on the new clock, the offset before it, and the offset from then on.
Change = tuple[int, int, int]

DAY = 86400
SECOND, ONE_DAY = timedelta(seconds=1), timedelta(days=1)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# The first and last seconds that a datetime can hold.
EARLIEST, LATEST = -62_135_596_800, 253_402_300_799


def year_start(year: int) -> int:
    return (date(year, 1, 1).toordinal() - EPOCH.toordinal()) * DAY


def year_of(instant: int) -> int:
    return (EPOCH + timedelta(0, instant)).year


def keeps_whole_minutes(zone: tzinfo) -> bool:
    """Whether the zone's minutes begin when UTC's do. Every IANA zone's have since 1972."""
    return zone is UTC or offset_at(zone, 1_800_000_000) % 60 == 0


def offset_at(zone: tzinfo, instant: int) -> int:
    offset = (EPOCH + timedelta(0, instant)).astimezone(zone).utcoffset()
    return offset // SECOND if offset else 0


def _change_between(zone: tzinfo, start: int, end: int) -> Change:
    """The one change in a short stretch. With none, both offsets are the same."""
    before, after = offset_at(zone, start), offset_at(zone, end)
    while before != after and end - start > 1:
        middle = (start + end) // 2
        if offset_at(zone, middle) == before:
            start = middle
        else:
            end = middle
    return end, before, after


_around_day = per_zone(
    lambda zone, day: _change_between(zone, (day - 1) * DAY, (day + 2) * DAY), 4096
)


def change_near(zone: tzinfo, moment: int) -> Change:
    """The change within a day or so of the moment. With none, both its offsets are the same.

    No clock moves by more than a day, or twice in three days, so there is at most one.
    """
    return _around_day(zone, moment // DAY)


def _list_changes(zone: tzinfo, year: int) -> list[Change]:
    start, end = year_start(year) - 1, year_start(year + 1) - 1
    # No zone has gone back to an offset within six days of leaving it.
    marks = [*range(start, end, 6 * DAY), end]
    offsets = [offset_at(zone, mark) for mark in marks]
    return [
        _change_between(zone, marks[i - 1], marks[i])
        for i in range(1, len(marks))
        if offsets[i - 1] != offsets[i]
    ]


_in_year = per_zone(_list_changes, 16384)


def changes(zone: tzinfo, years: range) -> list[Change]:
    if zone.utcoffset(None) is not None:
        return []
    return [change for year in years for change in _in_year(zone, year)]


def when_clock_reaches(zone: tzinfo, wall: int) -> int:
    """The first instant at which the clock shows this wall time, or jumps over it."""
    change, before, after = change_near(zone, wall)
    return wall - before if wall - before < change else max(change, wall - after)


class WallTimes:
    """Times on the wall clock. A subclass finds them, and `seek` makes them runs in a zone."""

    __slots__ = ()

    follows_clock: bool

    def wall_from(self, wall: int, forward: int) -> int | None:
        """The nearest wall time at or beyond `wall`."""
        raise NotImplementedError

    def seek(self, zone: tzinfo, start: int, forward: int) -> int | None:
        """The nearest run at or beyond `start`."""
        try:
            if zone is UTC:
                return self.wall_from(start, forward)
            rule = self._seek_real_time if self.follows_clock else self._seek_fixed_time
            return rule(zone, start, forward)
        except OverflowError:  # past the years that datetime has
            return None

    def _seek_fixed_time(self, zone: tzinfo, start: int, forward: int) -> int | None:
        """Each wall time runs once: as soon as the clock has reached it or jumped over it."""
        past = start - 1 if forward else start
        change, before, after = change_near(zone, past)
        reached = past + before if past < change else max(past + after, change - 1 + before)
        wall = self.wall_from(reached + 1 if forward else reached, forward)
        return None if wall is None else when_clock_reaches(zone, wall)

    def _seek_real_time(self, zone: tzinfo, start: int, forward: int) -> int | None:
        """It runs whenever the clock shows one of its wall times: twice, once or never."""
        while True:
            change, before, after = change_near(zone, start)
            early = start < change
            offset = before if early else after
            wall = self.wall_from(start + offset, forward)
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

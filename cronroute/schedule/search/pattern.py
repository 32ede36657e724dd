"""The wall-clock times that an expression names, and the search through them."""

from datetime import MAXYEAR, MINYEAR, UTC, datetime, timedelta, tzinfo

from cronroute.schedule.bits import lowest
from cronroute.schedule.search.changes import EPOCH, WallTimes
from cronroute.schedule.search.months import ALL_DAYS, SHAPE

# Directions. They index tuples, which is quicker with an int than with a bool.
BACKWARD, FORWARD = 0, 1

# BEYOND[forward][n] is the set of values past n in that direction.
BEYOND = [(1 << n) - 1 for n in range(61)], [(1 << 60) - (2 << n) for n in range(60)]


class Field:
    """One field, shared by every schedule that spells it the same way."""

    __slots__ = ("bits", "entry", "picks", "starred", "suffices")

    bits: int
    entry: tuple[int, int]  # the value that a search meets first, backward and forward
    starred: bool  # it starts with `*`
    picks: int  # day, month and weekday fields: see months.py
    suffices: bool  # day fields: it combines with the other one by OR


class Pattern(WallTimes):
    """An expression's fields. It never changes."""

    __slots__ = (
        "days",
        "either_day",
        "follows_clock",
        "hours",
        "minutes",
        "months",
        "picks",
        "seconds",
        "weekdays",
        "years",
    )

    seconds: Field
    minutes: Field
    hours: Field
    days: Field
    months: Field
    weekdays: Field
    years: int  # bits; 0 when the year is open
    either_day: bool
    picks: int  # what the two day fields pick together: see months.py

    def holds(self, wall: datetime) -> bool:
        return (
            self.minutes.bits >> wall.minute & 1 == 1
            and self.hours.bits >> wall.hour & 1 == 1
            and self.seconds.bits >> wall.second & 1 == 1
            and self.months.bits >> wall.month & 1 == 1
            and self.picks >> SHAPE[wall.year % 400][wall.month] + wall.day & 1 == 1
            and (not self.years or self.years >> wall.year & 1 == 1)
        )

    def find(self, start: datetime, forward: int, zone: tzinfo | None) -> datetime | None:
        """The nearest wall time strictly beyond `start`, labelled with `zone`.

        The smallest unit that can move does; the units below it start again.
        """
        beyond = BEYOND[forward]
        year, month, day = start.year, start.month, start.day
        hours, minutes = self.hours, self.minutes
        second = self.seconds.entry[forward]
        months = self.months.bits if not self.years or self.years >> year & 1 else 0
        days = self.picks >> SHAPE[year % 400][month] & ALL_DAYS if months >> month & 1 else 0
        if days >> day & 1:
            hour = start.hour
            if hours.bits >> hour & 1:
                minute = start.minute
                if minutes.bits >> minute & 1:
                    # Looking back from part-way through a second, that second counts.
                    edge = start.second + (not forward and start.microsecond > 0)
                    if left := self.seconds.bits & beyond[edge]:
                        second = (left & -left if forward else left).bit_length() - 1
                        return datetime(year, month, day, hour, minute, second, 0, zone)
                if left := minutes.bits & beyond[minute]:
                    minute = (left & -left if forward else left).bit_length() - 1
                    return datetime(year, month, day, hour, minute, second, 0, zone)
            if left := hours.bits & beyond[hour]:
                hour = (left & -left if forward else left).bit_length() - 1
                return datetime(year, month, day, hour, minutes.entry[forward], second, 0, zone)
        days &= beyond[day]
        while not days:
            if left := months & beyond[month]:
                month = (left & -left if forward else left).bit_length() - 1
            elif year := self.year_beyond(year, forward):
                months, month = self.months.bits, self.months.entry[forward]
            else:
                return None
            days = self.picks >> SHAPE[year % 400][month] & ALL_DAYS
        day = (days & -days if forward else days).bit_length() - 1
        hour, minute = hours.entry[forward], minutes.entry[forward]
        return datetime(year, month, day, hour, minute, second, 0, zone)

    def wall_from(self, wall: int, forward: int) -> int | None:
        found = self.find(EPOCH + timedelta(0, wall - 1 if forward else wall + 1), forward, UTC)
        return None if found is None else int(found.timestamp())

    def year_beyond(self, year: int, forward: int) -> int:
        """The nearest allowed year past this one, or 0."""
        if not self.years:
            year += 1 if forward else -1
            return year if MINYEAR <= year <= MAXYEAR else 0
        if forward:
            return max(0, lowest(self.years & (-2 << year)))
        return max(0, (self.years & ((1 << year) - 1)).bit_length() - 1)

"""The wall-clock times that an expression names, and the search through them."""

from __future__ import annotations

from datetime import MAXYEAR, MINYEAR, datetime

from cronroute.schedule.bits import lowest
from cronroute.schedule.months import SHAPE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from datetime import tzinfo

    from cronroute.schedule.fields import Field

# BEYOND[forward][n] is the set of values past n in that direction.
BEYOND = [(1 << n) - 1 for n in range(61)], [(1 << 60) - (2 << n) for n in range(60)]


class Pattern:
    """An expression's fields. It knows nothing of zones, and never changes."""

    __slots__ = (
        "days",
        "either_day",
        "follows_clock",
        "hours",
        "minutes",
        "months",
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
    follows_clock: bool

    def days_in(self, year: int, month: int) -> int:
        """The set of days on which it runs in that month."""
        if not self.months.bits >> month & 1 or (self.years and not self.years >> year & 1):
            return 0
        shape = SHAPE[year % 400][month]
        if self.either_day:
            return self.days.picked[shape] | self.weekdays.picked[shape]
        return self.days.picked[shape] & self.weekdays.picked[shape]

    def holds(self, wall: datetime) -> bool:
        return (
            self.minutes.bits >> wall.minute & 1 == 1
            and self.hours.bits >> wall.hour & 1 == 1
            and self.seconds.bits >> wall.second & 1 == 1
            and self.days_in(wall.year, wall.month) >> wall.day & 1 == 1
        )

    def find(self, start: datetime, forward: bool, zone: tzinfo | None) -> datetime | None:
        """The nearest wall time strictly beyond `start`, labelled with `zone`.

        The smallest unit that can move does; the units below it start again.
        """
        beyond = BEYOND[forward]
        year, month, day = start.year, start.month, start.day
        hours, minutes = self.hours, self.minutes
        second = self.seconds.entry[forward]
        days = self.days_in(year, month)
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
        if not days:
            year, month, days = self.month_beyond(year, month, forward)
            if not days:
                return None
        day = (days & -days if forward else days).bit_length() - 1
        hour, minute = hours.entry[forward], minutes.entry[forward]
        return datetime(year, month, day, hour, minute, second, 0, zone)

    def month_beyond(self, year: int, month: int, forward: bool) -> tuple[int, int, int]:
        """The nearest year and month past these with a run, and its days. Zeros if none."""
        months, beyond = self.months, BEYOND[forward]
        while True:
            if left := months.bits & beyond[month]:
                month = (left & -left if forward else left).bit_length() - 1
            elif year := self.year_beyond(year, forward):
                month = months.entry[forward]
            else:
                return 0, 0, 0
            if days := self.days_in(year, month):
                return year, month, days

    def year_beyond(self, year: int, forward: bool) -> int:
        """The nearest allowed year past this one, or 0."""
        if not self.years:
            year += 1 if forward else -1
            return year if MINYEAR <= year <= MAXYEAR else 0
        if forward:
            return max(0, lowest(self.years & (-2 << year)))
        return max(0, (self.years & ((1 << year) - 1)).bit_length() - 1)

"""The stages that limit times of day to a window, or to some days."""

from __future__ import annotations

from datetime import time
from typing import Self

from cronroute.schedule.builder.arguments import read_days, read_months, read_number, read_window
from cronroute.schedule.builder.stages import Builder


class EveryDay(Builder):
    """The times of day are chosen, and it runs every day unless a step limits that."""

    __slots__ = ()

    def on_weekdays(self) -> Self:
        """Run only Monday to Friday. An overnight window belongs to the day it starts."""
        return self._choose("on_weekdays", days="", weekdays="1-5")

    def on_weekends(self) -> Self:
        """Run only on Saturdays and Sundays, or in the nights that start on them."""
        return self._choose("on_weekends", days="", weekdays="0,6")

    def on_days(self, *days: int | str) -> Self:
        """Run only on these days of the week, or of the month.

        Args:
            *days: Names, like `on_days("mon", "fri")`, or dates, like `on_days(1, 15, "last")`.

        Raises:
            ValidationError: A day can't be read, names and dates are mixed, or dates are given
                for a window that crosses midnight.
        """
        dates, weekdays = read_days(days)
        return self._choose("on_days", days=dates, weekdays=weekdays)

    def in_months(self, *months: int | str) -> Self:
        """Run only in these months.

        Args:
            *months: Names like "december" or "dec", or numbers from 1 to 12.

        Raises:
            ValidationError: A month is unknown, or none of them has the chosen date.
        """
        return self._choose("in_months", months=read_months(months))


class Repeating(EveryDay):
    """An interval of seconds, minutes or hours is chosen."""

    __slots__ = ()

    def between(
        self, start: int | str | time, end: int | str | time, *, inclusive: bool = False
    ) -> Self:
        """Run only in this part of each day, counting the interval from its start.

        Args:
            start: An hour, a `datetime.time`, or text like "09:30" or "10 pm".
            end: Where the window ends, which like `range` it leaves out. An end before the start
                is on the next day, and 24 is midnight.
            inclusive: Run at `end` too, if the interval lands on it.

        Raises:
            ValidationError: A time can't be read, or the window is empty.

        Example:
            >>> from cronroute import cron, describe_cron
            >>> describe_cron(cron().every(30).minutes().between("9:30", "16:00", inclusive=True))
            'Every 30 minutes between 09:30 and 16:00'
        """
        return self._choose("between", window=read_window(start, end, inclusive))

    def at_minute(self, minute: int, *more: int) -> Self:
        """Run this many minutes past the hour, or for an interval of minutes, count from there.

        Args:
            minute: From 0 to 59.
            *more: More minutes, for an interval of hours.

        Raises:
            ValidationError: A minute is out of range, or the interval is a minute or less.

        Example:
            >>> from cronroute import cron, describe_cron
            >>> describe_cron(cron().every(15).minutes().at_minute(5))
            'At 5, 20, 35 and 50 minutes past the hour'
        """
        hint = ". To have one picked by a hash, use spread()"
        minutes = {read_number(each, "the minute", 0, 59, hint) for each in (minute, *more)}
        return self._choose("at_minute", minutes=tuple(sorted(minutes)))

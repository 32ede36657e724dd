"""The stages that choose days of the week or of the month."""

from __future__ import annotations

from typing import Literal, Never

from cronroute.errors import ValidationError
from cronroute.schedule.builder.arguments import read_days, read_number, read_weekday
from cronroute.schedule.builder.stages import Days, Stage


class DayNames(Stage):
    """A day of the week comes next."""

    __slots__ = ()

    def monday(self) -> NamedDays:
        """Run on Mondays. More days can follow."""
        return self._and_on(1)

    def tuesday(self) -> NamedDays:
        """Run on Tuesdays. More days can follow."""
        return self._and_on(2)

    def wednesday(self) -> NamedDays:
        """Run on Wednesdays. More days can follow."""
        return self._and_on(3)

    def thursday(self) -> NamedDays:
        """Run on Thursdays. More days can follow."""
        return self._and_on(4)

    def friday(self) -> NamedDays:
        """Run on Fridays. More days can follow."""
        return self._and_on(5)

    def saturday(self) -> NamedDays:
        """Run on Saturdays. More days can follow."""
        return self._and_on(6)

    def sunday(self) -> NamedDays:
        """Run on Sundays. More days can follow."""
        return self._and_on(0)

    def _and_on(self, weekday: int) -> NamedDays:
        field = str(weekday)
        if earlier := self._plan.weekdays:
            field = ",".join(sorted({*earlier.split(","), field}))
        return self._then(NamedDays, weekdays=field)


class NamedDays(Days, DayNames):
    """Some days of the week are chosen, and more may follow."""

    __slots__ = ()


class MonthDays(Stage):
    """A day of the month comes next."""

    __slots__ = ()

    def day(self, *days: int | Literal["last"]) -> Days:
        """Run on these dates. A month that lacks one is skipped.

        Args:
            *days: Dates from 1 to 31, or "last" for each month's last day.

        Raises:
            ValidationError: One of them is not a date.

        Example:
            >>> from cronroute import cron
            >>> cron().on().day(15, "last").at(9).build()
            '0 9 15,L * *'
        """
        dates, weekdays = read_days(days)
        if weekdays:
            raise ValidationError("day() takes dates: for a day of the week, use on().monday()")
        return self._then(Days, days=dates)

    def last_day(self) -> Days:
        """Run on the month's last day."""
        return self._then(Days, days="L")

    def days_before_end(self, count: int) -> Days:
        """Run some days before the month's last day.

        Args:
            count: From 1 to 30. 3 is January 28 and April 27.

        Raises:
            ValidationError: The count is out of range.
        """
        return self._then(Days, days=f"L-{read_number(count, 'the number of days', 1, 30)}")

    def first_weekday(self) -> Days:
        """Run on the month's first day that is a Monday to Friday."""
        return self._then(Days, days="1W")

    def last_weekday(self) -> Days:
        """Run on the month's last day that is a Monday to Friday."""
        return self._then(Days, days="LW")

    def nearest_weekday(self, day: int) -> Days:
        """Run on a date, or at a weekend on the nearest Monday or Friday in the same month.

        Args:
            day: The date, from 1 to 31.

        Raises:
            ValidationError: It is not a date.
        """
        return self._then(Days, days=f"{read_number(day, 'the day of the month', 1, 31)}W")

    def first(self, weekday: str) -> Days:
        """Run on the month's first such day, like `first("monday")`.

        Raises:
            ValidationError: `weekday` is not the name of a day.
        """
        return self.nth(1, weekday)

    def nth(self, n: int, weekday: str) -> Days:
        """Run on one such day of the month: `nth(2, "tuesday")` is its second Tuesday.

        Args:
            n: From 1 to 5. A month that has no fifth is skipped.
            weekday: A name like "tuesday" or "tue".

        Raises:
            ValidationError: `n` is out of range, or `weekday` is not the name of a day.
        """
        number = read_number(n, "n", 1, 5, ". Write it like nth(2, 'tuesday') or last('friday')")
        return self._then(Days, weekdays=f"{read_weekday(weekday)}#{number}")

    def last(self, weekday: str) -> Days:
        """Run on the month's last such day, like `last("friday")`.

        Raises:
            ValidationError: `weekday` is not the name of a day.
        """
        return self._then(Days, weekdays=f"{read_weekday(weekday)}L")


class On(DayNames, MonthDays):
    """Days of any kind come next."""

    __slots__ = ()

    def weekdays(self) -> Days:
        """Run Monday to Friday."""
        return self._then(Days, weekdays="1-5")

    def weekends(self) -> Days:
        """Run on Saturdays and Sundays."""
        return self._then(Days, weekdays="0,6")

    def days(self, *days: int | str) -> Days:
        """Run on these days of the week, or of the month.

        Args:
            *days: Names, like `days("mon", "fri")`, or dates, like `days(1, 15, "last")`.

        Raises:
            ValidationError: A day can't be read, or names and dates are mixed.
        """
        dates, weekdays = read_days(days)
        return self._then(Days, days=dates, weekdays=weekdays)


class Weekly(Days):
    """Once a week: on Sunday, unless `on()` or `starting()` follows."""

    __slots__ = ()

    def on(self, *no_arguments: Never) -> DayNames:
        """Choose the days in the next step: `every().week().on().friday()`."""
        refuse_arguments_to_on(no_arguments)
        return self._then(DayNames)


class Monthly(Days):
    """Once in each of the months: on the 1st, unless `on()` follows."""

    __slots__ = ()

    def on(self, *no_arguments: Never) -> MonthDays:
        """Choose the day in the next step: `every().month().on().day(15)`."""
        refuse_arguments_to_on(no_arguments)
        return self._then(MonthDays)


def refuse_arguments_to_on(arguments: tuple[object, ...]) -> None:
    """Shows the right call to someone who wrote `on("monday")`."""
    if arguments:
        raise ValidationError(
            "on() takes no arguments, as the day is the next step: on().monday(), on().day(15), "
            "or on().day(25).in_months('december'). For one date, use cron().once('2027-06-01')"
        )

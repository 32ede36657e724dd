"""`cron()`, and the stages of a builder.

A stage is a class whose methods are the steps that can come next.
"""

from __future__ import annotations

from datetime import date, time, tzinfo
from typing import TYPE_CHECKING, Any, Literal, Never, Self, TypeVar, overload

from cronroute.errors import ValidationError
from cronroute.schedule.builder.arguments import (
    read_days,
    read_moment,
    read_months,
    read_number,
    read_times,
    read_weekday,
    read_window,
)
from cronroute.schedule.builder.plan import Plan, StepMissing, write
from cronroute.schedule.core import is_valid_cron, parse_cron
from cronroute.schedule.zones import resolve_zone

NextStage = TypeVar("NextStage", bound="Stage")
_NOTHING_CHOSEN = Plan()


def cron(*, timezone: str | tzinfo | None = None) -> Start:
    """Write a schedule in steps, with no cron syntax.

    Begin with `every()`, `on()`, `at()` or `once()`. Each step returns a new builder that offers
    only the steps that can follow. Whatever takes an expression takes the result.

    Args:
        timezone: The zone of its times. The step `in_timezone()` does the same.

    Raises:
        ValidationError: The zone is unknown. A later step raises it for a value that it can't use.

    Example:
        >>> from cronroute import cron
        >>> cron().every(5).minutes().build()
        '*/5 * * * *'
        >>> cron().on().monday().at("09:30").build()
        '30 9 * * 1'
        >>> cron().every(90).minutes().build()
        '@every 90m'
    """
    if timezone is None:
        return Start(_NOTHING_CHOSEN)
    return Start(_NOTHING_CHOSEN.with_choices({"zone": resolve_zone(timezone)}))


class Stage:
    """The choices made so far. A step copies them, so any stage can be kept and reused."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __repr__(self) -> str:
        return f"<unfinished cron(): add one of {self._steps()}>"

    def _then(self, stage: type[NextStage], **changes: Any) -> NextStage:
        return stage(self._plan.with_choices(changes))

    def _choose(self, step: str, **choices: Any) -> Self:
        """A step that may come in any order, but only once, so no choice is silently dropped."""
        if any(getattr(self._plan, name) for name in choices):
            raise ValidationError(
                f"{step}() would replace what an earlier step chose: give it once"
            )
        return self._then(type(self), **choices)

    def _steps(self) -> str:
        return ", ".join(f"{name}()" for name in dir(self) if not name.startswith("_"))

    if not TYPE_CHECKING:  # a type checker would take any name to be a step

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            raise AttributeError(
                f"{name}() is not a step here. The steps that can follow are {self._steps()}"
            )


class Builder(Stage):
    """A stage that is a whole schedule, accepted wherever an expression is."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # Written now, so that the step at fault is the one that raises.
        try:
            text = write(plan)
        except StepMissing:
            text = ""
        self._text = text
        if plan.days and plan.months and not is_valid_cron(f"0 0 {plan.days} {plan.months} *"):
            raise ValidationError(
                f"this would never run: none of those months has day {plan.days}. "
                "For the end of a month, use on().last_day()"
            )
        if ";" in text or "@" in text:  # these have limits, which the parser names
            parse_cron(text, seed="any")

    def build(self) -> str:
        """The expression as text, to store or to show.

        You don't need it to use the schedule: whatever takes an expression takes a builder.

        Returns:
            Five cron fields, or six with seconds. Where plain cron can't keep what was asked, a
            list of expressions, an `@every` or an `@at`.

        Raises:
            ValidationError: A step is missing, such as `starting()` after `every(2).weeks()`.

        Example:
            >>> cron().every().day().at("8:30", "17:00").build()
            '30 8 * * *; 0 17 * * *'
        """
        return self._text or write(self._plan)

    __str__ = build

    def in_timezone(self, timezone: str | tzinfo) -> Self:
        """Read the times in this zone.

        Args:
            timezone: An IANA name like "Europe/Berlin", "local", an offset or a `tzinfo`.

        Raises:
            ValidationError: The zone is unknown, or one is already chosen.
        """
        return self._choose("in_timezone", zone=resolve_zone(timezone))

    def starting(self, first: str | date) -> Self:
        """Count the interval from this moment. Nothing runs before it.

        Give a fixed moment and not `datetime.now()`, so that every process has the same schedule.

        Args:
            first: Text like "2027-01-04T09:00", a `datetime` or a `date`. It is a wall time in
                the schedule's zone, unless it has a zone of its own. It is the first run, unless
                days of the week or `at()` put that later.

        Raises:
            ValidationError: It can't be read, or the schedule has a window, dates or months.

        Example:
            >>> cron().every(2).weeks().on().monday().at(9).starting("2027-01-01").build()
            '@every 2w from 2027-01-04T09:00'
        """
        return self._choose("starting", start=read_moment(first))

    def spread(self) -> Self:
        """Let each task have a minute of its own, so that they don't all start together.

        It writes `H`, which is picked by a stable hash of the task's name, or of `seed=`. With no
        `at()`, the hour of a daily schedule is picked too, and for an interval of a minute or less
        it is the second.

        Raises:
            ValidationError: The minute is already chosen, or plain cron can't keep the interval.

        Example:
            >>> cron().every().day().at(2).spread().build()
            'H 2 * * *'
        """
        return self._then(type(self), spread=True)

    def __repr__(self) -> str:
        return (
            f"<cron {self._text!r}>" if self._text else f"<unfinished cron {self._plan.in_words}>"
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Builder) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> object:
        return self._text or self._plan.values()


class Timed(Builder):
    """The days and the time are chosen."""

    def in_months(self, *months: int | str) -> Builder:
        """Run only in these months.

        Args:
            *months: Names like "december" or "dec", or numbers from 1 to 12.

        Raises:
            ValidationError: A month is unknown, or none of them has the chosen date.
        """
        return self._then(Builder, months=read_months(months))


class Dated(Builder):
    """The days and the months are chosen."""

    def at(self, when: int | str | time, /, *more: int | str | time) -> Builder:
        """Run at these times of day, and not at midnight.

        Args:
            when: An hour, a `datetime.time`, or text like "09:30", "2:30 pm" or "noon".
            *more: After an hour, its minute and second: `at(14, 30)`. Otherwise, more times.

        Raises:
            ValidationError: A time can't be read.
        """
        return self._then(Builder, times=read_times(when, more))


class Days(Dated):
    """The days are chosen."""

    def in_months(self, *months: int | str) -> Dated:
        """Run only in these months.

        Args:
            *months: Names like "december" or "dec", or numbers from 1 to 12.

        Raises:
            ValidationError: A month is unknown, or none of them has the chosen date.
        """
        return self._then(Dated, months=read_months(months))

    def at(self, when: int | str | time, /, *more: int | str | time) -> Timed:
        """Run at these times of day, and not at midnight.

        Args:
            when: An hour, a `datetime.time`, or text like "09:30", "2:30 pm" or "noon".
            *more: After an hour, its minute and second: `at(14, 30)`. Otherwise, more times.

        Raises:
            ValidationError: A time can't be read.

        Example:
            >>> cron().every().weekday().at("9:30 am", "5:30 pm").build()
            '30 9,17 * * 1-5'
        """
        return self._then(Timed, times=read_times(when, more))


class EveryDay(Builder):
    """The times of day are chosen, and it runs every day unless a step limits that."""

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


class DayNames(Stage):
    """A day of the week comes next."""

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


class MonthDays(Stage):
    """A day of the month comes next."""

    def day(self, *days: int | Literal["last"]) -> Days:
        """Run on these dates. A month that lacks one is skipped.

        Args:
            *days: Dates from 1 to 31, or "last" for each month's last day.

        Raises:
            ValidationError: One of them is not a date.

        Example:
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

    def on(self, *no_arguments: Never) -> DayNames:
        """Choose the days in the next step: `every().week().on().friday()`."""
        _refuse_arguments_to_on(no_arguments)
        return self._then(DayNames)


class Monthly(Days):
    """Once in each of the months: on the 1st, unless `on()` follows."""

    def on(self, *no_arguments: Never) -> MonthDays:
        """Choose the day in the next step: `every().month().on().day(15)`."""
        _refuse_arguments_to_on(no_arguments)
        return self._then(MonthDays)


def _refuse_arguments_to_on(arguments: tuple[object, ...]) -> None:
    """Shows the right call to someone who wrote `on("monday")`."""
    if arguments:
        raise ValidationError(
            "on() takes no arguments, as the day is the next step: on().monday(), on().day(15), "
            "or on().day(25).in_months('december'). For one date, use cron().once('2027-06-01')"
        )


class Interval(Stage):
    """The unit of `every(n)` comes next."""

    def seconds(self) -> Repeating:
        """Run every so many seconds."""
        return self._then(Repeating, unit="second")

    def minutes(self) -> Repeating:
        """Run every so many minutes."""
        return self._then(Repeating, unit="minute")

    def hours(self) -> Repeating:
        """Run every so many hours."""
        return self._then(Repeating, unit="hour")

    def days(self) -> Days:
        """Run every so many days. Any count but 1 and 7 needs `starting()`."""
        return self._then(Days, unit="day")

    def weeks(self) -> Weekly:
        """Run every so many weeks. Any count but 1 needs `starting()`."""
        return self._then(Weekly, unit="week")

    def months(self) -> Monthly:
        """Run every so many months, counted from January.

        Raises:
            ValidationError: The count doesn't divide a year.
        """
        return self._then(Monthly, unit="month")


class Each(DayNames):
    """The unit or the day of `every()` comes next."""

    def second(self) -> Repeating:
        """Run every second."""
        return self._then(Repeating, unit="second")

    def minute(self) -> Repeating:
        """Run at the start of every minute."""
        return self._then(Repeating, unit="minute")

    def hour(self) -> Repeating:
        """Run every hour: on the hour, unless `at_minute()` follows."""
        return self._then(Repeating, unit="hour")

    def day(self) -> Days:
        """Run every day: at midnight, unless `at()` follows."""
        return self._then(Days)

    def weekday(self) -> Days:
        """Run Monday to Friday."""
        return self._then(On).weekdays()

    def weekend(self) -> Days:
        """Run on Saturdays and Sundays."""
        return self._then(On).weekends()

    def week(self) -> Weekly:
        """Run every week: on Sunday, unless `on()` follows."""
        return self._then(Weekly, unit="week")

    def month(self) -> Monthly:
        """Run every month: on the 1st, unless `on()` follows."""
        return self._then(Monthly, unit="month")

    def quarter(self) -> Monthly:
        """Run on the 1st of January, April, July and October, unless `on()` follows.

        A day counted from the end, like `on().last_day()`, is in the quarter's last month.
        """
        return self._then(Monthly, amount=3, unit="month", closing_months="3,6,9,12")

    def year(self) -> Monthly:
        """Run on January 1, unless `on()` or `in_months()` follows.

        A day counted from the end, like `on().last_day()`, is in December.
        """
        return self._then(Monthly, amount=12, unit="month", closing_months="12")


class One(Interval, Each):
    """`every(1)` reads well with either `hour()` or `hours()`."""


class Start(Stage):
    """Nothing is chosen yet."""

    @overload
    def every(self) -> Each: ...
    @overload
    def every(self, count: Literal[1]) -> One: ...
    @overload
    def every(self, count: int) -> Interval: ...
    def every(self, count: int | None = None) -> Each | Interval:
        """Repeat. The unit is the next step: `every().hour()`, `every(90).minutes()`.

        Args:
            count: How many units lie between runs, up to a million. Without it, a day can be the
                next step too: `every().monday()`.

        Raises:
            ValidationError: The count is not a whole number in that range.
        """
        if count is None:
            return Each(self._plan)
        hint = ". The unit or the day is the next step: every(90).minutes(), every().monday()"
        count = read_number(count, "the interval", 1, 1_000_000, hint)
        return One(self._plan) if count == 1 else self._then(Interval, amount=count)

    def on(self, *no_arguments: Never) -> On:
        """Choose days in the next step: `on().monday()`, `on().day(15)`, `on().last("friday")`."""
        _refuse_arguments_to_on(no_arguments)
        return On(self._plan)

    def at(self, when: int | str | time, /, *more: int | str | time) -> EveryDay:
        """Run at these times of each day: `at(9)`, `at(14, 30)`, `at("8:30", "17:00")`.

        Args:
            when: An hour, a `datetime.time`, or text like "09:30", "2:30 pm" or "noon".
            *more: After an hour, its minute and second. Otherwise, more times.

        Raises:
            ValidationError: A time can't be read.
        """
        return self._then(EveryDay, times=read_times(when, more))

    def once(self, when: str | date) -> Dated:
        """Run one time only.

        Args:
            when: Text like "2027-06-01T09:00", a `datetime`, or a date that `at()` may follow. It
                is a wall time in the schedule's zone, unless it has a zone or an offset of its own:
                then that is the schedule's zone.

        Raises:
            ValidationError: It can't be read.

        Example:
            >>> cron().once("2027-06-01").at("9 am").build()
            '@at 2027-06-01T09:00'
        """
        return self._then(Dated, amount=0, start=read_moment(when))

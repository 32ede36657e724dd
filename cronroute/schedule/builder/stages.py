"""The builder's stages once an interval or days are chosen. Each offers only what can follow."""

from __future__ import annotations

from cronroute.errors import ValidationError
from cronroute.schedule.builder.arguments import (
    listed,
    read_days,
    read_month,
    read_number,
    read_times,
    read_weekday,
    read_whole_hour,
)
from cronroute.schedule.core import is_valid_cron

TYPE_CHECKING = False
if TYPE_CHECKING:
    from datetime import time
    from typing import Literal, TypeVar

    NextStage = TypeVar("NextStage", bound="Stage")


class Stage:
    """The fields chosen so far. A step copies them, so any stage can be kept and reused."""

    __slots__ = ("_fields",)

    def __init__(self, fields: dict[str, str]) -> None:
        self._fields = fields

    def _then(self, stage: type[NextStage], **changes: str) -> NextStage:
        return stage(self._fields | changes)


class Builder(Stage):
    """A stage that is a whole schedule, accepted wherever an expression is."""

    __slots__ = ()

    def build(self) -> str:
        """The expression in the standard dialect: five fields, or six if it needs seconds."""
        return " ".join(self._fields.values()).removeprefix("0 ")

    __str__ = build

    def __repr__(self) -> str:
        return f"<cron {self.build()!r}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Builder) and self._fields == other._fields

    def __hash__(self) -> int:
        return hash(self.build())

    def _in_months(self, stage: type[NextStage], months: tuple[int | str, ...]) -> NextStage:
        if not months:
            raise ValidationError("name at least one month, such as 1 or 'january'")
        if self._fields["month"] != "*":
            raise ValidationError("the months are already chosen: use every().month() instead")
        limited = self._then(stage, month=listed(set(map(read_month, months))))
        if not is_valid_cron(limited):
            raise ValidationError(
                f"this would never run: none of those months has day {self._fields['day']}. "
                "For the end of a month, use on().last_day()"
            )
        return limited


class Timed(Builder):
    """The days and the time are chosen."""

    __slots__ = ()

    def in_months(self, *months: int | str) -> Builder:
        """Only in these months, by name or from 1 to 12."""
        return self._in_months(Builder, months)


class Dated(Builder):
    """The days and the months are chosen."""

    __slots__ = ()

    def at(self, when: int | str | time, /, *more: int | str | time) -> Builder:
        """At `(9)`, `(14, 30)`, `(14, 30, 15)` or `("2:30 pm")`; twice at `("9:00", "17:00")`."""
        return self._then(Builder, **read_times(when, more))


class Days(Dated):
    """The days are chosen."""

    __slots__ = ()

    def in_months(self, *months: int | str) -> Dated:
        """Only in these months, by name or from 1 to 12."""
        return self._in_months(Dated, months)

    def at(self, when: int | str | time, /, *more: int | str | time) -> Timed:
        return super().at(when, *more)._then(Timed)


class DayNames(Stage):
    """A day of the week comes next."""

    __slots__ = ()

    def monday(self) -> NamedDays:
        return self._and_on(1)

    def tuesday(self) -> NamedDays:
        return self._and_on(2)

    def wednesday(self) -> NamedDays:
        return self._and_on(3)

    def thursday(self) -> NamedDays:
        return self._and_on(4)

    def friday(self) -> NamedDays:
        return self._and_on(5)

    def saturday(self) -> NamedDays:
        return self._and_on(6)

    def sunday(self) -> NamedDays:
        return self._and_on(0)

    def _and_on(self, weekday: int) -> NamedDays:
        chosen = {*self._fields["weekday"].split(","), str(weekday)} - {"*"}
        return self._then(NamedDays, weekday=",".join(sorted(chosen)))


class NamedDays(Days, DayNames):
    """Some days of the week are chosen, and more may follow."""

    __slots__ = ()


class MonthDays(Stage):
    """A day of the month comes next."""

    __slots__ = ()

    def day(self, *days: int | Literal["last"]) -> Days:
        """On these dates. A month that lacks one is skipped."""
        day, weekday = read_days(days)
        if weekday != "*":
            raise ValidationError("day() takes dates: for a day of the week, use on().monday()")
        return self._then(Days, day=day)

    def last_day(self) -> Days:
        return self._then(Days, day="L")

    def last_weekday(self) -> Days:
        """On the month's last day from Monday to Friday."""
        return self._then(Days, day="LW")

    def nth(self, n: int, weekday: str) -> Days:
        """`nth(2, "tuesday")` is each month's second Tuesday."""
        return self._one_weekday(weekday, f"#{read_number(n, 'n', 1, 5)}")

    def last(self, weekday: str) -> Days:
        """`last("friday")` is each month's last Friday."""
        return self._one_weekday(weekday, "L")

    def _one_weekday(self, name: str, suffix: str) -> Days:
        return self._then(Days, day="*", weekday=f"{read_weekday(name)}{suffix}")


class On(DayNames, MonthDays):
    """Days of any kind come next."""

    __slots__ = ()

    def weekdays(self) -> Days:
        return self._then(Days, weekday="1-5")

    def weekends(self) -> Days:
        return self._then(Days, weekday="0,6")

    def days(self, *days: int | str) -> Days:
        """On days of the week, `days("mon", "fri")`, or of the month, `days(1, 15, "last")`."""
        day, weekday = read_days(days)
        return self._then(Days, day=day, weekday=weekday)


class Weekly(Days):
    """Once a week: on Sunday, unless `on()` follows."""

    __slots__ = ()

    def on(self) -> DayNames:
        return self._then(DayNames, weekday="*")


class Monthly(Days):
    """Once in each of the months: on the 1st, unless `on()` follows."""

    __slots__ = ()

    def on(self) -> MonthDays:
        return self._then(MonthDays)


class Windowed(Timed):
    """The times of day are chosen."""

    __slots__ = ()

    def on_weekdays(self) -> Timed:
        return self._only_on("*", "1-5")

    def on_weekends(self) -> Timed:
        return self._only_on("*", "0,6")

    def on_days(self, *days: int | str) -> Timed:
        """Only on days of the week, `("mon", "fri")`, or of the month, `(1, 15, "last")`."""
        return self._only_on(*read_days(days))

    def _only_on(self, day: str, weekday: str) -> Timed:
        if "," in self._fields["hour"]:
            raise ValidationError(
                "this window crosses midnight, so its two parts fall on different days: "
                "use a schedule for each part"
            )
        if self._fields["weekday"] != "*":
            raise ValidationError("this interval is a week: use every().week().on() instead")
        return self._then(Timed, day=day, weekday=weekday)


class Repeating(Windowed):
    """An interval of seconds, minutes or hours is chosen."""

    __slots__ = ()

    def between(self, start: int | str | time, end: int | str | time) -> Windowed:
        """From the hour `start` up to, but not including, the hour `end`."""
        first, stop = read_whole_hour(start), read_whole_hour(end)
        if first == stop != 0:
            raise ValidationError("the window is empty: its end must differ from its start")
        step = {"*": 1, "0": 24}.get(self._fields["hour"]) or int(self._fields["hour"][2:])
        hours = range(first, stop if stop > first else stop + 24, step)
        parts = [hour for hour in hours if hour < 24], [hour - 24 for hour in hours if hour >= 24]
        return self._then(Windowed, hour=",".join(_span(part, step) for part in parts if part))


class Hourly(Repeating):
    """An interval of hours is chosen."""

    __slots__ = ()

    def at_minute(self, minute: int) -> Repeating:
        """This many minutes past the hour."""
        return self._then(Repeating, minute=str(read_number(minute, "the minute", 0, 59)))


def _span(hours: list[int], step: int) -> str:
    if len(hours) == 1:
        return str(hours[0])
    return f"{hours[0]}-{hours[-1]}" + (f"/{step}" if step > 1 else "")

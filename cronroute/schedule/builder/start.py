"""`cron()`: an expression written in steps."""

from __future__ import annotations

from cronroute.schedule.builder.arguments import read_interval, read_number
from cronroute.schedule.builder.stages import (
    DayNames,
    Days,
    Hourly,
    Monthly,
    On,
    Repeating,
    Stage,
    Weekly,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal, overload

_MIDNIGHT = {"second": "0", "minute": "0", "hour": "0", "day": "*", "month": "*", "weekday": "*"}


def cron() -> Start:
    """Begin an expression: `cron().every(5).minutes()`, `cron().on().monday().at("09:30")`."""
    return Start(_MIDNIGHT)


class Interval(Stage):
    """The unit of `every(n)` comes next."""

    __slots__ = ("_count",)

    def __init__(self, count: int) -> None:
        super().__init__(_MIDNIGHT)
        self._count = count

    def seconds(self) -> Repeating:
        return Repeating(_every(self._count, "second"))

    def minutes(self) -> Repeating:
        return Repeating(_every(self._count, "minute"))

    def hours(self) -> Hourly:
        return Hourly(_every(self._count, "hour"))

    def days(self) -> Days:
        return Days(_every(self._count, "day"))

    def weeks(self) -> Weekly:
        return Weekly(_every(self._count, "week"))

    def months(self) -> Monthly:
        """Counted from January."""
        return Monthly(_every(self._count, "month"))


class Each(DayNames):
    """The unit or the day of `every()` comes next."""

    __slots__ = ()

    def second(self) -> Repeating:
        return Interval(1).seconds()

    def minute(self) -> Repeating:
        return Interval(1).minutes()

    def hour(self) -> Hourly:
        return Interval(1).hours()

    def day(self) -> Days:
        return Interval(1).days()

    def weekday(self) -> Days:
        """Monday to Friday."""
        return self._then(On).weekdays()

    def weekend(self) -> Days:
        """Saturday and Sunday."""
        return self._then(On).weekends()

    def week(self) -> Weekly:
        return Interval(1).weeks()

    def month(self) -> Monthly:
        return Interval(1).months()


class One(Interval, Each):
    """`every(1)` reads well with either `hour()` or `hours()`."""

    __slots__ = ()


class Start(Stage):
    """Nothing is chosen yet."""

    __slots__ = ()

    if TYPE_CHECKING:

        @overload
        def every(self) -> Each: ...
        @overload
        def every(self, count: Literal[1]) -> One: ...
        @overload
        def every(self, count: int) -> Interval: ...

    def every(self, count: int | None = None) -> Each | Interval:
        """Repeat: `every().hour()`, `every().monday()`, `every(5).minutes()`."""
        if count is None:
            return self._then(Each)
        count = read_number(count, "the interval", 1, 1_000_000)
        return One(count) if count == 1 else Interval(count)

    def on(self) -> On:
        """Choose days: `on().monday()`, `on().day(15)`, `on().last("friday")`."""
        return self._then(On)


def _every(count: int, unit: str) -> dict[str, str]:
    count, unit = read_interval(count, unit)
    step = "*" if count == 1 else f"*/{count}"
    return (
        _MIDNIGHT
        | {
            "second": {"second": step, "minute": "*", "hour": "*"},
            "minute": {"minute": step, "hour": "*"},
            "hour": {"hour": step},
            "day": {},
            "week": {"weekday": "0"},
            "month": {"day": "1", "month": "1" if count == 12 else step},
        }[unit]
    )

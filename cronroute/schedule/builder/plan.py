"""What the steps have chosen so far."""

from __future__ import annotations

from datetime import datetime, tzinfo
from typing import Any

HOUR, DAY = 3600, 86400

# A month's length is an average, and odd, so that no count of a smaller unit equals it.
SECONDS_IN = {
    "second": 1,
    "minute": 60,
    "hour": HOUR,
    "day": DAY,
    "week": 7 * DAY,
    "month": 2629801,
}

_DIVISORS_OF_60 = (1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 30)
# Cron's steps start again with each larger unit, so they stay even only if they divide it.
# Each such length in seconds gives the interval in its largest unit: 7200 is `(2, "hour")`.
CRON_INTERVALS = {
    count * SECONDS_IN[unit]: (count, unit)
    for unit, counts in (
        ("second", _DIVISORS_OF_60),
        ("minute", _DIVISORS_OF_60),
        ("hour", (1, 2, 3, 4, 6, 8, 12)),
        ("day", (1,)),
        ("week", (1,)),
        ("month", (1, 2, 3, 4, 6, 12)),
    )
    for count in counts
}


class Plan:
    """The choices, as they were given. An empty value is one that no step has chosen.

    A plan never changes. It holds only what was chosen, as every step makes a copy.
    """

    amount: int = 1  # of the unit; 0 runs once
    unit: str = "day"
    times: tuple[int, ...] = ()  # in seconds since midnight
    minutes: tuple[int, ...] = ()  # past the hour
    window: range | None = None  # seconds since midnight; overnight, it goes past DAY
    days: str = ""  # this and the next two are cron fields
    weekdays: str = ""
    months: str = ""
    closing_months: str = ""  # where a quarter's or a year's "last day" falls
    start: datetime | None = None
    zone: tzinfo | None = None
    spread: bool = False

    def with_choices(self, choices: dict[str, Any]) -> Plan:
        """A copy that has these choices too."""
        plan = Plan()
        plan.__dict__ = self.__dict__ | choices
        return plan

    def values(self) -> tuple[object, ...]:
        """Every value, chosen or not, for comparing plans."""
        return tuple(getattr(self, name) for name in Plan.__annotations__)

    @property
    def length(self) -> int:
        """The interval in seconds."""
        return self.amount * SECONDS_IN[self.unit]

    @property
    def in_real_time(self) -> bool:
        """Whether the interval was given in seconds, minutes or hours."""
        return SECONDS_IN[self.unit] < DAY

    @property
    def in_words(self) -> str:
        """The interval, for a message."""
        return f"every {self.unit}" if self.amount == 1 else f"every {self.amount} {self.unit}s"

"""`@every 90m`, `@every 2w from 2027-01-04T09:00` and `@at 2027-06-01T09:00`, and reading them."""

import re
from datetime import UTC, datetime, tzinfo
from fractions import Fraction

from cronroute.errors import ValidationError
from cronroute.schedule.parse.dialects import STANDARD
from cronroute.schedule.parse.fields import EVEN_STEPS, FIRST_YEAR, SECONDS_IN, Fault
from cronroute.schedule.parse.form import Cron, Form
from cronroute.schedule.parse.parser import read_fields, split_zone
from cronroute.schedule.search.changes import (
    DAY,
    EARLIEST,
    EPOCH,
    LATEST,
    WallTimes,
    keeps_whole_minutes,
    when_clock_reaches,
)
from cronroute.schedule.text import quote, wall_time_text
from cronroute.schedule.zones import READY, resolve_zone, zone_name

WEEK = SECONDS_IN["week"]
# An interval of one of EVEN_STEPS as cron fields in UTC. The epoch was a Thursday.
_AS_FIELDS = {
    "second": "*/{} * * * * *",
    "minute": "*/{} * * * *",
    "hour": "0 */{} * * *",
    "day": "0 */24 * * *",
    "week": "0 0 * * THU",
}

_from_timestamp = datetime.fromtimestamp
_YEAR_3000 = 32_503_680_000  # where `fromtimestamp` ends on Windows
LONGEST_DAYS = 3660
EXAMPLE_TIME = "2027-01-04T09:00"

_UNITS = {
    spelling: unit
    for unit, short in zip(SECONDS_IN, ("sec", "min", "hr", "day", "wk"), strict=True)
    for spelling in (unit[0], short, short + "s", unit, unit + "s")
}
_KEYWORD = re.compile(r"\s*(?:\S*TZ=\S*\s+)?(@every|@at)(?![a-z])\s*", re.IGNORECASE)
_AMOUNT = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z]+)\s*", re.IGNORECASE)
_LENGTH = re.compile(rf"(?:{_AMOUNT.pattern})+(?<![\s])(?!\S)|\S*", re.IGNORECASE)
_FROM = re.compile(r"\s+from(?!\S)\s*", re.IGNORECASE)
_TIME = re.compile(
    r"""([0-9]{4})-([0-9]{1,2})-([0-9]{1,2})
    (?:(?:T|\s+) ([0-9]{1,2}):([0-9]{2}) (?::([0-9]{2})(?:\.0+)?)? (Z|[+-][0-9]{2}:?[0-9]{2})?)?
    (?!\S)(?!\s+[0-9])""",
    re.IGNORECASE | re.VERBOSE,
)
_BAD_TIME = re.compile(r"\S*(?:\s+[0-9]\S*)?")


class Interval(Form):
    """A run every `length` of `unit`, such as 90 and "minute".

    `start` is the first run, as a naive wall time in the schedule's zone. Without one the runs
    are counted from the Unix epoch, in both directions.
    """

    def __init__(
        self,
        length: int,
        unit: str,
        start: datetime | None = None,
        text: str = "",
        zone: tzinfo | None = None,
    ) -> None:
        self.length, self.unit, self.start = length, unit, start
        self.period = length * SECONDS_IN[unit]
        self.start_wall = 0 if start is None else int(start.replace(tzinfo=UTC).timestamp())
        self._last_origin: tuple[tzinfo, int] = UTC, self.start_wall  # see `origin`
        self.years = 0 if start is None else 1 << start.year
        self.text, self.zone = text or self.spelling(), zone

    def spelling(self) -> str:
        every = f"@every {self.length}{self.unit[0]}"
        return every if self.start is None else f"{every} from {wall_time_text(self.start)}"

    def _step_from(self, origin: int, start: int, forward: int) -> int | None:
        """The nearest of origin, origin + period, ... that is at or beyond `start`."""
        if forward:
            found = start + (origin - start) % self.period
        else:
            found = start - (start - origin) % self.period
        if found < origin and self.start is not None:
            return origin if forward else None
        return found if EARLIEST <= found <= LATEST else None


class ElapsedInterval(Interval):
    """Seconds, minutes or hours of real time. The zone matters only for reading `start`."""

    def origin(self, zone: tzinfo) -> int:
        """The timestamp that the runs are counted from. The last answer is kept, as it is slow."""
        last_zone, origin = self._last_origin
        if zone is not last_zone and self.start is not None:
            origin = when_clock_reaches(zone, self.start_wall)
            self._last_origin = zone, origin
        return origin

    def nearest(
        self, given: tzinfo | None, start: datetime | None, forward: int
    ) -> datetime | None:
        # The usual question, in half the time: the next run after an aware time since 1970.
        if forward and type(start) is datetime and type(own := start.tzinfo) in READY:
            zone: tzinfo = given or own  # type: ignore[assignment]
            since_epoch = start - EPOCH
            now, origin = since_epoch.days * DAY + since_epoch.seconds, self.origin(zone)
            run = now + self.period - (now - origin) % self.period
            if origin <= now and 0 <= run < _YEAR_3000:
                return _from_timestamp(run, zone)
        return super().nearest(given, start, forward)

    def seek(self, zone: tzinfo, start: int, forward: int) -> int | None:
        return self._step_from(self.origin(zone), start, forward)

    def on_whole_minutes(self, zone: tzinfo) -> bool:
        return self.period % 60 == 0 and self.origin(zone) % 60 == 0

    def fingerprint(self) -> str:
        return f"every {self.period} seconds from {self.start and self.start.isoformat()}"

    def as_cron(self) -> Cron | None:
        if self.start is not None or self.period not in EVEN_STEPS:  # cron has no first run
            return None
        count, unit = EVEN_STEPS[self.period]
        return read_fields(_AS_FIELDS[unit].format(count))


class CalendarInterval(WallTimes, Interval):
    """Days or weeks. Each run is at the wall time of `start`, as a fixed cron time would be."""

    follows_clock = False

    def wall_from(self, wall: int, forward: int) -> int | None:
        return self._step_from(self.start_wall, wall, forward)

    def on_whole_minutes(self, zone: tzinfo) -> bool:
        return self.start_wall % 60 == 0 and keeps_whole_minutes(zone)

    def fingerprint(self) -> str:
        return f"every {self.period // DAY} days from {self.start and self.start.isoformat()}"


class OneOff(Form):
    """One run, at `time`: a naive wall time in the schedule's zone."""

    def __init__(self, time: datetime, text: str, zone: tzinfo | None) -> None:
        self.time, self.text, self.zone = time, text, zone
        self.years = 1 << time.year
        # Seven cron fields can name one time, and they already keep the rule for clock changes.
        self._cron = read_fields(f"{time:%S %M %H %d %m * %Y}")

    def seek(self, zone: tzinfo, start: int, forward: int) -> int | None:
        return self._cron.seek(zone, start, forward)

    def on_whole_minutes(self, zone: tzinfo) -> bool:
        return self._cron.on_whole_minutes(zone)

    def spelling(self) -> str:
        return f"@at {wall_time_text(self.time)}"

    def fingerprint(self) -> str:
        return f"at {self.time.isoformat()}"

    def as_cron(self) -> Cron:
        return self._cron


def read_timed(text: str) -> Form | None:
    """An interval or a one-off, or None if the text starts as neither."""
    _, zone = split_zone(text, STANDARD)
    keyword = _KEYWORD.match(text)
    if keyword is None:
        return None
    if keyword[1].lower() == "@at":
        time, zone, end = _read_time(text, keyword.end(), "time", zone)
        _check_ended(text, end)
        return OneOff(time, text, zone)

    typed = _LENGTH.match(text, keyword.end())
    assert typed is not None
    length, unit = _read_length(typed[0], typed.span())
    start, end = None, typed.end()
    if from_ := _FROM.match(text, end):
        start, zone, end = _read_time(text, from_.end(), "start", zone)
    _check_ended(text, end)
    if unit not in ("day", "week"):
        return ElapsedInterval(length, unit, start, text, zone)
    if start is None:
        hours = length * SECONDS_IN[unit] // 3600
        raise Fault(
            f"the interval {quote(typed[0], 30)} needs a first run, to fix its date and time",
            f"write @every {length}{unit[0]} from {EXAMPLE_TIME}, or @every {hours}h for real time",
            "interval",
            span=typed.span(),
        )
    return CalendarInterval(length, unit, start, text, zone)


def _read_length(typed: str, span: tuple[int, int]) -> tuple[int, str]:
    """A whole number of one unit, from text such as "90m", "1h30m", "1.5 hours" or "hour"."""

    def refuse(problem: str, hint: str) -> Fault:
        return Fault(f"the interval {quote(typed, 30)} {problem}", hint, "interval", span=span)

    amounts = [("1", typed)] if typed.lower() in _UNITS else _AMOUNT.findall(typed)
    if typed.lower() not in _UNITS and (not amounts or _AMOUNT.sub("", typed)):
        raise refuse("is not a number and a unit", "write it as in 30s, 90m, 5h, 3d or 2w")
    seconds, units = Fraction(), set()
    for number, word in amounts:
        if word == "M" and len(amounts) == 1:
            hint = f"write @every {number[:10]}m for minutes. For months, {_by_months(number)}"
            raise refuse("could be in minutes or in months", hint)
        if word.lower().startswith(("mo", "y")):
            months = Fraction(number) * (12 if word[0] in "Yy" else 1)
            raise refuse("has no fixed length", _by_months(str(months)))
        if (unit := _UNITS.get(word.lower())) is None:
            raise refuse("has an unknown unit", "use s, m, h, d or w")
        seconds += Fraction(number) * SECONDS_IN[unit]
        units.add(unit)
    if not 0 < seconds <= LONGEST_DAYS * SECONDS_IN["day"]:
        raise refuse("is out of range", f"use from 1 second to {LONGEST_DAYS:,} days")
    family = ("week", "day") if units & {"week", "day"} else ("hour", "minute", "second")
    if not units <= {*family}:
        count, unit = in_largest_unit(seconds)
        raise refuse("mixes days with real time", f"write @every {count}{unit[0]}")
    smallest_typed = max(map(family.index, units))
    for unit in family[smallest_typed:]:
        if seconds % SECONDS_IN[unit] == 0:
            return seconds // SECONDS_IN[unit], unit
    raise refuse(f"is not a whole number of {family[-1]}s", "round it, or use a smaller unit")


def in_largest_unit(seconds: int | Fraction) -> tuple[int, str]:
    """A length of real time in whole hours or minutes if they fit, or else in seconds."""
    unit = "second" if seconds % 60 else "minute" if seconds % 3600 else "hour"
    return seconds // SECONDS_IN[unit], unit


def _by_months(count: str) -> str:
    months = {"1": "*", "12": "1"} | {step: f"*/{step}" for step in "2346"}
    if count in months:
        return f"use the month field: 0 0 1 {months[count]} *"
    return "list the months in the month field, as in 0 0 1 JAN,JUN *"


def _read_time(
    text: str, position: int, field: str, zone: tzinfo | None
) -> tuple[datetime, tzinfo | None, int]:
    """The wall time at that position, the schedule's zone, and where the time's text ends."""
    found = _TIME.match(text, position)
    typed = found or _BAD_TIME.match(text, position)
    assert typed is not None

    def refuse(problem: str, hint: str) -> Fault:
        return Fault(f"the {field} {quote(typed[0], 40)} {problem}", hint, field, span=typed.span())

    if found is None:
        hint = f"write it as in {EXAMPLE_TIME}, with a 24-hour clock and whole seconds"
        raise refuse("is not a date and time", hint)
    *numbers, offset = found.groups("")
    year, month, day, hour, minute, second = (int(number or 0) for number in numbers)
    if not FIRST_YEAR <= year <= STANDARD.last_year:
        raise refuse("is out of range", f"use a year in {FIRST_YEAR}-{STANDARD.last_year}")
    try:
        time = datetime(year, month, day, hour, minute, second)
        own = offset and resolve_zone(offset[:3] + ":" + offset[-2:] if offset[1:] else "UTC")
    except (ValueError, ValidationError):
        hint = f"give a real year, month, day and time, in that order, as in {EXAMPLE_TIME}"
        raise refuse("doesn't exist", hint) from None
    if own and zone and zone_name(own) != zone_name(zone):
        raise refuse(
            f"has an offset, but the zone is {zone_name(zone)}", "remove the offset or the zone"
        )
    return time, zone or own or None, found.end()


def _check_ended(text: str, end: int) -> None:
    if rest := text[end:].strip():
        raise Fault(
            "other words or a command follow it",
            f"remove what follows {' '.join(text[:end].split())}",
            span=(len(text.rstrip()) - len(rest), len(text.rstrip())),
        )

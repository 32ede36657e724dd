"""Schedule, and the functions that take an expression."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta, tzinfo

from cronroute.errors import CronrouteError, InvalidCron, NoMoreRuns, ValidationError
from cronroute.schedule.bits import members
from cronroute.schedule.memo import Memo
from cronroute.schedule.parse.dialects import DIALECTS, STANDARD, find_dialect
from cronroute.schedule.parse.parser import PARSERS, unwrap
from cronroute.schedule.parse.writer import write
from cronroute.schedule.search.changes import EPOCH
from cronroute.schedule.search.months import LAST, day_text, weekday_text
from cronroute.schedule.search.odometer import runs
from cronroute.schedule.search.pattern import BACKWARD, FORWARD, Pattern
from cronroute.schedule.search.seek import is_run, nearest, place, seek
from cronroute.schedule.text import quote
from cronroute.schedule.zones import NAMED, resolve_zone, zone_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Protocol, TypeAlias

    class Builder(Protocol):
        def build(self) -> str: ...

    Expression: TypeAlias = "str | Schedule | Builder"


class Schedule:
    """A set of instants. Get one from `parse_cron`.

    It is immutable, and equal to any schedule that gives the same instants.
    """

    __slots__ = ("_hash", "_pattern", "_zone")

    def __init__(self, pattern: Pattern, zone: tzinfo | None) -> None:
        self._pattern = pattern
        self._zone = zone
        self._hash: int | None = None

    @property
    def seconds(self) -> tuple[int, ...]:
        return members(self._pattern.seconds.bits)

    @property
    def minutes(self) -> tuple[int, ...]:
        return members(self._pattern.minutes.bits)

    @property
    def hours(self) -> tuple[int, ...]:
        return members(self._pattern.hours.bits)

    @property
    def days(self) -> tuple[int | str, ...]:
        """Days of the month, then calendar terms: "L", "L-3", "15W", "LW", "L-3W"."""
        return tuple(n if n < LAST else day_text(n) for n in members(self._pattern.days.bits))

    @property
    def months(self) -> tuple[int, ...]:
        return members(self._pattern.months.bits)

    @property
    def weekdays(self) -> tuple[int | str, ...]:
        """Days of the week from Sunday, 0, then calendar terms: "2#3", "5L"."""
        return tuple(n if n < 7 else weekday_text(n) for n in members(self._pattern.weekdays.bits))

    @property
    def years(self) -> tuple[int, ...] | None:
        return members(self._pattern.years) or None

    @property
    def timezone(self) -> tzinfo | None:
        """Its own zone. Without one it uses the zone of the datetime it is given, else UTC."""
        return self._zone

    @property
    def either_day(self) -> bool:
        """Whether one of `days` and `weekdays` is enough. Otherwise a date must be in both."""
        return self._pattern.either_day

    @property
    def follows_clock(self) -> bool:
        """Whether it runs in both copies of a repeated hour, and not for a skipped one."""
        return self._pattern.follows_clock

    def next(self, after: datetime | None = None) -> datetime:
        """The first run strictly after `after`, which defaults to now."""
        return nearest(self._pattern, self._zone, after, FORWARD) or self._ran_out("after", after)

    def previous(self, before: datetime | None = None) -> datetime:
        """The last run strictly before `before`, which defaults to now."""
        return nearest(self._pattern, self._zone, before, BACKWARD) or self._ran_out(
            "before", before
        )

    def _ran_out(self, side: str, start: datetime | None) -> datetime:
        raise NoMoreRuns(f"{quote(str(self))} has no run {side} {start or 'now'}.")

    def iter(self, after: datetime | None = None, *, reverse: bool = False) -> Iterator[datetime]:
        """The runs strictly after `after`, or with `reverse` those before it, nearest first."""
        return runs(self._pattern, *place(after, self._zone), BACKWARD if reverse else FORWARD)

    def between(self, start: datetime, end: datetime) -> Iterator[datetime]:
        """The runs from `start` up to, but not including, `end`."""
        zone, start = place(start, self._zone)
        # Distances from the epoch, as Python takes both copies of a repeated time to be equal.
        return self._between(zone, start, place(end, zone)[1] - EPOCH)

    def _between(self, zone: tzinfo, start: datetime, end: timedelta) -> Iterator[datetime]:
        if start - EPOCH < end and is_run(self._pattern, zone, start):
            yield start.astimezone(UTC).astimezone(zone)
        for run in runs(self._pattern, zone, start, FORWARD):
            if run - EPOCH >= end:
                return
            yield run

    def matches(self, instant: datetime) -> bool:
        """Whether `instant` is exactly a run, to the microsecond."""
        return is_run(self._pattern, self._zone, instant)

    def next_timestamp(self, after: int) -> int | None:
        """`next` in whole epoch seconds, or None."""
        return seek(self._pattern, self._zone or UTC, after + 1, FORWARD)

    def previous_timestamp(self, before: int) -> int | None:
        """`previous` in whole epoch seconds, or None."""
        return seek(self._pattern, self._zone or UTC, before - 1, BACKWARD)

    def matches_timestamp(self, at: int) -> bool:
        """`matches` in whole epoch seconds."""
        zone = self._zone or UTC
        try:
            moment = (EPOCH + timedelta(0, at)).astimezone(zone)
        except OverflowError:
            return False
        return is_run(self._pattern, zone, moment)

    def describe(self, *, locale: str = "en", use_24_hour: bool = True) -> str:
        """The schedule in words."""
        return _describe(self, locale, use_24_hour)

    def to(self, dialect: str) -> str:
        """An expression that means the same in that dialect, or InvalidCron if there is none."""
        target = find_dialect(dialect)
        try:
            text = write(self._pattern, target)
            if target is STANDARD:
                return self._zone_prefix() + text
            if self._zone is not None and self != Schedule(self._pattern, None):
                raise InvalidCron(
                    f"it can't name the zone {zone_name(self._zone)}. Convert the expression "
                    "without its zone and set the zone on the platform, or use handler.triggers()"
                )
        except InvalidCron as fault:
            message = f"{quote(str(self))} can't be written in the {target.name} dialect: {fault}."
            raise InvalidCron(message) from None
        return text

    def _zone_prefix(self) -> str:
        if self._zone is None or (self._zone is UTC and self._pattern.zone is None):
            return ""
        return f"CRON_TZ={zone_name(self._zone)} "

    def __str__(self) -> str:
        if self._pattern.dialect is not STANDARD:
            return self.to("standard")
        words, _ = unwrap(self._pattern.text, STANDARD)
        return self._zone_prefix() + " ".join(words).upper().replace("?", "*")

    def __repr__(self) -> str:
        return f"<Schedule {str(self)!r}>"

    def _meaning(self) -> tuple[object, ...]:
        from cronroute.schedule.compare.meaning import meaning

        return meaning(self._pattern, self._zone or UTC)

    def __hash__(self) -> int:
        # The meaning is over a kilobyte and quick to work out again, so only its hash is kept.
        if self._hash is None:
            self._hash = hash(self._meaning())
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Schedule):
            return NotImplemented
        if self._pattern is other._pattern and (self._zone or UTC) is (other._zone or UTC):
            return True
        return hash(self) == hash(other) and self._meaning() == other._meaning()

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (self._pattern.text, self._zone, self._pattern.dialect.name)


def _unpickle(text: str, zone: tzinfo | None, dialect: str) -> Schedule:
    return Schedule(_PATTERNS[dialect][text], zone)


def _describe(schedule: Schedule, locale: str, use_24_hour: bool) -> str:
    """Replaces itself with the real function, which is slow to import."""
    from cronroute.schedule.describe import describe

    globals()["_describe"] = describe
    return describe(schedule, locale, use_24_hour)


def _with_own_zone(pattern: Pattern) -> Schedule:
    return Schedule(pattern, pattern.zone)


SEEN_LIMIT = 10_000
_PATTERNS = {name: Memo(PARSERS[dialect], SEEN_LIMIT) for name, dialect in DIALECTS.items()}
_STANDARD_PATTERNS = _PATTERNS["standard"]
_SCHEDULES: Memo[str, Schedule] = Memo(
    lambda text: _with_own_zone(_STANDARD_PATTERNS[text]), SEEN_LIMIT
)


def _bind(schedule: Schedule, zone: tzinfo) -> Schedule:
    own = schedule._zone
    if own is None:
        return Schedule(schedule._pattern, zone)
    if own is not zone and zone_name(own) != zone_name(zone):
        raise ValidationError(
            f"{quote(str(schedule))} has its own zone, {zone_name(own)}, "
            f"but timezone= says {zone_name(zone)}: give only one."
        )
    return schedule


_SCHEDULES_IN_ZONE: Memo[tuple[str, str], Schedule] = Memo(
    lambda key: _bind(_SCHEDULES[key[0]], NAMED[key[1]]), SEEN_LIMIT
)


def parse_cron(
    expr: Expression, *, timezone: str | tzinfo | None = None, dialect: str = "standard"
) -> Schedule:
    """Read an expression, a builder or a Schedule. `dialect` applies to strings only."""
    if type(expr) is str and dialect == "standard":
        if timezone is None:
            return _SCHEDULES[expr]
        if type(timezone) is str and timezone in NAMED:
            return _SCHEDULES_IN_ZONE[expr, timezone]
        return _bind(_SCHEDULES[expr], resolve_zone(timezone))
    patterns = _PATTERNS[find_dialect(dialect).name]
    if isinstance(expr, Schedule):
        schedule = expr
    elif isinstance(expr, str):
        schedule = _with_own_zone(patterns[str.__str__(expr)])
    elif callable(getattr(expr, "build", None)) and isinstance(text := expr.build(), str):
        schedule = _SCHEDULES[text]
    else:
        raise InvalidCron(
            f"A cron expression is a string, a Schedule or a builder, not {quote(expr)}."
        )
    return schedule if timezone is None else _bind(schedule, resolve_zone(timezone))


def next_run(
    expr: Expression,
    after: datetime | None = None,
    *,
    timezone: str | tzinfo | None = None,
    dialect: str = "standard",
) -> datetime:
    """The first run strictly after `after`, which defaults to now."""
    if type(expr) is str and dialect == "standard":  # the usual case needs no Schedule
        pattern = _STANDARD_PATTERNS[expr]
        if timezone is None:
            run = nearest(pattern, pattern.zone, after, FORWARD)
        elif pattern.zone is None:
            run = nearest(pattern, resolve_zone(timezone), after, FORWARD)
        else:
            run = None
        if run is not None:
            return run
    return parse_cron(expr, timezone=timezone, dialect=dialect).next(after)


def describe_cron(
    expr: Expression, *, locale: str = "en", use_24_hour: bool = True, dialect: str = "standard"
) -> str:
    """The expression in words."""
    return _describe(parse_cron(expr, dialect=dialect), locale, use_24_hour)


def is_valid_cron(expr: object, *, dialect: str = "standard") -> bool:
    """Whether `parse_cron` accepts it."""
    try:
        parse_cron(expr, dialect=dialect)  # type: ignore[arg-type]
    except CronrouteError:
        return False
    return True


def match_cron(a: object, b: object) -> bool:
    """Whether two expressions give the same instants. False if either is invalid."""
    try:
        return parse_cron(a) == parse_cron(b)  # type: ignore[arg-type]
    except CronrouteError:
        return False

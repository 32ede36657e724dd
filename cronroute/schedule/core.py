"""Schedule, and the functions that take an expression."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta, tzinfo

from cronroute.errors import CronrouteError, InvalidCron, NoMoreRuns, ValidationError
from cronroute.schedule.bits import members
from cronroute.schedule.changes import EPOCH
from cronroute.schedule.dialects import DIALECTS, STANDARD, Dialect, find_dialect
from cronroute.schedule.meaning import meaning
from cronroute.schedule.memo import Memo
from cronroute.schedule.months import LAST, day_text, weekday_text
from cronroute.schedule.parser import PARSERS, explain, unwrap
from cronroute.schedule.search import is_run, nearest, runs, seek
from cronroute.schedule.text import quote
from cronroute.schedule.writer import write
from cronroute.schedule.zones import NAMED, READY, resolve_zone, zone_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Protocol, TypeAlias

    from cronroute.schedule.pattern import Pattern

    class Builder(Protocol):
        def build(self) -> str: ...

    Expression: TypeAlias = "str | Schedule | Builder"


class Schedule:
    """A set of instants. Get one from `parse_cron`.

    It is immutable, and equal to any schedule that gives the same instants.
    """

    __slots__ = ("_dialect", "_hash", "_pattern", "_text", "_zone")

    def __init__(self, pattern: Pattern, zone: tzinfo | None, text: str, dialect: Dialect) -> None:
        self._pattern = pattern
        self._zone = zone
        self._text = text
        self._dialect = dialect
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
        zone, start = _place(after, self._zone)
        return nearest(self._pattern, zone, start, True) or self._ran_out("after", start)

    def previous(self, before: datetime | None = None) -> datetime:
        """The last run strictly before `before`, which defaults to now."""
        zone, start = _place(before, self._zone)
        return nearest(self._pattern, zone, start, False) or self._ran_out("before", start)

    def _ran_out(self, side: str, start: datetime) -> datetime:
        raise NoMoreRuns(f"{quote(str(self))} has no run {side} {start.isoformat()}.")

    def iter(self, after: datetime | None = None, *, reverse: bool = False) -> Iterator[datetime]:
        """The runs strictly after `after`, or with `reverse` those before it, nearest first."""
        return runs(self._pattern, *_place(after, self._zone), not reverse)

    def between(self, start: datetime, end: datetime) -> Iterator[datetime]:
        """The runs from `start` up to, but not including, `end`."""
        zone, start = _place(start, self._zone)
        # Distances from the epoch, as Python takes both copies of a repeated time to be equal.
        return self._between(zone, start, _place(end, zone)[1] - EPOCH)

    def _between(self, zone: tzinfo, start: datetime, end: timedelta) -> Iterator[datetime]:
        if start - EPOCH < end and is_run(self._pattern, zone, start):
            yield start.astimezone(UTC).astimezone(zone)
        for run in runs(self._pattern, zone, start, True):
            if run - EPOCH >= end:
                return
            yield run

    def matches(self, instant: datetime) -> bool:
        """Whether `instant` is exactly a run, to the microsecond."""
        zone, moment = _place(instant, self._zone)
        return is_run(self._pattern, zone, moment)

    def next_timestamp(self, after: int) -> int | None:
        """`next` in whole epoch seconds, or None."""
        return seek(self._pattern, self._zone or UTC, after + 1, True)

    def previous_timestamp(self, before: int) -> int | None:
        """`previous` in whole epoch seconds, or None."""
        return seek(self._pattern, self._zone or UTC, before - 1, False)

    def matches_timestamp(self, at: int) -> bool:
        """`matches` in whole epoch seconds."""
        zone = self._zone or UTC
        return is_run(self._pattern, zone, (EPOCH + timedelta(0, at)).astimezone(zone))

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
            if self._zone is not None and self != self._in(None):
                raise InvalidCron(
                    f"it can't name the zone {zone_name(self._zone)}. Convert the expression "
                    "without its zone and set the zone on the platform, or use handler.triggers()"
                )
        except InvalidCron as fault:
            message = f"{quote(str(self))} can't be written in the {target.name} dialect: {fault}."
            raise InvalidCron(message) from None
        return text

    def _in(self, zone: tzinfo | None) -> Schedule:
        return Schedule(self._pattern, zone, self._text, self._dialect)

    def _zone_prefix(self) -> str:
        if self._zone is None or (self._zone is UTC and "=" not in self._text):
            return ""
        return f"CRON_TZ={zone_name(self._zone)} "

    def __str__(self) -> str:
        if self._dialect is not STANDARD:
            return self.to("standard")
        words, _ = unwrap(self._text, STANDARD)
        return self._zone_prefix() + " ".join(words).upper().replace("?", "*")

    def __repr__(self) -> str:
        return f"<Schedule {str(self)!r}>"

    def _meaning(self) -> tuple[object, ...]:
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
        return _unpickle, (self._text, self._zone, self._dialect.name)


def _unpickle(text: str, zone: tzinfo | None, dialect: str) -> Schedule:
    return parse_cron(text, dialect=dialect)._in(zone)


def _place(moment: datetime | None, zone: tzinfo | None) -> tuple[tzinfo, datetime]:
    """The zone to work in, and the moment on its clock."""
    if not isinstance(moment, datetime):
        if moment is not None:
            raise ValidationError(f"Expected a datetime, not {quote(moment)}.")
        zone = zone or UTC
        return zone, datetime.now(zone)
    own = moment.tzinfo
    if own is None:
        zone = zone or UTC
        return zone, datetime.combine(moment, moment.time(), zone)
    if zone is None:
        zone = own if type(own) in READY else resolve_zone(own)
    if own is zone:
        return zone, moment
    try:
        return zone, moment.astimezone(zone)
    except OverflowError:  # datetime.min and datetime.max stand for "no limit"
        return zone, moment.replace(tzinfo=zone)


def _describe(schedule: Schedule, locale: str, use_24_hour: bool) -> str:
    """Replaces itself with the real function, which is slow to import."""
    from cronroute.schedule.describe import describe

    globals()["_describe"] = describe
    return describe(schedule, locale, use_24_hour)


def _reader(dialect: Dialect) -> Callable[[str], Schedule]:
    def read(text: str) -> Schedule:
        try:
            pattern, zone = PARSERS[dialect](text)
        except InvalidCron as fault:
            raise explain(text, dialect, fault) from None
        return Schedule(pattern, zone, text, dialect)

    return read


_SEEN = {name: Memo(_reader(dialect), 10_000) for name, dialect in DIALECTS.items()}
_SEEN_STANDARD = _SEEN["standard"]


def _bind(schedule: Schedule, zone: tzinfo) -> Schedule:
    own = schedule._zone
    if own is None:
        return schedule._in(zone)
    if own is not zone and zone_name(own) != zone_name(zone):
        raise ValidationError(
            f"{quote(str(schedule))} has its own zone, {zone_name(own)}, "
            f"but timezone= says {zone_name(zone)}: give only one."
        )
    return schedule


_SEEN_IN_ZONE: Memo[tuple[str, str], Schedule] = Memo(
    lambda key: _bind(_SEEN_STANDARD[key[0]], NAMED[key[1]]), 10_000
)


def parse_cron(
    expr: Expression, *, timezone: str | tzinfo | None = None, dialect: str = "standard"
) -> Schedule:
    """Read an expression, a builder or a Schedule. `dialect` applies to strings only."""
    if type(expr) is str and dialect == "standard":
        if timezone is None:
            return _SEEN_STANDARD[expr]
        if type(timezone) is str:
            return _SEEN_IN_ZONE[expr, timezone]
    seen = _SEEN[find_dialect(dialect).name]
    if isinstance(expr, Schedule):
        schedule = expr
    elif isinstance(expr, str):
        schedule = seen[str.__str__(expr)]
    elif callable(getattr(expr, "build", None)) and isinstance(text := expr.build(), str):
        schedule = _SEEN_STANDARD[text]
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

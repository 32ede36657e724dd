"""`Schedule`: the one interface to every form of schedule."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta, tzinfo

from cronroute.errors import InvalidCron, NoMoreRuns, ValidationError
from cronroute.schedule.bits import members
from cronroute.schedule.parse.dialects import STANDARD, find_dialect
from cronroute.schedule.parse.form import Cron, Form, place
from cronroute.schedule.parse.reader import read
from cronroute.schedule.search.changes import EPOCH
from cronroute.schedule.search.pattern import BACKWARD, FORWARD
from cronroute.schedule.text import quote
from cronroute.schedule.zones import portable, resolve_zone, zone_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


class Schedule:
    """A set of instants: cron fields, an interval, one time, or a list of those.

    Get one from `parse_cron`. It is immutable, hashable and picklable. Two schedules are equal
    only if they have the same runs, and cron fields that have the same runs are equal whatever
    their spelling.

    Methods that take a datetime read a naive one as wall time in the schedule's zone, and give
    aware datetimes in that zone. A schedule with no zone uses the datetime's, or else UTC.

    Example:
        >>> from cronroute import parse_cron
        >>> schedule = parse_cron("30 9 * * MON-FRI", timezone="Europe/Berlin")
        >>> print(schedule.next(datetime(2027, 1, 2)))
        2027-01-04 09:30:00+01:00
    """

    __slots__ = ("__weakref__", "_described", "_form", "_hash", "_zone")

    def __init__(self, form: Form, zone: tzinfo | None) -> None:
        self._form = form
        self._zone = zone
        self._hash: int | None = None
        self._described: tuple[str, bool, str] | None = None  # the last description

    # Runs, as datetimes

    def next(self, after: datetime | None = None) -> datetime:
        """The first run strictly after `after`, which defaults to now.

        Raises:
            NoMoreRuns: If there is none, as after the time of an `@at`.
        """
        return self._form.nearest(self._zone, after, FORWARD) or self._ran_out("after", after)

    def previous(self, before: datetime | None = None) -> datetime:
        """The last run strictly before `before`, which defaults to now.

        Raises:
            NoMoreRuns: If there is none, as before an interval's `from`.
        """
        return self._form.nearest(self._zone, before, BACKWARD) or self._ran_out("before", before)

    def _ran_out(self, side: str, start: datetime | None) -> datetime:
        raise NoMoreRuns(f"{quote(str(self))} has no run {side} {start or 'now'}.")

    def iter(self, after: datetime | None = None, *, reverse: bool = False) -> Iterator[datetime]:
        """The runs, nearest first. The iterator is lazy, and ends if the runs do.

        Args:
            after: Where to start; it isn't included. The default is now.
            reverse: Go back in time, through the runs before `after`.
        """
        return self._form.runs(*place(after, self._zone), BACKWARD if reverse else FORWARD)

    def between(self, start: datetime, end: datetime) -> Iterator[datetime]:
        """The runs from `start` up to, but not including, `end`, oldest first.

        Example:
            >>> from cronroute import parse_cron
            >>> runs = parse_cron("@every 8h").between(datetime(2027, 1, 1), datetime(2027, 1, 2))
            >>> [f"{run:%H:%M}" for run in runs]
            ['00:00', '08:00', '16:00']
        """
        zone, start = place(start, self._zone)
        # Distances from the epoch, as Python takes both copies of a repeated time to be equal.
        return self._between(zone, start, place(end, zone)[1] - EPOCH)

    def _between(self, zone: tzinfo, start: datetime, end: timedelta) -> Iterator[datetime]:
        if start - EPOCH < end and self._form.is_run(zone, start):
            yield start.astimezone(UTC).astimezone(zone)
        for run in self._form.runs(zone, start, FORWARD):
            if run - EPOCH >= end:
                return
            yield run

    def matches(self, instant: datetime) -> bool:
        """Whether `instant` is exactly a run, to the microsecond."""
        return self._form.is_run(self._zone, instant)

    # Runs, as whole seconds since the epoch. Here a schedule with no zone is in UTC.

    def next_timestamp(self, after: int) -> int | None:
        """The first run strictly after `after`, in epoch seconds, or None if there is none."""
        return self._form.seek(self._zone or UTC, after + 1, FORWARD)

    def previous_timestamp(self, before: int) -> int | None:
        """The last run strictly before `before`, in epoch seconds, or None if there is none."""
        return self._form.seek(self._zone or UTC, before - 1, BACKWARD)

    def matches_timestamp(self, at: int) -> bool:
        """Whether `at`, in epoch seconds, is a run."""
        zone = self._zone or UTC
        try:
            moment = (EPOCH + timedelta(0, at)).astimezone(zone)
        except OverflowError:
            return False
        return self._form.is_run(zone, moment)

    def count_timestamps(self, first: int, last: int) -> int:
        """How many runs there are from `first` to `last`, in epoch seconds, both included.

        It doesn't visit each run, so years of them take milliseconds.
        """
        import cronroute.schedule.measure as measure

        return measure.count_runs(self._form, self._zone or UTC, first, last)

    # Facts about every schedule

    @property
    def timezone(self) -> tzinfo | None:
        """Its own zone. Without one it uses the zone of the datetime it is given, else UTC."""
        return self._zone

    @property
    def parts(self) -> tuple[Schedule, ...]:
        """The parts of a list, in order and in its zone. Any other schedule is its only part."""
        forms = self._form.parts
        return (self,) if len(forms) == 1 else tuple(Schedule(form, self._zone) for form in forms)

    @property
    def expression(self) -> str:
        """Its text in the standard dialect, without the `CRON_TZ=` that `str()` may start with."""
        return self._form.spelling()

    @property
    def fingerprint(self) -> str:
        """Text for noticing that a schedule or its zone was edited. No release changes it."""
        return f"{self._form.fingerprint()} {self._zone and zone_name(self._zone)}"

    @property
    def on_whole_minutes(self) -> bool:
        """Whether every run is at second 0, so that a tick each minute meets them all."""
        return self._form.on_whole_minutes(self._zone or UTC)

    def shortest_gap(self) -> timedelta | None:
        """The least real time between two runs in a row, or None if there is only one run.

        Use it to refuse a schedule that runs too often. Clock changes count: a daily schedule
        has a gap of 23 hours in a zone with summer time. It takes milliseconds for any schedule:
        for an intricate list, or years after 2059, it may be less than the true gap, never more.

        Example:
            >>> from cronroute import parse_cron
            >>> print(parse_cron("*/45 * * * *").shortest_gap())
            0:15:00
        """
        from cronroute.schedule.measure import shortest_gap

        seconds = shortest_gap(self._form, self._zone or UTC)
        return None if seconds is None else timedelta(0, seconds)

    # Cron fields

    def _fields(self) -> Cron:
        if not isinstance(self._form, Cron):
            raise ValidationError(
                f"{quote(str(self))} has no cron fields: ask for its runs with next() or iter(), "
                "or for a list's parts with .parts."
            )
        return self._form

    @property
    def seconds(self) -> tuple[int, ...]:
        """The seconds, in order. A list, `@every` or `@at` has no fields: ValidationError."""
        return members(self._fields().seconds.bits)

    @property
    def minutes(self) -> tuple[int, ...]:
        """The minutes, in order. It raises as `seconds` does."""
        return members(self._fields().minutes.bits)

    @property
    def hours(self) -> tuple[int, ...]:
        """The hours, in order. It raises as `seconds` does."""
        return members(self._fields().hours.bits)

    @property
    def days(self) -> tuple[int | str, ...]:
        """Days of the month, then terms such as "L" and "15W". It raises as `seconds` does."""
        return self._fields().listed_days()

    @property
    def months(self) -> tuple[int, ...]:
        """The months, from 1 for January. It raises as `seconds` does."""
        return members(self._fields().months.bits)

    @property
    def weekdays(self) -> tuple[int | str, ...]:
        """Weekdays from 0 for Sunday, then terms such as "2#3". It raises as `seconds` does."""
        return self._fields().listed_weekdays()

    @property
    def years(self) -> tuple[int, ...] | None:
        """The years, or None if any year will do. It raises as `seconds` does."""
        return members(self._fields().years) or None

    @property
    def either_day(self) -> bool:
        """Whether one of `days` and `weekdays` is enough. It raises as `seconds` does."""
        return self._fields().either_day

    @property
    def follows_clock(self) -> bool:
        """Whether it runs in both copies of a repeated hour, and not for a skipped one.

        It raises as `seconds` does.
        """
        return self._fields().follows_clock

    # Text

    def describe(self, *, locale: str = "en", use_24_hour: bool = True) -> str:
        """The schedule in words.

        Args:
            locale: The language, such as "de" or "pt_BR".
            use_24_hour: False gives times with AM and PM.

        Raises:
            ValidationError: If there are no words for that locale.
            MissingDependency: If the language isn't English, and the `locales` extra is missing.
        """
        last = self._described
        if last is None or last[0] != locale or last[1] != use_24_hour:
            import cronroute.schedule.describe.sentence as sentence

            text = sentence.describe(self._form, self._zone or UTC, locale, use_24_hour)
            last = self._described = locale, use_24_hour, text
        return last[2]

    def to(self, dialect: str) -> str:
        """An expression that means the same in another dialect.

        Args:
            dialect: "standard", "crontab", "croniter", "quartz", "aws" or "cloudflare".

        Raises:
            InvalidCron: If that dialect can't say it, with the reason.

        Example:
            >>> from cronroute import parse_cron
            >>> parse_cron("0 9 * * 1-5").to("aws")
            'cron(0 9 ? * MON-FRI *)'
        """
        from cronroute.schedule.convert import convert
        from cronroute.schedule.parse.writer import write

        target = find_dialect(dialect)
        if target is STANDARD:
            parts = self._form.parts
            texts = (write(p, target) if isinstance(p, Cron) else p.spelling() for p in parts)
            return self._zone_prefix() + "; ".join(texts)
        try:
            return convert(self._form, self._zone or UTC, target)
        except InvalidCron as fault:
            message = f"{quote(str(self))} can't be written in the {target.name} dialect: {fault}."
            raise InvalidCron(message, field=fault.field, hint=fault.hint) from None

    def _zone_prefix(self) -> str:
        if self._zone is None or (self._zone is UTC and self._form.zone is None):
            return ""
        return f"CRON_TZ={zone_name(self._zone)} "

    def __str__(self) -> str:
        return self._zone_prefix() + self._form.spelling()

    def __repr__(self) -> str:
        return f"<Schedule {str(self)!r}>"

    def _meaning(self) -> object:
        import cronroute.schedule.measure as measure

        return measure.meaning(self._form, self._zone or UTC)

    def __hash__(self) -> int:
        # The meaning is over a kilobyte and quick to work out again, so only its hash is kept.
        if self._hash is None:
            self._hash = hash(self._meaning())
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Schedule):
            return NotImplemented
        if self._form is other._form and (self._zone or UTC) is (other._zone or UTC):
            return True
        return hash(self) == hash(other) and self._meaning() == other._meaning()

    def __reduce__(self) -> tuple[object, ...]:
        zone = self._zone and portable(self._zone)
        return _restore, (self._form.text, zone, self._form.dialect.name)


def _restore(text: str, zone: str | tzinfo | None, dialect: str) -> Schedule:
    # Pickles name this function, so it must keep its name and its module.
    return Schedule(read(text, find_dialect(dialect)), resolve_zone(zone) if zone else None)

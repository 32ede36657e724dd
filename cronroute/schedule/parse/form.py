"""What every form of schedule can do, and two of the forms: cron fields, and a list."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta, tzinfo
from itertools import groupby

from cronroute.errors import ValidationError
from cronroute.schedule.bits import members
from cronroute.schedule.parse.dialects import MACROS, STANDARD, Dialect
from cronroute.schedule.search.changes import EPOCH, ONE_DAY, SECOND, keeps_whole_minutes
from cronroute.schedule.search.months import LAST, day_text, weekday_text
from cronroute.schedule.search.pattern import FORWARD, Pattern
from cronroute.schedule.text import quote
from cronroute.schedule.zones import READY, resolve_zone, zone_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence


def place(moment: datetime | None, zone: tzinfo | None) -> tuple[tzinfo, datetime]:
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
    try:
        return zone, moment.astimezone(zone)
    except OverflowError:  # datetime.min and datetime.max stand for "no limit"
        return zone, moment.replace(tzinfo=zone)


class Form:
    """An expression once it has been read. A `Schedule` is a form and a zone.

    A form never changes, and is shared between zones, so its methods take the zone to work in.
    Timestamps are whole seconds since the epoch, and `forward` is FORWARD or BACKWARD.
    """

    __slots__ = ()

    text: str  # reading this again, in `dialect`, gives the same form
    dialect: Dialect = STANDARD
    zone: tzinfo | None  # the zone that the text names
    years: int  # the years that the text names, as bits

    def seek(self, zone: tzinfo, start: int, forward: int) -> int | None:
        """The nearest run at or beyond `start`."""
        raise NotImplementedError

    def on_whole_minutes(self, zone: tzinfo) -> bool:
        """Whether every run is at second 0 of a UTC minute."""
        raise NotImplementedError

    def spelling(self) -> str:
        """Its text in the standard dialect, without a zone."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """What it means. Stores keep a digest of this, so it must never change."""
        raise NotImplementedError

    def as_cron(self) -> Cron | None:
        """Cron fields with exactly the same runs, if there are any. An interval's are in UTC."""
        return None

    @property
    def parts(self) -> Sequence[Form]:
        return (self,)

    # The rest is the same search with datetimes. A form overrides it only to be quicker.
    # Where `given` is None, the zone to work in is that of the datetime.

    def nearest(
        self, given: tzinfo | None, start: datetime | None, forward: int
    ) -> datetime | None:
        """The nearest run strictly beyond `start`, which defaults to now."""
        zone, start = place(start, given)
        whole = (start - EPOCH) // SECOND
        found = self.seek(zone, whole + 1 if forward else whole - (not start.microsecond), forward)
        try:
            return None if found is None else (EPOCH + timedelta(0, found)).astimezone(zone)
        except OverflowError:
            return None

    def is_run(self, given: tzinfo | None, time: datetime) -> bool:
        """Whether `time` is exactly a run."""
        zone, time = place(time, given)
        instant = (time - EPOCH) // SECOND
        return not time.microsecond and self.seek(zone, instant, FORWARD) == instant

    def runs(self, zone: tzinfo, start: datetime, forward: int) -> Iterator[datetime]:
        """Every run strictly beyond `start`, nearest first."""
        while (run := self.nearest(zone, start, forward)) is not None:
            yield run
            start = run


class Cron(Pattern, Form):
    """A pattern of wall times, with the text that it was read from."""

    __slots__ = ("dialect", "text", "zone")

    # Away from a clock change, wall time and real time move together, so `nearest` and `is_run`
    # need no `seek`. They are the hot paths, so both have two shortcuts inline.
    #
    # - A datetime that is already in the zone to work in needs no `place`.
    # - A wall time is neither skipped nor repeated if its offset is the same a day later: under
    #   PEP 495 a time with fold=0 keeps the old offset until the gap or the repeat is over.

    def nearest(
        self, given: tzinfo | None, start: datetime | None, forward: int
    ) -> datetime | None:
        if type(start) is datetime and type(own := start.tzinfo) in READY and (given or own) is own:
            zone: tzinfo = own  # type: ignore[assignment]
        else:
            zone, start = place(start, given)
            if type(zone) not in READY:
                return Form.nearest(self, zone, start, forward)
        run = self.find(start, forward, zone)
        if zone is UTC:
            return run
        try:
            if run is not None and not start.fold:
                before, after = zone.utcoffset(start), zone.utcoffset(run + ONE_DAY)
                if forward and before == after and run - start < ONE_DAY:  # one look covers both
                    return run
                if zone.utcoffset(run) == after and before == zone.utcoffset(start + ONE_DAY):
                    return run
        except OverflowError:
            return run
        return Form.nearest(self, zone, start, forward)

    def is_run(self, given: tzinfo | None, time: datetime) -> bool:
        if type(time) is datetime and type(own := time.tzinfo) in READY and (given or own) is own:
            zone: tzinfo = own  # type: ignore[assignment]
        else:
            zone, time = place(time, given)
            if type(zone) not in READY:
                return Form.is_run(self, zone, time)
        try:
            # From a second earlier, as the end of a gap is where its runs go.
            if zone is not UTC and zone.utcoffset(time - SECOND) != zone.utcoffset(time + ONE_DAY):
                return Form.is_run(self, zone, time)
        except OverflowError:
            pass
        return not time.microsecond and self.holds(time)

    def runs(self, zone: tzinfo, start: datetime, forward: int) -> Iterator[datetime]:
        import cronroute.schedule.search.odometer as odometer  # `next_run` starts sooner without it

        step_on = odometer.step_years if odometer.is_yearly(self) else odometer.step_times
        while (run := self.nearest(zone, start, forward)) is not None:
            yield (start := run)
            if odometer.can_step_from(self, zone, run):
                start = yield from step_on(self, zone, run, forward)

    def on_whole_minutes(self, zone: tzinfo) -> bool:
        return self.seconds.bits == 1 and keeps_whole_minutes(zone)

    def spelling(self) -> str:
        if self.dialect is not STANDARD:
            from cronroute.schedule.parse.writer import write

            return write(self, STANDARD)
        typed = " ".join(self.text.split()[1 if self.zone else 0 :])
        return MACROS.get(typed.lower(), typed).upper().replace("?", "*")

    def fingerprint(self) -> str:
        times = members(self.seconds.bits), members(self.minutes.bits), members(self.hours.bits)
        dates = self.listed_days(), members(self.months.bits), self.listed_weekdays()
        return str((*times, *dates, members(self.years) or None, self.either_day))

    def as_cron(self) -> Cron:
        return self

    def listed_days(self) -> tuple[int | str, ...]:
        return tuple(n if n < LAST else day_text(n) for n in members(self.days.bits))

    def listed_weekdays(self) -> tuple[int | str, ...]:
        return tuple(n if n < 7 else weekday_text(n) for n in members(self.weekdays.bits))


class AnyOf(Form):
    """Two or more parts in one zone, none of them a list. An instant that they share is one run."""

    __slots__ = ("parts", "text", "years", "zone")

    parts: Sequence[Form]

    def __init__(self, parts: Sequence[Form], zone: tzinfo | None) -> None:
        self.parts, self.zone = tuple(parts), zone
        self.text = ("" if zone is None else f"CRON_TZ={zone_name(zone)} ") + self.spelling()
        self.years = 0
        for part in parts:
            self.years |= part.years

    def seek(self, zone: tzinfo, start: int, forward: int) -> int | None:
        found = [run for p in self.parts if (run := p.seek(zone, start, forward)) is not None]
        return (min if forward else max)(found, default=None)

    def on_whole_minutes(self, zone: tzinfo) -> bool:
        return all(part.on_whole_minutes(zone) for part in self.parts)

    def spelling(self) -> str:
        return "; ".join(part.spelling() for part in self.parts)

    def fingerprint(self) -> str:
        return "; ".join(sorted({part.fingerprint() for part in self.parts}))

    def nearest(
        self, given: tzinfo | None, start: datetime | None, forward: int
    ) -> datetime | None:
        if start is None:  # every part must see the same "now"
            given, start = place(start, given)
        best = None
        for part in self.parts:
            run = part.nearest(given, start, forward)
            if run is not None and (best is None or _is_before(run, best) == forward):
                best = run
        return best

    def is_run(self, given: tzinfo | None, time: datetime) -> bool:
        return any(part.is_run(given, time) for part in self.parts)

    def runs(self, zone: tzinfo, start: datetime, forward: int) -> Iterator[datetime]:
        import heapq

        each = (part.runs(zone, start, forward) for part in self.parts)
        merged = heapq.merge(*each, key=datetime.timestamp, reverse=not forward)
        return (next(same) for _, same in groupby(merged, datetime.timestamp))


def _is_before(a: datetime, b: datetime) -> bool:
    # In one zone Python compares wall times, which is wrong in the second copy of a repeated hour.
    return a.timestamp() < b.timestamp() if a.fold or b.fold else a < b

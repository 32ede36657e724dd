"""`@every 90m` and `@every 2w from 2027-01-04T09:00`: runs that are evenly spaced."""

from __future__ import annotations

from datetime import UTC, datetime, tzinfo

from cronroute.schedule.forms.cron import Cron
from cronroute.schedule.forms.form import Form
from cronroute.schedule.parse.dialects import STANDARD
from cronroute.schedule.parse.parser import PARSERS
from cronroute.schedule.search import seek as search
from cronroute.schedule.search.changes import DAY, EARLIEST, EPOCH, LATEST, keeps_whole_minutes
from cronroute.schedule.search.count import count_runs
from cronroute.schedule.text import wall_time_text
from cronroute.schedule.zones import READY

WEEK = 7 * DAY
SECONDS_IN = {"second": 1, "minute": 60, "hour": 3600, "day": DAY, "week": WEEK}

_from_timestamp = datetime.fromtimestamp
_YEAR_3000 = 32_503_680_000  # where `fromtimestamp` ends on Windows


class Interval(Form):
    """A run every `length` of `unit`, such as 90 and "minute".

    `start` is the first run, as a naive wall time in the schedule's zone. Without one the runs
    are counted from the Unix epoch, in both directions.
    """

    __slots__ = (
        "_last_origin",
        "length",
        "period",
        "start",
        "start_wall",
        "text",
        "unit",
        "years",
        "zone",
    )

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

    def _steps_between(self, origin: int, first: int, last: int) -> int:
        first = max(first, EARLIEST if self.start is None else origin)
        before_first = (first - 1 - origin) // self.period
        return max(0, (min(last, LATEST) - origin) // self.period - before_first)


class ElapsedInterval(Interval):
    """Seconds, minutes or hours of real time. The zone matters only for reading `start`."""

    __slots__ = ()

    def origin(self, zone: tzinfo) -> int:
        """The timestamp that the runs are counted from. The last answer is kept, as it is slow."""
        last_zone, origin = self._last_origin
        if zone is not last_zone and self.start is not None:
            origin = search.when_clock_reaches(zone, self.start_wall)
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

    def count(self, zone: tzinfo, first: int, last: int) -> int:
        return self._steps_between(self.origin(zone), first, last)

    def on_whole_minutes(self, zone: tzinfo) -> bool:
        return self.period % 60 == 0 and self.origin(zone) % 60 == 0

    def fingerprint(self) -> str:
        return f"every {self.period} seconds from {self.start and self.start.isoformat()}"

    def as_cron(self, zone: tzinfo) -> tuple[Cron, tzinfo] | None:
        if self.start is not None:  # cron has no first run
            return None
        if self.period == WEEK:  # the epoch was a Thursday
            return PARSERS[STANDARD]("0 0 * * THU"), UTC
        # A step starts again with its field, so it has to divide the field evenly.
        for unit, field_size, fields in (
            (1, 60, "*/{} * * * * *"),
            (60, 60, "*/{} * * * *"),
            (3600, 24, "0 */{} * * *"),
        ):
            step, rest = divmod(self.period, unit)
            if not rest and field_size % step == 0:
                return PARSERS[STANDARD](fields.format(step)), UTC
        return None


class CalendarInterval(Interval):
    """Days or weeks. Each run is at the wall time of `start`, as a fixed cron time would be."""

    __slots__ = ()

    follows_clock = False
    seek = search.seek
    count = count_runs

    def wall_from(self, wall: int, forward: int) -> int | None:
        return self._step_from(self.start_wall, wall, forward)

    def count_walls(self, first: int, last: int) -> int:
        return self._steps_between(self.start_wall, first, last)

    def on_whole_minutes(self, zone: tzinfo) -> bool:
        return self.start_wall % 60 == 0 and keeps_whole_minutes(zone)

    def fingerprint(self) -> str:
        return f"every {self.period // DAY} days from {self.start and self.start.isoformat()}"

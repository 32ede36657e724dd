"""Hypothesis strategies for expressions, schedules and the instants where schedulers go wrong."""

from __future__ import annotations

from calendar import isleap
from collections.abc import Iterable
from datetime import datetime, tzinfo

from cronroute.errors import MissingDependency, ValidationError
from cronroute.schedule import Schedule, is_valid_cron, parse_cron
from cronroute.schedule.parse.fields import NAMES
from cronroute.schedule.search.changes import DAY, changes
from cronroute.schedule.zones import resolve_zone

try:
    from hypothesis import strategies as st
except ImportError as error:
    raise MissingDependency(
        'the strategies need hypothesis, from the "testing" extra: pip install ".[testing]"'
    ) from error

Zones = str | tzinfo | Iterable[str | tzinfo]

# UTC comes first, so that examples shrink to it.
_AWKWARD_ZONES = (
    "UTC",
    "Europe/Berlin",
    "America/New_York",
    "Australia/Sydney",  # summer in January
    "America/Santiago",  # changes at midnight
    "America/Havana",  # has midnight twice
    "Australia/Lord_Howe",  # moves by half an hour
    "Pacific/Chatham",  # changes at 02:45
    "Europe/Dublin",  # winter is the exception
    "Africa/Casablanca",  # changes for Ramadan
    "Antarctica/Troll",  # moves by two hours
    "Pacific/Apia",  # skipped 30 December 2011
    "Asia/Kathmandu",  # +05:45
)


def cron_expressions(
    *, seconds: bool = False, years: bool = False, calendar_terms: bool = True
) -> st.SearchStrategy[str]:
    """Valid expressions in the standard dialect, shrinking towards `* * * * *`.

    `seconds` and `years` also allow six and seven fields; `calendar_terms` allows `L`, `W` and `#`.
    """
    dates, weekdays = [], [_names("weekday")]
    if calendar_terms:
        dates += [
            st.sampled_from(["L", "LW"]),
            st.integers(1, 30).map("L-{}".format),
            st.integers(1, 31).map("{}W".format),
            st.integers(1, 30).map("L-{}W".format),
        ]
        weekdays += [
            st.integers(0, 6).map("{}L".format),
            st.builds("{}#{}".format, st.integers(0, 6), st.integers(1, 5)),
        ]
    weekday = _field(0, 6, *weekdays)
    five = [
        _field(0, 59),
        _field(0, 23),
        _field(1, 31, *dates),
        _field(1, 12, _names("month")),
        st.builds(_both_days, weekday, st.sampled_from([False, False, False, True])),
    ]
    layouts = [five]
    if seconds:
        layouts.append([_field(0, 59), *five])
    if years:
        layouts.append([_field(0, 59) if seconds else st.just("0"), *five, _field(2000, 2099)])
    fields = st.one_of([st.tuples(*layout) for layout in layouts])
    return fields.map(" ".join).filter(is_valid_cron)  # drops the likes of 31 February


def schedules(
    *,
    timezones: Zones = _AWKWARD_ZONES,
    seconds: bool = False,
    years: bool = False,
    calendar_terms: bool = True,
) -> st.SearchStrategy[Schedule]:
    """Those of `cron_expressions`, each in one of `timezones`, shrinking towards the first."""
    expressions = cron_expressions(seconds=seconds, years=years, calendar_terms=calendar_terms)
    return st.builds(parse_cron, expressions, timezone=_zones(timezones))


def awkward_instants(
    *, timezones: Zones = _AWKWARD_ZONES, min_year: int = 2000, max_year: int = 2040
) -> st.SearchStrategy[datetime]:
    """Aware datetimes within a day of a clock change, a month's end or a leap day's start.

    Each is in one of `timezones`, and shrinks towards the event itself, early in `min_year`.
    """
    if not all(type(year) is int for year in (min_year, max_year)) or not (
        1971 <= min_year <= max_year <= 2199
    ):
        raise ValidationError("min_year and max_year must be in order, from 1971 to 2199")
    zones = _zones(timezones)
    distances = st.one_of(
        st.integers(-1, 1),
        st.integers(-8, 8).map(lambda quarters: quarters * 900),
        st.integers(-7200, 7200),
        st.integers(-DAY, DAY),
    )

    @st.composite
    def instants(draw: st.DrawFn) -> datetime:
        zone, year = draw(zones), draw(st.integers(min_year, max_year))
        kind = draw(st.sampled_from(_events(zone, year)))
        return datetime.fromtimestamp(draw(st.sampled_from(kind)) + draw(distances), zone)

    return instants()


def _field(low: int, high: int, *terms: st.SearchStrategy[str]) -> st.SearchStrategy[str]:
    values, steps = st.integers(low, high), st.integers(2, min(high - low, 30))
    ranges = st.builds(lambda *ends: f"{min(ends)}-{max(ends)}", values, values)
    item = st.one_of(values.map(str), ranges, st.builds("{}/{}".format, ranges, steps), *terms)
    return st.one_of(
        st.just("*"),
        values.map(str),
        steps.map("*/{}".format),
        st.lists(item, min_size=1, max_size=4, unique=True).map(",".join),
    )


def _names(unit: str) -> st.SearchStrategy[str]:
    return st.sampled_from([name[:3] for name in NAMES[unit].split()])


def _both_days(weekday: str, both: bool) -> str:
    return f"+{weekday}" if both and weekday != "*" else weekday


def _zones(timezones: Zones) -> st.SearchStrategy[tzinfo]:
    if isinstance(timezones, str) or not isinstance(timezones, Iterable):
        timezones = [timezones]
    zones = [resolve_zone(zone) for zone in timezones]
    if not zones:
        raise ValidationError("timezones needs at least one zone")
    return st.sampled_from(zones)


def _events(zone: tzinfo, year: int) -> list[list[float]]:
    """A year's month ends, leap day and clock changes: timestamps for each kind that it has."""

    def midnight(month: int, day: int) -> float:
        return datetime(year, month, day, tzinfo=zone).timestamp()

    month_ends = [midnight(month, 1) for month in range(1, 13)]
    leap_day = [midnight(2, 29), midnight(3, 1)] if isleap(year) else []
    clock_changes = [float(instant) for instant, _, _ in changes(zone, range(year, year + 1))]
    # Clock changes are listed twice: they are where most faults are.
    return [kind for kind in (month_ends, leap_day, clock_changes, clock_changes) if kind]

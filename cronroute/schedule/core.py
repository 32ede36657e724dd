"""The functions that take an expression."""

from __future__ import annotations

from datetime import UTC, datetime, tzinfo
from weakref import WeakValueDictionary

from cronroute.errors import CronrouteError, InvalidCron, ValidationError
from cronroute.schedule.memo import Memo
from cronroute.schedule.parse.dialects import STANDARD, Dialect, find_dialect
from cronroute.schedule.parse.part import has_hashed_field
from cronroute.schedule.parse.reader import check_size, join, read, shared_zone
from cronroute.schedule.schedule import Schedule as Schedule
from cronroute.schedule.text import quote, wall_time_text
from cronroute.schedule.zones import READY, is_zone_name, resolve_zone, zone_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Protocol, TypeAlias

    class Builder(Protocol):
        def build(self) -> str: ...


Expression: TypeAlias = "str | Schedule | Builder | Sequence[str | Schedule | Builder]"

SEEN_LIMIT = 10_000  # how many texts each cache remembers


def parse_cron(
    expr: Expression,
    *,
    timezone: str | tzinfo | None = None,
    dialect: str = "standard",
    seed: str | None = None,
) -> Schedule:
    """Read an expression into a `Schedule`.

    Args:
        expr: Text such as "30 9 * * MON-FRI", "@every 90m" or "@at 2027-06-01T09:00"; a builder;
            a Schedule; or a list of those, which runs whenever any of them does.
        timezone: An IANA name, "local", an offset such as "UTC+05:30", or a tzinfo.
        dialect: Whose rules the text follows: "standard", "crontab", "croniter", "quartz", "aws"
            or "cloudflare". Builders and Schedules ignore it.
        seed: Any text, such as a job's name. It decides which value each `H` stands for.

    Raises:
        InvalidCron: If the expression can't be read. It names the field, the text and the fix.
        ValidationError: If the zone or the dialect is unknown, or the expression has another zone.

    Example:
        >>> parse_cron("@daily", timezone="asia/tokyo")
        <Schedule 'CRON_TZ=Asia/Tokyo 0 0 * * *'>
        >>> parse_cron(["30 8 * * *", "0 17 * * *"])
        <Schedule '30 8 * * *; 0 17 * * *'>
    """
    if type(expr) is str and dialect == "standard" and seed is None:  # the usual case
        if timezone is None:
            return _SEEN[expr]
        zone = timezone if type(timezone) in READY else resolve_zone(timezone)
        if type(zone) in READY:  # another kind may have no hash
            return _SEEN_IN_ZONE[expr, zone]
    schedule = _read_any(expr, find_dialect(dialect), seed)
    return schedule if timezone is None else _in_zone(schedule, resolve_zone(timezone))


def _read_any(expr: object, dialect: Dialect, seed: str | None) -> Schedule:
    if isinstance(expr, Schedule):
        return expr
    if isinstance(expr, list | tuple):
        check_size(len(expr))
        if any(isinstance(item, list | tuple) for item in expr):
            hint = "put all the expressions in one list"
            raise InvalidCron(f"A list of schedules can't hold another list: {hint}.", hint=hint)
        parts = [_read_any(item, dialect, seed) for item in expr]
        zone = shared_zone(part.timezone for part in parts)
        return Schedule(join([part._form for part in parts]), zone)
    text = _text_of(expr)
    if text is None:
        hint = "give a string, a Schedule or a builder, or a list of those"
        raise InvalidCron(f"{quote(expr)} is not a cron expression: {hint}.", hint=hint)
    if not isinstance(expr, str):
        dialect = STANDARD
    if seed is not None and has_hashed_field(text):
        if not isinstance(seed, str):
            raise ValidationError(f"seed is a string, such as a job's name, not {quote(seed)}.")
        return _SEEN_WITH_OPTIONS[text, dialect, seed]
    return _SEEN[text] if dialect is STANDARD else _SEEN_WITH_OPTIONS[text, dialect, None]


def _text_of(expr: object) -> str | None:
    """The text of a string or a builder, or None for anything else."""
    if isinstance(expr, str):
        return str.__str__(expr)  # the value of a string enum, not its name
    build = getattr(expr, "build", None)
    return text if callable(build) and isinstance(text := build(), str) else None


def _read_text(text: str, dialect: Dialect = STANDARD, seed: str | None = None) -> Schedule:
    form = read(text, dialect, seed)
    return Schedule(form, form.zone)


_SEEN: Memo[str, Schedule] = Memo(_read_text, SEEN_LIMIT)
_SEEN_IN_ZONE: Memo[tuple[str, str | tzinfo], Schedule] = Memo(
    lambda key: _in_zone(_SEEN[key[0]], resolve_zone(key[1])), SEEN_LIMIT
)
_SEEN_WITH_OPTIONS: Memo[tuple[str, Dialect, str | None], Schedule] = Memo(
    lambda key: _read_text(*key), SEEN_LIMIT
)
# The schedules that tasks hold. It has no limit to outgrow, and forgets each when its tasks go.
_in_use: WeakValueDictionary[tuple[str, str, int], Schedule] = WeakValueDictionary()


def _in_zone(schedule: Schedule, zone: tzinfo) -> Schedule:
    """The schedule in this zone. If it has a zone already, that must be the same one."""
    own = schedule._zone
    if own is None:
        return Schedule(schedule._form, zone)
    if own is not zone and zone_name(own) != zone_name(zone):
        raise ValidationError(
            f"{quote(str(schedule))} has its own zone, {zone_name(own)}, "
            f"but {zone_name(zone)} is given too: give only one."
        )
    return schedule


def _unpickle(text: str, zone: str | tzinfo | None, dialect: str) -> Schedule:
    # Release 0.2's pickles name this function. It read `@every 1M` as minutes.
    if "@every" in text.lower():
        text = " ".join(w if "=" in w else w.replace("M", "m") for w in text.split())
    return parse_cron(text, timezone=zone, dialect=dialect)


def next_run(
    expr: Expression,
    after: datetime | None = None,
    *,
    timezone: str | tzinfo | None = None,
    dialect: str = "standard",
    seed: str | None = None,
) -> datetime:
    """The first run strictly after a moment, as an aware datetime.

    Args:
        expr: Anything that `parse_cron` reads.
        after: The moment; the default is now. A naive one is wall time in the schedule's zone.
        timezone: The schedule's zone. The default is the zone of `after`, or else UTC.
        dialect: As for `parse_cron`.
        seed: As for `parse_cron`.

    Raises:
        InvalidCron: If the expression can't be read.
        NoMoreRuns: If the schedule has ended.

    Example:
        >>> print(next_run("30 9 * * MON-FRI", datetime(2027, 1, 2), timezone="Europe/Berlin"))
        2027-01-04 09:30:00+01:00
    """
    if type(expr) is str and timezone is None and dialect == "standard" and seed is None:
        return _SEEN[expr].next(after)  # the usual case, a call sooner
    return parse_cron(expr, timezone=timezone, dialect=dialect, seed=seed).next(after)


def describe_cron(
    expr: Expression,
    *,
    locale: str = "en",
    use_24_hour: bool = True,
    timezone: str | tzinfo | None = None,
    dialect: str = "standard",
    seed: str | None = None,
) -> str:
    """The expression in words.

    Args:
        expr: Anything that `parse_cron` reads.
        locale: The language, such as "de" or "pt_BR".
        use_24_hour: False gives times with AM and PM.
        timezone: As for `parse_cron`. A zone other than UTC follows the words, in brackets.
        dialect: As for `parse_cron`.
        seed: As for `parse_cron`.

    Raises:
        InvalidCron: If the expression can't be read.
        ValidationError: If there are no words for that locale, or the zone is unknown.
        MissingDependency: If the language isn't English, and the `locales` extra is missing.

    Example:
        >>> describe_cron("*/5 * * * *")
        'Every 5 minutes'
    """
    schedule = parse_cron(expr, timezone=timezone, dialect=dialect, seed=seed)
    return schedule.describe(locale=locale, use_24_hour=use_24_hour)


def is_valid_cron(
    expr: object,
    *,
    timezone: str | tzinfo | None = None,
    dialect: str = "standard",
    seed: str | None = None,
) -> bool:
    """Whether `parse_cron` accepts `expr`, with this `timezone`, `dialect` and `seed`.

    It never raises. To learn what is wrong, call `parse_cron` and catch `InvalidCron`.

    Example:
        >>> is_valid_cron("0 9 * * MON"), is_valid_cron("0 0 31 2 *")
        (True, False)
    """
    try:
        parse_cron(expr, timezone=timezone, dialect=dialect, seed=seed)  # type: ignore[arg-type]
    except CronrouteError:
        return False
    return True


def match_cron(
    a: object,
    b: object,
    *,
    timezone: str | tzinfo | None = None,
    dialect: str = "standard",
    seed: str | None = None,
) -> bool:
    """Whether two expressions are equal as schedules. It is False if either is invalid.

    Args:
        a: Anything that `parse_cron` reads.
        b: The same.
        timezone: As for `parse_cron`. It applies to both, as `dialect` and `seed` do.
        dialect: As for `parse_cron`.
        seed: As for `parse_cron`.

    Example:
        >>> match_cron("0 0 * * 7", "@weekly"), match_cron("@every 5m", "*/5 * * * *")
        (True, True)
    """
    try:
        first, second = (
            parse_cron(expr, timezone=timezone, dialect=dialect, seed=seed)  # type: ignore[arg-type]
            for expr in (a, b)
        )
    except CronrouteError:
        return False
    return first == second


def bind_schedule(
    expr: Expression | datetime,
    *,
    timezone: str | tzinfo | None,
    default_zone: str | tzinfo,
    seed: str | None,
) -> Schedule:
    """A task's schedule, which always has a zone. Equal text in one zone gives one object.

    Args:
        expr: Anything that `parse_cron` reads, or a datetime, to run once. An aware datetime
            keeps its own zone or offset, whatever `timezone` is.
        timezone: The task's own zone, or None.
        default_zone: The zone to use if neither `timezone` nor the expression names one.
        seed: The task's name. It matters only if the expression has an `H`.

    Raises:
        InvalidCron: If the expression can't be read.
        ValidationError: If a zone is unknown, or `timezone` isn't the expression's own zone.
    """
    if isinstance(expr, datetime):
        timezone = timezone if expr.utcoffset() is None else None
        expr = _one_off(expr)
    if timezone is not None or not isinstance(expr, Schedule):
        expr = parse_cron(expr, timezone=timezone, seed=seed if needs_seed(expr) else None)
    form, zone = expr._form, expr._zone or resolve_zone(default_zone)
    # Some tzinfos can't be hashed. The schedule holds its zone, so the id isn't used again.
    key = form.text, form.dialect.name, id(zone)
    return _in_use.setdefault(key, Schedule(form, zone))


def _one_off(moment: datetime) -> Schedule:
    """One run, on the datetime's own clock: on another, new zone rules would move it."""
    if not 1970 <= moment.year <= 2199:
        raise ValidationError(f"A one-off's year must be from 1970 to 2199, not {moment.year}.")
    moment = moment.replace(microsecond=0)
    text = f"@at {wall_time_text(moment.replace(tzinfo=None))}"
    if moment.tzinfo is None or moment.utcoffset() is None:
        return parse_cron(text)
    name = zone_name(resolve_zone(moment.tzinfo))
    if name != "local" and is_zone_name(name):
        schedule = parse_cron(f"CRON_TZ={name} {text}")
        if schedule.matches_timestamp(int(moment.timestamp())):
            return schedule
    # No text names this time on its own clock: it is skipped or repeated, or the zone has no name.
    return _one_off(moment.astimezone(UTC))


def needs_seed(expr: object) -> bool:
    """Whether the expression has an `H`, so that it can't be read until its seed is known."""
    if isinstance(expr, list | tuple):
        return any(has_hashed_field(_text_of(item) or "") for item in expr)
    return has_hashed_field(_text_of(expr) or "")

"""From the text of cron fields to a `Cron`, or to a fault that names the fix."""

from datetime import datetime, tzinfo

from cronroute.errors import ValidationError
from cronroute.schedule.parse.dialects import DIALECTS, FIVE, MACROS, STANDARD, Dialect
from cronroute.schedule.parse.fields import UNITS, Fault, readers_of
from cronroute.schedule.parse.form import Cron
from cronroute.schedule.search.months import ALL_WEEKDAYS, NEAREST
from cronroute.schedule.search.pattern import FORWARD
from cronroute.schedule.text import quote
from cronroute.schedule.zones import resolve_zone

MAX_LENGTH = 1000


def read_fields(text: str, dialect: Dialect = STANDARD) -> Cron:
    """Cron fields or a macro, as a form."""
    cron, readers = Cron(), readers_of(dialect)
    if "=" in text or "@" in text or "(" in text or len(text) > MAX_LENGTH:
        words, cron.zone = unwrap(text, dialect)
    else:
        words, cron.zone = text.split(), None
    if len(words) == 5 and FIVE in dialect.layouts:  # the usual form, spared the rearranging
        (minute, hour, day, month, weekday), second, year = words, "0", "*"
    else:
        typed = {"second": "0", "year": "*"} | by_unit(words, dialect)
        second, minute, hour, day, month, weekday, year = (typed[unit] for unit in UNITS)
        if day == "?" and dialect is STANDARD:
            _check_not_quartz(weekday)
    cron.text, cron.dialect = text, dialect
    cron.seconds = readers["second"].fields[second]
    cron.minutes = readers["minute"].fields[minute]
    cron.hours = readers["hour"].fields[hour]
    cron.days = by_date = readers["day"].fields[day]
    cron.months = readers["month"].fields[month]
    cron.weekdays = by_weekday = readers["weekday"].fields[weekday]
    cron.years = 0 if year == "*" else readers["year"].fields[year].bits
    cron.either_day = either = by_date.suffices and by_weekday.suffices
    cron.follows_clock = cron.minutes.starred or cron.hours.starred
    cron.picks = by_date.picks | by_weekday.picks if either else by_date.picks & by_weekday.picks
    if dialect is not STANDARD:
        _check_day_fields(day, weekday, cron, dialect)
    if cron.years or not cron.picks & cron.months.picks:
        _check_runs(day, month, weekday, year, cron)
    return cron


def by_unit(words: list[str], dialect: Dialect) -> dict[str, str]:
    """An expression's fields, in their order, under the names of their units."""
    if (count := len(words)) not in dialect.units:
        raise Fault(f"it has {count} field{'s' * (count != 1)}", fields_hint(dialect))
    return dict(zip(dialect.units[count], words, strict=True))


def fields_hint(dialect: Dialect) -> str:
    usual, *longer = dialect.units.values()
    example = {"minute": "30", "hour": "9", "second": "0", "weekday": "MON-FRI"}
    example["day"] = "?" if dialect.one_day_field else "*"
    hint = f"write {len(usual)} fields ({' '.join(usual)}), as in "
    hint += " ".join(example.get(unit, "*") for unit in usual)
    return hint + "".join(f", or {len(units)} ({' '.join(units)})" for units in longer)


def split_zone(text: str, dialect: Dialect) -> tuple[list[str], tzinfo | None]:
    """An expression's words and the zone of its CRON_TZ=, with its wrapper taken off."""
    if len(text) > MAX_LENGTH:
        raise Fault(f"it has {len(text):,} characters", f"use at most {MAX_LENGTH:,} characters")
    text = text.strip()
    if dialect.wrapper and text.lower().startswith(dialect.wrapper + "(") and text[-1] == ")":
        text = text[len(dialect.wrapper) + 1 : -1]
    words = text.split()
    if not words or not words[0].upper().startswith(("CRON_TZ=", "TZ=")):
        return words, None
    if "TZ=" not in dialect.syntax:
        hint = "give the zone separately"
        raise Fault(f"the {dialect.name} dialect can't name a zone", hint, "timezone")
    try:
        return words[1:], resolve_zone(words[0].partition("=")[2].strip("\"'"))
    except ValidationError as error:
        problem, _, hint = str(error).removesuffix(".").rpartition(": ")
        raise Fault(problem, hint, "timezone") from None


def unwrap(text: str, dialect: Dialect) -> tuple[list[str], tzinfo | None]:
    """An expression's fields and zone, with its macro spelled out."""
    words, zone = split_zone(text, dialect)
    if not words or words[0][0] != "@":
        return words, zone
    macro = words[0].lower()
    if macro == "@reboot":
        raise Fault("@reboot names no time", "run the work when your program starts")
    if macro == "@once":
        hint = "write @at and a time, as in @at 2027-01-04T09:00, in the standard dialect"
        raise Fault("@once names no time", hint)
    if macro in ("@every", "@at"):
        raise Fault(f"the {dialect.name} dialect has no {macro}", "use the standard dialect")
    if macro not in MACROS:
        known = [*MACROS, "@every", "@at"] if dialect is STANDARD else MACROS
        raise Fault(f"{quote(words[0], 30)} is no macro", f"use {', '.join(known)}", item=macro)
    if "@" not in dialect.syntax:
        raise Fault(f"the {dialect.name} dialect has no macros", "write out the fields")
    if words[1:]:
        raise Fault(f"{macro} stands alone", f"remove what follows {macro}")
    return MACROS[macro].split(), zone


def _check_not_quartz(weekday: str) -> None:
    """Seconds and a `?` are the marks of Quartz, whose weekday numbers are one higher."""
    ours, theirs = readers_of(STANDARD)["weekday"], readers_of(DIALECTS["quartz"])["weekday"]
    try:
        readings = ours.fields[weekday].bits, theirs.fields[weekday].bits
    except Fault:  # at most one of them can read it
        return
    if readings[0] != readings[1]:
        from cronroute.schedule.parse.writer import spell_field

        standard, quartz = (spell_field(bits, ours, False) for bits in readings)
        raise ours.refuse(
            weekday,
            f"is {standard} in standard cron but {quartz} in Quartz, and a ? with seconds could "
            "be either",
            f"write {standard} or {quartz}, or choose the quartz dialect",
        )


def _check_day_fields(day: str, weekday: str, cron: Cron, dialect: Dialect) -> None:
    if dialect.one_day_field and (day == "?") == (weekday == "?"):
        raise Fault(
            f"the day-of-month field is {quote(day, 30)} and the day-of-week field is "
            f"{quote(weekday, 30)}",
            f"{dialect.name} needs ? in exactly one of the two day fields",
            "day-of-month" if day == "*" != weekday else "day-of-week",
        )
    has_term = cron.days.bits >> NEAREST or cron.weekdays.bits > ALL_WEEKDAYS
    if has_term and cron.either_day and not dialect.terms_with_or:
        raise Fault(
            f"{dialect.name} would require both {quote(day, 30)} and {quote(weekday, 30)}, as one "
            "has W, # or L",
            "make the other day field *, or use the standard dialect",
            "day-of-week",
        )


def _check_runs(day: str, month: str, weekday: str, year: str, cron: Cron) -> None:
    if cron.years and cron.find(datetime.min, FORWARD, None):
        return
    words = {"day-of-month": day, "month": month, "day-of-week": weekday, "year": year}
    named = {name: f"{name} {quote(word, 30)}" for name, word in words.items() if word not in "*?"}
    raise Fault(
        f"it never runs, as no date has {' and '.join(named.values())}",
        "choose a date that exists (L is the last day of any month), or give no schedule if it "
        "should never run",
        next(iter(named)),
    )

"""From text to a pattern, or to an error that names the fix."""

from __future__ import annotations

from operator import itemgetter

from cronroute.errors import InvalidCron, ValidationError
from cronroute.schedule.bits import members
from cronroute.schedule.dialects import DIALECTS, STANDARD, Dialect
from cronroute.schedule.fields import READERS, UNITS
from cronroute.schedule.memo import Memo
from cronroute.schedule.months import ALL_WEEKDAYS, UP_TO_28
from cronroute.schedule.pattern import Pattern
from cronroute.schedule.text import quote
from cronroute.schedule.zones import resolve_zone

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from datetime import tzinfo

MAX_LENGTH = 1000
MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
EVERY_KIND_OF_YEAR = range(2000, 2028)


def _make_parser(dialect: Dialect) -> Callable[[str], tuple[Pattern, tzinfo | None]]:
    seconds, minutes, hours, days, months, weekdays, years = (r.fields for r in READERS[dialect])
    # Each puts an expression's words, followed by "0" and "*", in the order of UNITS.
    arrangers = {
        len(units): itemgetter(
            *(units.index(u) if u in units else -2 if u == "second" else -1 for u in UNITS)
        )
        for units in map(str.split, dialect.layouts)
    }
    is_standard = dialect is STANDARD

    def parse(text: str) -> tuple[Pattern, tzinfo | None]:
        if len(text) > MAX_LENGTH:
            raise InvalidCron(f"it has {len(text):,} characters, and the limit is {MAX_LENGTH:,}")
        if "=" in text or "@" in text or "(" in text:
            words, zone = unwrap(text, dialect)
        else:
            words, zone = text.split(), None
        arrange = arrangers.get(len(words))
        if arrange is None:
            forms = " or ".join(f"{len(form.split())} ({form})" for form in dialect.layouts)
            count = f"{len(words)} field{'' if len(words) == 1 else 's'}"
            raise InvalidCron(f"it has {count}, and needs {forms}")
        words += "0", "*"
        second, minute, hour, day, month, weekday, year = arrange(words)
        pattern = Pattern()
        pattern.seconds = seconds[second]
        pattern.minutes = minutes[minute]
        pattern.hours = hours[hour]
        pattern.days = by_date = days[day]
        pattern.months = months[month]
        pattern.weekdays = by_weekday = weekdays[weekday]
        pattern.years = 0 if year == "*" else years[year].bits
        pattern.either_day = by_date.suffices and by_weekday.suffices
        pattern.follows_clock = pattern.minutes.starred or pattern.hours.starred
        if not is_standard:
            _check_day_fields(day, weekday, pattern, dialect)
        surely_runs = by_date.bits & UP_TO_28 and by_weekday.bits & ALL_WEEKDAYS
        if (pattern.years or not surely_runs) and not _ever_runs(pattern):
            where = {"day-of-month": day, "month": month, "day-of-week": weekday, "year": year}
            named = [
                f"{name} {quote(word, 30)}" for name, word in where.items() if word not in "*?"
            ]
            raise InvalidCron(
                f"it never runs, as no date has {' and '.join(named)}: "
                "change one of them (L is the last day of any month)"
            )
        return pattern, zone

    return parse


# PARSERS[dialect](text) is the pattern and the expression's own zone. Pass errors to `explain`.
PARSERS = Memo(_make_parser)


def unwrap(text: str, dialect: Dialect) -> tuple[list[str], tzinfo | None]:
    """An expression's fields and zone, with its wrapper taken off and its macro spelled out."""
    text = text.strip()
    if dialect.wrapper and text.lower().startswith(dialect.wrapper + "(") and text[-1] == ")":
        text = text[len(dialect.wrapper) + 1 : -1]
    words, zone = text.split(), None
    if words and words[0].upper().startswith(("CRON_TZ=", "TZ=")):
        if "TZ=" not in dialect.syntax:
            raise InvalidCron(f"the {dialect.name} dialect can't name a zone: pass timezone=")
        try:
            zone = resolve_zone(words.pop(0).partition("=")[2].strip("\"'"))
        except ValidationError as error:
            raise InvalidCron(str(error).removesuffix(".")) from None
    if words and words[0][0] == "@":
        macro = words[0].lower()
        if macro == "@reboot":
            raise InvalidCron("@reboot names no time: run the work when your program starts")
        if macro == "@every":
            raise InvalidCron("@every counts from no fixed time: write a step, as in */5 * * * *")
        if macro not in MACROS:
            raise InvalidCron(f"{quote(words[0], 30)} is no macro: use {', '.join(MACROS)}")
        if "@" not in dialect.syntax:
            raise InvalidCron(f"the {dialect.name} dialect has no macros: write out the fields")
        if words[1:]:
            raise InvalidCron(f"{macro} stands alone: remove what follows it")
        words = MACROS[macro].split()
    return words, zone


def _check_day_fields(day: str, weekday: str, pattern: Pattern, dialect: Dialect) -> None:
    if dialect.one_day_field and (day == "?") == (weekday == "?"):
        raise InvalidCron(
            f"the day-of-month field is {quote(day, 30)} and the day-of-week field is "
            f"{quote(weekday, 30)}, but {dialect.name} needs ? in exactly one of them"
        )


def _ever_runs(pattern: Pattern) -> bool:
    for year in members(pattern.years) if pattern.years else EVERY_KIND_OF_YEAR:
        for month in range(pattern.months.entry[True], 13):
            if pattern.days_in(year, month):
                return True
    return False


def _parses(text: str, dialect: Dialect) -> bool:
    try:
        PARSERS[dialect](text)
    except InvalidCron:
        return False
    return True


def explain(text: str, dialect: Dialect, fault: InvalidCron) -> InvalidCron:
    """The error for users: the parser's, unless the text is a known kind of near miss."""
    bare = text[: MAX_LENGTH + 1].strip()
    why = str(fault)
    words = bare.split()
    if len(text) > MAX_LENGTH:
        pass
    elif fields := _fields_before_command(words, dialect):
        # The command is left out of the message: it may hold a secret.
        text, why = fields + " ...", "a command or a comment follows its fields: remove that"
    elif bare[:1] in ("'", '"', "`") and bare[0] == bare[-1]:
        why = "it is in quotes: remove them"
    elif bare.lower().startswith(("rate(", "at(")):
        why = "only cron(...) names times of day: write a step, as in cron(*/5 * * * ? *)"
    elif "?" in bare or "(" in bare or len(words) not in (len(f.split()) for f in dialect.layouts):
        others = [name for name, other in DIALECTS.items() if _parses(text, other)]
        if others:
            why += f". It is valid with {' or '.join(f'dialect={name!r}' for name in others)}"
    return InvalidCron(f"Invalid cron expression {quote(text)}: {why}.")


def _fields_before_command(words: list[str], dialect: Dialect) -> str:
    for count in range(min(len(words) - 1, 8), 0, -1):
        fields, following = " ".join(words[:count]), words[count]
        is_field = following[0] in "0123456789*?+" or _parses(f"* * * * {following}", STANDARD)
        if not is_field and _parses(fields, dialect):
            return fields
    return ""

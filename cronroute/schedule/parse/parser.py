"""From text to a pattern, or to an error that names the fix."""

from __future__ import annotations

from datetime import datetime
from operator import itemgetter

from cronroute.errors import InvalidCron, ValidationError
from cronroute.schedule.memo import Memo
from cronroute.schedule.parse.dialects import DIALECTS, FIVE, STANDARD, Dialect
from cronroute.schedule.parse.fields import READERS, UNITS
from cronroute.schedule.search.months import ALL_WEEKDAYS, NEAREST
from cronroute.schedule.search.pattern import FORWARD, Pattern
from cronroute.schedule.text import quote
from cronroute.schedule.zones import resolve_zone

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from datetime import tzinfo

    Arranger = Callable[[list[str]], tuple[str, ...]]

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


def _make_parser(dialect: Dialect) -> Callable[..., Pattern]:
    seconds, minutes, hours, days, months, weekdays, years = (r.fields for r in READERS[dialect])
    arrangers: Memo[int, Arranger] = Memo(lambda count: _make_arranger(count, dialect))
    has_five = FIVE in dialect.layouts

    def parse(text: str, explained: bool = True) -> Pattern:
        pattern = Pattern()
        try:
            if len(text) > MAX_LENGTH:
                raise InvalidCron(f"it has {len(text):,} characters: the limit is {MAX_LENGTH:,}")
            if "=" in text or "@" in text or "(" in text:
                words, pattern.zone = unwrap(text, dialect)
            else:
                words, pattern.zone = text.split(), None
            if len(words) == 5 and has_five:  # the usual form, spared the rearranging
                (minute, hour, day, month, weekday), second, year = words, "0", "*"
            else:
                second, minute, hour, day, month, weekday, year = arrangers[len(words)](
                    [*words, "0", "*"]
                )
            pattern.seconds = seconds[second]
            pattern.minutes = by_minute = minutes[minute]
            pattern.hours = by_hour = hours[hour]
            pattern.days = by_date = days[day]
            pattern.months = months[month]
            pattern.weekdays = by_weekday = weekdays[weekday]
            pattern.years = 0 if year == "*" else years[year].bits
            pattern.either_day = either = by_date.suffices and by_weekday.suffices
            pattern.follows_clock = by_minute.starred or by_hour.starred
            pattern.text = text
            pattern.dialect = dialect
            pattern.picks = (
                by_date.picks | by_weekday.picks if either else by_date.picks & by_weekday.picks
            )
            if dialect is not STANDARD:
                _check_day_fields(day, weekday, pattern, dialect)
            if pattern.years or not pattern.picks & pattern.months.picks:
                _check_runs(day, month, weekday, year, pattern)
        except InvalidCron as fault:
            if explained:
                raise _explain(text, dialect, fault) from None
            raise
        return pattern

    return parse


# PARSERS[dialect](text) reads an expression. With explained=False its error is just the fault.
PARSERS = Memo(_make_parser)


def _make_arranger(count: int, dialect: Dialect) -> Arranger:
    """What puts that many words, followed by a spare "0" and "*", in the order of UNITS."""
    layouts = [layout.split() for layout in dialect.layouts]
    for units in layouts:
        if len(units) == count:
            return itemgetter(*map([*units, "second", "year"].index, UNITS))
    forms = " or ".join(f"{len(units)} ({' '.join(units)})" for units in layouts)
    raise InvalidCron(f"it has {count} field{'s' * (count != 1)}, and needs {forms}")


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
    has_term = pattern.days.bits >> NEAREST or pattern.weekdays.bits > ALL_WEEKDAYS
    if has_term and pattern.either_day and not dialect.terms_with_or:
        raise InvalidCron(
            f"{dialect.name} would require both {quote(day, 30)} and {quote(weekday, 30)}, as one "
            "has W, # or L: make the other day field *, or use the standard dialect"
        )


def _check_runs(day: str, month: str, weekday: str, year: str, pattern: Pattern) -> None:
    if pattern.years and pattern.find(datetime.min, FORWARD, None):
        return
    words = {"day-of-month": day, "month": month, "day-of-week": weekday, "year": year}
    named = [f"{name} {quote(word, 30)}" for name, word in words.items() if word not in "*?"]
    raise InvalidCron(
        f"it never runs, as no date has {' and '.join(named)}: "
        "change one of them (L is the last day of any month)"
    )


def _fault_in(text: str, dialect: Dialect) -> str | None:
    try:
        PARSERS[dialect](text, explained=False)
    except InvalidCron as fault:
        return str(fault)
    return None


def _explain(text: str, dialect: Dialect, fault: InvalidCron) -> InvalidCron:
    """The error for users: the parser's, unless the text is a known kind of near miss."""
    why = str(fault)
    bare = text[: MAX_LENGTH + 1].strip()
    words = bare.split()
    sizes = [len(layout.split()) for layout in dialect.layouts]
    count = _count_fields(words, sizes[0])
    if len(text) > MAX_LENGTH:
        return InvalidCron(f"Invalid cron expression {quote(' '.join(words[:count]))}: {why}.")
    if count < len(words) and words[count] in ("-", ",", "/"):
        text, why = " ".join(words[: count + 1]) + " ...", "a field has spaces in it: remove them"
    elif count == len(words) - 1 and count + 1 in sizes and words[count].isalpha():
        why += ". If the last word is a command, remove it"
    elif count < len(words):
        # The command is left out of the message: it may hold a secret.
        fields = " ".join(words[:count])
        text = fields + " ..."
        why = _fault_in(fields, dialect) or "a command or a comment follows its fields: remove that"
    elif bare[:1] in ("'", '"', "`") and bare[0] == bare[-1]:
        why = "it is in quotes: remove them"
    elif bare.lower().startswith(("rate(", "at(")):
        why = "only cron(...) names times of day: write a step, as in cron(*/5 * * * ? *)"
    elif others := _likely_dialects(bare, len(words) in sizes):
        why += f". It is valid with {' or '.join(f'dialect={name!r}' for name in others[:2])}"
    elif len(words) == 6 and not _fault_in(f"0 {bare}", dialect) and words[5][:4].isdigit():
        why += ". A year needs seven fields, with seconds first"
    return InvalidCron(f"Invalid cron expression {quote(text)}: {why}.")


def _likely_dialects(text: str, right_size: bool) -> list[str]:
    """Those that read it, where its form and not a slip suggests another dialect."""
    return [
        name
        for name, other in DIALECTS.items()
        if (not right_size or ("?" in text and other.one_day_field)) and not _fault_in(text, other)
    ]


def _count_fields(words: list[str], fewest: int) -> int:
    """How many of the words come before what looks like a crontab line's command."""
    first = 1 if words and "TZ=" in words[0].upper() else 0
    if first < len(words) and words[first][0] == "@":
        return first + 1
    for index, word in enumerate(words[first + fewest :], first + fewest):
        named = (
            word[:3].upper() in READERS[STANDARD][5].names or word.upper().rstrip("01234567") == "L"
        )
        if not (named or word[0] in "0123456789*?+)") or not {*word}.isdisjoint(".:=_@"):
            return index
    return len(words)

"""From a reader's bare fault to the error that users see, with its place in their text.

A form may show the message or the hint alone, so neither has Python in it. Whatever follows the
fields is left out of both: a pasted command may hold a secret.
"""

import re

from cronroute.errors import InvalidCron
from cronroute.schedule.parse.dialects import DIALECTS, MACROS, STANDARD, Dialect
from cronroute.schedule.parse.fields import FIELD_NAMES, Fault, readers_of
from cronroute.schedule.parse.parser import MAX_LENGTH, fields_hint
from cronroute.schedule.parse.part import has_hashed_field, read_part
from cronroute.schedule.text import quote
from cronroute.schedule.zones import is_zone_name

Span = tuple[int, int]

_DATE = re.compile(r"(?:@?(?:at|once))?[\s(]*(\d{4}-\d[\d\s:.tz+-]*?)\s*\)?", re.IGNORECASE)
_INTERVAL = re.compile(r"(?:@?every|each|rate)?[\s(]*((?:[\d.]+ ?[a-z]+ ?)+|\w+?)\s*\)?", re.I)
_TIME_OF_DAY = re.compile(
    r"(?:daily |every day )?(?:at )?(\d\d?)(?=:| ?[ap])(?::(\d\d))?(?::00)? ?(?:([ap])\.?m\.?)?"
)
_PERIODS = {"day": "@daily", "week": "@weekly", "month": "@monthly", "year": "@yearly"}


def explain(text: str, dialect: Dialect, fault: Fault) -> InvalidCron:
    """The reader's own fault, unless the text is a known kind of near miss."""
    spans = [word.span() for word in re.finditer(r"\S+", text[: MAX_LENGTH + 1])]
    words = [text[start:end] for start, end in spans]
    count = shown = _count_fields(words, dialect)  # of the words, from the first
    if len(text) > MAX_LENGTH:
        pass
    elif misplaced := _misplaced_zone(words, spans, dialect):
        shown, fault = len(words), misplaced
    elif extra := _comment(text, words, spans, dialect) or _second_schedule(
        text, words, spans, dialect
    ):
        shown, fault = extra
    elif rewritten := _in_another_notation(words[_has_zone(words) :], dialect):
        fault = rewritten
    elif fault.span:  # @every and @at know their own place
        end = fault.span[1] if fault.field else fault.span[0]
        shown = len(text[:end].split())
    elif count >= len(words):
        fault = _near_miss(text.strip(), count, dialect, _fault_in(text, dialect) or fault)
    elif words[count] in ("-", ",", "/"):
        shown = count + 1
        fault = Fault("a field has spaces in it", "remove the spaces", span=spans[count])
    elif count == len(words) - 1 and count + 1 in dialect.units and words[count].isalpha():
        shown, fault = len(words), _adding(fault, "If the last word is a command, remove it")
    else:
        rest, spans = (spans[count][0], spans[-1][1]), spans[:count]
        fault = _fault_in(" ".join(words[:count]), dialect) or Fault(
            "more than a schedule is given", "remove the command after the fields", span=rest
        )
    start = " ".join([*words[:shown], "..."] if words[shown:] else words)
    return InvalidCron(
        f"Invalid cron expression {quote(start)}: {fault}.",
        field=fault.field,
        span=fault.span or _locate(fault, text, spans, dialect),
        hint=fault.hint,
    )


def _adding(fault: Fault, advice: str) -> Fault:
    return Fault(fault.problem, f"{fault.hint}. {advice}", fault.field, fault.item)


def _only_standard(hint: str, dialect: Dialect) -> str:
    return hint if dialect is STANDARD else f"{hint}, in the standard dialect"


def _fault_in(text: str, dialect: Dialect) -> Fault | None:
    try:
        read_part(text, dialect, "any seed" if has_hashed_field(text) else None)
    except Fault as fault:
        return fault
    return None


def _has_zone(words: list[str]) -> bool:
    return bool(words) and "TZ=" in words[0].upper()


def _is_field(word: str) -> bool:
    """Whether the word looks like a cron field, and not like a part of a command."""
    is_weekday = word[:3].upper() in readers_of(STANDARD)["weekday"].names
    starts_well = is_weekday or word[0] in "0123456789*?+)" or has_hashed_field(word)
    return (starts_well and {*word}.isdisjoint(".:=_@")) or bool(re.fullmatch(r"[Ll~]\d*", word))


def _count_fields(words: list[str], dialect: Dialect) -> int:
    """How many of the words come before what looks like a crontab line's command."""
    first = int(_has_zone(words))
    if first < len(words) and words[first][0] == "@":
        return first + 1
    others = range(first + min(dialect.units), len(words))
    return next((index for index in others if not _is_field(words[index])), len(words))


def _misplaced_zone(words: list[str], spans: list[Span], dialect: Dialect) -> Fault | None:
    """A zone's name before or after an expression that is otherwise fine."""
    for index, others in ((-1, words[:-1]), (0, words[1:])) if words[1:] else ():
        name = words[index].rpartition("=")[2].strip("()[]'\"")
        if not _fault_in(" ".join(others), dialect) and is_zone_name(name):
            hint = "give the zone separately"
            if "TZ=" in dialect.syntax:
                hint = f"start the expression with CRON_TZ={name}, or {hint}"
            return Fault("a time zone can't go there", hint, "timezone", span=spans[index])
    return None


def _comment(
    text: str, words: list[str], spans: list[Span], dialect: Dialect
) -> tuple[int, Fault] | None:
    """A comment that no command comes before, and how many words do."""
    index = next((n for n, word in enumerate(words) if word.startswith(("#", "//"))), None)
    if index is None:
        return None
    if index > _count_fields(words, dialect) and _fault_in(" ".join(words[:index]), dialect):
        return None
    start = spans[index][0]
    line = text[start:].splitlines()[0].rstrip()
    return index, Fault("it has a comment", "remove the comment", span=(start, start + len(line)))


def _second_schedule(
    text: str, words: list[str], spans: list[Span], dialect: Dialect
) -> tuple[int, Fault] | None:
    """A schedule that follows another with no semicolon, and how many words the first has."""
    places = range(1, min(len(words), 10))
    line_starts = [index for index in places if "\n" in text[spans[index - 1][1] : spans[index][0]]]
    for index in (*line_starts, *places):
        rest = words[index + _has_zone(words[index:]) :]
        is_macro = rest and rest[0][0] == "@"
        has_fields = len(rest) >= 5 and all(map(_is_field, (rest[0], rest[1], rest[4])))
        first = re.sub(r"\s*(?:[,|&]+|\band|\bor)$", "", " ".join(words[:index]))
        if (is_macro or has_fields) and not _fault_in(first, dialect):
            hint = _only_standard("put ; between the schedules", dialect)
            span = spans[index][0], spans[-1][1]
            return index, Fault("a second schedule follows the first", hint, span=span)
    return None


def _in_another_notation(words: list[str], dialect: Dialect) -> Fault | None:
    """A date, a time of day, an interval or plain words, with what to write for it here."""
    typed = " ".join(words)
    if re.match(r"@(?:at|every)(?!\s*\()", typed, re.IGNORECASE) and dialect is STANDARD:
        return None  # their reader knows more
    problem, rewritten = f"it isn't written as cron fields ({dialect.layouts[0]})", None
    name = re.sub(r"^(?:every|each) ", "", typed.lower())
    if time := _TIME_OF_DAY.fullmatch(typed.lower()):
        hour = int(time[1]) % 12 + 12 * (time[3] == "p") if time[3] else int(time[1])
        fields = f"{int(time[2] or 0)} {hour} * * *"
        if not _fault_in(fields, STANDARD):
            hint = f"write {fields} for {hour:02}:{time[2] or '00'} every day"
            return Fault(
                problem, hint if min(dialect.units) == 5 else _only_standard(hint, dialect)
            )
    elif date := _DATE.fullmatch(typed):
        rewritten = f"@at {date[1]}"
    elif name in _PERIODS or f"@{name}" in MACROS:
        rewritten = _PERIODS.get(name, f"@{name}")
    elif interval := _INTERVAL.fullmatch(typed):
        rewritten = f"@every {interval[1]}"
    if typed.lower().startswith("rate("):
        problem = "unlike cron(...), rate(...) counts from when its rule was made"
    if rewritten:
        try:
            form = read_part(rewritten, STANDARD, None)
        except Fault as fault:
            if re.search(r"\d ?[A-Za-z]|\d-", rewritten):  # an amount or a date, but a wrong one
                return Fault(fault.problem, _only_standard(fault.hint or "", dialect))
        else:
            spelled = form.spelling() if rewritten.startswith("@every") else rewritten
            return Fault(problem, _only_standard(f"write {spelled}", dialect))
    if re.match(r"[A-Za-z]{2,}(?:\s|$)", typed):
        return Fault(problem, fields_hint(dialect))
    return None


def _near_miss(text: str, count: int, dialect: Dialect, fault: Fault) -> Fault:
    if text[:1] in ("'", '"', "`") and text[0] == text[-1]:
        return Fault("it is in quotes", "remove the quotes")
    # Suggest another dialect where the text's shape, and not a slip, points to it.
    others = [
        f"the {name} dialect"
        for name, other in DIALECTS.items()
        if (count not in dialect.units or ("?" in text and other.one_day_field))
        and other is not dialect
        and not _fault_in(text, other)
    ]
    if others and others[0] not in str(fault):
        return _adding(fault, f"It is valid in {' or '.join(others[:2])}")
    if count == 6 and text.split()[5][:4].isdigit() and not _fault_in(f"0 {text}", dialect):
        return _adding(fault, "A year needs seven fields, with seconds first")
    if count >= 10:
        return _adding(fault, _only_standard("Put ; between schedules", dialect))
    return fault


def _locate(fault: Fault, text: str, spans: list[Span], dialect: Dialect) -> Span:
    """Where the fault is: its item, or failing that its field, or else the whole expression."""
    if not spans or len(text) > MAX_LENGTH:
        return 0, len(text)
    start, end = spans[0][0], spans[-1][1]
    if fault.field == "timezone":
        return spans[0]
    if dialect.wrapper and text[start:].lower().startswith(dialect.wrapper + "("):
        inside = re.compile(r"\S+").finditer(text, start + len(dialect.wrapper) + 1, end - 1)
        spans = [word.span() for word in inside]
    elif "TZ=" in text[start : spans[0][1]].upper():
        spans = spans[1:]
    names = [FIELD_NAMES.get(unit, unit) for unit in dialect.units.get(len(spans), ())]
    if fault.field in names:
        start, end = spans[names.index(fault.field)]
    if fault.item:
        item = re.compile(rf"(?<![^\s,+(]){re.escape(fault.item)}(?![^\s,)])", re.IGNORECASE)
        if found := item.search(text, start, end):
            return found.span()
    return start, end

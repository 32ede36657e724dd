"""From a reader's bare fault to the error that users see, with its place in their text."""

from __future__ import annotations

import re

from cronroute.errors import InvalidCron
from cronroute.schedule.parse.dialects import DIALECTS, STANDARD, Dialect
from cronroute.schedule.parse.faults import FIELD_NAMES, Fault
from cronroute.schedule.parse.fields import READERS
from cronroute.schedule.parse.parser import MAX_LENGTH
from cronroute.schedule.parse.reader import has_hashed_field, read_part
from cronroute.schedule.text import quote
from cronroute.schedule.zones import is_zone_name

Span = tuple[int, int]


def explain(text: str, dialect: Dialect, fault: Fault) -> InvalidCron:
    """The reader's own fault, unless the text is a known kind of near miss."""
    spans = [word.span() for word in re.finditer(r"\S+", text[: MAX_LENGTH + 1])]
    words = [text[start:end] for start, end in spans]
    count = _count_fields(words, dialect)
    # Whatever follows the fields is left out of the message: a command may hold a secret.
    shown = text.strip() if count >= len(words) else " ".join(words[:count]) + " ..."
    if len(text) > MAX_LENGTH:
        shown = " ".join(words[:count])
    elif misplaced := _misplaced_zone(words, spans, dialect):
        shown, fault = text.strip(), misplaced
    elif fault.span:  # @every and @at know their own place
        end = fault.span[1] if fault.field else fault.span[0]
        shown = text[:end].strip() + (" ..." if text[end:].strip() else "")
    elif count >= len(words):
        fault = _near_miss(text.strip(), len(words), dialect, fault)
    elif words[count] in ("-", ",", "/"):
        shown = " ".join(words[: count + 1]) + " ..."
        fault = Fault("a field has spaces in it", "remove them", span=spans[count])
    elif count == len(words) - 1 and count + 1 in _sizes(dialect) and words[count].isalpha():
        shown, fault = text.strip(), _adding(fault, "If the last word is a command, remove it")
    else:
        rest = spans[count][0], spans[-1][1]
        words, spans = words[:count], spans[:count]
        fault = _fault_in(" ".join(words), dialect) or Fault(
            "a command or a comment follows its fields", "remove that", span=rest
        )
    return InvalidCron(
        f"Invalid cron expression {quote(shown)}: {fault}.",
        field=fault.field,
        span=fault.span or _locate(fault, text, spans, dialect),
        hint=fault.hint,
    )


def _sizes(dialect: Dialect) -> list[int]:
    return [len(layout.split()) for layout in dialect.layouts]


def _adding(fault: Fault, advice: str) -> Fault:
    return Fault(fault.problem, f"{fault.hint}. {advice}", fault.field, fault.item)


def _fault_in(text: str, dialect: Dialect) -> Fault | None:
    try:
        read_part(text, dialect, "any seed" if has_hashed_field(text) else None)
    except Fault as fault:
        return fault
    return None


def _misplaced_zone(words: list[str], spans: list[Span], dialect: Dialect) -> Fault | None:
    """A zone's name before or after an expression that is otherwise fine."""
    for index, others in ((-1, words[:-1]), (0, words[1:])) if words[1:] else ():
        name = words[index].rpartition("=")[2].strip("()[]'\"")
        if not _fault_in(" ".join(others), dialect) and is_zone_name(name):
            hint = f"pass timezone={name!r}"
            if "TZ=" in dialect.syntax:
                hint = f"start the expression with CRON_TZ={name}, or {hint}"
            return Fault("a time zone can't go there", hint, "timezone", span=spans[index])
    return None


def _near_miss(text: str, count: int, dialect: Dialect, fault: Fault) -> Fault:
    if text[:1] in ("'", '"', "`") and text[0] == text[-1]:
        return Fault("it is in quotes", "remove them")
    if text.lower().startswith("rate("):
        rate = re.match(r"rate\(\s*([0-9]{1,6})\s*([mhd])", text.lower())
        length, unit = rate.groups() if rate else ("5", "m")
        interval = f"{int(length) * 24}h" if unit == "d" else length + unit
        return Fault(
            "rate(...) counts from when its rule was made, which the text doesn't say",
            f"write @every {interval} in the standard dialect, or give the rule a cron(...)",
        )
    if text.lower().startswith("at("):
        return Fault("at(...) isn't cron", "write @at 2027-01-04T09:00 in the standard dialect")
    # Suggest another dialect where the text's shape, and not a slip, points to it.
    others = [
        f"dialect={name!r}"
        for name, other in DIALECTS.items()
        if (count not in _sizes(dialect) or ("?" in text and other.one_day_field))
        and other is not dialect
        and not _fault_in(text, other)
    ]
    if others and "dialect=" not in str(fault):
        return _adding(fault, f"It is valid with {' or '.join(others[:2])}")
    if count == 6 and text.split()[5][:4].isdigit() and not _fault_in(f"0 {text}", dialect):
        return _adding(fault, "A year needs seven fields, with seconds first")
    return fault


def _count_fields(words: list[str], dialect: Dialect) -> int:
    """How many of the words come before what looks like a crontab line's command."""
    first = 1 if words and "TZ=" in words[0].upper() else 0
    if first < len(words) and words[first][0] == "@":
        return first + 1
    weekday_names = READERS[STANDARD]["weekday"].names
    fewest = first + _sizes(dialect)[0]
    for index, word in enumerate(words[fewest:], fewest):
        named = word[:3].upper() in weekday_names or word.upper().rstrip("01234567") == "L"
        is_field = named or word[0] in "0123456789*?+)" or has_hashed_field(word)
        if not is_field or not {*word}.isdisjoint(".:=_@"):
            return index
    return len(words)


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
    for layout in map(str.split, dialect.layouts):
        names = [FIELD_NAMES.get(unit, unit) for unit in layout]
        if len(names) == len(spans) and fault.field in names:
            start, end = spans[names.index(fault.field)]
    if fault.item:
        item = re.compile(rf"(?<![^\s,+(]){re.escape(fault.item)}(?![^\s,)])", re.IGNORECASE)
        if found := item.search(text, start, end):
            return found.span()
    return start, end

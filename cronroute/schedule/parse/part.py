"""Reading any form but a list, once a hash of the seed has picked the value of each `H`."""

from cronroute.schedule.parse.dialects import STANDARD, Dialect
from cronroute.schedule.parse.fields import Fault, FieldReader, readers_of
from cronroute.schedule.parse.form import Form
from cronroute.schedule.parse.parser import by_unit, read_fields, unwrap

# What a bare H picks from, where that isn't the whole field. Every month has days 1-28, and
# weekday 7 would give Sunday a second chance.
_HIGHEST = {"day": 28, "weekday": 6}


def read_part(text: str, dialect: Dialect, seed: str | None) -> Form:
    """Any form but a list. It raises a bare Fault."""
    if dialect is STANDARD:
        if "@" in text and ("@every" in text.lower() or "@at" in text.lower()):
            from cronroute.schedule.parse.timed import read_timed

            if form := read_timed(text):
                return form
        if seed is not None:
            text = _pick_values(text, seed)
    return read_fields(text, dialect)


def has_hashed_field(text: str) -> bool:
    """Whether the text has an H item, as opposed to the H in THU or in `@every 2 h`."""
    if "H" not in text and "h" not in text:
        return False
    return any(
        item == "H" or item.startswith(("H(", "H/"))
        for part in text.upper().split(";")
        if "@" not in part
        for item in part.replace(",", " ").replace("+", " ").split()
    )


def _pick_values(text: str, seed: str) -> str:
    """The expression with the picked values in place of each H item."""
    words, zone = unwrap(text, STANDARD)
    picked = text.split()[:1] if zone else []
    fields = by_unit(words, STANDARD)
    # After a ?, a weekday's number could be Quartz's. One that is picked here can't be.
    if fields["day"] == "?" and not any(map(str.isdigit, fields["weekday"].partition("/")[0])):
        fields["day"] = "*"
    _check_one_day_field(fields)
    for unit, word in fields.items():
        reader = readers_of(STANDARD)[unit]
        items = (
            _pick(item, reader, seed) if item.startswith(("H", "h")) else item
            for item in word.removeprefix("+").split(",")
        )
        picked.append("+" * word.startswith("+") + ",".join(items))
    return " ".join(picked)


def _check_one_day_field(fields: dict[str, str]) -> None:
    """H is the mark of Jenkins, which needs both day fields to hold, where cron needs either."""
    day, weekday = fields["day"], fields["weekday"]
    if day in ("*", "?") or weekday in ("*", "?") or weekday[0] == "+":
        return

    def with_days(day: str, weekday: str) -> str:
        return " ".join((fields | {"day": day, "weekday": weekday}).values())

    both = f"{with_days(day, '+' + weekday)} (the first Monday is MON#1)"
    weeks, reader = ["1-7", "8-14", "15-21", "22-28", "29-31"], readers_of(STANDARD)["weekday"]
    if day in weeks and weekday.upper() in reader.numbers:
        name = reader.names[reader.numbers[weekday.upper()] % 7]
        both = with_days("*", f"{name}#{weeks.index(day) + 1}")
    either = f"{with_days(day, '*')}; {with_days('*', weekday)}"
    raise Fault(
        "with H, two day fields could mean both, as in Jenkins, or either, as in cron",
        f"for both, write {both}. For either, write {either}",
        "day-of-week",
    )


def _pick(typed: str, reader: FieldReader, seed: str) -> str:
    from hashlib import sha256  # slow to import

    base, slash, _ = typed.upper().partition("/")
    if not typed.isascii() or not (base == "H" or (base[:2] == "H(" and base[-1] == ")")):
        raise reader.refuse(typed, "is not a hashed value", "write H, H(0-7), H/15 or H(0-29)/10")
    if reader.unit == "year":
        raise reader.refuse(typed, "can't pick a year", "write the year")
    first, last = reader.low, _HIGHEST.get(reader.unit, reader.high)
    if base != "H":
        first, last = _bounds(base[2:-1], typed, reader)
    size = last - first + 1
    # Changing anything in this hash would move every user's runs.
    digest = sha256(f"{reader.unit}:{seed}".encode(errors="surrogatepass")).digest()
    number = int.from_bytes(digest[:8], "big")
    if not slash:
        return str(first + number % size)
    step = reader.step(typed)
    if step > size:
        problem = f"has a step longer than its range, {first}-{last}"
        raise reader.refuse(typed, problem, f"use a step of at most {size}")
    first += number % step
    return f"{first}-{last}/{step}" if first + step <= last else str(first)


def _bounds(inside: str, typed: str, reader: FieldReader) -> tuple[int, int]:
    start, dash, end = inside.partition("-")
    if not dash:
        raise reader.refuse(typed, "needs a range in its brackets", "write a range, as in H(1-5)")
    first, last = reader.number(start, typed), reader.number(end, typed)
    if reader.unit == "weekday" and last == 0 < first:  # SAT-SUN
        last = 7
    if first > last:
        raise reader.refuse(typed, "runs backward", "write the lower value first")
    if reader.unit == "day":
        if first > 28:
            raise reader.refuse(typed, "has no day that every month has", "stay within 1-28")
        last = min(last, 28)
    return first, last

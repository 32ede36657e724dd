"""Reading one field of an expression into a set of bits."""

from cronroute.errors import InvalidCron
from cronroute.schedule.bits import span
from cronroute.schedule.memo import Memo, remembered
from cronroute.schedule.parse.dialects import STANDARD, Dialect
from cronroute.schedule.search.changes import DAY
from cronroute.schedule.search.months import (
    ALL_WEEKDAYS,
    FINAL,
    LAST,
    NEAREST,
    SATURDAY,
    day_picks,
    month_picks,
    weekday_picks,
)
from cronroute.schedule.search.pattern import Field
from cronroute.schedule.text import quote

UNITS = ("second", "minute", "hour", "day", "month", "weekday", "year")
FIELD_NAMES = {"day": "day-of-month", "weekday": "day-of-week"}
FIRST_YEAR = 1970
NAMES = {
    "month": "JANUARY FEBRUARY MARCH APRIL MAY JUNE "
    "JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER",
    "weekday": "SUNDAY MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY",
}
PICKERS = {"day": day_picks, "month": month_picks, "weekday": weekday_picks}
SECONDS_IN = {"second": 1, "minute": 60, "hour": 3600, "day": DAY, "week": 7 * DAY}
# A step starts again with its field, so it stays even only if it divides the field. Each such
# length in seconds gives the step in its largest unit: 7200 is `(2, "hour")`.
EVEN_STEPS = {
    count * SECONDS_IN[unit]: (count, unit)
    for unit, size in {"second": 60, "minute": 60, "hour": 24, "day": 1, "week": 1}.items()
    for count in range(1, size + 1)
    if size % count == 0
}


class Fault(InvalidCron):
    """What is wrong and how to fix it. `explain` adds the expression around it.

    `item` is the text at fault, for finding it in the expression.
    """

    def __init__(
        self,
        problem: str,
        hint: str,
        field: str | None = None,
        item: str | None = None,
        span: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(f"{problem}: {hint}", field=field, span=span, hint=hint)
        self.problem, self.item = problem, item


class FieldReader:
    """Reads one unit's field in one dialect."""

    def __init__(self, unit: str, dialect: Dialect) -> None:
        self.unit, self.dialect = unit, dialect
        self.low, self.high = {
            "hour": (0, 23),
            "day": (1, 31),
            "month": (1, 12),
            "weekday": (dialect.sunday, 7),
            "year": (FIRST_YEAR, dialect.last_year),
        }.get(unit, (0, 59))
        self.size = 7 if unit == "weekday" else self.high - self.low + 1
        self.longest_step = self.size if dialect.whole_steps else self.size - 1
        if dialect.steps_to_highest and unit != "year":
            self.longest_step = self.high
        full_names = NAMES.get(unit, "").split()
        self.names = tuple(name[:3] for name in full_names)
        self.numbers = {
            spelling: number
            for number, name in enumerate(full_names, self.low)
            for spelling in (name, name[:3])
        }
        self.numbers |= {str(n): n for n in range(self.low, min(self.high, 59) + 1)}
        self.is_day = unit in ("day", "weekday")
        self.picker = PICKERS.get(unit)
        self.item_bits = remembered(self.read_item)
        self.fields = Memo(self.read, 16_384)

    def refuse(self, text: str, problem: str, hint: str) -> Fault:
        name = FIELD_NAMES.get(self.unit, self.unit)
        return Fault(f"in the {name} field, {quote(text, 30)} {problem}", hint, name, text)

    def require(self, syntax: str, text: str) -> None:
        if syntax not in self.dialect.syntax:
            problem = f"is not something the {self.dialect.name} dialect has"
            hint = "write *" if syntax == "?" else "use plain values, or the standard dialect"
            raise self.refuse(text, problem, hint)

    def read(self, text: str) -> Field:
        field = Field()
        field.starred = text[0] in "*/"
        if self.is_day:
            text, field.suffices = self.read_day_marks(text)
        bits = 0
        for item in text.split(","):
            if not item:
                raise self.refuse(
                    text, "has an empty item", "write a list as 1,2,3, with no spaces"
                )
            bits |= self.item_bits(item)
        if self.dialect is not STANDARD and "," in text:
            self.check_listable(text, text.split(","))
        if self.picker is not None:
            field.picks = self.picker(bits)
        field.bits = bits
        field.entry = bits.bit_length() - 1, (bits & -bits).bit_length() - 1
        return field

    def read_day_marks(self, text: str) -> tuple[str, bool]:
        """A day field without its `?` or `+`, and whether it combines with the other by OR."""
        if text == "?":
            self.require("?", text)
            return "*", False
        if text[0] == "+" and self.unit == "weekday":
            self.require("+", text)
            return text[1:] or text, False
        return text, text[0] != "*" if self.dialect.star_means_and else text != "*"

    def check_listable(self, text: str, items: list[str]) -> None:
        kinds = {self.term(item.upper())[0] or ("*" if item == "*" else "") for item in items}
        plain_with_term = self.unit == "weekday" and "" in kinds and kinds - {"", "*"}
        if plain_with_term or not kinds - {""} <= self.dialect.listable:
            problem = f"can't be a list in the {self.dialect.name} dialect"
            raise self.refuse(text, problem, "*, L, W and # stand alone")

    def read_item(self, typed: str) -> int:
        if not typed.isascii():
            raise self.refuse(typed, "is not plain ASCII", "retype its digits, dashes and stars")
        item = typed.upper()
        if item == "H" or item.startswith(("H(", "H/")):  # with a seed, these are gone by now
            if self.dialect is STANDARD:
                hint = "write a number in place of H, or give a seed, such as the job's name"
                raise self.refuse(item, "picks a value from a seed, and there is none", hint)
            self.require("H", item)
        if "~" in item or item == "R" or item.startswith(("R(", "R/")):
            raise self.refuse(item, "picks a value at random", self.hashed_for_random(item))
        if self.is_day and (term := self.term(item))[0]:
            self.require(term[0], item)
            return 1 << term[1]
        bits = self.read_range(item)
        if self.unit == "weekday":
            bits >>= self.dialect.sunday
            return (bits | bits >> 7) & ALL_WEEKDAYS
        return bits

    def hashed_for_random(self, item: str) -> str:
        """What to write for OpenBSD's `0~30` or croniter's `R(0-30)`."""
        base, slash, step = item[:30].partition("/")
        first, tilde, last = base.partition("~")
        bounds = f"{first or self.low}-{last or self.high}" if first or last else ""
        hashed = (f"H({bounds})" if bounds else "H") if tilde else "H" + base[1:]
        hint = f"write {hashed}{slash}{step} for a pick that stays the same"
        hint += "" if self.dialect is STANDARD else ", in the standard dialect"
        return hint + (f", or {bounds} for the whole range" if first and last else "")

    def read_range(self, item: str) -> int:
        dialect = self.dialect
        base, slash, _ = item.partition("/")
        step = self.step(item) if slash else 1
        if base in ("*", ""):
            return span(self.low, self.low + self.size - 1, step)
        start, dash, end = base.partition("-")
        first = self.number(start, item)
        if not dash:
            if not slash:
                return 1 << first
            top = dialect.last_weekday if self.unit == "weekday" else self.high
            return span(first if first <= top else self.low, top, step)
        last = self.number(end, item)
        if self.unit == "weekday" and last == 0 < first and dialect.sunday_ends_range:
            last = 7
        if first - last in (0, self.size) and not dialect.equal_ends and self.unit != "year":
            raise self.refuse(
                item, f"is every {self.unit} to {dialect.name}", f"write {start} or *"
            )
        if first <= last:
            return span(first, last, step)
        if self.unit == "year":
            raise self.refuse(item, "runs backward", f"write {last}-{first}")
        values = [(n - self.low) % self.size + self.low for n in range(first, last + self.size + 1)]
        if dialect.wraps_with_step if slash else dialect.wraps:
            return sum(1 << value for value in set(values[::step]))
        raise self.refuse(item, "runs backward", f"write {self.unwrapped(values, step, start)}")

    def unwrapped(self, values: list[int], step: int, start: str) -> str:
        """A list that says what a reversed range was meant to."""
        words = [self.names[n - self.low] if start.isalpha() else str(n) for n in values]
        if step > 1:
            return ",".join(words[::step])
        turn = values.index(self.low)
        halves = [half for half in (words[:turn], words[turn:]) if half]
        return ",".join(f"{half[0]}-{half[-1]}" if half[1:] else half[0] for half in halves)

    def step(self, item: str) -> int:
        base, _, text = item.partition("/")
        name = self.dialect.name
        if not text.isdigit() or int(text) == 0:
            raise self.refuse(
                item, "needs a whole number above 0 after the slash", "write a step as in */5"
            )
        if not base and not self.dialect.bare_steps:
            raise self.refuse(item, "has nothing before the slash", f"write *{item[:10]}")
        if self.unit == "weekday" and not self.dialect.weekday_steps:
            raise self.refuse(item, f"has a step, which {name} doesn't take here", "list the days")
        if base[:1].isalpha() and not self.dialect.named_steps:
            raise self.refuse(
                item, f"has a step after a name, which {name} may ignore", "list the values"
            )
        if int(text) > self.size:
            hint = f"use a step of at most {self.longest_step}, or step the next larger field"
            if self.dialect is STANDARD and self.unit in ("second", "minute", "hour", "day"):
                start = " from 2027-01-04T09:00" * (self.unit == "day")
                hint = f"write @every {text[:10]}{self.unit[0]}{start}, {hint}"
            problem = f"would not run every {text[:10]} {self.unit}s"
            problem += ", as a step starts again with its field"
            raise self.refuse(item, problem, hint)
        if int(text) > self.longest_step:
            only = self.low if base in ("*", "") else base.partition("-")[0]
            problem = f"has too long a step, as {name} takes at most {self.longest_step} here"
            raise self.refuse(item, problem, f"write {only}, which means the same")
        return int(text)

    def number(self, text: str, item: str) -> int:
        if text in self.numbers:
            return self.numbers[text]
        number = int(text) if text.isdigit() else None
        if number is not None and self.low <= number <= self.high:
            return number
        if item[0] == "*" and item[1:].isdigit():
            raise self.refuse(item, "has no slash", f"write */{item[1:10]}")
        if text == "?":
            raise self.refuse(item, "can only stand alone, in a day field", "write *")
        if number == 0 and self.unit == "weekday":  # taking 7 instead would give a Saturday
            problem = f"is out of range, as {self.dialect.name} counts from 1 for Sunday"
            raise self.refuse(item, problem, "write SUN, and other weekdays by name too")
        allowed = f"{self.low}-{self.high}"
        if self.names:
            allowed += f" or {self.names[0]}-{self.names[-1]}"
        fault = "is not a value, range or step" if number is None else "is out of range"
        raise self.refuse(item, fault, f"use {allowed}")

    def term(self, item: str) -> tuple[str, int]:
        """The kind and the bit of a calendar term. Any other item has no kind."""
        if self.unit == "day" and ("L" in item or "W" in item):
            return self.day_term(item)
        if self.unit == "weekday" and ("L" in item or "#" in item):
            return self.weekday_term(item)
        return "", 0

    def day_term(self, item: str) -> tuple[str, int]:
        if item[0] == "W" and "Wn" in self.dialect.syntax:
            item = item[1:] + "W"
        base = item.removesuffix("W")
        suffix, nearest = ("", 0) if base == item else ("W", NEAREST)
        if base == "L":
            return "L" + suffix, LAST + nearest
        if base[:2] == "L-" and base[2:].isdigit() and int(base[2:]) <= 30:
            return "L-n" + suffix, LAST + nearest + int(base[2:])
        if base.isdigit():
            if self.number(base, item) > self.dialect.last_nearest:
                why = f"means something else in a short month to {self.dialect.name}"
                raise self.refuse(item, why, "use the standard dialect, which has LW")
            return "nW", NEAREST + int(base)
        raise self.refuse(item, "is not a calendar term", "write L, L-1 to L-30, LW, or 1W to 31W")

    def weekday_term(self, item: str) -> tuple[str, int]:
        if item == "L":
            if "L=SAT" not in self.dialect.syntax:
                raise self.refuse(item, "needs a weekday", "write FRIL for the last Friday, or SAT")
            return "L=SAT", SATURDAY
        if item[0] == "L" and "Ld" in self.dialect.syntax:
            item = item[1:] + "L"
        day, sign, nth = item.partition("#")
        if not sign:
            day, nth = item[:-1], item[-1]
        if not day.isalnum() or day[0] == "L" or nth not in ("1", "2", "3", "4", "5", "L"):
            hint = "write one weekday and then L or #1 to #5, as in FRI#2"
            raise self.refuse(item, "is not a calendar term", hint)
        weekday = (self.number(day, item) - self.dialect.sunday) % 7
        return ("dL", FINAL + weekday) if nth == "L" else ("d#n", 7 * int(nth) + weekday)


@remembered
def readers_of(dialect: Dialect) -> dict[str, FieldReader]:
    """The reader of each unit's field."""
    return {unit: FieldReader(unit, dialect) for unit in UNITS}

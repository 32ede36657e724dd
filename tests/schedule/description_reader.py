"""Reads an English description back into values, as a careful person would.

It shares no code with the package, and fails on any text that it doesn't understand.
"""

import re
from itertools import product

WEEKDAYS = "sunday monday tuesday wednesday thursday friday saturday".split()  # noqa: SIM905
MONTHS = (  # noqa: SIM905
    "- january february march april may june july august september october november december"
).split()
ORDINALS = ["-", "first", "second", "third", "fourth", "fifth"]
DAY = 86400
UNITS = {"second": 1, "minute": 60, "hour": 3600}

TIME = r"\d\d:\d\d(?::\d\d)?(?: [ap]m)?"
DATE = r"\d+(?:st|nd|rd|th)"
WINDOW = rf"between {TIME} and {TIME}"
WEEKDAY, MONTH = f"(?:{'|'.join(WEEKDAYS)})", f"(?:{'|'.join(MONTHS[1:])})"


def several(item):
    return rf"{item}(?:(?:, \.\.\., |, | and | through ){item})*"


class Text:
    def __init__(self, text):
        self.rest = text.lower()

    def take(self, pattern):
        found = re.match(pattern, self.rest)
        if found:
            self.rest = self.rest[found.end() :]
        return found


def read(description):
    """The seconds of the day, days, weekdays, months and years; None where nothing is said."""
    text = Text(description)
    times = _times(text)
    text.take(",? ")
    meaning = _days(text)
    if joiner := text.take(", (or|but only) "):
        other = _days(text)
        assert meaning["days"] and other["weekdays"] and not other["days"]
        # After "or", a limit that only one side names would hold for only that side.
        for field in ("months", "years"):
            assert other[field] == (meaning[field] if joiner[1] == "or" else None)
        meaning["weekdays"] = other["weekdays"]
    assert not text.rest, text.rest
    return meaning | {"times": times, "either": bool(joiner) and joiner[1] == "or"}


def _days(text):
    meaning = dict.fromkeys(["days", "weekdays", "months", "years"])
    if found := text.take(rf"every year on ({MONTH}) (\d+)"):
        return meaning | {"days": {int(found[2])}, "months": {MONTHS.index(found[1])}}
    text.months_named = []  # by each item, or None for "of the month"
    if not text.take("every day"):
        meaning["days"] = _joined(text, _dates)
        meaning["weekdays"] = None if meaning["days"] else _joined(text, _weekdays)
    assert len(set(text.months_named)) <= 1, "the items are in different months"
    months = text.months_named[0] if text.months_named else None
    if found := text.take(rf" ?(?:in|from) ({several(MONTH)})"):
        assert not months
        months = found[1]
    meaning["months"] = months and _values(months, MONTHS.index, range(1, 13))
    if found := text.take(rf" ?(?:in|from) ({several('[0-9]{4}')})"):
        meaning["years"] = _values(found[1])
    return meaning


def _times(text):
    listed = set()
    if found := text.take(rf"at ({several(TIME)})"):
        listed = set(map(_seconds, re.findall(TIME, found[1])))
        if not text.take(" and "):
            return listed
    numbers = several(r"\d+")
    said = {}
    paces = []
    while found := text.take(
        rf"(?:, )?(?:every (?:(\d+) )?(second|minute|hour)s?|at ({numbers}) (second|minute)s? past"
        rf" the (?:minute|hour)|during minutes? ({numbers}) of the hour)"
    ):
        if found[2]:
            step, size = int(found[1] or 1), 24 if found[2] == "hour" else 60
            paces.append((step, size, step * UNITS[found[2]]))
            said[found[2]] = range(0, size, step)
        else:
            said[found[4] or "minute"] = _values(found[3] or found[5])
    windows = _windows(text)
    if windows and len(said) == len(paces) == 1:  # "every 7 minutes, between 09:00 and 09:56"
        pace = paces[0][2]
        assert all((last - first) % pace == 0 for first, last in windows)
        return listed | {t % DAY for first, last in windows for t in range(first, last + 1, pace)}
    assert all(size % step == 0 for step, size, _ in paces), "an uneven step is not 'every'"
    # A smaller unit that goes unsaid is 0; a larger one is any.
    minutes = said.get("minute", range(60) if "second" in said and "hour" not in said else [0])
    grid = product(said.get("hour", range(24)), minutes, said.get("second", [0]))
    times = {h * 3600 + m * 60 + s for h, m, s in grid}
    assert all(first in times and last % DAY in times for first, last in windows)
    if windows:
        times &= {t % DAY for first, last in windows for t in range(first, last + 1)}
    return listed | times


def _windows(text):
    found = text.take(rf",? ({several(WINDOW)})")
    if not found:
        return []
    ends = list(map(_seconds, re.findall(TIME, found[1])))
    firsts, lasts = ends[::2], ends[1::2]
    if "..." in found[1]:
        firsts, lasts = _continued(firsts), _continued(lasts)
    # Past midnight, "on Fridays" wouldn't say whether Saturday's small hours count.
    assert not text.rest or all(map(int.__le__, firsts, lasts))
    return [(a, b + DAY * (b < a)) for a, b in zip(firsts, lasts, strict=True)]


def _seconds(time):
    hour, minute, second, *_ = [*map(int, re.findall(r"\d+", time)), 0]
    if time.endswith("m"):
        assert 1 <= hour <= 12
        hour = hour % 12 + (12 if time.endswith("pm") else 0)
    return hour * 3600 + minute * 60 + second


def _continued(values):
    first, second, third, last = values
    assert third - second == second - first
    assert (last - first) % (second - first) == 0
    return range(first, last + 1, second - first)


def _values(text, number=int, wheel=range(3000)):
    items = re.split(", | and ", text)
    if "..." in items:
        return set(_continued([number(item) for item in items if item != "..."]))
    values = set()
    for item in items:
        first, _, last = item.partition(" through ")
        twice = [*wheel, *wheel]
        start = twice.index(number(first))
        values.update(twice[start : twice.index(number(last or first), start) + 1])
    return values


def _joined(text, item):
    values = item(text)
    while values:
        before = text.rest
        if not (text.take(", | and ") and (more := item(text))):
            text.rest = before
            break
        values |= more
    return values


def _date(ordinal):
    number = int(ordinal[:-2])
    suffix = "th" if 4 <= number <= 20 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    assert ordinal.endswith(suffix)
    return number


def _take_in_month(text, pattern):
    found = text.take(rf"{pattern} of (?:the month|(?P<months>{several(MONTH)}))")
    if found:
        text.months_named.append(found["months"])
    return found


def _dates(text):
    if found := _take_in_month(text, rf"on the ({several(DATE)})"):
        return _values(found[1], _date)
    if found := _take_in_month(text, rf"from the ({DATE}) through the ({DATE})"):
        return set(range(_date(found[1]), _date(found[2]) + 1))
    if found := _take_in_month(text, "on (odd|even)-numbered days"):
        return set(range(1 if found[1] == "odd" else 2, 32, 2))
    for pattern, term in [
        ("on the last day", "L"),
        ("on the last weekday", "LW"),
        ("on the first weekday", "1W"),
        (r"on the weekday nearest the (\d+)(?:st|nd|rd|th)", r"\1W"),
        ("on the weekday nearest 1 day before the last day", "L-1W"),
        (r"on the weekday nearest ([2-9]|\d\d) days before the last day", r"L-\1W"),
        ("1 day before the last day", "L-1"),
        (r"([2-9]|\d\d) days before the last day", r"L-\1"),
    ]:
        if found := _take_in_month(text, pattern):
            return {found.expand(term)}
    return None


def _weekdays(text):
    if found := text.take(rf"on ({several(WEEKDAY + 's')})|({WEEKDAY} through {WEEKDAY})"):
        text.months_named.append(None)
        return _values((found[1] or found[2]).replace("days", "day"), WEEKDAYS.index, range(7))
    if found := _take_in_month(text, rf"on the (\w+) ({WEEKDAY})"):
        suffix = "L" if found[1] == "last" else f"#{ORDINALS.index(found[1])}"
        return {f"{WEEKDAYS.index(found[2])}{suffix}"}
    return None

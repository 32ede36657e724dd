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
UNITS = {"second": 1, "minute": 60, "hour": 3600}

TIME = r"\d\d:\d\d(?::\d\d)?(?: [ap]m)?"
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
    meaning = {"times": _times(text), "either": False}
    meaning |= dict.fromkeys(["days", "weekdays", "months", "years"])
    while text.rest:
        assert text.take(", "), text.rest
        if found := text.take(rf"(?:only in )?({several(MONTH)})"):
            field, values = "months", _values(found[1], MONTHS.index, range(1, 13))
        elif found := text.take(rf"(?:only in )?({several('[0-9]{4}')})"):
            field, values = "years", _values(found[1])
        elif values := _joined(text, _dates):
            field = "days"
        else:
            joiner = text.take("(or|only) ")
            assert joiner or not meaning["days"], "two day fields need 'or' or 'only'"
            meaning["either"] = bool(joiner) and joiner[1] == "or"
            field, values = "weekdays", _joined(text, _weekdays)
        assert values, text.rest
        assert meaning[field] is None
        meaning[field] = values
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
        rf" the (?:minute|hour)|during minute ({numbers}) of the hour)"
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
        return listed | {t for first, last in windows for t in range(first, last + 1, pace)}
    assert all(size % step == 0 for step, size, _ in paces), "an uneven step is not 'every'"
    # A smaller unit that goes unsaid is 0; a larger one is any.
    minutes = said.get("minute", range(60) if "second" in said and "hour" not in said else [0])
    grid = product(said.get("hour", range(24)), minutes, said.get("second", [0]))
    times = {h * 3600 + m * 60 + s for h, m, s in grid}
    assert all(first in times and last in times for first, last in windows)
    if windows:
        times &= {t for first, last in windows for t in range(first, last + 1)}
    return listed | times


def _windows(text):
    found = text.take(rf",? ({several(WINDOW)})")
    if not found:
        return []
    ends = list(map(_seconds, re.findall(TIME, found[1])))
    firsts, lasts = ends[::2], ends[1::2]
    if "..." in found[1]:
        firsts, lasts = _continued(firsts), _continued(lasts)
    return list(zip(firsts, lasts, strict=True))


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


def _dates(text):
    if found := text.take(rf"on day ({several('[0-9]+')}) of the month"):
        return _values(found[1])
    if found := text.take(r"between day (\d+) and (\d+) of the month"):
        return set(range(int(found[1]), int(found[2]) + 1))
    for pattern, term in [
        ("on the last day", "L"),
        ("on the last weekday", "LW"),
        ("on the first weekday", "1W"),
        (r"on the weekday nearest day (\d+)", r"\1W"),
        ("on the weekday nearest 1 day before the last day", "L-1W"),
        (r"on the weekday nearest ([2-9]|\d\d) days before the last day", r"L-\1W"),
        ("1 day before the last day", "L-1"),
        (r"([2-9]|\d\d) days before the last day", r"L-\1"),
    ]:
        if found := text.take(f"{pattern} of the month"):
            return {found.expand(term)}
    return None


def _weekdays(text):
    if found := text.take(rf"(?:on )?({several(WEEKDAY)})"):
        return _values(found[1], WEEKDAYS.index, range(7))
    if found := text.take(rf"on the (\w+) ({WEEKDAY}) of the month"):
        suffix = "L" if found[1] == "last" else f"#{ORDINALS.index(found[1])}"
        return {f"{WEEKDAYS.index(found[2])}{suffix}"}
    return None

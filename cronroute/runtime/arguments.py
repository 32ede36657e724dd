"""Reads the durations and counts that options take."""

import math
import re
from datetime import timedelta

from cronroute.errors import ValidationError

Duration = float | timedelta | str

_UNITS = {
    name: seconds
    for seconds, names in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_NUMBER = r"[0-9]+(?:\.[0-9]+)?|\.[0-9]+"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)[\s,]*")
_LONGEST_TEXT = 100
_LONGEST_DURATION = 1000 * 366 * 86400


def seconds(value: Duration, option: str, *, allow_zero: bool = True) -> float:
    """A duration in seconds, from a number, a timedelta or text such as "1h30m"."""
    if isinstance(value, timedelta):
        total = value.total_seconds()
    elif isinstance(value, str) and len(value) <= _LONGEST_TEXT:
        total = _read(value.strip().lower())
    elif isinstance(value, int | float) and not isinstance(value, bool):
        total = value
    else:
        total = math.nan
    if not 0 <= total < math.inf:
        raise ValidationError(
            f"{option}={value!r:.60} is not a duration. Give seconds (not negative), a timedelta,"
            " or text such as '30s' or '1h30m' (units: ms, s, m, h, d, w)."
        )
    if total > _LONGEST_DURATION:
        raise ValidationError(f"{option}={value!r:.60} is too long: the limit is 1,000 years.")
    if total == 0 and not allow_zero:
        raise ValidationError(f"{option} must be longer than 0 seconds.")
    return total


def _read(text: str) -> float:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    # "1,5h" is a decimal comma, not a list: it leaves "1," over and is refused.
    if not text or _PART.sub("", text):
        return math.nan
    return sum(float(number) * _UNITS.get(unit, math.nan) for number, unit in _PART.findall(text))


def count(value: int, option: str, *, least: int = 1) -> int:
    """The value, if it is a whole number from `least` up. `option` names it in the error."""
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ValidationError(
            f"{option} must be a whole number from {least} up, not {value!r:.60}."
        )
    return value

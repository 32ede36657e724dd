"""Reads the times that people type, on the command line and in requests."""

import re
from datetime import UTC, datetime, timedelta, tzinfo

from cronroute import ValidationError
from cronroute.schedule import quote

_WEEKDAYS = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")
_DAYS_FROM_TODAY = {"YESTERDAY": -1, "TODAY": 0}


def read_time(text: str, option: str, zone: tzinfo | None) -> datetime:
    """The time that `text` names, in `zone`. See `read_time_as_typed`."""
    zone = zone or UTC
    moment = read_time_as_typed(text, option, zone)
    return moment.astimezone(zone) if moment.tzinfo else moment.replace(tzinfo=zone)


def read_time_as_typed(text: str, option: str, *zones: tzinfo) -> datetime:
    """Read ISO 8601, Unix seconds, "now", or a time as the commands print it.

    Args:
        text: What was typed.
        option: What to call it in an error.
        zones: Those whose abbreviations, such as CET, it may end with. "today" and "yesterday" are
            days in the first of them.

    Returns:
        A naive datetime if the text has neither an offset nor a zone.

    Raises:
        ValidationError: It is no time from 1970 to 2199.
    """
    typed = " ".join(text.upper().split())
    if typed == "NOW":
        return datetime.now(UTC)
    word, _, rest = typed.partition(" ")
    if zones and word in _DAYS_FROM_TODAY:
        day = datetime.now(zones[0]).date() + timedelta(_DAYS_FROM_TODAY[word])
        typed = f"{day} {rest}".strip()
    if re.fullmatch(r"@?\d{9,10}(\.\d+)?", typed):
        return datetime.fromtimestamp(float(typed.lstrip("@")), UTC)
    weekday = typed[:3] if re.match(rf"({'|'.join(_WEEKDAYS)}),? ", typed) else None
    typed = typed.partition(" ")[2] if weekday else typed
    typed = re.sub(r"(?<=[-T ])(\d)(?=[-T :]|$)", r"0\1", typed)  # 2027-1-5 9:00
    typed = re.sub(r" ?UTC(?=[+-])", "", typed)
    abbreviation = re.search(r" ?([A-Z]{3,5})$", typed)
    try:
        moment = datetime.fromisoformat(typed[: abbreviation.start()] if abbreviation else typed)
    except ValueError:
        moment = datetime.min
    if 1970 <= moment.year <= 2199:
        if weekday not in (None, _WEEKDAYS[moment.weekday()]):
            raise ValidationError(f"{option} {quote(text)}: that date is a {moment:%A}.")
        if not abbreviation:
            return moment
        for zone in () if moment.tzinfo else (UTC, *zones):
            for fold in (0, 1):
                placed = moment.replace(tzinfo=zone, fold=fold)
                if (placed.tzname() or "").upper() == abbreviation[1]:
                    return placed
    raise ValidationError(
        f"{option} {quote(text)} is not a time from 1970 to 2199. Write it as 2027-01-31T09:00,"
        " 2027-01-31T09:00+01:00 or Unix seconds."
    )

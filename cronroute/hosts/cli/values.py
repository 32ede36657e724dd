"""Expressions and times, as they are typed on a command line."""

from __future__ import annotations

import re
from datetime import UTC, datetime, tzinfo

from cronroute.errors import ValidationError
from cronroute.schedule.text import quote

_TERMS = {
    r"dialect='(\w+)'": r"--dialect \1",
    r"\btimezone=": "--timezone",
    r"`cron`": "--cron",
    r"it is a Schedule with a zone": "you give --timezone",
    r"handler\.triggers\(\)": "`cronroute triggers`",
    r"\bserve\(\)": "`cronroute run`",
}


def in_command_terms(message: str) -> str:
    """The library's messages name arguments and methods, which here are options and commands."""
    for pattern, replacement in _TERMS.items():
        message = re.sub(pattern, replacement, message)
    return message


def read_time(text: str, option: str, zone: tzinfo | None) -> datetime:
    """ISO 8601 or Unix seconds. A time with no offset is in `zone`."""
    zone, typed = zone or UTC, text.strip().upper()
    try:
        if re.fullmatch(r"@?\d{9,10}(\.\d+)?", typed):
            return datetime.fromtimestamp(float(typed.lstrip("@")), zone)
        moment = datetime.fromisoformat(re.sub(r" ?UTC$", "Z", typed))
        if 1970 <= moment.year <= 2199:
            return moment.astimezone(zone) if moment.tzinfo else moment.replace(tzinfo=zone)
    except ValueError:
        pass
    raise ValidationError(
        f"{option} {quote(text)} is not a time from 1970 to 2199. Write it as 2027-01-31T09:00,"
        " 2027-01-31T09:00+01:00 or Unix seconds."
    )

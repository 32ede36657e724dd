"""Times, lengths of time and outcomes as the status page writes them."""

import re
from datetime import datetime, tzinfo

UNITS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def span(seconds: float) -> str:
    """Write a length of time in its two largest units. Seconds show only below five minutes.

    Example:
        >>> span(45), span(750), span(70 * 3600)
        ('45 s', '12 min', '2 d 22 h')
    """
    left = max(int(seconds), 1)
    left -= left % 60 if left >= 300 else 0
    parts: list[tuple[int, str]] = []
    for size, unit in UNITS:
        amount, left = divmod(left, size)
        if amount or parts:
            parts.append((amount, unit))
    return " ".join(f"{amount:,} {unit}" for amount, unit in parts[:2] if amount)


def duration(seconds: float) -> str:
    """Like `span`, but in milliseconds below a second."""
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else span(seconds)


def moment(at: datetime, zone: tzinfo | None = None) -> str:
    """Write a date and time in full, in `zone` or else its own. Seconds show unless they are 0.

    Example:
        >>> moment(datetime.fromisoformat("2027-01-04T09:30Z"))
        'Mon 4 Jan 2027, 09:30 UTC'
    """
    at = at.astimezone(zone) if zone else at
    label = at.strftime("%Z")
    if label.startswith(("+", "-")):  # many zones have no abbreviation, only "+04"
        label = f"UTC{label}"
    time = at.strftime("%H:%M:%S" if at.second else "%H:%M")
    return f"{at:%a} {at.day} {at:%b %Y}, {time} {label}"


def brief_outcome(detail: str) -> str:
    """Leave the timing out of a problem's detail, so that its reason fits on the line.

    Example:
        >>> brief_outcome("failed in 1.2 s after 3 attempts: OSError: disk full")
        'Failed: OSError: disk full'
    """
    brief = re.sub(r"^(\w+) [^:]*", r"\1", detail)
    return brief[:1].upper() + brief[1:]

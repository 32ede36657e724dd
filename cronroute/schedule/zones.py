"""From whatever names a time zone to one tzinfo that follows PEP 495."""

from __future__ import annotations

from datetime import UTC, timedelta, timezone, tzinfo

from cronroute.errors import CronrouteError, MissingDependency, ValidationError
from cronroute.schedule.memo import Memo
from cronroute.schedule.text import quote

ZERO = timedelta(0)
UTC_NAMES = {"utc", "uct", "z", "zulu", "universal", "gmt", "gmt0", "gmt+0", "gmt-0", "greenwich"}

# The kinds of tzinfo that need no conversion. ZoneInfo joins on first sight, as it is slow to
# import.
READY: set[type] = {timezone}


def resolve_zone(value: str | tzinfo) -> tzinfo:
    """The zone for an IANA name in any letter case, "local", or any library's tzinfo."""
    if isinstance(value, str):
        return NAMED.get(value) or _find(value)
    if not isinstance(value, tzinfo):
        raise ValidationError(
            f"A time zone is a name such as 'Europe/Berlin', or a tzinfo, not {quote(value)}."
        )
    if type(value) not in READY:
        value = _convert(value)
    return UTC if value.utcoffset(None) == ZERO else value


def zone_name(zone: tzinfo) -> str:
    """The name that `resolve_zone` reads back, where the zone has one."""
    offset = zone.utcoffset(None)
    if offset == ZERO:
        return "UTC"
    return _iana_name(zone) or str(zone if offset is None else timezone(offset))


def portable(zone: tzinfo) -> str | tzinfo:
    """What to pickle for a zone: its name, where the zone was made from that name."""
    name = zone_name(zone)
    return name if is_zone_name(name) and resolve_zone(name) is zone else zone


def is_zone_name(name: str) -> bool:
    """Whether `resolve_zone` would accept it."""
    try:
        resolve_zone(name)
    except CronrouteError:
        return False
    return True


def _iana_name(zone: tzinfo) -> str | None:
    # zoneinfo and pytz keep the name; dateutil keeps the path of the zone's file.
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    if isinstance(name, str):
        return name
    path = getattr(zone, "_filename", None)
    if not isinstance(path, str):
        return None
    if path.startswith("/") and "zoneinfo" not in path:
        from os.path import realpath

        path = realpath(path)  # /etc/localtime is a link
    name = path.replace("\\", "/").rpartition("zoneinfo/")[2]
    return _KNOWN[None].get(name.lower())


def _convert(zone: tzinfo) -> tzinfo:
    if type(zone).__module__ == "zoneinfo":
        READY.add(type(zone))
        return zone
    offset = zone.utcoffset(None)
    if offset != ZERO and (name := _iana_name(zone)) and name.lower() in _KNOWN[None]:
        return NAMED[name]
    return zone if offset is None else timezone(offset)


def _find(name: str) -> tzinfo:
    if name.strip().lower() == "local":  # kept out of NAMED, as TZ can change
        from os import environ

        return _LOCAL[environ.get("TZ")]
    return NAMED[name]


def _load(typed: str) -> tzinfo:
    name = "_".join(typed[:200].split()).replace("_/", "/").replace("/_", "/")
    folded = name.lower()
    if folded.removeprefix("etc/") in UTC_NAMES:
        return UTC
    if (offset := _read_offset(folded.removeprefix("utc"))) is not None:
        return timezone(offset)

    from zoneinfo import ZoneInfo

    READY.add(ZoneInfo)
    known = _KNOWN[None]
    if folded in known:
        return ZoneInfo(known[folded])
    raise ValidationError(f"Unknown time zone {quote(typed)}: {_suggest(folded, known)}.")


def _read_offset(text: str) -> timedelta | None:
    """Only the form +05:30: POSIX reads a bare UTC+5 as five hours *behind* UTC."""
    hours, colon, minutes = text[1:3], text[3:4], text[4:]
    digits = hours + minutes
    if not (len(text) == 6 and text[0] in "+-" and colon == ":" and digits.isascii()):
        return None
    if not digits.isdigit() or int(hours) > 23 or int(minutes) > 59:
        return None
    return timedelta(hours=int(hours), minutes=int(minutes)) * (-1 if text[0] == "-" else 1)


def _list_zones(_: None) -> dict[str, str]:
    """Every IANA name, by its lower case. tzdata's index is far quicker than a walk of files."""
    from pkgutil import get_data

    try:
        index = get_data("tzdata", "zones")
    except ImportError:
        index = None
    if index is None:
        raise MissingDependency("Time zones other than UTC need tzdata: pip install tzdata")
    return {name.lower(): name for name in index.decode().split()}


def _suggest(folded: str, known: dict[str, str]) -> str:
    from difflib import get_close_matches

    cities = {key.rpartition("/")[2]: name for key, name in known.items()}
    for match in get_close_matches(folded, [*known, *cities], n=1, cutoff=0.8):
        return f"did you mean {known.get(match) or cities[match]!r}"
    return "use an IANA name such as 'Europe/Berlin', or an offset such as 'UTC+05:30'"


def _local_zone(_: str | None) -> tzinfo:
    try:
        from dateutil import tz
    except ImportError:
        raise MissingDependency(
            "timezone='local' needs python-dateutil: install it, or name the zone."
        ) from None
    return resolve_zone(tz.gettz() or tz.tzlocal())


_KNOWN = Memo(_list_zones)
_LOCAL = Memo(_local_zone, 16)
NAMED = Memo(_load, 1024)

"""From whatever names a time zone to one tzinfo that follows PEP 495."""

from datetime import UTC, time, timedelta, timezone, tzinfo
from os import environ

from cronroute.errors import CronrouteError, ValidationError
from cronroute.schedule.memo import remembered
from cronroute.schedule.text import quote

ZERO = timedelta(0)
UTC_NAMES = {"utc", "uct", "z", "zulu", "universal", "gmt", "gmt0", "gmt+0", "gmt-0", "greenwich"}

# The kinds of tzinfo that need no conversion. ZoneInfo joins on first sight, as it is slow to
# import.
READY: set[type] = {timezone}


def resolve_zone(value: str | tzinfo) -> tzinfo:
    """The zone for an IANA name in any letter case, "local", or any library's tzinfo."""
    if isinstance(value, str):
        if value.strip().lower() != "local":
            return _named_zone(value)
        return _local_zone(environ.get("TZ"))  # looked up each time, as it can change
    if not isinstance(value, tzinfo):
        raise ValidationError(
            f"A time zone is a name such as 'Europe/Berlin', or a tzinfo, not {quote(value)}."
        )
    if type(value) not in READY:
        value = _convert(value)
    return UTC if value.utcoffset(None) == ZERO else value


def zone_name(zone: tzinfo) -> str:
    """A name for any zone, which `resolve_zone` reads back unless the tzinfo is home-made."""
    offset = zone.utcoffset(None)
    if offset == ZERO:
        return "UTC"
    return _own_name(zone) or str(zone if offset is None else timezone(offset))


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


def _own_name(zone: tzinfo) -> str | None:
    """The name that a zone was made from. Each library keeps it in its own place."""
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)  # zoneinfo, pytz
    if isinstance(name, str):
        return name
    if type(zone).__name__ == "tzlocal":  # the rest is dateutil's
        return "local"
    if isinstance(rule := getattr(zone, "_s", None), str) and "," in rule:
        return rule
    path = getattr(zone, "_filename", None)
    if not isinstance(path, str):
        return None
    from cronroute.schedule.system_zones import iana_names, name_of_zone_file

    if path.startswith("/") and "zoneinfo" not in path:
        return name_of_zone_file(path)
    return iana_names().get(path.replace("\\", "/").rpartition("zoneinfo/")[2].lower())


def _convert(zone: tzinfo) -> tzinfo:
    """Another library's zone as the standard library's, where it has a name or a fixed offset."""
    if type(zone).__module__ == "zoneinfo":
        READY.add(type(zone))
        return zone
    offset = zone.utcoffset(None)
    if offset != ZERO and (name := _own_name(zone)) and is_zone_name(name):
        return resolve_zone(name)
    return zone if offset is None else timezone(offset)


@remembered
def _named_zone(typed: str) -> tzinfo:
    name = "_".join(typed[:200].split()).replace("_/", "/").replace("/_", "/")
    folded = name.lower()
    if folded.removeprefix("etc/") in UTC_NAMES:
        return UTC

    import re

    # Only the form +05:30: POSIX reads a bare UTC+5 as five hours *behind* UTC.
    if offset := re.fullmatch(r"(?:utc)?([+-](?:[01][0-9]|2[0-3])(?::[0-5][0-9]){1,2})", folded):
        return time.fromisoformat(f"00:00{offset[1]}").tzinfo or UTC

    from cronroute.schedule.system_zones import find_zone

    zone = find_zone(typed, folded)
    READY.add(type(zone))
    return zone


@remembered
def _local_zone(setting: str | None) -> tzinfo:
    from cronroute.schedule.system_zones import local_zone

    zone = local_zone(setting)
    return zone if type(zone).__name__ == "tzlocal" else resolve_zone(zone)

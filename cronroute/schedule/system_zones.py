"""The zones that this machine has: tzdata's names, the TZ variable, and /etc/localtime."""

import os
import re
import struct
import sys
from datetime import UTC, datetime, timezone, tzinfo
from functools import cache, lru_cache
from io import BytesIO
from itertools import chain
from pathlib import Path
from pkgutil import get_data
from zoneinfo import TZPATH, ZoneInfo

from cronroute.errors import MissingDependency, ValidationError
from cronroute.schedule.text import quote

LOCALTIME = "/etc/localtime"
_NAME, _OFFSET = r"(?:[A-Za-z]{3,}|<[A-Za-z0-9+-]+>)", r"[+-]?\d{1,2}(?::\d\d){0,2}"
_POSIX = re.compile(rf"{_NAME}{_OFFSET}(?P<summer>{_NAME}(?:{_OFFSET})?(?P<dates>,[^\s;]+)?)?")
# Every six days from 2040 back to 1970. No zone has kept an offset for less time than that.
_SAMPLES = range(2_208_988_800, 0, -6 * 86400)
# For each abbreviation in common use, such as CEST, the zone to suggest.
_BEST_KNOWN = """
    America/New_York America/Chicago America/Denver America/Los_Angeles America/Anchorage
    America/Halifax America/St_Johns Asia/Kolkata Asia/Shanghai Asia/Hong_Kong Asia/Tokyo Asia/Seoul
    Asia/Karachi Asia/Jakarta Asia/Jerusalem Europe/London Europe/Dublin Europe/Lisbon Europe/Berlin
    Europe/Athens Europe/Moscow Africa/Lagos Africa/Maputo Africa/Nairobi Africa/Johannesburg
    Australia/Sydney Australia/Adelaide Australia/Perth Pacific/Auckland
""".split()  # noqa: SIM905


@cache
def iana_names() -> dict[str, str]:
    """Every IANA name, by its lower case."""
    try:
        index = get_data("tzdata", "zones") or b""  # far quicker than a walk of the system's files
    except ImportError:
        index = b""
    if not index:
        raise MissingDependency("Time zones other than UTC need tzdata: pip install tzdata")
    return {name.lower(): name for name in index.decode().split()}


def find_zone(typed: str, folded: str) -> tzinfo:
    """The zone for an IANA name or a POSIX rule. `folded` is the name as a key of `iana_names`."""
    known = iana_names()
    if folded in known:
        return ZoneInfo(known[folded])
    # A POSIX rule with its dates, which is how such a local zone is named.
    if "," in typed and (zone := _posix_zone(typed.strip())):
        return zone
    raise ValidationError(f"Unknown time zone {quote(typed)}: {_suggest(folded, known)}.")


def _suggest(folded: str, known: dict[str, str]) -> str:
    from difflib import get_close_matches

    # Never suggest Etc/GMT+2 for these: it is two hours *behind* UTC.
    if offset := re.fullmatch(r"(?:utc|gmt)?_?([+-])_?([0-9]{1,2}?):?([0-5][0-9])?", folded):
        sign, hours, minutes = offset.groups("00")
        if int(hours) < 24:
            side = "ahead of" if sign == "+" else "behind"
            return (
                f"did you mean 'UTC{sign}{hours:0>2}:{minutes}', which is {side} UTC? "
                "Write an offset in full, as in 'UTC+05:30'"
            )
    # A name that is only spelled alike may be hours off: EST for CEST, or Dubai for Mumbai.
    names = [name for name in _BEST_KNOWN if folded.upper() in _abbreviations(ZoneInfo(name))]
    if not names:
        known = {key: name for key, name in known.items() if "gmt" not in key and len(key) > 3}
        cities = {key.rpartition("/")[2]: name for key, name in known.items()}
        city = folded.rpartition("/")[2]
        names = [known[key] for key in get_close_matches(folded, known, 1, 0.92)] or [
            cities[key] for key in get_close_matches(city, cities, 1, 0.8 if city[4:] else 1)
        ]
    if names:
        return f"did you mean {' or '.join(map(repr, names))}"
    return "name a region and a city, as in 'Europe/Berlin', or an offset, as in 'UTC+05:30'"


def _abbreviations(zone: tzinfo) -> set[str | None]:
    return {datetime(2026, month, 1, tzinfo=zone).tzname() for month in (1, 7)}


def local_zone(setting: str | None) -> tzinfo:
    """The zone of this machine's clock, when the TZ variable has this value."""
    if setting is None:
        if sys.platform == "win32":
            return _windows_zone()
        return _zone_in_file(LOCALTIME) if os.path.exists(LOCALTIME) else UTC
    name = setting.removeprefix(":")
    if not name:
        return UTC
    if iana_names().get(name.lower()) == name:
        return ZoneInfo(name)
    for folder in ("/",) if os.path.isabs(name) else TZPATH:
        if os.path.isfile(path := os.path.join(folder, name)):
            return _zone_in_file(path)
    if zone := _posix_zone(name):
        return zone
    raise ValidationError(
        f"The TZ variable, {quote(setting)}, is no zone that the system reads: "
        "set it to a name such as 'Europe/Berlin', with those capitals."
    )


@lru_cache(64)
def _posix_zone(text: str) -> tzinfo | None:
    """The zone for a POSIX rule, such as JST-9 or CET-1CEST,M3.5.0,M10.5.0/3."""
    found = _POSIX.fullmatch(text)
    if found is None:
        return None
    if found["summer"] and not found["dates"]:
        return _posix_zone(text + ",M3.2.0,M11.1.0")  # the C library's default dates
    # A zone file ends with such a rule, so one with nothing else in it lets zoneinfo read it.
    header = struct.pack(">5s15x6l", b"TZif2", 0, 0, 0, 0, 1, 1)
    no_history = header + bytes(7)
    try:
        zone = ZoneInfo.from_file(BytesIO(no_history * 2 + f"\n{text}\n".encode()), key=text)
        offset = datetime(2000, 1, 1, tzinfo=zone).utcoffset()
    except ValueError:
        return None
    return zone if found["summer"] or offset is None else timezone(offset)


def _zone_in_file(path: str) -> tzinfo:
    name = name_of_zone_file(path)
    return ZoneInfo(name) if name else _read_file(path)


def _read_file(path: str) -> ZoneInfo:
    try:
        return ZoneInfo.from_file(BytesIO(Path(path).read_bytes()), key="local")
    except (OSError, ValueError, struct.error):
        raise ValidationError(f"Can't read a time zone from {path}: name the zone.") from None


@lru_cache(16)
def name_of_zone_file(path: str) -> str | None:
    """The IANA name of the zone in a file.

    Where the file is a link, the link's name is only a first guess: a container may have another
    zone's file mounted over it.
    """
    zone, names = _read_file(path), iana_names()
    linked = names.get(os.path.realpath(path).rpartition("zoneinfo/")[2].lower())
    content = Path(path).read_bytes()
    copies = (name for name in names.values() if content in _files_of(name))
    for name in chain([linked] if linked else [], copies):
        # The tzdata package's file is checked too, as the mount replaces the system's.
        if all(_same_clock(zone, ZoneInfo.from_file(BytesIO(file))) for file in _files_of(name)):
            return name
    return None


def _files_of(name: str) -> list[bytes]:
    """A zone's file in the tzdata package, and the system's if it has one."""
    installed = (Path(folder, name) for folder in TZPATH)
    packaged = get_data("tzdata", f"zoneinfo/{name}") or b""
    return [packaged, *(path.read_bytes() for path in installed if path.is_file())]


def _same_clock(a: tzinfo, b: tzinfo) -> bool:
    at = datetime.fromtimestamp
    return all(at(time, a).utcoffset() == at(time, b).utcoffset() for time in _SAMPLES)


def _windows_zone() -> tzinfo:
    from dateutil import tz

    zone = tz.tzlocal()
    offset = zone.utcoffset(None)
    return zone if offset is None else timezone(offset)

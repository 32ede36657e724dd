"""Any form as one expression of another dialect."""

from datetime import UTC, tzinfo
from itertools import combinations

from cronroute.errors import InvalidCron
from cronroute.schedule.measure import meaning
from cronroute.schedule.parse.dialects import STANDARD, Dialect
from cronroute.schedule.parse.form import Cron, Form
from cronroute.schedule.parse.parser import read_fields
from cronroute.schedule.parse.writer import bits_of, write, write_bits
from cronroute.schedule.zones import zone_name


def convert(form: Form, zone: tzinfo, dialect: Dialect) -> str:
    """Fields that have the same runs when read in UTC. The InvalidCron says why there are none."""
    crons = []
    for part in form.parts:
        cron = part.as_cron()
        if cron is None:
            raise InvalidCron(
                "it has no intervals, and no one expression has the same runs. "
                "handler.triggers() proposes expressions that cover them"
            )
        _write(cron, dialect)  # what the dialect lacks is a better reason than the zone
        if zone is not UTC and meaning(part, zone) != meaning(part, UTC):
            raise InvalidCron(
                f"it can't name the zone {zone_name(zone)}. Convert the expression "
                "without its zone and set the zone on the platform, or use handler.triggers()"
            )
        crons.append(cron)
    return _write(_merge_all(crons), dialect)


def _write(cron: Cron, dialect: Dialect) -> str:
    text = write(cron, dialect)
    read_fields(text, dialect)  # it knows which terms the dialect has, and where
    return text


def _merge_all(crons: list[Cron]) -> Cron:
    while len(crons) > 1:
        for a, b in combinations(crons, 2):
            if merged := _merge(a, b):
                crons.remove(a)
                crons.remove(b)
                crons.append(merged)
                break
        else:
            raise InvalidCron("it has no lists. Convert each of the schedule's parts by itself")
    return crons[0]


def _merge(a: Cron, b: Cron) -> Cron | None:
    """One set of fields with the runs of both, which exists if they differ in only one field."""
    pairs = list(zip(bits_of(a), bits_of(b), strict=True))
    alike = a.either_day == b.either_day and bool(a.years) == bool(b.years)
    if not alike or sum(x != y for x, y in pairs) > 1:
        return None
    bits = [x | y for x, y in pairs]
    follows_clock = a.follows_clock or b.follows_clock
    return read_fields(write_bits(bits, STANDARD, a.either_day, follows_clock))

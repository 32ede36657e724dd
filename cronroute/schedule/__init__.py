"""Schedules: pure functions of text and time. The other packages use these names."""

from cronroute.schedule.core import (
    Expression,
    Schedule,
    bind_schedule,
    describe_cron,
    is_valid_cron,
    match_cron,
    needs_seed,
    next_run,
    parse_cron,
)
from cronroute.schedule.parse.dialects import DIALECTS
from cronroute.schedule.parse.parser import MAX_LENGTH
from cronroute.schedule.text import quote
from cronroute.schedule.zones import resolve_zone, zone_name

__all__ = [
    "DIALECTS",
    "MAX_LENGTH",
    "Expression",
    "Schedule",
    "bind_schedule",
    "describe_cron",
    "is_valid_cron",
    "match_cron",
    "needs_seed",
    "next_run",
    "parse_cron",
    "quote",
    "resolve_zone",
    "zone_name",
]

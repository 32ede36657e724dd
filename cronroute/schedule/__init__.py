"""Schedules: pure functions of text and time."""

from cronroute.schedule.binding import bind_schedule, needs_seed
from cronroute.schedule.core import (
    Schedule,
    describe_cron,
    is_valid_cron,
    match_cron,
    next_run,
    parse_cron,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cronroute.schedule.core import Expression as Expression

__all__ = [
    "Schedule",
    "bind_schedule",
    "describe_cron",
    "is_valid_cron",
    "match_cron",
    "needs_seed",
    "next_run",
    "parse_cron",
]

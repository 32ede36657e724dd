"""Cron expressions: pure functions of text and time."""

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

__all__ = ["Schedule", "describe_cron", "is_valid_cron", "match_cron", "next_run", "parse_cron"]

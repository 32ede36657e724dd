"""Schedules: pure functions of text and time."""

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
    from cronroute.schedule.binding import bind_schedule, needs_seed
    from cronroute.schedule.core import Expression as Expression
else:

    def __getattr__(name: str) -> object:
        if name in ("bind_schedule", "needs_seed"):  # only a handler needs these
            from cronroute.schedule import binding

            return getattr(binding, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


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

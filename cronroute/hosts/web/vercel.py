"""Works out which tick a request from Vercel stands for.

Vercel sends a schedule's expression, but not its time zone. Its Schedules send the scheduled time
too. Its older Cron Jobs are always in UTC, and send no time.
"""

from datetime import UTC, datetime, timedelta
from typing import Any

from cronroute import CronHandler, Schedule, Tick, UnroutedTick, ValidationError, parse_cron

HOUR = timedelta(hours=1)
SECOND = timedelta(seconds=1)
LATEST_START = timedelta(minutes=20)  # Schedules add up to 15 minutes of jitter


def ticks_for(handler: CronHandler[Any], expression: str, at: datetime | None) -> list[Tick]:
    """Return a tick for each of the handler's schedules that has this expression and is due.

    If none is due, the one tick is in UTC.

    Raises:
        ValidationError: Several are due, and there is no store. Vercel sends the same request for
            each of them, so each would run several times.
    """
    in_utc = Tick(at=at, cron=expression)
    if at is None:
        in_utc = _not_before_its_minute(in_utc)
    zones = {schedule.timezone for schedule in handler.view.tick_schedules} - {None, UTC}
    candidates = {parse_cron(expression): in_utc}
    for schedule in (parse_cron(expression, timezone=zone) for zone in zones):
        candidates.setdefault(schedule, Tick(at=at, cron=schedule))

    def is_due(schedule: Schedule, tick: Tick) -> bool:
        lateness = SECOND if at else HOUR if tick is in_utc else LATEST_START
        return any(schedule.between(tick.at - lateness, tick.at + SECOND))

    due = [
        tick
        for schedule, tick in candidates.items()
        if is_due(schedule, tick) and _is_routed(handler, tick)
    ]
    if len(due) > 1 and handler.store is None:
        if at is None and in_utc in due:
            return [in_utc]
        raise ValidationError(
            f"{expression!r} is due in several time zones, and Vercel doesn't say which it means."
            " Add the zone to each schedule's path, as in /tick?timezone=Europe/Berlin."
        )
    return due or [in_utc]


def _not_before_its_minute(tick: Tick) -> Tick:
    """The Hobby plan sends a daily Cron Job's tick anywhere in its hour, so it may be early."""
    schedule = tick.schedule
    try:
        if schedule is None or not len(schedule.hours) == len(schedule.minutes) == 1:
            return tick
    except ValidationError:  # a list or an interval has no fields, and isn't Vercel's own
        return tick
    hour = tick.at.replace(minute=0, second=0, microsecond=0)
    instant = next(schedule.between(hour, hour + HOUR), hour)
    return Tick(at=max(tick.at, instant), cron=tick.cron)


def _is_routed(handler: CronHandler[Any], tick: Tick) -> bool:
    try:
        handler.view.would_run(tick)
    except UnroutedTick:
        return False
    return True

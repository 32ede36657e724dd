"""Explains a tick whose `cron` is no task's schedule, by looking for the usual mistakes."""

from contextlib import suppress

from cronroute.core.graph import Graph
from cronroute.errors import CronrouteError
from cronroute.schedule import Schedule
from cronroute.schedule.zones import zone_name


def explain_unrouted(cron: Schedule, graph: Graph) -> str:
    message = f"No task has the schedule {str(cron)!r}."
    for bucket in graph.index.buckets.values():
        for part in bucket.schedule.parts:
            with suppress(CronrouteError):  # an interval or a one-off has no fields to compare
                if mistake := _near_miss(next(iter(bucket.nodes)), part, cron):
                    return f"{message} {mistake}"
    known = ", ".join(map(repr, list(graph.index.buckets)[:10]))
    return f"{message} This handler has: {known or 'no schedules'}."


def _near_miss(name: str, own: Schedule, cron: Schedule) -> str | None:
    if own.timezone is None or _times_and_dates(own) != _times_and_dates(cron):
        return None
    if own.weekdays == cron.weekdays and own.years == cron.years:
        return (
            f"{name!r} is spelled the same, but its time zone is {zone_name(own.timezone)}, and a"
            " tick's is UTC unless it is a Schedule with a zone. Use driven_by= with the"
            " expressions from handler.triggers()."
        )
    if {_next_weekday(day) for day in cron.weekdays} == set(own.weekdays):
        return (
            f"{name!r} has {str(own)!r}: Cloudflare, AWS and Quartz count Sunday as weekday 1, and"
            " cronroute as 0. Write weekdays by name in both places."
        )
    return None


def _times_and_dates(schedule: Schedule) -> object:
    return schedule.seconds, schedule.minutes, schedule.hours, schedule.days, schedule.months


def _next_weekday(day: int | str) -> int | str:
    return (day + 1) % 7 if isinstance(day, int) else f"{(int(day[0]) + 1) % 7}{day[1:]}"

from zoneinfo import available_timezones

import sentry_sdk

from cronroute import CronHandler, InvalidCron, Tick, parse_cron, with_error_reporting, with_retry

sentry_sdk.init()  # reads SENTRY_DSN
NAMED_ZONES = available_timezones()


async def own_scope(ctx, call_next):
    with sentry_sdk.isolation_scope():  # so that a task's user and tags stay with its run
        return await call_next(ctx)


def report(error, ctx):
    sentry_sdk.capture_exception(error, tags={"task": ctx.task})


def monitor_config(schedule):
    """The schedule as a plain crontab line in a named zone, or None if it can't be said so."""
    zone = str(schedule.timezone)
    try:
        line = parse_cron(str(schedule).removeprefix(f"CRON_TZ={zone} ")).to("crontab")
    except InvalidCron:
        return None
    if zone not in NAMED_ZONES or parse_cron(line, timezone=zone) != schedule:
        return None
    return {"schedule": {"type": "crontab", "value": line}, "timezone": zone}


async def check_in(ctx, call_next):
    schedule = handler.tasks[ctx.task].schedule
    if schedule is None or not isinstance(ctx.trigger, Tick):
        return await call_next(ctx)
    with sentry_sdk.monitor(ctx.task, monitor_config=monitor_config(schedule)):
        return await call_next(ctx)


handler = CronHandler(middleware=[own_scope, with_error_reporting(report), check_in, with_retry(2)])


@handler.task("30 2 * * *", timezone="Europe/Berlin")
def backup():
    print("backing up")

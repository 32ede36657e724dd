import sentry_sdk

from cronroute import CronHandler, Tick, with_error_reporting, with_retry

sentry_sdk.init()  # reads SENTRY_DSN


def report(error, ctx):
    sentry_sdk.capture_exception(error, tags={"task": ctx.task})


async def check_in(ctx, call_next):
    schedule = handler.tasks[ctx.task].schedule
    if schedule is None or not isinstance(ctx.trigger, Tick):
        return await call_next(ctx)
    zone = str(schedule.timezone)
    expression = str(schedule).removeprefix(f"CRON_TZ={zone} ")
    config = {"schedule": {"type": "crontab", "value": expression}, "timezone": zone}
    with sentry_sdk.monitor(ctx.task, monitor_config=config):
        return await call_next(ctx)


handler = CronHandler(middleware=[with_error_reporting(report), check_in, with_retry(2)])


@handler.task("30 2 * * *", timezone="Europe/Berlin")
def backup():
    print("backing up")

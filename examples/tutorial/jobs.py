import os

from cronroute import CronHandler, with_error_reporting, with_retry, with_timeout
from cronroute.stores import SQLiteStore


def alert(error, ctx):
    print(f"ALERT: {ctx.task} needs a look: {error}", flush=True)


handler = CronHandler(
    timezone="Europe/Berlin",
    middleware=[with_error_reporting(alert), with_retry(2, delay="100ms"), with_timeout("30s")],
    store=SQLiteStore("cron.db"),
)


@handler.task("@every 2s")
def fetch():
    if os.path.exists("broken"):
        raise ConnectionError("the shop is down")
    return ["order 1", "order 2"]


@handler.task(after=[fetch])
def publish(ctx):
    print(f"{ctx.local_time:%H:%M:%S} published {len(ctx.results['fetch'])} orders", flush=True)

import os

from prometheus_client import Counter, Gauge, Histogram, start_http_server

from cronroute import CronHandler

RUNS = Counter("cron_runs", "Runs that have ended", ["task", "status"])
SECONDS = Histogram("cron_run_seconds", "Run time", ["task"], buckets=(0.1, 1, 10, 60, 600, 3600))
SUCCESS = Gauge("cron_last_success_timestamp_seconds", "When a task last succeeded", ["task"])


async def measured(ctx, call_next):
    status = "failed"
    try:
        with SECONDS.labels(ctx.task).time():
            result = await call_next(ctx)
        status = "succeeded"
        SUCCESS.labels(ctx.task).set_to_current_time()
        return result
    finally:
        RUNS.labels(ctx.task, status).inc()


def expose():
    start_http_server(int(os.environ["METRICS_PORT"]), addr="127.0.0.1")


handler = CronHandler(middleware=[measured])


@handler.task("* * * * *")
def sync_orders():
    print("syncing")

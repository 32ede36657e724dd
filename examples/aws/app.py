import logging
import os

from cronroute import CronHandler, with_retry
from cronroute.hosts.aws import lambda_handler
from cronroute.stores import RedisStore

logging.getLogger("cronroute").setLevel(logging.INFO)  # a line for each run

handler = CronHandler(
    middleware=[with_retry()],
    store=RedisStore(os.environ["REDIS_URL"], namespace="shop"),
    driven_by=["*/15 * * * *"],  # the same as the schedule in template.yaml
)


@handler.task("*/15 * * * *")
async def refresh(ctx):
    ctx.log.info("refreshing prices")


@handler.task("30 8 * * MON-FRI", timezone="America/New_York")
def digest(ctx):
    ctx.log.info("sending the digest for %s", ctx.local_time.date())


@handler.on("sqs", "orders")
def ship(ctx):
    ctx.log.info("shipping order %s", ctx.trigger.payload["id"])


main = lambda_handler(handler, report_batch_item_failures=True)

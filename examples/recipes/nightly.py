import os

from cronroute import CronHandler

handler = CronHandler(timezone="Europe/Berlin")


@handler.task("30 2 * * *")
def extract(ctx):
    if "SOURCE_DOWN" in os.environ:
        raise ConnectionError("the source is down")
    return f"the orders of {ctx.local_time.date()}"


@handler.task(after=[extract])
def load(ctx):
    print("loading", ctx.results["extract"])

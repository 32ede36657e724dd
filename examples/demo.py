"""A tour with no server: one tick's report, then the real runner for a few seconds."""

import asyncio
import logging
import sys
from contextlib import suppress

from cronroute import (
    CronHandler,
    Tick,
    TickFailed,
    cron,
    describe_cron,
    with_retry,
    with_timeout,
)
from cronroute.stores import MemoryStore

handler = CronHandler(middleware=[with_timeout("5s")])
hourly = cron().every().hour()


@handler.task(hourly)
async def fetch():
    await asyncio.sleep(0.05)
    return [12, 30, 8]


@handler.task(after=[fetch])
def transform(ctx):
    return sum(ctx.results["fetch"])


@handler.task(after=[transform])
def publish(ctx):
    return f"{ctx.results['transform']} orders"


@handler.task(hourly, middleware=[with_retry(delay="50ms")])
def flaky(ctx):
    if ctx.attempt < 3:
        raise ConnectionError("the API is busy")


@handler.task(hourly, middleware=[with_timeout("200ms")])
async def stuck():
    await asyncio.sleep(3600)


served = CronHandler(store=MemoryStore())


@served.task(cron().every().second())
async def measure(ctx):
    return ctx.scheduled_at.second


@served.task("*/2 * * * * *", after=[measure])
async def summarise():
    pass


async def main():
    print(f"One tick of '{hourly}' ({describe_cron(hourly)}). 'stuck' is meant to time out.\n")
    logging.disable()
    try:
        report = await handler(Tick(cron="0 * * * *"))
    except TickFailed as failed:
        report = failed.report
    print(report)

    print("\nThree seconds of serve(), which logs each run:\n")
    logging.disable(logging.NOTSET)
    logging.basicConfig(level=logging.INFO, format="%(message)s", stream=sys.stdout)
    with suppress(TimeoutError):
        await asyncio.wait_for(served.serve(), 3)
    print(f"\nhistory() has {len(await served.history())} runs.")


if __name__ == "__main__":
    asyncio.run(main())

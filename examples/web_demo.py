"""A shop's tasks on the status page, with some history: python examples/web_demo.py [port]"""

import asyncio
import logging
import secrets
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import uvicorn

from cronroute import CronHandler, Event, Tick, TickFailed, cron
from cronroute.hosts.web import create_app
from cronroute.stores import MemoryStore

handler = CronHandler(store=MemoryStore())


@handler.task(cron().every().hour())
async def fetch_orders():
    return [12, 30, 8]


@handler.task(after=[fetch_orders])
async def update_dashboard(ctx):
    return {"orders": sum(ctx.results["fetch_orders"])}


@handler.task("20 */2 * * *")
async def sync_inventory(ctx):
    if datetime.now(UTC) - ctx.scheduled_at < timedelta(hours=4):
        raise ConnectionError("the warehouse API answered 502")


@handler.task(after=[sync_inventory])
async def reorder_stock():
    pass


@handler.task("*/15 * * * *")
async def expire_carts(ctx):
    if ctx.scheduled_at.minute == 45 and ctx.scheduled_at.hour % 2:
        raise TimeoutError("the database was busy")


@handler.task("30 2 * * *", timezone="Europe/Berlin")
async def backup():
    pass


@handler.task("0 9 * * MON-FRI", timezone="America/New_York")
async def send_digest():
    pass


@handler.on("stripe", "invoice.paid")
async def send_receipt():
    pass


async def make_history():
    """Runs each task's last ten instants, and a few events."""
    now = datetime.now(UTC)
    for schedule in {task.schedule for task in handler.tasks.values() if task.schedule}:
        past = schedule.iter(now, reverse=True)
        for instant in reversed([next(past) for _ in range(10)]):
            with suppress(TickFailed):
                await handler(Tick(at=instant, cron=schedule))
    for _ in range(4):
        await handler(Event("stripe", "invoice.paid"))


async def main(port):
    logging.getLogger("cronroute").disabled = True  # the failures are meant
    await make_history()
    token = secrets.token_urlsafe()
    print(f"Open http://127.0.0.1:{port}/ and sign in with {token}", flush=True)
    config = uvicorn.Config(create_app(handler, token=token), port=port, log_level="warning")
    serving = asyncio.create_task(handler.serve())
    await uvicorn.Server(config).serve()
    serving.cancel()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 8000))

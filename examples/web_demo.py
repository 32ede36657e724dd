"""A shop's tasks on the status page, with some history: python examples/web_demo.py [port]"""

import asyncio
import logging
import secrets
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import islice

import uvicorn

from cronroute import CronHandler, Event, Tick, TickFailed, cron
from cronroute.hosts.web import create_app
from cronroute.stores import MemoryStore

handler = CronHandler(store=MemoryStore())


@handler.task(cron().every().hour())
async def fetch_orders():
    return [12, 30, 8]


@handler.task(after=[fetch_orders], keep_result=True)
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


@handler.task()
async def send_report(ctx):
    """Each customer has a schedule of their own, in the store."""
    ctx.log.info("sending the report of %s to %s", ctx.schedule_id, ctx.trigger.payload)


@handler.on("stripe", "invoice.paid")
async def send_receipt():
    pass


REPORTS = [
    ("acme", "0 9 * * MON", "Europe/Berlin"),
    ("globex", "30 8 * * *; 0 17 * * *", "America/Chicago"),
    ("initech", "@every 6h", "UTC"),
]


async def make_history():
    """Runs each task's latest instants and a few events, stores schedules, and pauses a task."""
    now = datetime.now(UTC)
    for schedule in {task.schedule for task in handler.tasks.values() if task.schedule}:
        past = schedule.iter(now, reverse=True)
        for instant in reversed([next(past) for _ in range(24)]):
            with suppress(TickFailed):
                await handler(Tick(at=instant, cron=schedule))
    for _ in range(4):
        await handler(Event("stripe", "invoice.paid"))
    for customer, schedule, zone in REPORTS:
        payload = {"to": f"reports@{customer}.example"}
        await handler.schedules.put(
            "send_report", customer, schedule, timezone=zone, payload=payload
        )
        stored = await handler.schedules.get("send_report", customer)
        for instant in islice(stored.schedule.iter(now, reverse=True), 6):
            await handler.rerun("send_report", instant, schedule_id=customer)
    await handler.pause("send_report", "their trial has ended", schedule_id="initech")
    await handler.pause("send_digest", "until the new template is approved")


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

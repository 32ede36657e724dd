import logging

from workers import WorkerEntrypoint

from cronroute import CronHandler, with_retry, with_timeout
from cronroute.hosts.cloudflare import email, queue, scheduled
from cronroute.stores import D1Store

logging.basicConfig(level=logging.INFO)  # a line for each run

handler = CronHandler(
    middleware=[with_retry(), with_timeout("1m")],
    store=lambda env: D1Store(env.DB),
    driven_by=["*/15 * * * *"],  # the same as "crons" in wrangler.jsonc
)


@handler.task("*/15 * * * *")
async def refresh(ctx):
    await ctx.env.KV.put("refreshed", ctx.scheduled_at.isoformat())


@handler.task("30 8 * * MON-FRI", timezone="America/New_York")
async def digest(ctx):
    await ctx.env.JOBS.send({"report": ctx.local_time.date().isoformat()})


@handler.on("queue", "jobs")
async def build_report(ctx):
    await ctx.env.KV.put(f"report:{ctx.trigger.payload['report']}", "ready")


@handler.on("email", "reports@*")
async def note_request(ctx):
    await ctx.env.KV.put("requested", str(ctx.trigger.payload["subject"]))


handler.validate()  # a mistake fails the deployment, not the first tick


class Default(WorkerEntrypoint):
    async def scheduled(self, controller, env=None, ctx=None):
        await scheduled(handler, controller, self.env)

    async def queue(self, batch, env=None, ctx=None):
        await queue(handler, batch, self.env)

    async def email(self, message, env=None, ctx=None):
        await email(handler, message, self.env)

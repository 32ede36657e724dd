"""CRON_TOKEN=... uvicorn examples.web:app"""

import os
from contextlib import asynccontextmanager

from cronroute import CronHandler
from cronroute.hosts.web import create_app
from cronroute.stores import SQLiteStore

handler = CronHandler(store=SQLiteStore("cron.db"))


@handler.task("*/5 * * * * *")
async def heartbeat():
    return "alive"


@asynccontextmanager
async def keep_the_clock(app):
    async with handler.serving():
        yield


app = create_app(handler, token=os.environ["CRON_TOKEN"], lifespan=keep_the_clock)

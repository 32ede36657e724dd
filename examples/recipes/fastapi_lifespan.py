import asyncio
from contextlib import asynccontextmanager

from fastapi import FastAPI

from cronroute import CronHandler
from cronroute.stores import SQLiteStore

handler = CronHandler(store=SQLiteStore("cron.db"))


@handler.task("*/5 * * * *")
async def refresh_prices():
    print("refreshing")


@asynccontextmanager
async def lifespan(app):
    handler.validate()  # a broken handler stops the start-up
    async with asyncio.TaskGroup() as group:  # leaving it waits for the running tasks
        serving = group.create_task(handler.serve(grace=30))
        yield
        serving.cancel()


app = FastAPI(lifespan=lifespan)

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
    async with handler.serving():  # leaving it waits for the running tasks
        yield


app = FastAPI(lifespan=lifespan)

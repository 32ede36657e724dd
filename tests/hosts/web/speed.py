"""Times the routes on a real uvicorn: python -m tests.hosts.web.speed"""

import asyncio
import hmac
import statistics
import tempfile
import time

import httpx

from cronroute.hosts.web import Webhook, create_app, verifiers
from cronroute.stores import SQLiteStore
from tests.hosts.web.support import BEARER, TOKEN, crowd, nothing, serving

SIGNED = {"X-Signature": hmac.digest(b"key", b"", "sha256").hex()}
ROUTES = [
    ("GET", "/"),
    ("GET", "/tasks"),
    ("GET", "/runs"),
    ("POST", "/tasks/tenant-0001/sync/fire"),
    ("POST", "/webhooks/hook"),
    ("GET", "/tick?cron=0 * * * *"),
    ("GET", "/explain?cron=*/5 9-17 * * MON"),
]


async def fill(handler):
    for name in handler.tasks:
        await handler.fire(name)


def milliseconds(client, method, path):
    began = time.perf_counter()
    client.request(method, path).raise_for_status()
    return 1000 * (time.perf_counter() - began)


def measure(size, folder):
    handler = crowd(size, SQLiteStore(f"{folder}/{size}.db"))
    handler.on("hook", task="hooked")(nothing)
    handler.task("0 * * * *", name="hourly")(lambda: None)
    asyncio.run(fill(handler))
    app = create_app(handler, token=TOKEN, webhooks=[Webhook("hook", verifiers.hmac("key"))])
    with serving(app) as url, httpx.Client(base_url=url, headers=BEARER | SIGNED) as client:
        for method, path in ROUTES:
            first, *later = (milliseconds(client, method, path) for _ in range(12))
            median = statistics.median(later)
            print(f"{size:5} tasks  {method:4} {path:32} {median:7.1f} ms (first {first:.0f})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for size in (500, 5000):
            measure(size, folder)

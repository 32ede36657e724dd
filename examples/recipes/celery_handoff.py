import os

from celery import Celery
from celery.exceptions import Ignore

from cronroute import CronHandler, with_retry
from cronroute.stores import RedisStore

URL = os.environ["REDIS_URL"]
celery = Celery("shop", broker=URL, backend=URL)
handler = CronHandler(store=RedisStore(URL, namespace="shop"))


@celery.task(name="render_invoices", bind=True, acks_late=True)
def render_invoices(self, day):
    if self.AsyncResult(self.request.id).successful():  # Celery runs a repeated id again
        raise Ignore
    print(f"rendering the invoices of {day}")


@handler.task("0 3 * * *", idempotent=True, middleware=[with_retry()])
def invoices(ctx):
    render_invoices.apply_async([ctx.local_time.date().isoformat()], task_id=ctx.idempotency_key)

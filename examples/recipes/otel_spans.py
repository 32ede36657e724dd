from opentelemetry import trace

from cronroute import CronHandler

tracer = trace.get_tracer("shop")


async def traced(ctx, call_next):
    attributes = {
        "cronroute.scheduled_at": ctx.scheduled_at.isoformat(),
        "cronroute.attempt": ctx.attempt,
        "cronroute.trace_id": ctx.trace_id,
    }
    with tracer.start_as_current_span(ctx.task, attributes=attributes):
        return await call_next(ctx)


handler = CronHandler(middleware=[traced])


@handler.task("0 * * * *")
def sync_orders():
    with tracer.start_as_current_span("download"):
        print("downloading")

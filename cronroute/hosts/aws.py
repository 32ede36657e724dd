"""AWS Lambda: ticks from EventBridge rules and Scheduler, and events from SQS and S3."""

import asyncio
import contextvars
import json
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote_plus

from cronroute import (
    CronHandler,
    Event,
    InvalidCron,
    Report,
    TaskTimeout,
    Tick,
    ValidationError,
    parse_cron,
)
from cronroute.hosts.messages import Message, deliver, raise_unless_handled, start_of_minute
from cronroute.runtime.process import wait_for_late_runs
from cronroute.runtime.text import digest, one_line

T = TypeVar("T")
Env = TypeVar("Env")

# Tasks are cancelled before Lambda's deadline, to leave time for recording them. The margin is
# this share of the invocation's time, up to a limit in seconds.
MARGIN_SHARE = 0.2
LONGEST_MARGIN = 5.0

_SCHEDULER_INPUT = '{"time": "<aws.scheduler.scheduled-time>"}'

# One event loop for the whole process, so that warm invocations can reuse async clients.
_runner = asyncio.Runner()

log = logging.getLogger("cronroute")


def lambda_handler(
    handler: CronHandler[Env], env: Env | None = None, *, report_batch_item_failures: bool = False
) -> Callable[[Any, Any], dict[str, Any]]:
    """Make the function that AWS Lambda calls.

    It takes ticks from EventBridge rules and Scheduler, and events from SQS and S3. If a task
    fails, or the event is of any other kind, it raises, and so the invocation fails.

    Args:
        handler: The tasks to run.
        env: What tasks get as `ctx.env`.
        report_batch_item_failures: Send back only the SQS messages that failed, not their whole
            batch. Set it only if every SQS trigger has ReportBatchItemFailures. Otherwise Lambda
            ignores the list, and deletes the failed messages too.

    Returns:
        A function of Lambda's `event` and `context`. Its reply never holds a task's result.

    Raises:
        ValidationError: `handler` isn't a CronHandler.

    Example:
        >>> from cronroute import CronHandler, Task
        >>> from cronroute.testing import samples
        >>> main = lambda_handler(CronHandler({"sync": Task(lambda: None, "* * * * *")}))
        >>> main(samples.eventbridge_rule(), samples.lambda_context())["runs"][0]["status"]
        'succeeded'
    """
    if not isinstance(handler, CronHandler):
        raise ValidationError(
            f"lambda_handler takes a CronHandler, not a {type(handler).__name__}. Write"
            " main = lambda_handler(handler) in your module, and name that `main` in Lambda."
        )

    def main(event: Any, context: Any) -> dict[str, Any]:
        match event:
            case {"Records": [{"eventSource": "aws:sqs"}, *_] as records}:
                return from_sqs(records, context)
        if (events := _s3_events(event)) is not None:
            messages = [Message([each]) for each in events]
            _run_until_deadline(partial(deliver, handler, messages, env), context)
            raise_unless_handled(messages)
            return _summary(report for message in messages for report in message.reports)
        return _summary([_run_until_deadline(partial(handler, _tick(event), env), context)])

    def from_sqs(records: list[Any], context: Any) -> dict[str, Any]:
        messages = list(map(_sqs_message, records))

        def can_report_partial_failure() -> bool:
            return report_batch_item_failures and any(message.handled for message in messages)

        try:
            _run_until_deadline(partial(deliver, handler, messages, env), context)
        except TaskTimeout:
            if not can_report_partial_failure():
                raise
        if not can_report_partial_failure():
            raise_unless_handled(messages)
        left = [r for r, message in zip(records, messages, strict=True) if not message.handled]
        return {"batchItemFailures": [{"itemIdentifier": record["messageId"]} for record in left]}

    return main


def _tick(event: Any) -> Tick:
    match event:
        case {"detail-type": "Scheduled Event", "time": time}:
            return Tick(at=_parse_minute(time))
        case {"cron": str(cron)} if cron.strip().lower().startswith("rate("):
            raise InvalidCron(
                'A rate(...) counts from when its rule was made, so it can\'t be the "cron" of an'
                ' Input. Leave "cron" out, or give the rule a cron(...).'
            )
        case {"time": time, "cron": cron, **rest} if rest.keys() <= {"timezone"}:
            zone: Any = rest.get("timezone")
            return Tick(at=_parse_minute(time), cron=parse_cron(cron, timezone=zone, dialect="aws"))
        case {"time": time, **rest} if rest.keys() <= {"timezone"}:
            return Tick(at=_parse_minute(time))
    raise _unknown_event_error(event)


def _parse_minute(time: Any) -> datetime:
    with suppress(TypeError, ValueError):
        return start_of_minute(datetime.fromisoformat(time))
    raise ValidationError(
        f'The event\'s "time" is {time!r:.60}, not a time such as "2027-03-01T09:00:00Z".'
        f" Only EventBridge Scheduler fills in the Input {_SCHEDULER_INPUT}."
    )


def _unknown_event_error(event: Any) -> ValidationError:
    # Show only its keys, since the values may be private.
    shape = f"the keys {list(event)!r:.200}" if isinstance(event, dict) else "no keys"
    return ValidationError(
        f"This event, with {shape}, is not from an EventBridge schedule, SQS or S3. A rule needs no"
        f" Input. A Scheduler's is {_SCHEDULER_INPUT},"
        ' which may also have "cron" and "timezone".'
    )


def _sqs_message(record: Any) -> Message:
    match record:
        case {"messageId": str(message_id), "body": str(text), "eventSourceARN": str(arn)}:
            queue, body = arn.rpartition(":")[2], _decode_body(text)
            events = _s3_events(body)
            if events is None:
                events = [Event("sqs", queue, body, id=message_id, raw=record)]
            # Standard queues can have groups too, but only FIFO queues keep their order.
            group = record.get("attributes", {}).get("MessageGroupId", queue)
            return Message(events, group if queue.endswith(".fifo") else None)
    raise _unknown_event_error(record)


def _decode_body(body: str) -> Any:
    """Decode a JSON object or array. Any other body stays text, so "42" is treated like "0042"."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(body), dict | list):
            return value
    return body


def _s3_events(notification: Any) -> list[Event] | None:
    """Return the events in an S3 notification, or None if it isn't one."""
    match notification:
        case {"Service": "Amazon S3", "Event": "s3:TestEvent"}:
            return []
        case {"Records": [_, *_] as records}:
            events = [event for record in records if (event := _s3_event(record))]
            return events if len(events) == len(records) else None
    return None


def _s3_event(record: Any) -> Event | None:
    match record:
        case {
            "eventSource": "aws:s3",
            "eventName": str(name),
            "s3": {"bucket": {"name": str(bucket)}, "object": {"key": str(key)} as found}
            # Intelligent-Tiering's records have another name for it.
            | {"bucket": {"name": str(bucket)}, "get_object": {"key": str(key)} as found},
        }:
            payload = {
                "bucket": bucket,
                "key": unquote_plus(key),
                "size": found.get("size"),
                "etag": found.get("eTag"),
                "version": found.get("versionId"),
            }
            # Only puts and deletes have a sequencer.
            change = found.get("sequencer") or record.get("eventTime")
            identity = digest(bucket, key, name, payload["version"], change)
            return Event("s3", name, payload, id=identity, raw=record)
    return None


def _summary(reports: Iterable[Report]) -> dict[str, Any]:
    """The invocation's reply. It leaves out results, which may be secret, huge or not JSON."""
    runs = [
        {
            "task": one_line(run.task),
            "scheduled_at": run.scheduled_at.isoformat(),
            "status": str(run.status),
            "reason": run.reason and one_line(run.reason),
            "attempts": run.attempts,
            "duration": run.duration,
        }
        for report in reports
        for run in report.all_runs()
    ]
    return {"runs": runs}


def _run_until_deadline(work: Callable[[], Awaitable[T]], context: Any) -> T:
    """Run `work`. Shortly before Lambda's timeout, cancel it and raise TaskTimeout."""
    if asyncio._get_running_loop():
        raise ValidationError("An event loop is running here: use `await handler(tick)`.")

    def remaining() -> float:
        return float(context.get_remaining_time_in_millis() / 1000)

    async def before_deadline() -> T:
        if context is None:
            return await work()
        limit = remaining() - min(LONGEST_MARGIN, remaining() * MARGIN_SHARE)
        try:
            async with asyncio.timeout(limit) as deadline:
                return await work()
        except TimeoutError:
            if not deadline.expired():
                raise
        error = TaskTimeout(f"Tasks were cancelled after {limit:.1f} s, near Lambda's timeout.")
        log.error("%s", error)
        raise error

    try:
        return _runner.run(before_deadline(), context=contextvars.copy_context())
    finally:
        # A timed-out task's thread may still be running. Returning would freeze it, and it would
        # wake in a later invocation, perhaps hours on. So wait until it ends or Lambda kills it.
        if context is not None:
            wait_for_late_runs(remaining() + 1)

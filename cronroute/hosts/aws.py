"""AWS Lambda: ticks from EventBridge rules and Scheduler, and events from SQS and S3."""

import asyncio
import contextvars
import json
import logging
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from typing import Any, TypeVar
from urllib.parse import unquote_plus

from cronroute.core.context import Env
from cronroute.core.report import Report, one_line
from cronroute.core.triggers import Event, Tick
from cronroute.errors import TaskTimeout, ValidationError
from cronroute.handler import CronHandler
from cronroute.hosts.messages import (
    Message,
    PlatformEvent,
    deliver,
    own_minute,
    raise_unless_handled,
)
from cronroute.runtime.clock import CURRENT_CLOCK, Clock
from cronroute.runtime.text import digest
from cronroute.schedule import parse_cron

T = TypeVar("T")

# Tasks are cancelled this long before the deadline, to leave time for recording them.
MARGIN_SHARE = 0.2
LONGEST_MARGIN = 5.0

_INPUT = '{"time": "<aws.scheduler.scheduled-time>"}'

log = logging.getLogger("cronroute")


def lambda_handler(
    handler: CronHandler[Env], env: Env | None = None, *, report_batch_item_failures: bool = False
) -> Callable[[Any, Any], dict[str, Any]]:
    """The function for Lambda to call.

    Set `report_batch_item_failures` only if the SQS trigger has ReportBatchItemFailures: without
    it, Lambda ignores the list of failures and deletes the whole batch.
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
            case {"Event": "s3:TestEvent"} | {"Records": [{"eventSource": "aws:s3"}, *_]}:
                if (events := _s3_events(event)) is None:
                    raise _unknown(event)
                messages = [Message([each]) for each in events]
                _run(partial(deliver, handler, messages, env), context)
                raise_unless_handled(messages)
                return _summary(report for message in messages for report in message.reports)
        return _summary([_run(partial(handler, _tick(event), env), context)])

    def from_sqs(records: list[Any], context: Any) -> dict[str, Any]:
        messages = list(map(_sqs_message, records))

        def can_answer_in_part() -> bool:
            return report_batch_item_failures and any(message.handled for message in messages)

        try:
            _run(partial(deliver, handler, messages, env), context)
        except TaskTimeout:
            if not can_answer_in_part():
                raise
        if not can_answer_in_part():
            raise_unless_handled(messages)
        left = [r for r, message in zip(records, messages, strict=True) if not message.handled]
        return {"batchItemFailures": [{"itemIdentifier": record["messageId"]} for record in left]}

    return main


def _tick(event: Any) -> Tick:
    match event:
        case {"detail-type": "Scheduled Event", "time": time}:
            return Tick(at=_minute(time))
        case {"time": time, "cron": cron, **rest} if rest.keys() <= {"timezone"}:
            zone: Any = rest.get("timezone")
            return Tick(at=_minute(time), cron=parse_cron(cron, timezone=zone, dialect="aws"))
        case {"time": time, **rest} if rest.keys() <= {"timezone"}:
            return Tick(at=_minute(time))
    raise _unknown(event)


def _minute(time: Any) -> datetime:
    with suppress(TypeError, ValueError):
        return own_minute(datetime.fromisoformat(time))
    raise ValidationError(
        f'The event\'s "time" is {time!r:.60}, not a time such as "2027-03-01T09:00:00Z".'
        f" Only EventBridge Scheduler fills in the Input {_INPUT}."
    )


def _unknown(event: Any) -> ValidationError:
    # Only its keys are shown: the values may be anyone's data.
    shape = f"the keys {list(event)!r:.200}" if isinstance(event, dict) else "no keys"
    return ValidationError(
        f"This event, with {shape}, is not from an EventBridge schedule, SQS or S3. A rule needs no"
        f' Input. A Scheduler\'s is {_INPUT}, which may also have "cron" and "timezone".'
    )


def _sqs_message(record: Any) -> Message:
    match record:
        case {"messageId": str(message_id), "body": str(text), "eventSourceARN": str(arn)}:
            queue, body = arn.rpartition(":")[2], _decoded(text)
            events = _s3_events(body)
            if events is None:
                events = [PlatformEvent("sqs", queue, body, message_id, record)]
            # A standard queue's messages may have groups too, which promise no order.
            group = record.get("attributes", {}).get("MessageGroupId", queue)
            return Message(events, group if queue.endswith(".fifo") else None)
    raise _unknown(record)


def _decoded(body: str) -> Any:
    """A JSON object or array. Any other body stays text, so that "0042" and "42" are alike."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(body), dict | list):
            return value
    return body


def _s3_events(notification: Any) -> list[Event] | None:
    """None if it isn't from S3."""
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
            "s3": {"bucket": {"name": str(bucket)}, "object": {"key": str(key)} as found},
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
            return PlatformEvent("s3", name, payload, identity, record)
    return None


def _summary(reports: Iterable[Report]) -> dict[str, Any]:
    """Without the tasks' results, which may be secret, huge or not JSON."""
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


class _Invocation(Clock):
    """The real machine, noting each thread that a task runs in."""

    def __init__(self) -> None:
        self.threads: list[Future[Any]] = []

    def join(self, job: "Future[T]") -> "asyncio.Future[T]":
        self.threads.append(job)
        return super().join(job)


@cache
def _runner() -> asyncio.Runner:
    """One loop for the life of the process: clients that warm invocations reuse belong to it."""
    return asyncio.Runner()


def _run(work: Callable[[], Awaitable[T]], context: Any) -> T:
    if asyncio._get_running_loop():
        raise ValidationError("An event loop is running here: use `await handler(tick)`.")
    invocation = _Invocation()

    def remaining() -> float:
        return float(context.get_remaining_time_in_millis() / 1000)

    async def before_deadline() -> T:
        if context is None:
            return await work()
        CURRENT_CLOCK.set(invocation)
        limit = remaining() - min(LONGEST_MARGIN, remaining() * MARGIN_SHARE)
        try:
            async with asyncio.timeout(limit) as deadline:
                return await work()
        except TimeoutError:
            if not deadline.expired():
                raise
        error = TaskTimeout(f"Tasks were cancelled after {limit:.1f} s, near Lambda's timeout.")
        log.error("%s", error)
        # Returning would freeze a thread that still runs, to wake it in some later invocation.
        # So it has until the deadline, when Lambda ends the process.
        wait(invocation.threads, remaining() + 1)
        raise error

    return _runner().run(before_deadline(), context=contextvars.copy_context())

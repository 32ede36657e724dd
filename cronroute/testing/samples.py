"""Samples of what AWS and Cloudflare pass to a function, for calling yours in a test.

`at` is a datetime or ISO text, in UTC unless it says otherwise. Each call makes new ids: pass the
same sample twice to test a redelivery.
"""

import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.message import EmailMessage
from hashlib import md5
from types import SimpleNamespace
from typing import Any
from urllib.parse import quote_plus
from uuid import uuid4

from cronroute import Tick

When = datetime | str | None
Json = dict[str, Any]

_ACCOUNT = "123456789012"
_REGION = "us-east-1"


def _to_utc(at: When = None) -> datetime:
    return Tick(at=datetime.fromisoformat(at) if isinstance(at, str) else at).at


def _iso(at: When = None, precision: str = "seconds") -> str:
    return _to_utc(at).isoformat(timespec=precision).replace("+00:00", "Z")


def _milliseconds(at: When = None) -> int:
    return round(_to_utc(at).timestamp() * 1000)


def lambda_context(timeout: float = 900) -> Any:
    """Make Lambda's `context` argument, with its deadline `timeout` seconds from now."""
    deadline = time.monotonic() + timeout
    return SimpleNamespace(
        aws_request_id=str(uuid4()),
        function_name="tasks",
        get_remaining_time_in_millis=lambda: max(0, int((deadline - time.monotonic()) * 1000)),
    )


def eventbridge_rule(at: When = None) -> Json:
    """Make the event of a scheduled EventBridge rule.

    Args:
        at: The scheduled time, as a datetime or ISO text. By default, now.
    """
    return {
        "version": "0",
        "id": str(uuid4()),
        "detail-type": "Scheduled Event",
        "source": "aws.events",
        "account": _ACCOUNT,
        "time": _iso(at),
        "region": _REGION,
        "resources": [f"arn:aws:events:{_REGION}:{_ACCOUNT}:rule/tasks"],
        "detail": {},
    }


def eventbridge_scheduler(
    at: When = None, *, cron: str | None = None, timezone: str | None = None
) -> Json:
    """Make the Input of an EventBridge Scheduler schedule, with its time filled in.

    Args:
        at: The scheduled time, as a datetime or ISO text. By default, now.
        cron: The schedule's expression in AWS's dialect, if the Input includes it.
        timezone: That expression's time zone.
    """
    given = {"time": _iso(at), "cron": cron, "timezone": timezone}
    return {key: value for key, value in given.items() if value is not None}


def sqs(*bodies: object, queue: str = "jobs", group: str = "1") -> Json:
    """Make a batch of SQS messages.

    Args:
        *bodies: Each message's body. One that isn't text is sent as JSON.
        queue: The queue's name. One that ends in ".fifo" makes it a FIFO queue.
        group: The message group, in a FIFO queue.

    Example:
        >>> sqs({"id": 7}, queue="orders")["Records"][0]["body"]
        '{"id": 7}'
    """
    records = []
    for number, body in enumerate(bodies, 1):
        text = body if isinstance(body, str) else json.dumps(body)
        attributes = {
            "ApproximateReceiveCount": "1",
            "SentTimestamp": str(_milliseconds()),
            "SenderId": _ACCOUNT,
            "ApproximateFirstReceiveTimestamp": str(_milliseconds()),
        }
        if queue.endswith(".fifo"):
            attributes["SequenceNumber"] = str(number)
            attributes["MessageGroupId"] = group
            attributes["MessageDeduplicationId"] = uuid4().hex
        records.append(
            {
                "messageId": str(uuid4()),
                "receiptHandle": uuid4().hex,
                "body": text,
                "attributes": attributes,
                "messageAttributes": {},
                "md5OfBody": md5(text.encode(), usedforsecurity=False).hexdigest(),
                "eventSource": "aws:sqs",
                "eventSourceARN": f"arn:aws:sqs:{_REGION}:{_ACCOUNT}:{queue}",
                "awsRegion": _REGION,
            }
        )
    return {"Records": records}


def s3(
    key: str, *, bucket: str = "uploads", event: str = "ObjectCreated:Put", size: int = 1024
) -> Json:
    """Make an S3 notification. Pass it to the function directly, or as a body for `sqs`.

    Args:
        key: The object's key. It is URL-encoded here, as S3 does it.
        bucket: The bucket's name.
        event: What happened to the object, such as "ObjectRemoved:Delete".
        size: The size of a created object, in bytes.
    """
    found: Json = {"key": quote_plus(key, safe="/"), "sequencer": f"{time.time_ns():018X}"}
    if event.startswith("ObjectCreated"):
        found |= {"size": size, "eTag": uuid4().hex}
    record = {
        "eventVersion": "2.1",
        "eventSource": "aws:s3",
        "awsRegion": _REGION,
        "eventTime": _iso(precision="milliseconds"),
        "eventName": event,
        "userIdentity": {"principalId": _ACCOUNT},
        "requestParameters": {"sourceIPAddress": "192.0.2.1"},
        "responseElements": {"x-amz-request-id": uuid4().hex[:16], "x-amz-id-2": uuid4().hex},
        "s3": {
            "s3SchemaVersion": "1.0",
            "configurationId": "tasks",
            "bucket": {
                "name": bucket,
                "ownerIdentity": {"principalId": _ACCOUNT},
                "arn": f"arn:aws:s3:::{bucket}",
            },
            "object": found,
        },
    }
    return {"Records": [record]}


def s3_test_event(bucket: str = "uploads") -> Json:
    """Make the message that S3 sends to a queue when `bucket`'s notifications are set up."""
    return {
        "Service": "Amazon S3",
        "Event": "s3:TestEvent",
        "Time": _iso(precision="milliseconds"),
        "Bucket": bucket,
        "RequestId": uuid4().hex[:16],
        "HostId": uuid4().hex,
    }


def controller(cron: str, at: When = None) -> Any:
    """Make the first argument of a Worker's `scheduled` method.

    Args:
        cron: The trigger, spelled as in the Worker's configuration.
        at: The scheduled time, as a datetime or ISO text. By default, now.
    """
    return SimpleNamespace(cron=cron, scheduledTime=_milliseconds(at), noRetry=lambda: None)


@dataclass
class QueueMessage:
    """One message of a `queue_batch`, which records what is done with it.

    Attributes:
        outcome: "ack" or "retry". As on Cloudflare, the first call decides.
        delay: The seconds that a retry was asked to wait.
    """

    body: Any
    id: str = field(default_factory=lambda: uuid4().hex)
    timestamp: datetime = field(default_factory=lambda: datetime.now(UTC))
    attempts: int = 1
    outcome: str | None = None
    delay: int | None = None

    def ack(self) -> None:
        """Mark the message as done."""
        self.outcome = self.outcome or "ack"

    def retry(self, *, delaySeconds: int | None = None) -> None:
        """Ask for the message again, after `delaySeconds`."""
        if self.outcome is None:
            self.outcome, self.delay = "retry", delaySeconds


def queue_batch(*bodies: object, queue: str = "jobs") -> Any:
    """Make the first argument of a Worker's `queue` method. Its `messages` are QueueMessages.

    Args:
        *bodies: Each message's body.
        queue: The queue's name.
    """
    return SimpleNamespace(queue=queue, messages=list(map(QueueMessage, bodies)))


def r2(key: str, *, bucket: str = "uploads", action: str = "PutObject", size: int = 1024) -> Json:
    """Make an R2 notification, to use as a body for `queue_batch`.

    Args:
        key: The object's key.
        bucket: The bucket's name.
        action: What happened to the object, such as "DeleteObject".
        size: The object's size in bytes. A deletion has none.
    """
    deleted = action in ("DeleteObject", "LifecycleDeletion")
    return {
        "account": "0" * 32,
        "action": action,
        "bucket": bucket,
        "object": {"key": key} if deleted else {"key": key, "size": size, "eTag": uuid4().hex},
        "eventTime": _iso(precision="milliseconds"),
    }


@dataclass
class Email:
    """An incoming email, which records what a task does with it.

    Attributes:
        forwarded: The addresses that it was forwarded to.
        rejected: The reason that it was rejected with, if it was.
    """

    from_: str
    to: str
    text: bytes
    forwarded: list[str] = field(default_factory=list)
    rejected: str | None = None

    def __post_init__(self) -> None:
        setattr(self, "from", self.from_)
        self.rawSize = len(self.text)

    @property
    async def raw(self) -> AsyncIterator[bytes]:
        """The whole message, as a stream of bytes."""
        yield self.text

    async def forward(self, address: str, headers: object = None) -> None:
        """Add `address` to `forwarded`. Nothing is sent."""
        self.forwarded.append(address)

    def setReject(self, reason: str) -> None:
        """Set `rejected` to `reason`."""
        self.rejected = reason


def email(
    body: str = "",
    *,
    subject: str = "",
    to: str = "inbox@example.com",
    sender: str = "sender@example.org",
) -> Email:
    """Make the first argument of a Worker's `email` method.

    Args:
        body: The message's plain text.
        subject: Its subject.
        to: The recipient's address.
        sender: The sender's address.
    """
    mail = EmailMessage()
    mail["From"], mail["To"], mail["Subject"] = sender, to, subject
    mail["Message-ID"] = f"<{uuid4().hex}@example.org>"
    mail.set_content(body)
    return Email(sender, to, mail.as_bytes(policy=mail.policy.clone(linesep="\r\n")))


def tail(outcome: str = "ok", *, script: str = "api", error: str = "it broke") -> list[Json]:
    """Make the first argument of a Worker's `tail` method: a list with one request's item.

    Args:
        outcome: How the request ended, such as "ok" or "exception".
        script: The name of the Worker that served it.
        error: The exception's message, if the outcome is "exception".
    """
    now = _milliseconds()
    request = {"method": "GET", "url": "https://example.com/", "headers": {}}
    failed = outcome == "exception"
    item = {
        "scriptName": script,
        "outcome": outcome,
        "eventTimestamp": now,
        "event": {"request": request, "response": {"status": 500 if failed else 200}},
        "logs": [],
        "exceptions": [{"name": "Error", "message": error, "timestamp": now}] * failed,
    }
    return [item]

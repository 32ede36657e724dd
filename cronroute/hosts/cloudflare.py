"""Cloudflare Workers: cron triggers, queues (with R2's notifications), email and tail.

Each function serves the Worker's method of the same name, and returns None, as those must.
"""

import json
from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

from cronroute.core.context import Env
from cronroute.core.triggers import Event, Tick
from cronroute.errors import TickFailed
from cronroute.handler import CronHandler
from cronroute.hosts.messages import (
    Message,
    PlatformEvent,
    deliver,
    own_minute,
    raise_unless_handled,
)
from cronroute.runtime.text import digest
from cronroute.schedule import parse_cron

BUSY_DELAY = 60  # seconds for each delivery so far: longer than a dead Worker's lease


async def scheduled(handler: CronHandler[Env], controller: Any, env: Env | None) -> None:
    """Run a cron trigger's tasks. If any fails, so does the invocation."""
    at = own_minute(datetime.fromtimestamp(controller.scheduledTime / 1000, UTC))
    # A tick sent by hand to `wrangler dev` may have no expression.
    cron = parse_cron(controller.cron, dialect="cloudflare") if controller.cron else None
    try:
        await handler(Tick(at=at, cron=cron), env)
    except TickFailed as failure:
        if env is None:
            failure.add_note("env is None, as a WorkerEntrypoint's parameter is: pass self.env.")
        raise


async def queue(handler: CronHandler[Env], batch: Any, env: Env | None) -> None:
    """Acknowledge each message once its tasks have succeeded, and send the others back."""
    for raw in batch.messages:
        message = Message([_queue_event(batch.queue, raw)])
        await deliver(handler, [message], env)
        if message.handled:
            raw.ack()
        elif message.deferred:  # at once, it would use up its retries while the task is still busy
            raw.retry(delaySeconds=BUSY_DELAY * raw.attempts)
        else:
            raw.retry()


async def email(handler: CronHandler[Env], message: Any, env: Env | None) -> None:
    """The event ("email", recipient). If no task handles it, the invocation fails."""
    from email import message_from_bytes, policy

    text = b"".join([_plain(chunk) async for chunk in message.raw])
    mail = message_from_bytes(text, policy=policy.default)
    headers = {name.lower(): value for name, value in mail.raw_items()}
    # Not all the text, since each delivery adds headers. Not the id alone, which senders reuse.
    identity = digest(
        getattr(message, "from"),
        message.to,
        headers.get("message-id") or uuid4().hex,
        headers.get("subject"),
        text.replace(b"\r\n", b"\n").partition(b"\n\n")[2].decode("latin-1"),
    )
    messages = [Message([PlatformEvent("email", message.to.lower(), mail, identity, message)])]
    await deliver(handler, messages, env)
    raise_unless_handled(messages)


async def tail(handler: CronHandler[Env], events: Any, env: Env | None) -> None:
    """The event ("tail", outcome) for each invocation of the Worker that this one follows."""
    failure = None
    for raw in events:
        item = raw if isinstance(raw, dict) else _through_json(raw)
        try:
            await handler(PlatformEvent("tail", item["outcome"], item, None, raw), env)
        except TickFailed as error:
            failure = failure or error
    if failure:
        raise failure


def _queue_event(name: str, message: Any) -> Event:
    match body := _plain(message.body):
        case {
            "account": str(account),
            "action": str(action),
            "bucket": str(bucket),
            "object": {"key": str(key)} as found,
            "eventTime": str(time),
        }:
            etag = found.get("eTag")
            payload = {"bucket": bucket, "key": key, "size": found.get("size"), "etag": etag}
            identity = digest(account, bucket, key, action, time, str(etag))
            return PlatformEvent("r2", action, payload, identity, message)
    return PlatformEvent("queue", name, body, message.id, message)


def _plain(value: Any) -> Any:
    """A JavaScript value as plain Python, whether or not the Workers SDK has converted it."""
    if type(value).__name__ == "JsNull":
        return None
    if type(value).__module__ == "pyodide.ffi" and hasattr(value, "to_py"):
        value = value.to_py()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return bytes(value) if isinstance(value, memoryview) else value


def _through_json(item: Any) -> Any:
    """The runtime's own classes don't convert as plain objects do."""
    from js import JSON  # type: ignore[import-not-found]

    return json.loads(JSON.stringify(item))

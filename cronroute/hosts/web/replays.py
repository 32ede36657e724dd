"""Recognises a signed request that is sent again under another delivery id.

GitHub, Shopify, Twilio and Linear don't sign the header that holds that id, so anyone with a copy
of a request can change it. Going by the signed content alone would be wrong too: some real events
have exactly the content of an earlier one. So content counts only where it can't repeat.
"""

import json
from typing import Any

from cronroute.hosts.web.messages import text_at
from cronroute.hosts.web.rows import Rows
from cronroute.runtime.text import digest

REMEMBERED_SECONDS = 4 * 24 * 3600  # as long as an event's id is

# The events whose body holds a new id, or the time of the change. Each but "issues", "push" and
# "status" is also a member of the bodies of related events, as are "issue", "comment" and "pusher".
_GITHUB_UNREPEATABLE = frozenset(
    {
        "check_run",
        "check_suite",
        "comment",
        "deployment",
        "discussion",
        "forkee",
        "issue",
        "issues",
        "milestone",
        "pull_request",
        "push",
        "pusher",
        "release",
        "status",
        "workflow_job",
        "workflow_run",
    }
)
_GITHUB_BUTTONS = ("rerequested", "requested_action")  # a second click sends the same body
_SHOPIFY_CHANGES = ("update", "updated", "paid", "cancelled", "fulfilled")
_TWILIO_CALL_ENDINGS = ("completed", "busy", "failed", "no-answer", "canceled")


async def first_id(rows: Rows, webhook: str, fingerprint: str, delivery_id: str) -> str:
    """Return the id that this content first came with, and remember `delivery_id` if it is new.

    Raises:
        StoreUnavailable: The store failed, or didn't answer in time.
    """
    key = f"web-deliveries:{digest(webhook, fingerprint)}/id"
    return str(json.loads(await rows.setdefault(key, json.dumps(delivery_id), REMEMBERED_SECONDS)))


def github_can_repeat(event: str, payload: Any) -> bool:
    """Whether two real events may have this body, as two runs of `workflow_dispatch` do."""
    # The body's members count too, because the header that names the event isn't signed either.
    names = [event, *payload] if isinstance(payload, dict) else [event]
    return _GITHUB_UNREPEATABLE.isdisjoint(names) or text_at(payload, "action") in _GITHUB_BUTTONS


def shopify_can_repeat(action: str, payload: Any) -> bool:
    """Whether two real events of one topic may have this body, as two `app/uninstalled` do."""
    if not isinstance(payload, dict) or not (payload.get("id") or payload.get("query_variables")):
        return True
    is_dated_change = action in _SHOPIFY_CHANGES and payload.get("updated_at")
    return not (action in ("create", "delete") or is_dated_change)


def twilio_can_repeat(payload: Any) -> bool:
    """Whether two real requests may have these fields, as when a caller presses a key twice."""

    def has(*names: str) -> bool:
        return any(text_at(payload, name) for name in names)

    return not (
        (has("MessageSid") and has("MessageStatus", "SmsStatus"))
        or (has("CallSid") and text_at(payload, "CallStatus") in _TWILIO_CALL_ENDINGS)
        or has("SequenceNumber", "RecordingStatus", "TranscriptionSid")
    )

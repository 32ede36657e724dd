"""Verifiers for `Webhook(verify=...)`: each knows how one sender signs and names its events.

Each raises ValidationError if its secret is empty, or an option is invalid.
"""

import json
import re
from hashlib import sha256
from hmac import digest
from typing import Any, Literal
from urllib.parse import urlsplit

from starlette.responses import Response

from cronroute import ValidationError
from cronroute.hosts.web import replays
from cronroute.hosts.web.access import equal_in_constant_time
from cronroute.hosts.web.messages import (
    Delivery,
    form_pairs,
    parse_form,
    parse_json,
    reply,
    text_at,
)
from cronroute.hosts.web.secrets import check_secret
from cronroute.hosts.web.signatures import ENCODINGS, EventParts, Signer, Verifier, seconds_since
from cronroute.runtime.arguments import Duration, seconds

__all__ = ["github", "hmac", "linear", "shopify", "slack", "stripe", "twilio"]


def hmac(
    secret: str | bytes,
    *,
    header: str = "X-Signature",
    algorithm: str = "sha256",
    encoding: Literal["hex", "base64"] = "hex",
    prefix: str = "",
    timestamp_header: str | None = None,
    before_body: str = "{timestamp}.",
    tolerance: Duration = 300,
    id_field: str | None = None,
) -> Verifier:
    """Verify any sender that puts an HMAC of the body in a header. Events are named "received".

    Give `id_field` if the body holds an id. Without one, a request that is sent again runs again,
    since two real events may have the same body, even within one second.

    Args:
        secret: The key that you share with the sender.
        header: The header that holds the signature.
        algorithm: The name of a hash in hashlib.
        encoding: How the signature is written.
        prefix: Text before the signature in its header, such as "sha256=".
        timestamp_header: The header that holds the time of sending, in Unix seconds, if any.
        before_body: With `timestamp_header`, the text that is signed in front of the body.
        tolerance: With `timestamp_header`, how far that time may be from now.
        id_field: The member of the body that holds the event's id, such as "id" or "event.id".
            The body is signed, so a copy of a request can't be given another id.

    Raises:
        ValidationError: The secret is empty, or an option is invalid.
    """
    try:
        ENCODINGS[encoding](digest(b"key", b"", algorithm))
    except (KeyError, ValueError, TypeError):
        raise ValidationError(
            'algorithm is a hash such as "sha256" and encoding is "hex" or "base64",'
            f" not {algorithm!r:.30} and {encoding!r:.30}."
        ) from None
    if "{timestamp}" not in before_body:
        raise ValidationError("before_body must hold {timestamp}, or anyone could change the time.")
    if id_field is not None and not (isinstance(id_field, str) and id_field):
        raise ValidationError('id_field is the name of a member of the body, such as "id".')
    signer, limit = Signer(secret, "hmac", algorithm, encoding), seconds(tolerance, "tolerance")

    def check(delivery: Delivery) -> bool:
        message, offered = delivery.body, delivery.headers.get(header, "")
        if timestamp_header:
            timestamp = delivery.headers.get(timestamp_header, "")
            if abs(seconds_since(timestamp)) > limit:
                return False
            message = before_body.replace("{timestamp}", timestamp).encode() + message
        if encoding == "hex":
            offered = offered[: len(prefix)] + offered[len(prefix) :].lower()
        return signer.accepts(message, [offered], prefix)

    def read(delivery: Delivery) -> EventParts:
        if id_field is None:
            return EventParts(delivery.payload)
        # The content type isn't signed, so it mustn't decide whether the id is found.
        try:
            id = text_at(json.loads(delivery.body), *id_field.split("."))
        except (ValueError, RecursionError):
            id = text_at(parse_form(delivery.body), id_field)
        return EventParts(delivery.payload, id=id)

    return Verifier(check, read, signer.keys)


def github(secret: str | bytes) -> Verifier:
    """Verify GitHub's webhooks. Events have names such as "push" and "pull_request.opened".

    Args:
        secret: The secret in the webhook's settings.

    Raises:
        ValidationError: The secret is empty.
    """
    signer = Signer(secret, "github")

    def check(delivery: Delivery) -> bool:
        offered = delivery.headers.get("x-hub-signature-256", "")
        return signer.accepts(delivery.body, [offered], "sha256=")

    def read(delivery: Delivery) -> EventParts:
        payload, event = _json_payload(delivery), delivery.headers.get("x-github-event", "")
        return EventParts(
            payload,
            name=_dotted(event, text_at(payload, "action")),
            id=delivery.headers.get("x-github-delivery", ""),
            fingerprint="" if replays.github_can_repeat(event, payload) else _body_hash(delivery),
        )

    return Verifier(check, read, signer.keys)


def stripe(secret: str | bytes, *, tolerance: Duration = 300) -> Verifier:
    """Verify Stripe's webhooks. Events have names such as "invoice.paid".

    Args:
        secret: The endpoint's signing secret, which starts with "whsec_".
        tolerance: How old a request may be.

    Raises:
        ValidationError: The secret is empty, or `tolerance` isn't a duration.
    """
    signer, limit = Signer(secret, "stripe"), seconds(tolerance, "tolerance")

    def check(delivery: Delivery) -> bool:
        parts = delivery.headers.get("stripe-signature", "").split(",")
        timestamp = next((part[2:] for part in parts if part.startswith("t=")), "")
        message = f"{timestamp}.".encode() + delivery.body
        return seconds_since(timestamp) <= limit and signer.accepts(message, parts, "v1=")

    def read(delivery: Delivery) -> EventParts:
        payload = delivery.payload
        return EventParts(payload, text_at(payload, "type"), text_at(payload, "id"))

    return Verifier(check, read, signer.keys)


def slack(secret: str | bytes, *, tolerance: Duration = 300) -> Verifier:
    """Verify Slack's events ("app_mention"), commands ("/deploy") and actions ("block_actions").

    It also answers Slack's URL challenge and certificate check. Slack waits only three seconds
    for a reply, so slower tasks need `Webhook(wait=False)`.

    Args:
        secret: The app's signing secret.
        tolerance: How far a request's time may be from now.

    Raises:
        ValidationError: The secret is empty, or `tolerance` isn't a duration.
    """
    timestamp_header = "x-slack-request-timestamp"
    signed = hmac(
        check_secret(secret, "The secret of verifiers.slack()"),
        header="x-slack-signature",
        prefix="v0=",
        timestamp_header=timestamp_header,
        before_body="v0:{timestamp}:",
        tolerance=tolerance,
    )

    def is_certificate_check(delivery: Delivery) -> bool:
        return b"ssl_check=1" in delivery.body.split(b"&") or delivery.query.get("ssl_check") == "1"

    def read(delivery: Delivery) -> EventParts | Response:
        payload = _json_payload(delivery)
        kind = text_at(payload, "type")
        if kind == "url_verification":
            return reply({"challenge": text_at(payload, "challenge")})
        name = text_at(payload, "event", "type") or text_at(payload, "command") or kind
        # Some requests, such as "view_closed", have no id, and go by all that was signed.
        signed_content = _dotted(delivery.headers[timestamp_header], _body_hash(delivery))
        id = text_at(payload, "event_id") or text_at(payload, "trigger_id") or signed_content
        return EventParts(payload, name, id)

    # The reply is empty, because Slack would show any body to the user.
    return Verifier(signed.check, read, signed.secrets, Response, is_certificate_check)


def shopify(secret: str | bytes) -> Verifier:
    """Verify Shopify's webhooks ("orders/create") and its newer Events ("Product.update").

    Shopify waits only five seconds for a reply, so slower tasks need `Webhook(wait=False)`.

    Args:
        secret: The app's client secret.

    Raises:
        ValidationError: The secret is empty.
    """
    signer = Signer(secret, "shopify", encoding="base64")

    def header(delivery: Delivery, name: str) -> str:
        headers = delivery.headers
        return headers.get(f"shopify-{name}") or headers.get(f"x-shopify-{name}", "")

    def check(delivery: Delivery) -> bool:
        return signer.accepts(delivery.body, [header(delivery, "hmac-sha256")])

    def read(delivery: Delivery) -> EventParts:
        name = _dotted(header(delivery, "topic"), header(delivery, "action"))
        can_repeat = replays.shopify_can_repeat(re.split("[/.]", name)[-1], delivery.payload)
        # One change can go out under several topics, with one body and one Event-Id. So the id is
        # the Webhook-Id, and the fingerprint includes the name.
        fingerprint = "" if can_repeat else f"{name} {_body_hash(delivery)}"
        return EventParts(delivery.payload, name, header(delivery, "webhook-id"), fingerprint)

    return Verifier(check, read, signer.keys)


def linear(secret: str | bytes, *, tolerance: Duration = 60) -> Verifier:
    """Verify Linear's webhooks. Events have names such as "Issue.create".

    Args:
        secret: The webhook's signing secret.
        tolerance: How far a request's time may be from now.

    Raises:
        ValidationError: The secret is empty, or `tolerance` isn't a duration.
    """
    signer, limit = Signer(secret, "linear"), seconds(tolerance, "tolerance")

    def check(delivery: Delivery) -> bool:
        return (
            signer.accepts(delivery.body, [delivery.headers.get("linear-signature", "")])
            and abs(seconds_since(text_at(delivery.payload, "webhookTimestamp"), 1000)) <= limit
        )

    def read(delivery: Delivery) -> EventParts:
        payload = delivery.payload
        name = _dotted(text_at(payload, "type"), text_at(payload, "action"))
        # The body holds its time to the millisecond, so no other event has the same one.
        id = delivery.headers.get("linear-delivery", "")
        return EventParts(payload, name, id, _body_hash(delivery))

    return Verifier(check, read, signer.keys)


def twilio(auth_token: str | bytes, *, url: str | None = None) -> Verifier:
    """Verify Twilio's webhooks. Events have names such as "message.received" and "call.completed".

    Args:
        auth_token: The account's auth token.
        url: The webhook's address as you gave it to Twilio, which signs it. Needed only behind a
            proxy that changes the address and sets no X-Forwarded headers.

    Raises:
        ValidationError: The token is empty, or `url` isn't a whole address.
    """
    signer = Signer(auth_token, "twilio", "sha1", "base64")
    if url is not None and not re.match(r"https?://[^/]", url):
        raise ValidationError("url is the webhook's whole address, from https:// on.")

    def check(delivery: Delivery) -> bool:
        fields = ""
        if "bodySHA256" not in delivery.query:
            fields = "".join(name + value for name, value in sorted(set(form_pairs(delivery.body))))
        elif not equal_in_constant_time(str(delivery.query["bodySHA256"]), _body_hash(delivery)):
            return False
        address, mark, query = delivery.url.partition("?")
        offered = [delivery.headers.get("x-twilio-signature", "")]
        return any(
            signer.accepts(f"{each}{mark}{query}{fields}".encode(), offered)
            for each in _addresses_twilio_may_sign(url or address)
        )

    def read(delivery: Delivery) -> EventParts:
        # The content type isn't signed, so parse the body in the way that it was checked.
        is_form = "bodySHA256" not in delivery.query
        payload = (parse_form(delivery.body) or delivery.query) if is_form else delivery.payload
        message = text_at(payload, "MessageStatus") or text_at(payload, "SmsStatus")
        call, sid = text_at(payload, "CallStatus"), text_at(payload, "MessageSid")
        name = f"message.{message}" if message else call and f"call.{call}"
        id = delivery.headers.get("i-twilio-idempotency-token", sid and _dotted(sid, message))
        # Not the body's hash: its fields can be reordered without changing the signature.
        signature = delivery.headers["x-twilio-signature"]
        fingerprint = "" if replays.twilio_can_repeat(payload) else signature
        return EventParts(payload, name, id, fingerprint)

    return Verifier(
        check, read, signer.keys, lambda: Response("<Response/>", media_type="text/xml")
    )


def _addresses_twilio_may_sign(url: str) -> set[str]:
    """With and without the port. A fragment, which holds retry settings, is never signed."""
    parts = urlsplit(url)._replace(query="", fragment="")
    host = re.sub(r":\d+$", "", parts.netloc)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return {parts._replace(netloc=netloc).geturl() for netloc in (host, f"{host}:{port}")}


def _dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _body_hash(delivery: Delivery) -> str:
    return sha256(delivery.body).hexdigest()


def _json_payload(delivery: Delivery) -> Any:
    """GitHub and Slack may send their JSON as the only field of a form."""
    payload = delivery.payload
    return parse_json(text_at(payload, "payload")) if delivery.body[:8] == b"payload=" else payload

"""For each sender of webhooks: how it signs, what it calls the event, and what answer it wants."""

import hashlib
import re
from base64 import b64encode
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from hmac import digest
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from starlette.responses import Response

from cronroute.errors import ValidationError
from cronroute.hosts.web.access import same
from cronroute.hosts.web.messages import Delivery, form_pairs, parse_form, parse_json, reply
from cronroute.hosts.web.secrets import check_secret
from cronroute.runtime.arguments import Duration, seconds
from cronroute.runtime.clock import clock

__all__ = ["github", "hmac", "linear", "shopify", "slack", "stripe", "twilio"]

Check = Callable[[Delivery], bool | Awaitable[bool]]

_ENCODINGS: dict[str, Callable[[bytes], str]] = {
    "hex": bytes.hex,
    "base64": lambda raw: b64encode(raw).decode(),
}


class Reading(NamedTuple):
    payload: Any
    name: str = ""
    id: str = ""


@dataclass(frozen=True)
class Verifier:
    check: Check
    read: Callable[[Delivery], Reading | Response]
    """What a genuine delivery says, or the answer to one that is only a handshake."""
    secrets: tuple[bytes, ...] = field(default=(), repr=False)
    acknowledge: Callable[[], Response] = lambda: reply({"ok": True})


class _Signer:
    def __init__(
        self, secret: str | bytes, sender: str, algorithm: str = "sha256", encoding: str = "hex"
    ) -> None:
        key = check_secret(secret, f"The secret of verifiers.{sender}()")
        self.keys = tuple({key, key.strip()})  # a secret read from a file ends in a newline
        self._algorithm, self._encode = algorithm, _ENCODINGS[encoding]

    def made(self, message: bytes, offered: Iterable[str], prefix: str = "") -> bool:
        """Whether one of the offered signatures is this message's."""
        good = [prefix + self._encode(digest(key, message, self._algorithm)) for key in self.keys]
        return any(same(signature, expected) for signature in offered for expected in good)


def _age(timestamp: str, per_second: int = 1) -> float:
    """Seconds since then. What is no timestamp is too old."""
    if not re.fullmatch(r"[0-9]{1,15}", timestamp):
        return float("inf")
    return clock().time() - int(timestamp) / per_second


def _field(payload: Any, *path: str) -> str:
    """The text or number at this path, or ""."""
    for key in path:
        payload = payload.get(key) if isinstance(payload, dict) else None
    return str(payload) if isinstance(payload, str | int) else ""


def _dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _unwrapped(delivery: Delivery) -> Any:
    """GitHub and Slack may send their JSON as a form's one field."""
    payload = delivery.payload
    return parse_json(_field(payload, "payload")) if delivery.body[:8] == b"payload=" else payload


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
) -> Verifier:
    """`header` holds `prefix` and the body's HMAC.

    With `timestamp_header` (epoch seconds), what is signed is `before_body` and then the body.
    """
    try:
        _ENCODINGS[encoding](digest(b"key", b"", algorithm))
    except (KeyError, ValueError, TypeError):
        raise ValidationError(
            'algorithm is a hash such as "sha256" and encoding is "hex" or "base64",'
            f" not {algorithm!r:.30} and {encoding!r:.30}."
        ) from None
    if "{timestamp}" not in before_body:
        raise ValidationError("before_body must hold {timestamp}, or anyone could change the time.")
    signer, limit = _Signer(secret, "hmac", algorithm, encoding), seconds(tolerance, "tolerance")

    def check(delivery: Delivery) -> bool:
        message, offered = delivery.body, delivery.headers.get(header, "")
        if timestamp_header:
            timestamp = delivery.headers.get(timestamp_header, "")
            if abs(_age(timestamp)) > limit:
                return False
            message = before_body.replace("{timestamp}", timestamp).encode() + message
        if encoding == "hex":
            offered = offered[: len(prefix)] + offered[len(prefix) :].lower()
        return signer.made(message, [offered], prefix)

    return Verifier(check, lambda delivery: Reading(delivery.payload), signer.keys)


def github(secret: str | bytes) -> Verifier:
    """Events such as "push" and "pull_request.opened"."""
    signer = _Signer(secret, "github")

    def check(delivery: Delivery) -> bool:
        offered = delivery.headers.get("x-hub-signature-256", "")
        return signer.made(delivery.body, [offered], "sha256=")

    def read(delivery: Delivery) -> Reading:
        payload, headers = _unwrapped(delivery), delivery.headers
        name = _dotted(headers.get("x-github-event", ""), _field(payload, "action"))
        return Reading(payload, name, headers.get("x-github-delivery", ""))

    return Verifier(check, read, signer.keys)


def stripe(secret: str | bytes, *, tolerance: Duration = 300) -> Verifier:
    """Events such as "invoice.paid"."""
    signer, limit = _Signer(secret, "stripe"), seconds(tolerance, "tolerance")

    def check(delivery: Delivery) -> bool:
        parts = delivery.headers.get("stripe-signature", "").split(",")
        timestamp = next((part[2:] for part in parts if part.startswith("t=")), "")
        message = f"{timestamp}.".encode() + delivery.body
        return _age(timestamp) <= limit and signer.made(message, parts, "v1=")

    def read(delivery: Delivery) -> Reading:
        payload = delivery.payload
        return Reading(payload, _field(payload, "type"), _field(payload, "id"))

    return Verifier(check, read, signer.keys)


def slack(secret: str | bytes, *, tolerance: Duration = 300) -> Verifier:
    """Events such as "app_mention", commands such as "/deploy", and "block_actions"."""
    signed = hmac(
        check_secret(secret, "The secret of verifiers.slack()"),
        header="x-slack-signature",
        prefix="v0=",
        timestamp_header="x-slack-request-timestamp",
        before_body="v0:{timestamp}:",
        tolerance=tolerance,
    )

    def read(delivery: Delivery) -> Reading | Response:
        payload = _unwrapped(delivery)
        kind = _field(payload, "type")
        if kind == "url_verification":
            return reply({"challenge": _field(payload, "challenge")})
        name = _field(payload, "event", "type") or _field(payload, "command") or kind
        return Reading(payload, name, _field(payload, "event_id") or _field(payload, "trigger_id"))

    return Verifier(signed.check, read, signed.secrets, Response)  # Slack shows any body to users


def shopify(secret: str | bytes) -> Verifier:
    """Events such as "orders/create"."""
    signer = _Signer(secret, "shopify", encoding="base64")

    def check(delivery: Delivery) -> bool:
        return signer.made(delivery.body, [delivery.headers.get("x-shopify-hmac-sha256", "")])

    def read(delivery: Delivery) -> Reading:
        # Not X-Shopify-Event-Id, which the different webhooks of one merchant's action share.
        topic, id = (delivery.headers.get(f"x-shopify-{h}", "") for h in ("topic", "webhook-id"))
        return Reading(delivery.payload, topic, id)

    return Verifier(check, read, signer.keys)


def linear(secret: str | bytes, *, tolerance: Duration = 60) -> Verifier:
    """Events such as "Issue.create"."""
    signer, limit = _Signer(secret, "linear"), seconds(tolerance, "tolerance")

    def check(delivery: Delivery) -> bool:
        return (
            signer.made(delivery.body, [delivery.headers.get("linear-signature", "")])
            and abs(_age(_field(delivery.payload, "webhookTimestamp"), 1000)) <= limit
        )

    def read(delivery: Delivery) -> Reading:
        payload = delivery.payload
        name = _dotted(_field(payload, "type"), _field(payload, "action"))
        return Reading(payload, name, delivery.headers.get("linear-delivery", ""))

    return Verifier(check, read, signer.keys)


def twilio(auth_token: str | bytes, *, url: str | None = None) -> Verifier:
    """Events such as "message.received" and "call.completed".

    Twilio signs the webhook's address. Give `url` if a proxy changes that and doesn't say so.
    """
    signer = _Signer(auth_token, "twilio", "sha1", "base64")
    if url is not None and not re.match(r"https?://[^/]", url):
        raise ValidationError("url is the webhook's whole address, from https:// on.")

    def check(delivery: Delivery) -> bool:
        fields = ""
        if "bodySHA256" not in delivery.query:
            fields = "".join(name + value for name, value in sorted(set(form_pairs(delivery.body))))
        elif not same(str(delivery.query["bodySHA256"]), hashlib.sha256(delivery.body).hexdigest()):
            return False
        address, mark, query = delivery.url.partition("?")
        offered = [delivery.headers.get("x-twilio-signature", "")]
        return any(
            signer.made(f"{each}{mark}{query}{fields}".encode(), offered)
            for each in _with_and_without_port((url or address).partition("?")[0])
        )

    def read(delivery: Delivery) -> Reading:
        # The content type isn't signed, so the body is read as what it was checked as.
        is_form = "bodySHA256" not in delivery.query
        payload = (parse_form(delivery.body) or delivery.query) if is_form else delivery.payload
        message = _field(payload, "MessageStatus") or _field(payload, "SmsStatus")
        call, sid = _field(payload, "CallStatus"), _field(payload, "MessageSid")
        name = f"message.{message}" if message else call and f"call.{call}"
        id = delivery.headers.get("i-twilio-idempotency-token", sid and _dotted(sid, message))
        return Reading(payload, name, id)

    return Verifier(
        check, read, signer.keys, lambda: Response("<Response/>", media_type="text/xml")
    )


def _with_and_without_port(url: str) -> set[str]:
    """Twilio signs either."""
    parts = urlsplit(url)
    host = re.sub(r":\d+$", "", parts.netloc)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return {parts._replace(netloc=netloc).geturl() for netloc in (host, f"{host}:{port}")}

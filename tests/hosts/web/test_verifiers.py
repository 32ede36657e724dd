"""Stripe's, Slack's and Twilio's own SDKs sign here. The others follow their documentation."""

import base64
import hashlib
import hmac
import json
from datetime import datetime
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
import stripe
from fastapi import FastAPI
from slack_sdk.signature import SignatureVerifier
from starlette.datastructures import MultiDict
from twilio.request_validator import RequestValidator

from cronroute import CronHandler, ValidationError
from cronroute.hosts.web import Webhook, create_app, verifiers
from tests.hosts.web.support import TOKEN, ask

SECRET = "s3cret-é-0b7d41"
NOW = "2027-03-01T09:00:00Z"
T = int(datetime.fromisoformat(NOW).timestamp())
PATH = "/webhooks/hook"
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


def deliver(verifier, body, headers, path=PATH, method="POST", prefix=None):
    """The response, and the event that reached a task, if any."""
    heard = []
    handler = CronHandler()
    handler.on("hook")(lambda ctx: heard.append(ctx.trigger))
    app = create_app(handler, token=TOKEN, webhooks=[Webhook("hook", verifier, methods=method)])
    if prefix:
        inner, app = app, FastAPI()
        app.mount(prefix, inner)
    raw = {name: value.encode() for name, value in headers.items()}
    response = ask(app, method, path, now=NOW, content=body.encode(), headers=raw)
    return response, next(iter(heard), None)


def mac(body, algorithm="sha256"):
    return hmac.digest(SECRET.encode(), body.encode(), algorithm)


def by_stripe(body, at=T):
    header = stripe.WebhookSignature.generate_signature_header(body, SECRET, timestamp=at)
    return {"Stripe-Signature": f"v1={'0' * 64},{header},v0=old"}  # as while a secret is rolled


def by_slack(body, at=T):
    signature = SignatureVerifier(SECRET).generate_signature(timestamp=str(at), body=body)
    return {"X-Slack-Signature": signature, "X-Slack-Request-Timestamp": str(at)}


def by_twilio(fields, url=f"http://app.test{PATH}"):
    return {"X-Twilio-Signature": RequestValidator(SECRET).compute_signature(url, fields), **FORM}


def by_github(body):
    return {
        "X-Hub-Signature-256": f"sha256={mac(body).hex()}",
        "X-GitHub-Event": "pull_request",
        "X-GitHub-Delivery": "d1",
    }


def by_shopify(body):
    return {
        "X-Shopify-Hmac-Sha256": base64.b64encode(mac(body)).decode(),
        "X-Shopify-Topic": "orders/create",
        "X-Shopify-Webhook-Id": "d1",
    }


def by_linear(body):
    return {"Linear-Signature": mac(body).hex(), "Linear-Delivery": "d1"}


SMS = {"MessageSid": "SM1", "SmsStatus": "received", "Body": "café + 1 & 2", "Empty": ""}
ISSUE = {"type": "Issue", "action": "create", "webhookTimestamp": T * 1000}
SENDERS = {
    "github": ({"action": "opened", "title": "é"}, by_github, "pull_request.opened", "d1"),
    "stripe": ({"id": "evt_1", "type": "invoice.paid"}, by_stripe, "invoice.paid", "evt_1"),
    "slack": ({"event": {"type": "app_mention"}, "event_id": "E1"}, by_slack, "app_mention", "E1"),
    "shopify": ({"id": 1}, by_shopify, "orders/create", "d1"),
    "linear": (ISSUE, by_linear, "Issue.create", "d1"),
    "twilio": (SMS, lambda _: by_twilio(SMS), "message.received", "SM1.received"),
    "hmac": ({"a": 1}, lambda body: {"X-Signature": mac(body).hex().upper()}, "received", None),
}


def genuine(sender):
    payload, sign, _, _ = SENDERS[sender]
    body = urlencode(payload) if sender == "twilio" else json.dumps(payload, ensure_ascii=False)
    return body, sign(body)


@pytest.mark.parametrize("secret", [SECRET, SECRET.encode(), f"{SECRET}\n"])
@pytest.mark.parametrize("sender", SENDERS)
def test_a_genuine_delivery_is_named_and_identified(sender, secret):
    payload, _, name, id = SENDERS[sender]
    response, event = deliver(getattr(verifiers, sender)(secret), *genuine(sender))
    assert response.status_code == 200
    assert (event.name, event.payload) == (name, payload)
    assert id is None or event.id == id


@pytest.mark.parametrize("sender", SENDERS)
def test_anything_else_is_refused(sender):
    make = getattr(verifiers, sender)
    body, headers = genuine(sender)
    signature = next(iter(headers))
    attempts = [
        (make("another-secret"), body, headers),
        (make(SECRET), body + "0", headers),
        (make(SECRET), body, {}),
        (make(SECRET), body, dict.fromkeys(headers, "t=²,v1=é☃")),
        *((make(SECRET), body, headers | {signature: s}) for s in ("", "é☃", f"t={T},v1=é")),
    ]
    for attempt in attempts:
        response, event = deliver(*attempt)
        assert (response.status_code, event) == (401, None)


@pytest.mark.parametrize("secret", ["", " ", None])
@pytest.mark.parametrize("sender", verifiers.__all__)
def test_an_empty_secret_is_an_error(sender, secret):
    with pytest.raises(ValidationError, match=sender):
        getattr(verifiers, sender)(secret)


@pytest.mark.parametrize("age", [-301, -300, 0, 300, 301])
def test_timestamps_are_judged_as_the_sdks_judge_them(age, monkeypatch):
    body = "{}"
    for_stripe, for_slack = by_stripe(body, T - age), by_slack(body, T - age)
    ours = [
        deliver(verifiers.stripe(SECRET), body, for_stripe)[0].is_success,
        deliver(verifiers.slack(SECRET), body, for_slack)[0].is_success,
    ]
    monkeypatch.setattr("time.time", lambda: T)
    try:
        stripe.WebhookSignature.verify_header(body, for_stripe["Stripe-Signature"], SECRET, 300)
    except stripe.SignatureVerificationError:
        stripe_accepts = False
    else:
        stripe_accepts = True
    slack = SignatureVerifier(SECRET, clock=SimpleNamespace(now=lambda: T))
    theirs = [stripe_accepts, slack.is_valid_request(body, for_slack)]
    assert ours == theirs == [age <= 300, abs(age) <= 300]


@pytest.mark.parametrize(
    ("sent", "status"), [(T - 60, 200), (T - 61, 401), (T + 61, 401), (None, 401)]
)
def test_linear_timestamps(sent, status):
    body = json.dumps({"webhookTimestamp": sent and sent * 1000})
    assert deliver(verifiers.linear(SECRET), body, by_linear(body))[0].status_code == status


def test_github_forms_and_events_without_an_action():
    body = urlencode({"payload": '{"ref": "main"}'})
    headers = by_github(body) | FORM | {"X-GitHub-Event": "push"}
    _, event = deliver(verifiers.github(SECRET), body, headers)
    assert (event.name, event.payload) == ("push", {"ref": "main"})
    too_long = headers | {"X-GitHub-Delivery": "x" * 1001}
    assert deliver(verifiers.github(SECRET), body, too_long)[0].status_code == 400


def test_slack_challenge_is_answered_only_when_signed():
    body = '{"type": "url_verification", "challenge": "c-42"}'
    response, event = deliver(verifiers.slack(SECRET), body, by_slack(body))
    assert (response.json(), event) == ({"challenge": "c-42"}, None)
    assert "c-42" not in deliver(verifiers.slack(SECRET), body, {})[0].text


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"command": "/deploy", "trigger_id": "t1"}, "/deploy"),
        ({"payload": '{"type": "block_actions", "trigger_id": "t1"}'}, "block_actions"),
    ],
)
def test_slack_commands_and_buttons(fields, name):
    body = urlencode(fields)
    response, event = deliver(verifiers.slack(SECRET), body, by_slack(body) | FORM)
    assert (event.name, event.id, response.content) == (name, "t1", b"")


def test_slacks_certificate_check_is_answered_and_runs_nothing():
    slack = verifiers.slack(SECRET)
    for body in "ssl_check=1&token=x", "command=%2Fdeploy&trigger_id=t1&ssl_check=1":
        response, event = deliver(slack, body, FORM)
        assert (response.status_code, response.content, event) == (200, b"", None)
    body = urlencode({"command": "/deploy", "text": "a&ssl_check=1"})
    assert deliver(slack, body, FORM)[0].status_code == 401
    assert deliver(slack, body, by_slack(body) | FORM)[1].name == "/deploy"


def test_shopifys_headers_need_no_prefix():
    body = '{"topic": "Product", "action": "update"}'
    headers = {name.removeprefix("X-"): value for name, value in by_shopify(body).items()}
    headers |= {"Shopify-Topic": "Product", "Shopify-Action": "update"}
    _, event = deliver(verifiers.shopify(SECRET), body, headers)
    assert (event.name, event.id) == ("Product.update", "d1")
    assert deliver(verifiers.shopify(SECRET), body + " ", headers)[0].status_code == 401


PROXY = {"X-Forwarded-Proto": "https, http", "X-Forwarded-Host": "pub.example"}


@pytest.mark.parametrize(
    ("signed", "headers", "url"),
    [
        ("http://app.test/my%20app", {}, None),
        ("http://app.test:80/my%20app", {}, None),
        ("http://app.test/my%20app", {"Host": "app.test:8080"}, None),
        ("https://pub.example/my%20app", PROXY, None),
        ("https://pub.example:443/my%20app", PROXY, None),
        ("https://pub.example/edge/my%20app", PROXY | {"X-Forwarded-Prefix": "/edge"}, None),
        ("https://pub.example/x", {}, f"https://pub.example/x{PATH}"),
        ("https://pub.example/x", {}, f"https://pub.example/x{PATH}#rc=2&rp=5xx"),
        ("https://pub.example/x", {}, f"https://pub.example/x{PATH}?b=%2B1&a=2#rc=2&rp=5xx"),
    ],
)
def test_twilio_under_a_prefix_and_behind_a_proxy(signed, headers, url):
    fields = MultiDict([("Z", "2"), ("Z", "1"), ("Z", "1"), ("a", "x"), ("CallStatus", "busy")])
    rest = f"{PATH}?b=%2B1&a=2"
    headers = headers | by_twilio(fields, signed + rest) | {"I-Twilio-Idempotency-Token": "i1"}
    sent = verifiers.twilio(SECRET, url=url), urlencode(fields.multi_items()), headers
    response, event = deliver(*sent, f"/my%20app{rest}", prefix="/my app")
    assert (event.name, event.id) == ("call.busy", "i1")
    assert response.text == "<Response/>"
    assert response.headers["content-type"].startswith("text/xml")
    assert deliver(*sent, f"/my%20app{rest}0", prefix="/my app")[0].status_code == 401


def test_twilio_json_is_bound_by_its_hash():
    body = '{"a": 1}'
    path = f"{PATH}?bodySHA256={hashlib.sha256(body.encode()).hexdigest()}"
    json_type = {"Content-Type": "application/json"}
    headers = by_twilio({}, f"http://app.test{path}") | json_type
    assert RequestValidator(SECRET).validate(
        f"http://app.test{path}", body, headers["X-Twilio-Signature"]
    )
    assert deliver(verifiers.twilio(SECRET), body, headers, path)[1].payload == {"a": 1}
    assert deliver(verifiers.twilio(SECRET), '{"a": 2}', headers, path)[1] is None
    assert deliver(verifiers.twilio(SECRET), body, by_twilio({}) | json_type)[1] is None


def test_a_query_is_the_payload_only_where_it_is_signed():
    path = f"{PATH}?a=1"
    headers = by_twilio({}, f"http://app.test{path}")
    assert deliver(verifiers.twilio(SECRET), "", headers, path, "GET")[1].payload == {"a": "1"}
    headers = {"X-Signature": mac("").hex()}
    assert deliver(verifiers.hmac(SECRET), "", headers, path, "GET")[1].payload is None


@pytest.mark.parametrize(("signed", "sent", "status"), [(0, 0, 200), (61, 61, 401), (61, 0, 401)])
def test_a_configured_hmac(signed, sent, status):
    verifier = verifiers.hmac(
        SECRET,
        header="Sig",
        algorithm="sha512",
        encoding="base64",
        prefix="v2 ",
        timestamp_header="At",
        before_body="{timestamp}|",
        tolerance="1m",
    )
    signature = base64.b64encode(mac(f"{T - signed}|hi", "sha512")).decode()
    response, _ = deliver(verifier, "hi", {"Sig": f"v2 {signature}", "At": str(T - sent)})
    assert response.status_code == status


@pytest.mark.parametrize(
    "options", [{"algorithm": "sha0"}, {"encoding": "b58"}, {"before_body": "v0:"}]
)
def test_a_misconfigured_hmac_is_an_error(options):
    with pytest.raises(ValidationError):
        verifiers.hmac(SECRET, **options)

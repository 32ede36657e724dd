"""A webhook turns a verified request into an event. Its replies go to outsiders."""

import inspect
import logging
import re
from collections.abc import Callable, Iterable

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from cronroute.core.report import Report, explain, one_line
from cronroute.core.task import Listener
from cronroute.core.triggers import LONGEST_NAME, Event
from cronroute.errors import CronrouteError, StoreUnavailable, ValidationError
from cronroute.hosts.web import verifiers
from cronroute.hosts.web.messages import Delivery, read_body
from cronroute.hosts.web.site import Site
from cronroute.hosts.web.verifiers import Check, Reading, Verifier

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
UNNAMED = "received"

log = logging.getLogger("cronroute")


class WebhookError(CronrouteError):
    """Raise it in a task to fail, and answer the sender with this status and message."""

    def __init__(self, status: int, message: str = "") -> None:
        if not isinstance(status, int) or not 400 <= status <= 599:
            raise ValidationError(f"A WebhookError's status is 400 to 599, not {status!r:.60}.")
        super().__init__(status, message)
        self.status, self.message = status, str(message)

    def __str__(self) -> str:
        return f"{self.status} {self.message}".strip()


class Webhook:
    """`/webhooks/<name>`, whose events have the source `name`.

    `verify` is one of `verifiers`, or a function that returns True for a genuine Delivery.
    `event` makes the Event from a genuine Delivery, in place of the verifier.
    """

    def __init__(
        self,
        name: str,
        verify: Verifier | Check | None = None,
        *,
        methods: str | Iterable[str] = "POST",
        event: Callable[[Delivery], Event] | None = None,
    ) -> None:
        self.name = Listener.checked(name, "*", None).source
        if not re.fullmatch(r"[\w-][\w.-]*", name):
            raise ValidationError(
                f"A webhook's name is letters, digits, '-', '_' and '.', not {name!r:.60}."
            )
        if not isinstance(verify, Verifier):
            if not callable(verify) or verify in [getattr(verifiers, n) for n in verifiers.__all__]:
                raise ValidationError(
                    f"The webhook {name!r} needs a verifier, or anyone could run its tasks:"
                    " verify=verifiers.github(secret), say, or a function of the Delivery."
                )
            verify = Verifier(verify, lambda d: Reading(d.payload if d.body else d.query or None))
        self.verifier = verify
        self.methods = [
            str(m).upper() for m in ([methods] if isinstance(methods, str) else methods)
        ]
        if not self.methods or not set(self.methods) <= set(METHODS):
            raise ValidationError(f"methods are some of {', '.join(METHODS)}, not {methods!r:.60}.")
        if event is not None and not callable(event):
            raise ValidationError("event= is a function from the Delivery to an Event.")
        self.event = event

    def __repr__(self) -> str:
        return f"Webhook({self.name!r})"


async def receive(webhook: Webhook, site: Site, request: Request) -> Response:
    try:
        delivery = Delivery(request, await read_body(request, site.max_body))
        await _verify(webhook, delivery)
        event = _read(webhook, delivery)
    except (HTTPException, WebhookError) as error:
        refusal = _refusal(error)
        log.warning("webhook %r refused a request: %s", webhook.name, one_line(str(refusal)))
        raise refusal from None
    if isinstance(event, Response):
        return event
    _raise_unless_done(await site.run(site.handler(event, site.env)))
    return webhook.verifier.acknowledge()


async def _verify(webhook: Webhook, delivery: Delivery) -> None:
    try:
        verdict = webhook.verifier.check(delivery)
        if inspect.isawaitable(verdict):
            verdict = await verdict
        if not isinstance(verdict, bool | None):  # such as the text "bad signature", which is true
            raise TypeError(f"it returned a {type(verdict).__name__}, not True or False")
    except WebhookError:
        raise
    except Exception as error:
        log.warning("webhook %r: its verifier failed: %s", webhook.name, one_line(explain(error)))
        verdict = False
    if not verdict:
        raise HTTPException(401, "The signature is missing, wrong or too old.")


def _read(webhook: Webhook, delivery: Delivery) -> Event | Response:
    reading = webhook.verifier.read(delivery)
    if isinstance(reading, Response):
        return reading
    if webhook.event:
        return webhook.event(delivery)
    if max(len(reading.name), len(reading.id)) > LONGEST_NAME:
        raise HTTPException(400, f"The event's name or id is over {LONGEST_NAME} characters.")
    return Event(webhook.name, reading.name or UNNAMED, reading.payload, id=reading.id or None)


def _raise_unless_done(report: Report) -> None:
    """Whatever calls for another delivery comes before a task's own refusal."""
    errors = [run.error for run in report.failures]
    if any(not isinstance(error, WebhookError | StoreUnavailable) for error in errors):
        raise HTTPException(500, "A task failed.")
    refusals = [error for error in errors if isinstance(error, WebhookError)]
    # A duplicate of a run in progress is put off too: that run may yet fail, with nobody to hear.
    if report.deferred or len(refusals) < len(errors):
        raise HTTPException(503, "Not now. Deliver it again.", {"Retry-After": "30"})
    if refusals:
        raise _refusal(max(refusals, key=lambda error: error.status))


def _refusal(error: HTTPException | WebhookError) -> HTTPException:
    return HTTPException(error.status, error.message) if isinstance(error, WebhookError) else error

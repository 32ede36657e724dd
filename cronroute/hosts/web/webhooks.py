"""Turns a verified request into an event. Replies go to outsiders, so they give no details."""

import asyncio
import inspect
import json
import logging
import re
from collections.abc import Callable, Iterable

from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from cronroute import CronrouteError, Event, Report, StoreUnavailable, ValidationError
from cronroute.hosts.web import verifiers
from cronroute.hosts.web.messages import Delivery, read_body
from cronroute.hosts.web.site import Site
from cronroute.hosts.web.verifiers import Check, EventParts, Verifier
from cronroute.runtime.failures import explain
from cronroute.runtime.text import digest, one_line

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
UNNAMED = "received"
REMEMBERED_SECONDS = 4 * 24 * 3600  # for a delivery's content, as long as for an event's id

log = logging.getLogger("cronroute")


class WebhookError(CronrouteError):
    """Raise it in a task or a `verify` function to choose the reply that the sender gets.

    A task that raises it is recorded as failed.

    Args:
        status: The reply's HTTP status, from 400 to 599.
        message: The reply's "error". The sender sees it.

    Raises:
        ValidationError: The status is outside that range.
    """

    def __init__(self, status: int, message: str = "") -> None:
        if not isinstance(status, int) or not 400 <= status <= 599:
            raise ValidationError(f"A WebhookError's status is 400 to 599, not {status!r:.60}.")
        super().__init__(status, message)
        self.status, self.message = status, str(message)

    def __str__(self) -> str:
        return f"{self.status} {self.message}".strip()


class Webhook:
    """A route, `/webhooks/<name>`, that turns each genuine request into an event.

    Pass it to `create_app(webhooks=[...])`, and listen with `@handler.on(name, ...)`. A task gets
    the request itself, a `Delivery`, as `ctx.trigger.raw`.

    Args:
        name: The last part of the route, and the source of its events.
        verify: One of `verifiers`, or a function, sync or async, that takes a `Delivery` and
            returns True if it is genuine.
        methods: The HTTP methods to accept.
        event: A function that makes the `Event` from a genuine `Delivery`. By default the
            verifier does.
        wait: Whether to reply only when the tasks have ended. With False, the reply comes once
            they are claimed. The sender then never hears of a failure, and won't redeliver.

    Raises:
        ValidationError: There is no verifier, or another argument is invalid.

    Example:
        >>> Webhook("github", verify=verifiers.github("the secret that you gave GitHub"))
        Webhook('github')
    """

    def __init__(
        self,
        name: str,
        verify: Verifier | Check | None = None,
        *,
        methods: str | Iterable[str] = "POST",
        event: Callable[[Delivery], Event] | None = None,
        wait: bool = True,
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[\w-][\w.-]{0,999}", name):
            raise ValidationError(
                f"A webhook's name is letters, digits, '-', '_' and '.', not {name!r:.60}."
            )
        if name in ("cron", "manual"):  # the sources of ticks and of fired tasks
            raise ValidationError(f"{name!r} isn't a source of events: choose another name.")
        self.name = name
        if not isinstance(verify, Verifier):
            if not callable(verify) or verify in [getattr(verifiers, n) for n in verifiers.__all__]:
                raise ValidationError(
                    f"The webhook {name!r} needs a verifier, or anyone could run its tasks:"
                    " verify=verifiers.github(secret), say, or a function of the Delivery."
                )
            verify = Verifier(verify, _body_or_query)
        self.verifier = verify
        self.methods = [
            str(m).upper() for m in ([methods] if isinstance(methods, str) else methods)
        ]
        if not self.methods or not set(self.methods) <= set(METHODS):
            raise ValidationError(f"methods are some of {', '.join(METHODS)}, not {methods!r:.60}.")
        if event is not None and not callable(event):
            raise ValidationError("event= is a function from the Delivery to an Event.")
        self.event = event
        self.wait = wait

    def __repr__(self) -> str:
        return f"Webhook({self.name!r})"


def _body_or_query(delivery: Delivery) -> EventParts:
    return EventParts(delivery.payload if delivery.body else delivery.query or None)


async def receive(webhook: Webhook, site: Site, request: Request) -> Response:
    try:
        delivery = Delivery(request, await read_body(request, site.max_body))
        if webhook.verifier.is_probe(delivery):
            return webhook.verifier.acknowledge()
        await _verify(webhook, site, delivery)
        event = await _read_event(webhook, site, delivery)
    except StoreUnavailable as error:
        log.warning("webhook %r put off a request: %s", webhook.name, one_line(str(error)))
        raise _try_again() from None
    except (HTTPException, WebhookError) as error:
        log.warning("webhook %r refused a request: %s", webhook.name, one_line(str(error)))
        raise
    if isinstance(event, Response):
        return event
    response = webhook.verifier.acknowledge()
    if webhook.wait:
        _raise_unless_done(await site.run(site.handler(event, site.env)))
        return response
    work = await asyncio.shield(site.track(_accept(site, event)))
    if work.done():
        _raise_unless_done(work.result())
    else:
        # This keeps the request open after its reply, so the server waits for it at shutdown.
        # A mounted app has no lifespan in which to wait.
        response.background = BackgroundTask(_wait_after_reply, webhook, work)
    return response


async def _accept(site: Site, event: Event) -> asyncio.Task[Report]:
    return site.track(await site.handler.accept(event, site.env))


async def _wait_after_reply(webhook: Webhook, work: asyncio.Task[Report]) -> None:
    await asyncio.wait([work])
    if not work.cancelled() and (report := work.result()).deferred:
        skipped = ", ".join(repr(run.task) for run in report.values() if run.status == "skipped")
        log.error("webhook %r had already replied, but these were busy: %s", webhook.name, skipped)


async def _verify(webhook: Webhook, site: Site, delivery: Delivery) -> None:
    try:
        is_genuine = webhook.verifier.check(delivery)
        if inspect.isawaitable(is_genuine):
            is_genuine = await is_genuine
        if not isinstance(is_genuine, bool | None):  # the text "bad signature" would pass
            raise TypeError(f"it returned a {type(is_genuine).__name__}, not True or False")
        if not is_genuine and site.handler.store is not None:  # with a store, a replay runs nothing
            is_genuine = webhook.verifier.is_retry(delivery)
    except WebhookError:
        raise
    except Exception as error:
        log.warning("webhook %r: its verifier failed: %s", webhook.name, one_line(explain(error)))
        is_genuine = False
    if not is_genuine:
        raise HTTPException(401, "The signature is missing, wrong or too old.")


async def _read_event(webhook: Webhook, site: Site, delivery: Delivery) -> Event | Response:
    """Return the delivery's event, or the answer to a handshake."""
    parts = webhook.verifier.read(delivery)
    if isinstance(parts, Response):
        return parts
    if webhook.event:
        event = webhook.event(delivery)
    else:
        try:
            event = Event(webhook.name, parts.name or UNNAMED, parts.payload, id=parts.id or None)
        except ValidationError:
            raise HTTPException(400, "The event's name or id is too long.") from None
    id = event.id
    if parts.fingerprint:  # a copy of a request gets the id that its content first came with
        key = f"web-deliveries:{digest(webhook.name, parts.fingerprint)}/id"
        first = site.handler.view.remember(key, json.dumps(id), REMEMBERED_SECONDS, site.env)
        id = json.loads(await first)
    return Event(event.source, event.name, event.payload, id=id, raw=delivery)


def _raise_unless_done(report: Report) -> None:
    """Raise the reply for an event that isn't done. A reason to redeliver beats a WebhookError."""
    errors = [run.error for run in report.failures]
    if any(not isinstance(error, WebhookError | StoreUnavailable) for error in errors):
        raise HTTPException(500, "A task failed.")
    refusals = [error for error in errors if isinstance(error, WebhookError)]
    # A duplicate of a running delivery is deferred too. If that run fails, it must come again.
    if report.deferred or len(refusals) < len(errors):
        raise _try_again()
    if refusals:
        raise max(refusals, key=lambda error: error.status)


def _try_again() -> HTTPException:
    return HTTPException(503, "Not now. Deliver it again.", {"Retry-After": "30"})

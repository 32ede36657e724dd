"""Puts the routes together, behind one check of access and one translation of errors."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Lifespan

from cronroute import CronHandler, StoreUnavailable, ValidationError
from cronroute.hosts.web import api, page
from cronroute.hosts.web.access import Access
from cronroute.hosts.web.messages import as_client_error, reply
from cronroute.hosts.web.secrets import Redactor, check_token
from cronroute.hosts.web.site import Site
from cronroute.hosts.web.webhooks import Webhook, WebhookError, receive
from cronroute.runtime.arguments import Duration, count, seconds

View = Callable[[Site, Request], Awaitable[Response]]
AccessCheck = Callable[[Request], Awaitable[None]]

TASK_ROUTES: list[tuple[str, list[str], View]] = [
    ("fire", ["POST"], api.fire),
    ("cancel", ["POST"], api.cancel),
    ("pause", ["POST"], api.pause),
    ("resume", ["POST"], api.resume),
    ("rerun", ["POST"], api.rerun),
    ("backfill", ["GET", "POST"], api.backfill),
    ("schedules", ["GET"], api.schedules),
]
NEED_NO_STORE = (api.tick, api.tasks, api.explain, api.fire)
HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
        " connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}

log = logging.getLogger("cronroute")


def create_app(
    handler: CronHandler[Any],
    *,
    token: str | bytes | None = None,
    webhooks: Iterable[Webhook] = (),
    env: Any = None,
    max_body: int = 1024 * 1024,
    lifespan: Lifespan[Starlette] | None = None,
    overdue_after: Duration = "2m",
) -> Starlette:
    """Make an ASGI app that serves a handler's HTTP routes, webhooks and status page.

    The app runs nothing on its own. Have a scheduler call `/tick`, or run `handler.serving()`
    in `lifespan`.

    Args:
        handler: The tasks to serve.
        token: A random secret of at least 16 characters. Every route but the webhooks needs it.
        webhooks: Each adds the route `/webhooks/<name>`.
        env: What tasks get as `ctx.env`. A run by hand defaults to what this process serves with.
        max_body: The largest request body to accept, in bytes.
        lifespan: Starlette's start-up and shutdown hook. If you mount this app in another, give
            it to that one instead, since a mounted app's never runs.
        overdue_after: How late a run may be before the page and `/health` call it overdue.

    Returns:
        A Starlette app, to serve as it is or to mount under any prefix.

    Raises:
        ValidationError: The token is missing or short, or another argument is invalid.

    Example:
        >>> import secrets
        >>> from cronroute import CronHandler
        >>> app = create_app(CronHandler(), token=secrets.token_urlsafe())
    """
    if not isinstance(handler, CronHandler):
        raise ValidationError(f"create_app takes a CronHandler, not a {type(handler).__name__}.")
    key, hooks = check_token(token), _check_webhooks(webhooks)
    access = Access(key, handler.view, env)
    redact = Redactor([key, *(secret for hook in hooks for secret in hook.verifier.secrets)])
    body_limit, grace = count(max_body, "max_body"), seconds(overdue_after, "overdue_after")
    site = Site(handler, env, access, redact, body_limit, grace, lifespan_pending=bool(lifespan))

    user = access.require_token_or_session
    table: list[tuple[str, list[str], View, AccessCheck | None]] = [
        ("/tick", ["GET", "POST"], api.tick, access.require_token),  # a cookie never fires a GET
        ("/tasks", ["GET"], api.tasks, user),
        *(
            (f"{prefix}/{name}", methods, view, user)
            for name, methods, view in TASK_ROUTES
            for prefix in ("/tasks/{task_name:path}", "")  # or with ?task=
        ),
        ("/runs", ["GET"], api.runs, user),
        ("/health", ["GET", "HEAD"], api.health, user),
        ("/explain", ["GET"], api.explain, access.require_token_or_cookie),
        *((f"/webhooks/{h.name}", h.methods, partial(receive, h), None) for h in hooks),
    ]
    table += [(f"{row[0]}/", *row[1:]) for row in table]  # few senders follow a redirect
    table += [
        ("/", ["GET", "HEAD"], page.status, None),
        ("/refresh", ["POST"], page.status, None),  # it only reads: see page.status
        ("/sign-in", ["GET", "POST"], page.sign_in, None),
        ("/sign-out", ["POST"], page.sign_out, None),
        ("/static/{version}/{asset}", ["GET"], page.asset, None),
    ]
    app = Starlette(
        routes=[_route(site, *row) for row in table],
        exception_handlers={HTTPException: partial(_refuse, site)},
        lifespan=lifespan,
    )
    app.router.redirect_slashes = False
    app.router.lifespan_context = partial(_lifespan, site, app.router.lifespan_context)
    return app


@asynccontextmanager
async def _lifespan(site: Site, users_own: Lifespan[Any], app: Starlette) -> AsyncIterator[Any]:
    """Let running tasks finish before the user's own lifespan closes what they need."""
    site.lifespan_pending = False
    async with users_own(app) as state:
        try:
            yield state
        finally:
            await site.finish_work()


def _check_webhooks(webhooks: Iterable[Webhook]) -> list[Webhook]:
    hooks: dict[str, Webhook] = {}
    for hook in webhooks if isinstance(webhooks, Iterable) else [webhooks]:
        if not isinstance(hook, Webhook):
            raise ValidationError("webhooks= is a list of Webhook(name, verify=...).")
        if hook.name in hooks:
            raise ValidationError(f"Two webhooks are named {hook.name!r}.")
        hooks[hook.name] = hook
    return list(hooks.values())


def _route(
    site: Site, path: str, methods: list[str], view: View, check: AccessCheck | None
) -> Route:
    async def endpoint(request: Request) -> Response:
        if site.lifespan_pending:
            site.lifespan_pending = False  # warn once
            log.warning(
                "create_app's lifespan was never started, so a scheduler in it isn't running."
                " If the app is mounted, give the lifespan to the outer app."
            )
        try:
            if check is None:
                return _with_headers(await view(site, request))
            await check(request)
            site.validate()
            if view not in NEED_NO_STORE:
                site.require_store()
            with as_client_error():
                return _with_headers(await view(site, request))
        except HTTPException:
            raise
        except WebhookError as error:
            raise HTTPException(error.status, error.message) from None
        except ClientDisconnect:
            raise HTTPException(400, "The body was cut short.") from None
        except Exception as error:
            if check and isinstance(error, StoreUnavailable):  # outsiders get no details
                raise HTTPException(503, f"The store is unavailable: {error}") from None
            log.exception("%s %s failed", request.method, path)
            raise HTTPException(500, "Something failed. The server's log says what.") from None

    route = Route(path, endpoint, methods=methods)
    route.methods = set(methods)  # Starlette adds HEAD to GET, and a HEAD must run nothing
    return route


async def _refuse(site: Site, request: Request, error: Any) -> Response:
    content = {"error": site.redact(error.detail)}
    return _with_headers(reply(content, error.status_code, error.headers))


def _with_headers(response: Response) -> Response:
    for name, value in HEADERS.items():
        response.headers.setdefault(name, value)
    return response

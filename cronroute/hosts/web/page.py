"""The status page, with its sign-in. Every address in it is relative, so any prefix works."""

import math
from collections import Counter
from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from cronroute import Status, StoreUnavailable
from cronroute.core.view import TaskInfo
from cronroute.hosts.overview import view_of
from cronroute.hosts.web import timeline
from cronroute.hosts.web.access import CHALLENGE
from cronroute.hosts.web.messages import form_pairs, read_body
from cronroute.hosts.web.site import Site
from cronroute.runtime.clock import clock
from cronroute.schedule.zones import zone_name

PAGE_SIZE = 50
RECENT = 10
STATES: dict[str, str] = {
    Status.FAILED: "failing",
    Status.LOST: "failing",
    Status.MISSED: "failing",
    Status.CANCELLED: "failing",
    Status.RUNNING: "running",
}
ASSETS = {"page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}


async def status(site: Site, request: Request) -> Response:
    """`/`: show the status page, or the sign-in form."""
    session, outage = site.access.read_cookie(request), None
    try:
        if not site.access.has_token(request) and not await site.access.is_signed_in(session):
            return _sign_in_form()
    except StoreUnavailable as error:
        # The cookie is genuine, but may have been signed out. It gets the schedules, and no runs.
        outage = str(error)
    handler = site.handler
    site.validate()
    tasks = {task.name: task for task in handler.view.tasks()}
    now = datetime.fromtimestamp(clock().time(), handler.timezone)
    can_read_runs = handler.store is not None and outage is None
    try:
        table = await _table(tasks, site if can_read_runs else None, request.query_params, now)
    except StoreUnavailable as error:
        outage, table = str(error), await _table(tasks, None, request.query_params, now)
    return _render(
        "status.html",
        csrf=session and session.csrf_token,
        redact=site.redact,
        outage=outage,
        now=now,
        zone=zone_name(handler.timezone),
        total=len(tasks),
        outlook=timeline.outlook(tasks.values(), now),
        **table,
    )


async def _table(
    tasks: dict[str, TaskInfo], site: Site | None, query: Mapping[str, str], now: datetime
) -> dict[str, Any]:
    """Work out one page of the task list. With no `site`, runs are left out.

    It reads the latest run of every task, but describes only the tasks on this page.
    """
    latest = {} if site is None else await site.handler.latest_runs(tasks, env=site.env)
    states = {name: STATES.get(last[0].status) for name, last in latest.items() if last}
    search, show = query.get("q", "").strip(), query.get("show", "")
    found = [name for name in tasks if show in ("", states.get(name))]
    for word in search.casefold().split():
        found = [name for name in found if word in name.casefold()]
    found.sort(key=lambda name: states.get(name) != "failing")
    pages = max(1, math.ceil(len(found) / PAGE_SIZE))
    asked = query.get("page", "")[:9]
    page = min(max(1, int(asked) if asked.isdecimal() else 1), pages)
    names = found[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]
    recent = {} if site is None else await site.handler.latest_runs(names, RECENT, env=site.env)
    return {
        "with_runs": site is not None,
        "states": Counter(states.values()),
        "rows": [
            (view_of(tasks[name], now, recent.get(name, [])), timeline.quarters(tasks[name], now))
            for name in names
        ],
        "view": {"q": search, "show": show, "page": page, "pages": pages, "found": len(found)},
    }


async def sign_in(site: Site, request: Request) -> Response:
    """`/sign-in`: show the form, or check its token and start a session."""
    if request.method != "POST":
        return _sign_in_form()
    if not site.access.is_token((await _form_field(request, "token")).encode()):
        return _sign_in_form(refused=True)
    response = RedirectResponse("./", 303)
    site.access.sign_in(request, response)
    return response


async def sign_out(site: Site, request: Request) -> Response:
    """`/sign-out`: end the session."""
    session = site.access.read_cookie(request)
    if session is None:
        return _sign_in_form()
    site.access.require_csrf(await _form_field(request, "csrf"), session)
    response = RedirectResponse("./", 303)
    await site.access.sign_out(session, request, response)
    return response


async def _form_field(request: Request, name: str) -> str:
    return dict(form_pairs(await read_body(request, 16_384))).get(name, "")


def _sign_in_form(*, refused: bool = False) -> Response:
    response = _render("sign_in.html", refused=refused)
    response.status_code = 401
    response.headers.update(CHALLENGE)
    return response


async def asset(site: Site, request: Request) -> Response:
    """`/static/<asset>`: serve the page's stylesheet, script or icon."""
    if (name := request.path_params["asset"]) not in ASSETS:
        raise HTTPException(404)
    return Response(_asset(name), 200, {"Cache-Control": "max-age=31536000"}, ASSETS[name])


@cache
def _asset(name: str) -> bytes:
    return (files(__package__) / "static" / name).read_bytes()


def _span(seconds: float) -> str:
    """Such as "45 s", "12 min", "3 h 5 min" or "4 days"."""
    span = timedelta(seconds=max(seconds, 1))
    hours, minutes = divmod(int(span.total_seconds()) // 60, 60)
    if span.days > 1:
        return f"{span.days} days"
    if hours:
        return f"{hours} h {minutes} min" if minutes and hours < 10 else f"{hours} h"
    return f"{minutes} min" if minutes else f"{span.seconds} s"


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters["span"] = _span
_templates.filters["asset"] = lambda name: f"static/{name}?{sha256(_asset(name)).hexdigest()[:8]}"


def _render(template: str, **context: Any) -> Response:
    text = _templates.get_template(template).render(context)
    return HTMLResponse(text.encode(errors="backslashreplace"))

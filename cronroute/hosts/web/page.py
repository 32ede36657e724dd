"""The status page, with its sign-in. Every address in it is relative, so any prefix works."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from cronroute.core.report import Status
from cronroute.core.view import TaskInfo
from cronroute.errors import StoreUnavailable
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
    csrf = site.access.csrf_token(request)
    if csrf is None and not site.access.has_token(request):
        return _sign_in_form()
    handler = site.handler
    site.validate()
    nodes = {node.name: node for node in handler.view.tasks()}
    now = datetime.fromtimestamp(clock().time(), handler.timezone)
    outage = None
    try:
        table = await _table(
            nodes, None if handler.store is None else site, request.query_params, now
        )
    except StoreUnavailable as error:
        outage, table = str(error), await _table(nodes, None, request.query_params, now)
    return _render(
        "status.html",
        csrf=csrf,
        redact=site.redact,
        outage=outage,
        now=now,
        zone=zone_name(handler.timezone),
        total=len(nodes),
        outlook=timeline.outlook(nodes.values(), now),
        **table,
    )


async def _table(
    nodes: dict[str, TaskInfo], site: Site | None, query: Mapping[str, str], now: datetime
) -> dict[str, Any]:
    """Of most tasks it reads one status. Only those on this page are described."""
    latest = {} if site is None else await site.handler.latest_runs(nodes, env=site.env)
    states = {name: STATES.get(last[0].status) for name, last in latest.items() if last}
    search, show = query.get("q", "").strip(), query.get("show", "")
    found = [name for name in nodes if show in ("", states.get(name))]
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
            (view_of(nodes[name], now, recent.get(name, [])), timeline.quarters(nodes[name], now))
            for name in names
        ],
        "view": {"q": search, "show": show, "page": page, "pages": pages, "found": len(found)},
    }


async def sign_in(site: Site, request: Request) -> Response:
    if request.method != "POST":
        return _sign_in_form()
    if not site.access.is_token((await _form_field(request, "token")).encode()):
        return _sign_in_form(refused=True)
    return _go_home(request, site.access.sign_in)


async def sign_out(site: Site, request: Request) -> Response:
    expected = site.access.csrf_token(request)
    if expected is None:
        return _sign_in_form()
    site.access.require_csrf(await _form_field(request, "csrf"), expected)
    return _go_home(request, site.access.sign_out)


async def _form_field(request: Request, name: str) -> str:
    return dict(form_pairs(await read_body(request, 16_384))).get(name, "")


def _go_home(request: Request, set_cookie: Callable[[Request, Response], None]) -> Response:
    response = RedirectResponse("./", 303)
    set_cookie(request, response)
    return response


def _sign_in_form(*, refused: bool = False) -> Response:
    response = _render("sign_in.html", refused=refused)
    response.status_code = 401
    response.headers.update(CHALLENGE)
    return response


async def asset(site: Site, request: Request) -> Response:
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

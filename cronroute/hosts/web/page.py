"""The status page, with its sign-in. Every address in it is relative, so any prefix works."""

import math
from collections import Counter
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from cronroute.errors import StoreUnavailable
from cronroute.hosts.overview import TaskView, overview
from cronroute.hosts.web import timeline
from cronroute.hosts.web.access import CHALLENGE
from cronroute.hosts.web.messages import form_pairs, read_body
from cronroute.hosts.web.site import Site
from cronroute.routing.records import latest_of_each
from cronroute.routing.report import Status
from cronroute.runtime.world import world
from cronroute.schedule.zones import zone_name
from cronroute.stores.source import resolve_store

PAGE_SIZE = 50
RECENT = 10
QUARTER = 900
STATES = {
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
    try:
        context = await _gather(site, request, with_runs=site.handler.store is not None)
    except StoreUnavailable as error:
        context = await _gather(site, request, with_runs=False) | {"outage": str(error)}
    return _render("status.html", csrf=csrf, redact=site.redact, **context)


async def _gather(site: Site, request: Request, *, with_runs: bool) -> dict[str, Any]:
    """One run of every task is read, and more only of the tasks on this page."""
    handler, query = site.handler, request.query_params
    views = await overview(handler, site.env, recent=int(with_runs))
    nodes = dict(handler._router.graph.nodes)
    views = [view for view in views if view.name in nodes]
    search, show = query.get("q", "").strip(), query.get("show", "")
    words = search.casefold().split()
    found = [view for view in views if show in ("", _state(view)) and _matches(view, words)]
    found.sort(key=lambda view: _state(view) != "failing")
    pages = max(1, math.ceil(len(found) / PAGE_SIZE))
    asked = query.get("page", "")[:9]
    page = min(max(1, int(asked) if asked.isdecimal() else 1), pages)
    rows = found[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]
    if with_runs and handler.store is not None:
        store = resolve_store(handler.store, site.env)
        recent = await latest_of_each(store, [view.name for view in rows], RECENT)
        rows = [view._replace(recent=recent[view.name]) for view in rows]

    now = world().time()
    local = datetime.fromtimestamp(now, handler.timezone)
    next_hour = int(now) - local.minute * 60 - local.second + timeline.HOUR
    coming = [(view.next_run.timestamp(), view.name) for view in views if view.next_run]
    later = enumerate(timeline.tasks_by_hour(nodes.values(), next_hour))
    return {
        "now": local,
        "zone": zone_name(handler.timezone),
        "with_runs": with_runs,
        "outage": None,
        "total": len(views),
        "states": Counter(map(_state, views)),
        "soonest": min(coming, default=None),
        "hours": [
            (None, sum(at < next_hour for at, _ in coming)),
            *(
                (datetime.fromtimestamp(next_hour + n * 3600, local.tzinfo), due)
                for n, due in later
            ),
        ],
        "rows": [(v, timeline.due_slots(nodes[v.name], math.ceil(now), QUARTER)) for v in rows],
        "view": {"q": search, "show": show, "page": page, "pages": pages, "found": len(found)},
    }


def _state(view: TaskView) -> str | None:
    return STATES.get(view.recent[0].status) if view.recent else None


def _matches(view: TaskView, words: list[str]) -> bool:
    text = words and f"{view.name} {view.description} {view.timezone or ''}".casefold()
    return all(word in text for word in words)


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
    span = timedelta(seconds=max(seconds, 0))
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

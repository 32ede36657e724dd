"""The status page and its sign-in. Every address in them is relative, so any prefix works."""

import json
from datetime import datetime, tzinfo
from hashlib import sha256
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from cronroute import Health, StoreUnavailable, describe_cron
from cronroute.hosts.web.access import CHALLENGE, equal_in_constant_time
from cronroute.hosts.web.messages import as_client_error, form_pairs, read_body, read_json
from cronroute.hosts.web.site import Site
from cronroute.hosts.web.table import STATES, Table, View
from cronroute.hosts.web.timeline import outlook
from cronroute.runtime.clock import clock
from cronroute.schedule import DIALECTS, zone_name

LARGEST_VIEW = 8 * 1024 * 1024  # bytes: it may name every task
VIEW_PARAMETERS = ("q", "show", "page")
UNITS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))

MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
ASSETS = {each.name: each.read_bytes() for each in (files(__package__) / "static").iterdir()}
# It is part of the path, so that it covers the scripts that other scripts import.
ASSETS_VERSION = sha256(b"".join(ASSETS[name] for name in sorted(ASSETS))).hexdigest()[:8]


async def status(site: Site, request: Request) -> Response:
    """Show the status page, or the sign-in form.

    The page refreshes itself with a POST, only because its view may not fit in a URL.
    """
    access, handler = site.access, site.handler
    session, has_token, outage = access.read_cookie(request), access.has_token(request), None
    try:
        if not has_token and not await access.is_signed_in(session):
            return _sign_in_form(request)
    except StoreUnavailable as error:
        outage = str(error)
    site.validate()
    view = View.read(request.query_params, await read_json(request, LARGEST_VIEW, if_empty={}))
    now = datetime.fromtimestamp(clock().time(), handler.timezone)

    table, read_at = None, None
    if handler.store is not None and outage is None:
        try:
            with as_client_error():
                table, read_at = await Table.read(site, view, now), now
        except StoreUnavailable as error:
            outage = str(error)
    if table is None:
        health = Health()
        # In an outage, a cookie may have been signed out on another replica. It gets the last known
        # state only if it was live when that was read, and so could have seen it then.
        if (last := site.last_health) and (has_token or access.was_signed_in(session, last[0])):
            read_at, health = datetime.fromtimestamp(last[0], now.tzinfo), last[1]
        table = Table(site, view, now, health)
    return _render(
        "status.html",
        csrf=session and session.csrf_token,
        redact=site.redact,
        has_store=handler.store is not None,
        outage=outage,
        now=now,
        read_at=read_at,
        all_states=STATES,
        states=table.states,
        outlook=outlook(table.states.not_held(), now),
        backfills=site.backfills,
        dialects=DIALECTS,
        view=view,
        table=table,
    )


async def sign_in(site: Site, request: Request) -> Response:
    """Show the form, or check its token and start a session."""
    if request.method != "POST":
        return _sign_in_form(request)
    if not site.access.is_token((await _form_field(request, "token")).encode()):
        return _sign_in_form(request, refused=True)
    response = RedirectResponse(f"./{_view_query(request)}", 303)
    await site.access.sign_in(request, response)
    return response


async def sign_out(site: Site, request: Request) -> Response:
    session = site.access.read_cookie(request)
    if session is None:
        return _sign_in_form(request)
    # A tab that was opened before the latest sign-in has an old CSRF token. Its Origin is proof
    # enough: `read_cookie` has checked that it is the one that signed in.
    is_from_our_origin = request.headers.get("origin", "null") != "null"
    offered = await _form_field(request, "csrf")
    if not is_from_our_origin and not equal_in_constant_time(offered, session.csrf_token):
        return _render("sign_out.html", 403, csrf=session.csrf_token)
    response = RedirectResponse("./", 303)
    await site.access.sign_out(session, request, response)
    return response


def _sign_in_form(request: Request, *, refused: bool = False) -> Response:
    response = _render("sign_in.html", 401, refused=refused, view_query=_view_query(request))
    response.headers.update(CHALLENGE)
    return response


def _view_query(request: Request) -> str:
    query = request.query_params
    kept = {name: query[name] for name in VIEW_PARAMETERS if query.get(name)}
    return f"?{urlencode(kept)}" if kept else ""


async def _form_field(request: Request, name: str) -> str:
    return dict(form_pairs(await read_body(request, 16_384))).get(name, "")


def _render(template: str, status: int = 200, **context: Any) -> Response:
    text = _templates.get_template(template).render(context)
    return HTMLResponse(text.encode(errors="backslashreplace"), status)


async def asset(site: Site, request: Request) -> Response:
    if (name := request.path_params["asset"]) not in ASSETS:
        raise HTTPException(404)
    # In a rolling deploy, a replica may be asked for another release's version.
    is_current = request.path_params["version"] == ASSETS_VERSION
    headers = {"Cache-Control": "max-age=31536000"} if is_current else {}
    return Response(ASSETS[name], 200, headers, MEDIA_TYPES[name.rpartition(".")[2]])


def span(seconds: float) -> str:
    """Write a length of time in its two largest units. Seconds show only below five minutes.

    Example:
        >>> span(45), span(750), span(70 * 3600)
        ('45 s', '12 min', '2 d 22 h')
    """
    left = max(int(seconds), 1)
    left -= left % 60 if left >= 300 else 0
    parts: list[tuple[int, str]] = []
    for size, unit in UNITS:
        amount, left = divmod(left, size)
        if amount or parts:
            parts.append((amount, unit))
    return " ".join(f"{amount:,} {unit}" for amount, unit in parts[:2] if amount)


def duration(seconds: float) -> str:
    """Like `span`, but in milliseconds below a second."""
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else span(seconds)


def moment(at: datetime, zone: tzinfo | None = None) -> str:
    """Write a date and time in full, in `zone` or else its own. Seconds show unless they are 0.

    Example:
        >>> moment(datetime.fromisoformat("2027-01-04T09:30Z"))
        'Mon 4 Jan 2027, 09:30 UTC'
    """
    at = at.astimezone(zone) if zone else at
    label = at.strftime("%Z")
    if label.startswith(("+", "-")):  # many zones have no abbreviation, only "+04"
        label = f"UTC{label}"
    time = at.strftime("%H:%M:%S" if at.second else "%H:%M")
    return f"{at:%a} {at.day} {at:%b %Y}, {time} {label}"


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update(
    span=span,
    duration=duration,
    describe=describe_cron,
    moment=moment,
    wall_time=lambda at, zone: f"{at.astimezone(zone):%Y-%m-%dT%H:%M:%S}",
    zone_name=zone_name,
    number="{:,}".format,
    json=json.dumps,  # for attributes, which would change the line breaks of plain text
    readable_json=lambda value: json.dumps(value, ensure_ascii=False),
    asset=lambda name: f"static/{ASSETS_VERSION}/{name}",
)

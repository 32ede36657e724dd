"""The status page. Every address in it is relative, so any prefix works."""

from collections import Counter
from datetime import datetime

from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response

from cronroute import StoreUnavailable
from cronroute.hosts.web import table
from cronroute.hosts.web.arguments import as_client_error
from cronroute.hosts.web.explain import DIALECTS
from cronroute.hosts.web.messages import parse_json, read_body
from cronroute.hosts.web.rendering import render
from cronroute.hosts.web.sign_in import sign_in_form
from cronroute.hosts.web.site import Site
from cronroute.hosts.web.timeline import Outlook
from cronroute.hosts.web.view import View
from cronroute.runtime.clock import clock

LARGEST_VIEW = 1024 * 1024  # bytes: fifty long names, and what is open


async def status(site: Site, request: Request) -> Response:
    """`/` and `/refresh`: show the status page, or the sign-in form.

    The page refreshes itself with a POST, only because what it has open may not fit in a URL.
    """
    access, summary, handler = site.access, site.summary, site.handler
    session, has_token, outage = access.read_cookie(request), access.has_token(request), None
    try:
        if not has_token and not await access.is_signed_in(session):
            return sign_in_form(request)
    except StoreUnavailable as error:
        outage = str(error)
    site.validate()
    body = await read_body(request, LARGEST_VIEW)
    view = View.read(request.query_params, parse_json(body) if body else {})
    now = datetime.fromtimestamp(clock().time(), handler.timezone)

    # After a quiet spell, a large handler's page opens with its rows, and then asks for the rest.
    is_counting = request.method != "POST" and not view.show and summary.is_slow_to_update
    page = None
    if handler.store is not None and outage is None:
        try:
            with as_client_error():
                page = await table.read_fresh(site, view, now, rows_only=is_counting)
        except StoreUnavailable as error:
            outage = str(error)
    is_counting &= page is not None
    # In an outage, a cookie may have been signed out on another replica. It gets the last known
    # state only if it was live when that was read, and so could have seen it then.
    read_at = None if is_counting else summary.read_at
    knows_states = read_at is not None and (
        outage is None or has_token or access.was_signed_in(session, read_at)
    )
    page = page or table.last_known(site, view, now, with_states=knows_states)
    standings = summary.standings.values() if knows_states else ()
    known_at = datetime.fromtimestamp(read_at, now.tzinfo) if knows_states and read_at else None
    response = render(
        "status.html",
        csrf=session and session.csrf_token,
        redact=site.redact,
        has_store=handler.store is not None,
        outage=outage,
        now=now,
        read_at=known_at,
        as_of=now if handler.store is None or is_counting else known_at,
        total=len(handler.tasks),
        counts=Counter(state for standing in standings for state in standing.states),
        is_counting=is_counting,
        outlook=Outlook([], now) if is_counting else summary.outlook(now),
        backfills=site.backfills,
        dialects=DIALECTS,
        view=view,
        page=page,
    )
    if is_counting:
        response.background = BackgroundTask(summary.start_update)
    return response

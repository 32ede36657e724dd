"""The routes that start and end a browser's session. Both lead back to the same view."""

from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from cronroute.hosts.web.access import CHALLENGE, equal_in_constant_time
from cronroute.hosts.web.messages import form_pairs, read_body
from cronroute.hosts.web.rendering import render
from cronroute.hosts.web.site import Site

VIEW_PARAMETERS = ("q", "show", "page")


async def sign_in(site: Site, request: Request) -> Response:
    """`/sign-in`: show the form, or check its token and start a session."""
    if request.method != "POST":
        return sign_in_form(request)
    if not site.access.is_token((await _form_field(request, "token")).encode()):
        return sign_in_form(request, refused=True)
    response = RedirectResponse(f"./{_view_query(request)}", 303)
    await site.access.sign_in(request, response)
    return response


async def sign_out(site: Site, request: Request) -> Response:
    """`/sign-out`: end the session."""
    session = site.access.read_cookie(request)
    if session is None:
        return sign_in_form(request)
    # A tab that was opened before the latest sign-in has an old CSRF token. Its Origin is proof
    # enough: `read_cookie` has checked that it is the one that signed in.
    is_from_our_origin = request.headers.get("origin", "null") != "null"
    offered = await _form_field(request, "csrf")
    if not is_from_our_origin and not equal_in_constant_time(offered, session.csrf_token):
        return render("sign_out.html", 403, csrf=session.csrf_token)
    response = RedirectResponse("./", 303)
    await site.access.sign_out(session, request, response)
    return response


def sign_in_form(request: Request, *, refused: bool = False) -> Response:
    """Reply with a 401 and the form. `refused` says that a wrong token was just tried."""
    response = render("sign_in.html", 401, refused=refused, view_query=_view_query(request))
    response.headers.update(CHALLENGE)
    return response


def _view_query(request: Request) -> str:
    query = request.query_params
    kept = {name: query[name] for name in VIEW_PARAMETERS if query.get(name)}
    return f"?{urlencode(kept)}" if kept else ""


async def _form_field(request: Request, name: str) -> str:
    return dict(form_pairs(await read_body(request, 16_384))).get(name, "")

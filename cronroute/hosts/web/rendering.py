"""Fills in the templates, and serves the files that they link to."""

import json
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from cronroute import describe_cron
from cronroute.hosts.web import wording
from cronroute.hosts.web.site import Site
from cronroute.schedule.zones import zone_name

MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


def render(template: str, status: int = 200, **context: Any) -> Response:
    """Make an HTML response from a template."""
    text = _templates.get_template(template).render(context)
    return HTMLResponse(text.encode(errors="backslashreplace"), status)


async def asset(site: Site, request: Request) -> Response:
    """`/static/<version>/<asset>`: serve the page's stylesheet, icon or a script."""
    if (name := request.path_params["asset"]) not in _assets():
        raise HTTPException(404)
    # In a rolling deploy, a replica may be asked for another release's version.
    is_current = request.path_params["version"] == _version()
    headers = {"Cache-Control": "max-age=31536000"} if is_current else {}
    return Response(_assets()[name], 200, headers, MEDIA_TYPES[name.rpartition(".")[2]])


@cache
def _assets() -> dict[str, bytes]:
    return {each.name: each.read_bytes() for each in (files(__package__) / "static").iterdir()}


@cache
def _version() -> str:
    """It is part of the path, so that it covers the scripts that other scripts import."""
    return sha256(b"".join(content for _, content in sorted(_assets().items()))).hexdigest()[:8]


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update(
    span=wording.span,
    duration=wording.duration,
    brief_outcome=wording.brief_outcome,
    describe=describe_cron,
    moment=wording.moment,
    zone_name=zone_name,
    number="{:,}".format,
    json=json.dumps,  # for attributes, which would change the line breaks of plain text
    readable_json=lambda value: json.dumps(value, ensure_ascii=False),
    asset=lambda name: f"static/{_version()}/{name}",
)

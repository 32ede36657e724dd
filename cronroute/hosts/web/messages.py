"""Reads the bodies of requests, and writes JSON replies."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response


def reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Make a JSON response."""
    # JSONResponse can't encode the lone surrogate that a file name in an error may hold.
    return Response(json.dumps(content), status, headers, "application/json")


async def read_body(request: Request, limit: int) -> bytes:
    """Return the request's body. Raises a 413 as soon as it is known to be over `limit` bytes."""
    too_large = HTTPException(413, f"The body is over the limit of {limit} bytes.")
    with suppress(ValueError):
        if int(request.headers.get("content-length", "")) > limit:
            raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


def parse_json(body: bytes | str, *, strict: bool = False) -> Any:
    """Decode JSON, or raise a 400. `strict` refuses NaN, and numbers too large for a float."""
    number = _finite_number if strict else None
    try:
        return json.loads(body, parse_float=number, parse_constant=number)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The body isn't valid JSON: {error}") from None


def _finite_number(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.30} isn't a finite number.")
    return number


def form_pairs(body: bytes) -> list[tuple[str, str]]:
    """Return each name and value of a URL-encoded form, in order."""
    return parse_qsl(body.decode(errors="replace"), keep_blank_values=True)


def parse_form(body: bytes) -> dict[str, str | list[str]]:
    """Return a URL-encoded form as a dict. A field that comes more than once is a list."""
    fields: dict[str, list[str]] = {}
    for name, value in form_pairs(body):
        fields.setdefault(name, []).append(value)
    return {name: values if values[1:] else values[0] for name, values in fields.items()}


def text_at(payload: Any, *path: str) -> str:
    """Return the text or number at this path of nested dicts, or "" if there is none."""
    for key in path:
        payload = payload.get(key) if isinstance(payload, dict) else None
    return str(payload) if isinstance(payload, str | int) else ""


class Delivery:
    """One request to a webhook, as its `verify` and `event` functions get it.

    Attributes:
        method: The HTTP method, in capitals.
        headers: The headers. Their names are case-insensitive.
        query: The query's parameters. One that comes more than once is a list.
        body: The body, exactly as it was sent.
    """

    def __init__(self, request: Request, body: bytes) -> None:
        self.method = request.method
        self.headers: Mapping[str, str] = request.headers
        self.query: Mapping[str, Any] = parse_form(request.scope["query_string"])
        self.body = body
        self._scope = request.scope

    @property
    def url(self) -> str:
        """The address that the sender used, as far as a proxy's X-Forwarded headers tell."""

        def forwarded(name: str, default: str) -> str:
            return self.headers.get(f"x-forwarded-{name}", default).partition(",")[0].strip()

        scope = self._scope
        path = (scope.get("raw_path") or b"").decode("latin-1") or quote(scope["path"])
        prefix = forwarded("prefix", "").rstrip("/")
        if not path.startswith(f"{prefix}/"):
            path = prefix + path
        query = scope["query_string"].decode("latin-1")
        host = forwarded("host", self.headers.get("host", ""))
        return f"{forwarded('proto', scope['scheme'])}://{host}{path}{query and '?'}{query}"

    @cached_property
    def payload(self) -> Any:
        """The body: parsed if it is JSON or a form, else its bytes. None if it is empty."""
        if not self.body:
            return None
        kind = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        if kind.endswith(("/json", "+json")):
            return parse_json(self.body)
        if self.body.lstrip().startswith((b"{", b"[")):  # curl labels any body as a form
            with suppress(HTTPException):
                return parse_json(self.body)
        return parse_form(self.body) if kind == "application/x-www-form-urlencoded" else self.body

    def __repr__(self) -> str:
        return f"<Delivery: {self.method} of {len(self.body)} bytes>"

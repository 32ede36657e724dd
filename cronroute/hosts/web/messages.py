"""Reads the bodies and arguments of requests, and writes JSON replies."""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime, tzinfo
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from cronroute import LockHeld, UnroutedTick, ValidationError
from cronroute.hosts.times import read_time_as_typed
from cronroute.schedule import resolve_zone

LONGEST_PAGE = 1000
FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}

to_json = json.JSONEncoder(default=datetime.isoformat).encode


def reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # JSONResponse can't encode the lone surrogate that a file name in an error may hold.
    return Response(to_json(content), status, headers, "application/json")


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


async def read_json(request: Request, limit: int, if_empty: object = None) -> Any:
    body = await read_body(request, limit)
    return parse_json(body, strict=True) if body.strip() else if_empty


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


class Arguments:
    """Values by name. An empty one counts as missing. Each method raises ValidationError.

    Args:
        values: From a query or from JSON.
        known: If given, any other name is refused, so that a typo doesn't pass unnoticed.
    """

    def __init__(self, values: Mapping[str, Any], known: Collection[str] | None = None) -> None:
        self._values = {name: value for name, value in values.items() if value not in ("", None)}
        if known is not None and (unknown := self._values.keys() - known):
            raise ValidationError(f"{min(unknown)!r:.60} is none of {', '.join(known)}.")

    def text(self, name: str) -> str | None:
        """Return text as it is, and a whole number, as ids often are, as text."""
        value = self._values.get(name)
        if type(value) not in (str, int, type(None)):
            raise ValidationError(f"{name} is text, not {value!r:.60}.")
        return None if value is None else str(value)

    def flag(self, name: str) -> bool:
        value = self._values.get(name, False)
        if (flag := FLAGS.get(str(value).lower())) is None:
            raise ValidationError(f"{name} is true or false, not {value!r:.60}.")
        return flag

    def limit(self, default: int = 100) -> int:
        if (text := self.text("limit")) is None:
            return default
        if not re.fullmatch("[0-9]{1,4}", text) or not 0 < int(text) <= LONGEST_PAGE:
            raise ValidationError(f"limit is a number from 1 to {LONGEST_PAGE}, not {text!r:.60}.")
        return int(text)

    def zone(self) -> tzinfo | None:
        # In a query, the "+" of "UTC+02:00" arrives as a space unless it was escaped.
        name = re.sub(r" (?=[0-9])", "+", (self.text("timezone") or "").strip())
        return resolve_zone(name) if name else None

    def moment(self, name: str) -> datetime:
        """Return a time that must be given. With no offset it is in `timezone`, or naive."""
        moment = read_moment(self.text(name) or "", name)
        return moment.replace(tzinfo=moment.tzinfo or self.zone())


def read_moment(text: str, what: str) -> datetime:
    # In a query, the "+" of an offset that wasn't escaped arrives as a space.
    return read_time_as_typed(re.sub(r"(:[0-9.]+) (?=[0-9:]{2,5}$)", r"\1+", text.strip()), what)


@contextmanager
def as_client_error(status: int = 400) -> Iterator[None]:
    """Turn an error that the request's input caused into this status, and a busy task into 409."""
    try:
        yield
    except (ValidationError, UnroutedTick) as error:
        raise HTTPException(status, str(error)) from None
    except LockHeld as error:
        raise HTTPException(409, str(error)) from None


class Delivery:
    """One request to a webhook, as its `verify` and `event` functions get it.

    Attributes:
        method: The HTTP method, in capitals.
        url: The address that the sender used, as far as a proxy's X-Forwarded headers tell.
        headers: The headers. Their names are case-insensitive.
        query: The query's parameters. One that comes more than once is a list.
        body: The body, exactly as it was sent.
    """

    def __init__(self, request: Request, body: bytes) -> None:
        # It doesn't keep the request, so that an isolated task can be sent a copy.
        self.method = request.method
        self.url = _forwarded_url(request)
        self.headers: Mapping[str, str] = request.headers
        self.query: Mapping[str, Any] = parse_form(request.scope["query_string"])
        self.body = body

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


def _forwarded_url(request: Request) -> str:
    def forwarded(name: str, default: str) -> str:
        return request.headers.get(f"x-forwarded-{name}", default).partition(",")[0].strip()

    scope = request.scope
    path = (scope.get("raw_path") or b"").decode("latin-1") or quote(scope["path"])
    prefix = forwarded("prefix", "").rstrip("/")
    if not path.startswith(f"{prefix}/"):
        path = prefix + path
    query = scope["query_string"].decode("latin-1")
    host = forwarded("host", request.headers.get("host", ""))
    return f"{forwarded('proto', scope.get('scheme', 'http'))}://{host}{path}{query and '?'}{query}"

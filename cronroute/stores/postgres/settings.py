"""Reads where PostgreSQL is, from a URL or from a pool. No message here quotes the URL."""

import re
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from cronroute.errors import ValidationError

# SQLAlchemy's URLs name a driver, as in postgresql+psycopg://.
_SCHEME = re.compile(r"^postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
# An @ past the login means that a password holds an unescaped @ or /. libpq would take a part of
# that password for the host or the database, and quote it in its errors.
_STRAY_AT_SIGN = re.compile(r"postgresql://(?:[^@/]*@|[^@/]*/)[^?]*@")
_DEFAULTS = {"connect_timeout": 3, "fallback_application_name": "cronroute"}


def pool_arguments(url_or_pool: object) -> dict[str, Any]:
    """The arguments for a ConnectionPool that reaches the same database in the same way."""
    if isinstance(url_or_pool, str):
        settings = {**_DEFAULTS, **_parse(url_or_pool)}
        return {"conninfo": "", "kwargs": settings, "connection_class": psycopg.Connection}
    if not isinstance(url_or_pool, ConnectionPool | AsyncConnectionPool):
        raise ValidationError(
            "PostgresStore takes a URL or a pool from psycopg_pool,"
            f" not a {type(url_or_pool).__name__}."
        )
    pool: Any = url_or_pool
    arguments = {"conninfo": pool.conninfo, "kwargs": pool.kwargs or {}}
    # `configure` may set the search_path, and so decide which table is the store.
    if isinstance(pool, ConnectionPool):
        return arguments | {"connection_class": pool.connection_class, "configure": pool._configure}
    if pool._configure or any(map(callable, arguments.values())):
        raise ValidationError(
            "PostgresStore connects from its own threads, so it can't run the callbacks of an"
            " AsyncConnectionPool. Give it a URL or a ConnectionPool."
        )
    return arguments | {"connection_class": psycopg.Connection}


def describe(arguments: dict[str, Any]) -> str:
    """The server and the database as a URL with no login."""
    conninfo, kwargs = arguments["conninfo"], arguments["kwargs"]
    settings = {
        **({} if callable(conninfo) or not conninfo else _parse(conninfo)),
        **({} if callable(kwargs) else kwargs),
    }
    port = f":{settings['port']}" if settings.get("port") else ""
    return f"postgresql://{settings.get('host') or ''}{port}/{settings.get('dbname') or ''}"


def _parse(text: str) -> dict[str, Any]:
    text = _SCHEME.sub("postgresql://", text.strip())
    # libpq's own message may hold the password.
    with suppress(psycopg.Error, UnicodeError):
        settings = conninfo_to_dict(text)
        has_valid_ports = re.fullmatch(r"[0-9,]*", str(settings.get("port", "")))
        if text and "\0" not in text and has_valid_ports and not _STRAY_AT_SIGN.match(text):
            return settings
    raise ValidationError(
        "PostgresStore can't read its URL. Write postgresql://user:password@host:5432/database,"
        " with only libpq's options after a ?. In a password, percent-encode / @ and %"
        " (as %2F %40 %25)."
    )

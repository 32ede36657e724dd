"""Reads where Redis is, from a URL or from a redis-py client. No message here quotes the URL."""

import re
from inspect import signature
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
import redis.asyncio
from redis.connection import parse_url

from cronroute.errors import ValidationError
from cronroute.stores.redis.links import Address, ClusterLink, Link, SentinelLink, Settings

_URL = re.compile(
    r"(?:(?:redis|valkey)(?P<tls>s?)(?:\+(?P<kind>sentinel|cluster))?|(?P<unix>unix))://"
    r"(?P<login>[^/?#]*@)?(?P<hosts>[^/?#@]*)(?P<path>/[^?#]*)?(?P<query>\?[^#]*)?",
    re.IGNORECASE,
)
_FORMS = (
    "Write redis://host:6379/0, rediss://host (TLS), unix:///path/to.sock,"
    " redis+sentinel://host1,host2/service or redis+cluster://host1,host2."
    " In a password, percent-encode / ? # and @ (as %2F %3F %23 %40)."
)
# What says where a server is and who calls it. The rest of a client's settings shape its replies
# and its retries, or belong to one event loop.
_CARRIED = {
    *("host", "port", "path", "db", "username", "password", "credential_provider", "client_name"),
    *("protocol", "socket_timeout", "socket_connect_timeout", "ssl"),
    *(name for name in signature(redis.SSLConnection).parameters if name.startswith("ssl_")),
}
_IGNORED = {*signature(redis.Redis).parameters, "timeout"}


def link_to(target: object) -> Link:
    """The link for a URL or a client. It connects to nothing yet."""
    if isinstance(target, str):
        return _from_url(target.strip())
    if isinstance(target, redis.RedisCluster | redis.asyncio.RedisCluster):
        return _from_cluster(target)
    if isinstance(target, redis.Redis | redis.asyncio.Redis):
        return _from_client(target)
    raise ValidationError(
        f"RedisStore takes a URL or a redis-py client, not a {type(target).__name__}."
        " For Sentinel, pass sentinel.master_for(service)."
    )


def _from_url(url: str) -> Link:
    try:
        if (parts := _URL.fullmatch(url)) and (link := _from_parts(parts.groupdict(""))):
            return link
    except ValidationError:
        raise
    except ValueError:
        pass  # its text may hold part of a password
    raise ValidationError(f"RedisStore can't read its URL. {_FORMS}")


def _from_parts(url: dict[str, str]) -> Link | None:
    kind, path = url["kind"].lower(), url["path"]
    given: Settings = parse_url(f"redis://{url['login']}host{url['query']}")  # type: ignore[no-untyped-call]
    login = {name: given.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    if not url["unix"] and "@" in path + url["query"]:
        return None  # a password with a / or a ? in it, which would be taken for a host
    if unknown := given.keys() - _CARRIED - _IGNORED:
        raise ValidationError(f"The Redis URL has an unknown option: {min(unknown)!r:.40}.")
    if not url["tls"] and any(name.startswith("ssl") for name in given):
        raise ValidationError("The Redis URL has a TLS option, so it must start with rediss.")
    settings = _carried({**given, "ssl": bool(url["tls"])})
    del settings["host"]
    if url["unix"]:
        return Link({**settings, "path": unquote(path)}) if path and not url["hosts"] else None

    hosts = [_address(h, 26379 if kind == "sentinel" else 6379) for h in url["hosts"].split(",")]
    steps = [unquote(step) for step in path.split("/") if step]
    service = steps.pop(0) if kind == "sentinel" and steps else ""
    if steps:
        (database,) = steps
        settings.setdefault("db", int(database))
    if kind == "sentinel":
        shared = {name: value for name, value in settings.items() if name != "db"}
        sentinels = [{**shared, **login, "host": host, "port": port} for host, port in hosts]
        return SentinelLink(settings, service, sentinels, None) if service else None
    if kind == "cluster":
        if settings.pop("db", 0):
            raise ValidationError("A Redis cluster has only database 0. Leave it out of the URL.")
        return ClusterLink(settings, hosts)
    ((host, port),) = hosts
    return Link({**settings, "host": host, "port": port})


def _address(text: str, default_port: int) -> Address:
    parts = urlsplit(f"//{text.strip()}")
    return unquote(parts.hostname or "localhost"), parts.port or default_port


def _from_client(client: Any) -> Link:
    pool = client.connection_pool
    settings = _of_pool(pool)
    if manager := getattr(pool, "sentinel_manager", None):
        sentinels = [_of_pool(sentinel.connection_pool) for sentinel in manager.sentinels]
        host = getattr(manager, "_force_master_ip", None)
        return SentinelLink(settings, pool.service_name, sentinels, host)
    # An asyncio client works on one loop only, so the store connects for itself.
    return Link(settings, pool if isinstance(client, redis.Redis) else None)


def _from_cluster(client: Any) -> Link:
    given, manager = client.get_connection_kwargs(), client.nodes_manager
    settings = _carried(given, given.get("connection_class"))
    seeds = [(node.host, node.port) for node in manager.startup_nodes.values()]
    for name in ("host", "port", "db"):
        settings.pop(name, None)
    return ClusterLink(settings, seeds, manager.address_remap)


def _of_pool(pool: Any) -> Settings:
    return _carried(pool.connection_kwargs, pool.connection_class)


def _carried(given: Settings, connection_class: type | None = None) -> Settings:
    """The settings that the store's own connections take over."""
    if given.get("ssl_cert_reqs", "") is None:  # unlike any other None, this isn't the default
        given = {**given, "ssl_cert_reqs": "none"}
    secure = given.get("ssl") or issubclass(
        connection_class or object, redis.SSLConnection | redis.asyncio.SSLConnection
    )
    return {
        name: value
        for name, value in {**given, "ssl": secure or None}.items()
        if name in _CARRIED and value is not None and (secure or not name.startswith("ssl"))
    }

"""Finds the node that holds a store, and runs a script on it.

Commands go straight to a connection, past redis-py's retries: a write that it repeated after a
lost reply would come back as refused, when in fact it was made.
"""

import time
from collections.abc import Callable
from hashlib import sha1
from typing import Any
from weakref import WeakSet

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.exceptions import MovedError, NoPermissionError, NoScriptError, ReadOnlyError
from redis.retry import Retry

from cronroute.errors import StoreUnavailable
from cronroute.stores.protocol import CALL_LIMIT
from cronroute.stores.redis.scripts import WRITE
from cronroute.stores.server import call_limit_for

Address = tuple[str, int]
Settings = dict[str, Any]

_REPLY_LIMIT = CALL_LIMIT - 1
_CONNECT_LIMIT = 2
_SENTINEL_LIMIT = 0.5
_SENTINEL_PAUSE = 5  # seconds for which a silent sentinel isn't asked, while enough others answer
_ALL_REPLICAS_MS = 500
_ONE_REPLICA_MS = 1500  # one that has just connected takes up to a second to start following
_TELLING_LENGTH = 6  # this many characters of a password in a message are no coincidence


def with_limits(settings: Settings, seconds: float = _REPLY_LIMIT) -> Settings:
    """The settings with no retries, and with time limits where they have none."""
    return {
        **settings,
        "socket_timeout": settings.get("socket_timeout") or seconds,
        "socket_connect_timeout": settings.get("socket_connect_timeout")
        or min(seconds, _CONNECT_LIMIT),
        "retry": Retry(NoBackoff(), 0),
    }


def new_pool(settings: Settings) -> Any:
    settings = with_limits(settings)
    secure = settings.pop("ssl", False)
    kind: Any = redis.SSLConnection if secure else redis.Connection
    if "path" in settings:
        kind = redis.UnixDomainSocketConnection
    return redis.ConnectionPool(connection_class=kind, **settings)


class Link:
    """To a standalone server."""

    _can_move = False  # whether a failover can replace the node

    def __init__(self, settings: Settings, pool: Any = None) -> None:
        if "path" in settings:
            self.name = f"unix://{settings['path']}"
        else:
            address = settings.get("host", "localhost"), settings.get("port", 6379)
            self.name = f"{_url(settings, '', [address])}/{settings.get('db', 0)}"
        self._settings = settings
        self._secrets = [settings.get("password")]
        self._pool = pool
        limits = with_limits(settings)
        self.call_limit: float = max(
            call_limit_for(limits["socket_connect_timeout"]), limits["socket_timeout"] + 1
        )

    def close(self) -> None:
        """Close the idle connections. The others may be in use by the app."""
        pool = self._pool
        if isinstance(pool, redis.BlockingConnectionPool):  # before redis-py 7, it can't do that
            with pool.pool.mutex:
                for connection in filter(None, pool.pool.queue):
                    connection.disconnect()
        elif pool:
            pool.disconnect(inuse_connections=False)

    def run(self, script: str, arguments: list[Any]) -> Any:
        """Run a script. `arguments` are those of EVAL: the number of keys, the keys, the rest."""
        try:
            try:
                return self._run(script, arguments)
            except (MovedError, ReadOnlyError):  # the wrong node, which did nothing
                return self._run(script, arguments)
        except (redis.RedisError, redis.exceptions.RedisClusterException, OSError) as error:
            # What this machine says of a socket holds no password, even if it happens to match one.
            secrets = [] if isinstance(error.__context__, OSError) else self._secrets
            problem = f"{type(error).__name__}: {_without_secrets(str(error), secrets)}"
        # Raised out here so that the first error, with its full text, isn't attached.
        raise StoreUnavailable(f"Can't use Redis at {self.name}. {problem}")

    def _run(self, script: str, arguments: list[Any]) -> Any:
        pool = self._pool = self._pool or self._find(arguments[1])
        connection = None
        try:
            connection = pool.get_connection()
            return self._evaluate(connection, script, arguments)
        except Exception as error:
            if connection:
                connection.disconnect()
            # What silenced one connection has usually silenced them all.
            if self._can_move or isinstance(error, redis.TimeoutError):
                self.close()
            if self._can_move:
                self._pool = None
            raise
        finally:
            if connection:
                pool.release(connection)

    def _find(self, key: str) -> Any:
        """A pool of connections to the node that has `key` now."""
        return new_pool(self._settings)

    def _evaluate(self, connection: Any, script: str, arguments: list[Any]) -> Any:
        sha = sha1(script.encode(), usedforsecurity=False).hexdigest()
        try:
            return _ask(connection, "EVALSHA", sha, *arguments)
        except NoScriptError:
            return _ask(connection, "EVAL", script, *arguments)


class ClusterLink(Link):
    """To the node of a cluster that owns the store's slot, as redis-py finds it."""

    _can_move = True

    def __init__(
        self,
        settings: Settings,
        seeds: list[Address],
        remap: Callable[[Address], Address] | None = None,
    ) -> None:
        super().__init__(settings)
        self.name = _url(settings, "+cluster", seeds)
        self._seeds, self._remap = seeds, remap
        self._seen: list[Address] = []

    def _find(self, key: str) -> Any:
        nodes = [ClusterNode(*address) for address in dict.fromkeys(self._seeds + self._seen)]  # type: ignore[no-untyped-call]
        cluster: Any = redis.RedisCluster(
            startup_nodes=nodes,
            require_full_coverage=False,
            address_remap=self._remap,
            **with_limits(self._settings, 1),
        )
        with cluster:
            self._seen = [(node.host, node.port) for node in cluster.get_nodes()]
            owner = cluster.get_node_from_key(key)
        return new_pool({**self._settings, "host": owner.host, "port": owner.port})


class SentinelLink(Link):
    """To the master that every sentinel names. redis-py's Sentinel believes the first to answer."""

    _can_move = True

    def __init__(
        self, settings: Settings, service: str, sentinels: list[Settings], master_host: str | None
    ) -> None:
        super().__init__(settings)
        addresses = [(sentinel["host"], sentinel["port"]) for sentinel in sentinels]
        self.name = f"{_url(settings, '+sentinel', addresses)}/{service}"
        self._secrets += [sentinel.get("password") for sentinel in sentinels]
        self._service, self._master_host = service, master_host
        # redis-py 6.2 can't read a sentinel's answer in protocol 3.
        pools = [new_pool(with_limits(s, _SENTINEL_LIMIT) | {"protocol": 2}) for s in sentinels]
        self._sentinels: list[Any] = [redis.Redis(connection_pool=pool) for pool in pools]
        self._may_confirm: WeakSet[Any] = WeakSet()  # connections known to have the rights
        self._silent_until = [0.0] * len(sentinels)

    def _find(self, key: str) -> Any:
        host, port = self._agreed_master()
        return new_pool({**self._settings, "host": host, "port": port})

    def _evaluate(self, connection: Any, script: str, arguments: list[Any]) -> Any:
        if script is not WRITE:
            return super()._evaluate(connection, script, arguments)
        if connection not in self._may_confirm:
            self._check_rights(connection)
        reply = super()._evaluate(connection, script, arguments)
        self._confirm(connection)
        return reply

    def _check_rights(self, connection: Any) -> None:
        try:
            _ask(connection, "ROLE")
            _ask(connection, "WAIT", 0, 1)
        except NoPermissionError:
            raise NoPermissionError(
                "Under Sentinel, the store confirms each write with ROLE and WAIT. Allow them with"
                " ACL SETUSER <name> +role +wait. Nothing was written."
            ) from None
        self._may_confirm.add(connection)

    def _confirm(self, connection: Any) -> None:
        """Raise if the write just made might not last."""
        # A replaced master takes writes for some seconds more, and then discards them. A write is
        # safe if the replicas had it before any failover began, so the order here matters.
        role, _, replicas, *_ = _ask(connection, "ROLE")
        if role != b"master":
            raise redis.ConnectionError("The master has been replaced.")
        if replicas and not (
            _ask(connection, "WAIT", len(replicas), _ALL_REPLICAS_MS)
            or _ask(connection, "WAIT", 1, _ONE_REPLICA_MS)
        ):
            raise redis.ConnectionError("No replica confirmed the write.")
        if self._agreed_master() != (connection.host, connection.port):
            raise redis.ConnectionError("The master has been replaced.")

    def _agreed_master(self) -> Address:
        views = self._views()
        masters = {(self._master_host or view["ip"], int(view["port"])) for view in views}
        if len(masters) > 1 or any("failover_in_progress" in view["flags"] for view in views):
            raise redis.ConnectionError("A failover is in progress.")
        return masters.pop()

    def _views(self) -> list[dict[str, Any]]:
        """What every sentinel says of the master: at first, only one knows of a failover."""
        views, problem = [], ""
        for number, sentinel in enumerate(self._sentinels):
            if self._silent_until[number] <= time.monotonic():
                try:
                    views.append(sentinel.sentinel_master(self._service))
                except redis.RedisError as error:
                    problem = str(error)
                    self._silent_until[number] = time.monotonic() + _SENTINEL_PAUSE
        if 2 * len(views) < len(self._sentinels):
            self._silent_until = [0.0] * len(self._sentinels)
            raise redis.ConnectionError(f"Too few sentinels answered. {problem}")
        return views


def _url(settings: Settings, kind: str, addresses: list[Address]) -> str:
    hosts = ",".join(f"[{h}]:{port}" if ":" in h else f"{h}:{port}" for h, port in addresses)
    return f"redis{'s' if settings.get('ssl') else ''}{kind}://{hosts}"


def _without_secrets(message: str, secrets: list[Any]) -> str:
    """A server that refuses a login may quote it, cut short. Redis does so after these words."""
    message = message.partition(", with args beginning with")[0]
    for secret in filter(None, secrets):
        text = secret.decode(errors="replace") if isinstance(secret, bytes) else str(secret)
        size = min(len(text), _TELLING_LENGTH)
        if any(text[at : at + size] in message for at in range(len(text) - size + 1)):
            return "The details are left out, as they hold a part of the password."
    return message


def _ask(connection: Any, *command: object) -> Any:
    connection.send_command(*command)
    # A user's own client may have no time limit.
    if not connection.socket_timeout and not connection.can_read(timeout=_REPLY_LIMIT):
        raise redis.TimeoutError("No reply came.")
    return connection.read_response(disable_decoding=True)

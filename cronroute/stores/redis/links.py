"""Finds the node that holds a store, and runs a script on it.

Commands go straight to a connection, past redis-py's retries: a write that it repeated after a
lost reply would come back as refused, when in fact it was made.
"""

import time
from collections.abc import Callable
from functools import cache
from hashlib import sha1
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.exceptions import MovedError, NoScriptError, ReadOnlyError
from redis.retry import Retry

from cronroute.errors import StoreUnavailable
from cronroute.stores.protocol import CALL_LIMIT

Address = tuple[str, int]
Settings = dict[str, Any]

_REPLY_LIMIT = CALL_LIMIT - 1
_CONNECT_LIMIT = 2
_SENTINEL_LIMIT = 0.5
_SENTINEL_REST = 5  # seconds for which a silent sentinel isn't asked, while enough others answer
_ALL_REPLICAS_MS = 500
_ONE_REPLICA_MS = 1500  # one that has just connected takes up to a second to start following


def limited(settings: Settings, seconds: float = _REPLY_LIMIT) -> Settings:
    return {
        **settings,
        "socket_timeout": settings.get("socket_timeout") or seconds,
        "socket_connect_timeout": settings.get("socket_connect_timeout")
        or min(seconds, _CONNECT_LIMIT),
        "retry": Retry(NoBackoff(), 0),
    }


def new_pool(settings: Settings) -> Any:
    settings = limited(settings)
    secure = settings.pop("ssl", False)
    kind: Any = redis.SSLConnection if secure else redis.Connection
    if "path" in settings:
        kind = redis.UnixDomainSocketConnection
    return redis.ConnectionPool(connection_class=kind, **settings)


class Link:
    """To a standalone server."""

    def __init__(self, name: str, settings: Settings, pool: Any = None) -> None:
        self.name = name
        self._settings = settings
        self._secrets = [settings.get("password")]
        self._pool = pool

    def close(self) -> None:
        if pool := self._pool:
            pool.disconnect(inuse_connections=False)

    def run(self, script: str, keys: list[str], argument: str, writes: bool) -> bytes:
        try:
            try:
                return self._run(script, keys, argument, writes)
            except (MovedError, ReadOnlyError):  # the wrong node, which did nothing
                return self._run(script, keys, argument, writes)
        except (redis.RedisError, redis.exceptions.RedisClusterException, OSError) as error:
            problem = f"{type(error).__name__}: {error}"
        for secret in filter(None, self._secrets):
            problem = problem.replace(secret.decode() if type(secret) is bytes else secret, "***")
        raise StoreUnavailable(f"Can't use Redis at {self.name}. {problem}")

    def _run(self, script: str, keys: list[str], argument: str, writes: bool) -> bytes:
        pool = self._pool = self._pool or self._find(keys[0])
        connection = None
        try:
            connection = pool.get_connection()
            try:
                reply: bytes = _ask(connection, "EVALSHA", _sha(script), len(keys), *keys, argument)
            except NoScriptError:
                reply = _ask(connection, "EVAL", script, len(keys), *keys, argument)
            if writes:
                self._confirm(connection)
            return reply
        except Exception:
            if connection:
                connection.disconnect()
            self._forget()
            raise
        finally:
            if connection:
                pool.release(connection)

    def _find(self, key: str) -> Any:
        return new_pool(self._settings)

    def _confirm(self, connection: Any) -> None:
        """Raise if the write just made might not last."""

    def _forget(self) -> None:
        """After a failure."""


class _MovingLink(Link):
    """To a node that a failover can replace."""

    def _find(self, key: str) -> Any:
        host, port = self._locate(key)
        return new_pool({**self._settings, "host": host, "port": port})

    def _locate(self, key: str) -> Address:
        raise NotImplementedError

    def _forget(self) -> None:
        self.close()
        self._pool = None


class ClusterLink(_MovingLink):
    def __init__(
        self,
        name: str,
        settings: Settings,
        seeds: list[Address],
        remap: Callable[[Address], Address] | None = None,
    ) -> None:
        super().__init__(name, settings)
        self._seeds, self._remap = seeds, remap
        self._seen: list[Address] = []

    def _locate(self, key: str) -> Address:
        nodes = [ClusterNode(*address) for address in dict.fromkeys(self._seeds + self._seen)]  # type: ignore[no-untyped-call]
        cluster: Any = redis.RedisCluster(
            startup_nodes=nodes,
            require_full_coverage=False,
            address_remap=self._remap,
            **limited(self._settings, 1),
        )
        with cluster:
            self._seen = [(node.host, node.port) for node in cluster.get_nodes()]
            owner = cluster.get_node_from_key(key)
            return owner.host, owner.port


class SentinelLink(_MovingLink):
    def __init__(
        self,
        name: str,
        settings: Settings,
        service: str,
        sentinels: list[Settings],
        master_host: str | None = None,
    ) -> None:
        super().__init__(name, settings)
        self._secrets += [sentinel.get("password") for sentinel in sentinels]
        self._service, self._master_host = service, master_host
        self._sentinels: list[Any] = [
            redis.Redis(connection_pool=new_pool(limited(sentinel, _SENTINEL_LIMIT)))
            for sentinel in sentinels
        ]
        self._silent_until = [0.0] * len(sentinels)

    def _locate(self, key: str) -> Address:
        return self._agreed_master()

    def _confirm(self, connection: Any) -> None:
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
                    self._silent_until[number] = time.monotonic() + _SENTINEL_REST
        if 2 * len(views) < len(self._sentinels):
            self._silent_until = [0.0] * len(self._sentinels)
            raise redis.ConnectionError(f"Too few sentinels answered. {problem}")
        return views


def _ask(connection: Any, *command: object) -> Any:
    connection.send_command(*command)
    # A user's own client may have no time limit.
    if not connection.socket_timeout and not connection.can_read(timeout=_REPLY_LIMIT):
        raise redis.TimeoutError("No reply came.")
    return connection.read_response(disable_decoding=True)


@cache
def _sha(script: str) -> str:
    return sha1(script.encode(), usedforsecurity=False).hexdigest()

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
from redis.exceptions import MovedError, NoPermissionError, NoScriptError, ReadOnlyError
from redis.retry import Retry

from cronroute.errors import StoreUnavailable
from cronroute.stores.protocol import CALL_LIMIT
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

    def __init__(self, name: str, settings: Settings, pool: Any = None) -> None:
        self.name = name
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

    def run(self, script: str, arguments: list[Any], writes: bool) -> bytes:
        """Run a script. `arguments` are those of EVAL: the number of keys, the keys, the rest."""
        try:
            try:
                return self._run(script, arguments, writes)
            except (MovedError, ReadOnlyError):  # the wrong node, which did nothing
                return self._run(script, arguments, writes)
        except (redis.RedisError, redis.exceptions.RedisClusterException, OSError) as error:
            # What this machine says of a socket holds no password, even if it happens to match one.
            secrets = [] if isinstance(error.__context__, OSError) else self._secrets
            problem = f"{type(error).__name__}: {_without_secrets(str(error), secrets)}"
        # Raised out here so that the first error, with its full text, isn't attached.
        raise StoreUnavailable(f"Can't use Redis at {self.name}. {problem}")

    def _run(self, script: str, arguments: list[Any], writes: bool) -> bytes:
        pool = self._pool = self._pool or self._find(arguments[1])
        connection = None
        try:
            connection = pool.get_connection()
            if writes:
                self._before_write(connection)
            try:
                reply: bytes = _ask(connection, "EVALSHA", _sha(script), *arguments)
            except NoScriptError:
                reply = _ask(connection, "EVAL", script, *arguments)
            if writes:
                self._confirm(connection)
            return reply
        except Exception as error:
            if connection:
                connection.disconnect()
            if isinstance(error, redis.TimeoutError):
                self.close()  # what silenced one connection has usually silenced them all
            self._forget()
            raise
        finally:
            if connection:
                pool.release(connection)

    def _find(self, key: str) -> Any:
        return new_pool(self._settings)

    def _before_write(self, connection: Any) -> None:
        """Raise if a write couldn't be confirmed afterwards."""

    def _confirm(self, connection: Any) -> None:
        """Raise if the write just made might not last."""

    def _forget(self) -> None:
        """After a failure, drop whatever may be out of date."""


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
    """To the node of a cluster that owns the store's slot, as redis-py finds it."""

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
            **with_limits(self._settings, 1),
        )
        with cluster:
            self._seen = [(node.host, node.port) for node in cluster.get_nodes()]
            owner = cluster.get_node_from_key(key)
            return owner.host, owner.port


class SentinelLink(_MovingLink):
    """To the master that every sentinel names. redis-py's Sentinel believes the first to answer."""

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
        # redis-py 6.2 can't read a sentinel's answer in protocol 3.
        pools = [new_pool(with_limits(s, _SENTINEL_LIMIT) | {"protocol": 2}) for s in sentinels]
        self._sentinels: list[Any] = [redis.Redis(connection_pool=pool) for pool in pools]
        self._may_confirm = False
        self._silent_until = [0.0] * len(sentinels)

    def _locate(self, key: str) -> Address:
        return self._agreed_master()

    def _before_write(self, connection: Any) -> None:
        if self._may_confirm:
            return
        try:
            _ask(connection, "ROLE")
            _ask(connection, "WAIT", 0, 1)
        except NoPermissionError:
            raise NoPermissionError(
                "Under Sentinel, the store confirms each write with ROLE and WAIT. Allow them with"
                " ACL SETUSER <name> +role +wait. Nothing was written."
            ) from None
        self._may_confirm = True

    def _forget(self) -> None:
        super()._forget()
        self._may_confirm = False  # the next master has rules of its own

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
                    self._silent_until[number] = time.monotonic() + _SENTINEL_PAUSE
        if 2 * len(views) < len(self._sentinels):
            self._silent_until = [0.0] * len(self._sentinels)
            raise redis.ConnectionError(f"Too few sentinels answered. {problem}")
        return views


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


@cache
def _sha(script: str) -> str:
    return sha1(script.encode(), usedforsecurity=False).hexdigest()

"""A store in Redis or Valkey: standalone, Sentinel or Cluster."""

import json
import math
import time
from collections.abc import Sequence
from typing import Any

from cronroute.errors import MissingDependency
from cronroute.runtime.arguments import count
from cronroute.runtime.failures import log
from cronroute.runtime.text import to_json
from cronroute.stores.protocol import DEFAULT_KEEP, Change, Scan, purge_limit
from cronroute.stores.redis.scripts import READ, SCAN, WRITE
from cronroute.stores.server import Requests, escape_namespace

_CONNECTIONS = 8
_WARNING_GAP = 60  # seconds between two warnings about a lost key


class RedisStore:
    """A store in Redis or Valkey, for replicas on any number of machines.

    It works from any thread or event loop, and after a fork. Making one connects to nothing. It
    needs the `redis` extra.

    Args:
        url_or_client: A URL that starts with `redis://`, `rediss://` (TLS), `unix://`,
            `redis+sentinel://` or `redis+cluster://`. Or a redis-py client, sync or asyncio.
        namespace: Your app's name. Its replicas share it, and no other app on the server uses it.
        keep: How many runs to keep in each task's history.

    Raises:
        ValidationError: An argument can't be used. The message never shows a password.
        MissingDependency: redis-py isn't installed.

    Example:
        >>> RedisStore("redis://:secret@cache/0", namespace="shop")
        RedisStore('redis://cache:6379/0', namespace='shop')
    """

    any_loop = True

    def __init__(self, url_or_client: object, *, namespace: str, keep: int = DEFAULT_KEEP) -> None:
        tag = escape_namespace(namespace, "Redis")
        self.namespace = namespace
        self.keep = count(keep, "keep")
        try:
            from cronroute.stores.redis.settings import link_to
        except ModuleNotFoundError as error:
            raise MissingDependency(
                "RedisStore needs redis-py. Install cronroute with its `redis` extra:"
                ' pip install ".[redis]" in a clone.'
            ) from error
        # The braces are a hash tag, which puts all three keys on one node of a cluster.
        self._keys = [f"cronroute:{{{tag}}}:{name}" for name in ("rows", "index", "expiry")]
        self._link = link_to(url_or_client)
        self.call_limit = self._link.call_limit
        self._requests = Requests(_CONNECTIONS, self._link.close)
        self._warned_at: dict[str, float] = {}

    def __repr__(self) -> str:
        return f"RedisStore({self._link.name!r}, namespace={self.namespace!r})"

    def close(self) -> None:
        """Close the store's idle connections. A later call connects again."""
        self._link.close()

    async def read(self, keys: Sequence[str]) -> list[str | None]:
        """Return the value of each of `keys`, or None. See `Store.read`."""
        return await self._call(READ, keys)

    async def scan(self, scans: Sequence[Scan]) -> list[list[tuple[str, str]]]:
        """Return the rows that each of `scans` asks for. See `Store.scan`."""
        found = await self._call(SCAN, scans)
        return [list(zip(rows[::2], rows[1::2], strict=True)) if rows else [] for rows in found]

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        """Make those `changes` whose expectations hold, in one script. See `Store.write`."""
        return await self._call(WRITE, changes, purge_limit(changes))

    async def _call(self, script: str, items: Sequence[object], *more: int) -> list[Any]:
        if not items:
            return []
        arguments = [len(self._keys), *self._keys, to_json(list(items)), *more]
        reply = await self._requests.make(self._link.run, script, arguments)
        results, lost_key = json.loads(reply)
        if lost_key:
            self._warn_of_loss(lost_key)
        return list(results)

    def _warn_of_loss(self, key: str) -> None:
        now = time.monotonic()
        if now - self._warned_at.get(key, -math.inf) >= _WARNING_GAP:
            self._warned_at[key] = now
            log.warning(
                "Redis at %s has lost the key %s, which was evicted or deleted. The store carries"
                " on, but leases may have ended early and recent work may run again. Set"
                " maxmemory-policy to noeviction.",
                self._link.name,
                key,
            )

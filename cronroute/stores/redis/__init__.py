"""A store in Redis or Valkey: standalone, Sentinel or Cluster."""

import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from cronroute.errors import MissingDependency, ValidationError
from cronroute.runtime.arguments import count
from cronroute.runtime.threads import Threads
from cronroute.stores.protocol import DEFAULT_KEEP, Change, Scan
from cronroute.stores.redis.scripts import READ, SCAN, WRITE

_CONNECTIONS = 8
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class RedisStore:
    """For a fleet. Replicas of one app share a `namespace`, and no other app uses it."""

    any_loop = True

    def __init__(self, url_or_client: object, *, namespace: str, keep: int = DEFAULT_KEEP) -> None:
        if not isinstance(namespace, str) or not namespace:
            raise ValidationError(
                "namespace must be your app's name, such as 'shop'. It keeps apps that share a"
                " Redis from suppressing each other's tasks."
            )
        self.namespace = namespace
        self.keep = count(keep, "keep")
        try:
            from cronroute.stores.redis.settings import link_to
        except ModuleNotFoundError as error:
            raise MissingDependency(
                "RedisStore needs redis-py. Install cronroute with its `redis` extra:"
                ' pip install ".[redis]" in a clone.'
            ) from error
        # One hash tag puts all three keys on one node of a cluster.
        tag = quote(namespace, safe="", errors="surrogatepass")
        self._keys = [f"cronroute:{{{tag}}}:{name}" for name in ("rows", "index", "expiry")]
        self._link = link_to(url_or_client)
        self._threads = Threads(_CONNECTIONS)

    def __repr__(self) -> str:
        return f"RedisStore({self._link.name!r}, namespace={self.namespace!r})"

    def close(self) -> None:
        """Close the store's idle connections. A later call connects again."""
        self._link.close()

    async def read(self, keys: Sequence[str]) -> list[str | None]:
        return await self._call(READ, keys)

    async def scan(self, scans: Sequence[Scan]) -> list[list[tuple[str, str]]]:
        found = await self._call(SCAN, scans)
        return [list(zip(rows[::2], rows[1::2], strict=True)) if rows else [] for rows in found]

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        return await self._call(WRITE, changes)

    async def _call(self, script: str, items: Sequence[object]) -> list[Any]:
        if not items:
            return []
        argument = _encode(list(items))
        reply = await self._threads.run(
            self._link.run, script, self._keys, argument, script is WRITE
        )
        results: list[Any] = json.loads(reply)
        return results

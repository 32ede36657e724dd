"""A store in this process's memory."""

import threading
from bisect import bisect_left, insort
from collections.abc import Sequence
from heapq import heapify, heappop, heappush

from cronroute.runtime.arguments import count
from cronroute.runtime.clock import clock
from cronroute.stores.protocol import DEFAULT_KEEP, Change, Scan


class MemoryStore:
    """For tests and for one process. It forgets everything when the process ends."""

    any_loop = True

    def __init__(self, *, keep: int = DEFAULT_KEEP) -> None:
        self.keep = count(keep, "keep")
        self._lock = threading.Lock()
        self._rows: dict[str, str] = {}
        self._folders: dict[str, list[str]] = {}
        self._expiry: dict[str, float] = {}
        self._expiring: list[tuple[float, str]] = []

    def __repr__(self) -> str:
        return "MemoryStore()"

    async def read(self, keys: Sequence[str]) -> list[str | None]:
        with self._lock:
            self._expire()
            return list(map(self._rows.get, keys))

    async def scan(self, scans: Sequence[Scan]) -> list[list[tuple[str, str]]]:
        with self._lock:
            self._expire()
            return [self._scan(*scan) for scan in scans]

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        with self._lock:
            now = self._expire()
            return [self._apply(change, now) for change in changes]

    def _scan(self, low: str, high: str, limit: int, descending: bool) -> list[tuple[str, str]]:
        keys = self._folders.get(low.partition("/")[0], [])
        places = range(bisect_left(keys, low), bisect_left(keys, high))
        chosen = (places[::-1] if descending else places)[:limit]
        return [(keys[place], self._rows[keys[place]]) for place in chosen]

    def _apply(self, change: Change, now: float) -> bool:
        rows = self._rows
        for key, value in change.expect.items():
            if rows.get(key) != value:
                return False
        for key, value in change.put.items():
            self._expiry.pop(key, None)
            if value is None:
                self._delete(key)
                continue
            if key not in rows:
                insort(self._folders.setdefault(key.partition("/")[0], []), key)
            rows[key] = value
        for key, ttl in change.ttl.items():
            self._expiry[key] = now + ttl
            heappush(self._expiring, (now + ttl, key))
        return True

    def _delete(self, key: str) -> None:
        if self._rows.pop(key, None) is not None:
            folder = key.partition("/")[0]
            keys = self._folders[folder]
            del keys[bisect_left(keys, key)]
            if not keys:
                del self._folders[folder]

    def _expire(self) -> float:
        now = clock().monotonic()
        if len(self._expiring) > 2 * len(self._expiry) + 64:  # mostly rows since rewritten
            self._expiring = [(at, key) for key, at in self._expiry.items()]
            heapify(self._expiring)
        while self._expiring and self._expiring[0][0] <= now:
            at, key = heappop(self._expiring)
            if self._expiry.get(key) == at:
                del self._expiry[key]
                self._delete(key)
        return now

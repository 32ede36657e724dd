"""Cloudflare's bindings, with their documented limits."""

import asyncio
import sqlite3
from datetime import UTC, datetime
from types import SimpleNamespace

from cronroute.runtime.clock import clock
from cronroute.testing.virtual_time import run_virtual


class D1Binding:
    def __init__(self):
        self.database = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self.database.row_factory = sqlite3.Row
        self.database.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 100)
        self.database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 2_000_000)
        self.database.setlimit(sqlite3.SQLITE_LIMIT_SQL_LENGTH, 100_000)
        self.database.setlimit(sqlite3.SQLITE_LIMIT_COMPOUND_SELECT, 5)
        self.queries = 0

    def __del__(self):
        self.database.close()

    def prepare(self, text):
        return SimpleNamespace(bind=lambda *values: (text, values))

    async def batch(self, statements):
        assert statements, "D1 refuses an empty batch"
        await asyncio.sleep(0)
        self.queries += len(statements)
        try:
            with self.database:
                self.database.execute("BEGIN")
                return [{"results": list(map(dict, self.database.execute(*s)))} for s in statements]
        except sqlite3.Error as error:
            raise RuntimeError(f"D1_ERROR: {error}: SQLITE_ERROR") from None


class KVBinding:
    def __init__(self):
        self.values, self.ttls, self.written, self.writes = {}, {}, {}, 0

    async def get(self, key):
        await self._travel(key)
        return self.values.get(key)

    async def put(self, key, value, expirationTtl=None):
        assert expirationTtl is None or (type(expirationTtl) is int and expirationTtl >= 60)
        await self._write(key)
        self.values[key], self.ttls[key] = value, expirationTtl

    async def delete(self, key):
        await self._write(key)
        self.values.pop(key, None)

    async def _travel(self, key):
        assert 0 < len(key.encode()) <= 512
        await asyncio.sleep(0.01)

    async def _write(self, key):
        await self._travel(key)
        now = clock().monotonic()
        if now - self.written.get(key, -1) < 1:
            raise RuntimeError("KV PUT failed: 429 Too Many Requests")
        self.written[key] = now
        self.writes += 1


def run_without_waiting(work):
    return run_virtual(work, datetime(2025, 6, 1, tzinfo=UTC))

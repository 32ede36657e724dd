"""Where replicas agree on who runs what."""

from cronroute.stores.d1 import D1Store
from cronroute.stores.kv import KVStore
from cronroute.stores.memory import MemoryStore
from cronroute.stores.protocol import Change, Scan, Store
from cronroute.stores.redis import RedisStore
from cronroute.stores.sqlite import SQLiteStore

__all__ = [
    "Change",
    "D1Store",
    "KVStore",
    "MemoryStore",
    "RedisStore",
    "SQLiteStore",
    "Scan",
    "Store",
]

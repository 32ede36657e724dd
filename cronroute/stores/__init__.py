"""Where replicas agree on who runs what. Each store is imported when it is first asked for."""

from importlib import import_module
from typing import TYPE_CHECKING

from cronroute.stores.protocol import Change, Scan, Store

if TYPE_CHECKING:
    from cronroute.stores.d1 import D1Store
    from cronroute.stores.kv import KVStore
    from cronroute.stores.memory import MemoryStore
    from cronroute.stores.postgres import PostgresStore
    from cronroute.stores.redis import RedisStore
    from cronroute.stores.sqlite import SQLiteStore
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{name.removesuffix('Store').lower()}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Change",
    "D1Store",
    "KVStore",
    "MemoryStore",
    "PostgresStore",
    "RedisStore",
    "SQLiteStore",
    "Scan",
    "Store",
]

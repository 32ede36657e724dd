"""Where replicas agree on who runs what."""

from cronroute.stores.memory import MemoryStore
from cronroute.stores.protocol import Change, Scan, Store

__all__ = ["Change", "MemoryStore", "Scan", "Store"]

"""A store in one SQLite file, for every process of one machine."""

from __future__ import annotations

import os
import threading
import time
import weakref
from pathlib import Path
from typing import TYPE_CHECKING

from cronroute.errors import StoreUnavailable, ValidationError
from cronroute.runtime.arguments import count
from cronroute.runtime.clock import HAS_THREADS
from cronroute.runtime.threads import Threads
from cronroute.stores.protocol import CALL_LIMIT, DEFAULT_KEEP
from cronroute.stores.sql import Rows, SQLStore, Statement

if TYPE_CHECKING:
    import sqlite3


class SQLiteStore(SQLStore):
    """For one machine. The first write creates the file, which must be on a local disk."""

    any_loop = True
    _connection: sqlite3.Connection | None = None

    def __init__(self, path: str | os.PathLike[str], *, keep: int = DEFAULT_KEEP) -> None:
        self.path = _resolve(path)
        self.keep = count(keep, "keep")
        self._thread = Threads(1)
        self._lock = threading.Lock()
        self._set_up = False
        with _registry:
            _stores.add(self)

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self.path)!r})"

    def __del__(self) -> None:
        self._disconnect()

    def close(self) -> None:
        """Let go of the file. A later call opens it again."""
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._set_up = None, False

    async def _batch(self, statements: list[Statement], *, writes: bool) -> list[Rows]:
        if not HAS_THREADS:
            return self._when_free(statements, writes)
        return await self._thread.run(self._when_free, statements, writes)

    def _when_free(self, statements: list[Statement], writes: bool) -> list[Rows]:
        import sqlite3

        # SQLite's own waiting doesn't cover the switch to WAL, and it starves long waiters.
        deadline = time.monotonic() + CALL_LIMIT - 1
        while True:
            try:
                with self._lock:
                    return self._transact(statements, writes)
            except sqlite3.Error as error:
                busy = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
                if not busy or time.monotonic() > deadline:
                    raise StoreUnavailable(f"Can't use {self.path}: {error}.") from error
            time.sleep(0.001)

    def _transact(self, statements: list[Statement], writes: bool) -> list[Rows]:
        import sqlite3

        if self._connection is None:
            if not self.path.parent.is_dir():
                raise StoreUnavailable(
                    f"Can't use {self.path}: the folder {self.path.parent} doesn't exist."
                    " Create it, or give another path."
                )
            if not writes and not self.path.exists():
                return []
            self._connection = sqlite3.connect(
                self.path, timeout=0.01, isolation_level=None, check_same_thread=False
            )
        connection = self._connection
        if writes and not self._set_up:
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = NORMAL")
            self._set_up = True
        with connection:
            connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            return [connection.execute(*statement).fetchall() for statement in statements]


def _resolve(path: str | os.PathLike[str]) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or "://" in text or text.startswith("file:") or "\0" in text:
        raise ValidationError("SQLiteStore takes the path of a file, such as 'cron.db'.")
    if text.strip() in ("", ":memory:"):
        raise ValidationError(
            f"SQLiteStore({text!r}) would be shared with no other process and kept nowhere."
            " Give the path of a file, or use MemoryStore()."
        )
    resolved = Path(os.path.expanduser(text)).resolve()
    if os.path.isdir(resolved):
        raise ValidationError(f"{resolved} is a folder. Give a file, like {resolved / 'cron.db'}.")
    return resolved


# A child that inherits an open connection believes that it holds the parent's file locks, even on
# a new connection, and can lose what it writes. So no connection is open across a fork.
def _before_fork() -> None:
    _registry.acquire()
    _paused.extend(_stores)
    for store in _paused:
        store._lock.acquire()
        store._disconnect()


def _after_fork() -> None:
    while _paused:
        _paused.pop()._lock.release()
    _registry.release()


_registry = threading.Lock()
_stores: weakref.WeakSet[SQLiteStore] = weakref.WeakSet()
_paused: list[SQLiteStore] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )

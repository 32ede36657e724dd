"""The connection to a store's file, kept right through forks and the file's deletion."""

import os
import sqlite3
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from cronroute.errors import StoreUnavailable
from cronroute.runtime.failures import log
from cronroute.runtime.process import reset_after_fork
from cronroute.stores.protocol import CALL_LIMIT, Change
from cronroute.stores.sql import Rows, Statement
from cronroute.stores.sqlite import tables

T = TypeVar("T")


class File:
    """Runs each call as one transaction, on whichever file is at the path now."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._log, self._log_index = Path(f"{path}-wal"), Path(f"{path}-shm")
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._can_write = False
        self._opened: dict[Path, tuple[int, int]] = {}  # the identity of each file in use
        with _registry:
            _files.add(self)
        reset_after_fork(self, File._disconnect)  # uWSGI's fork skips the hooks below

    def __del__(self) -> None:
        self._disconnect()

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def select(self, statements: list[Statement]) -> Rows:
        return self._when_free(self._select, statements)

    def write(self, changes: Sequence[Change]) -> list[bool]:
        return self._when_free(self._write, changes)

    def _when_free(self, work: Callable[[Any], T], argument: object) -> T:
        # SQLite's own waiting doesn't cover the switch to WAL, and it starves long waiters.
        deadline = time.monotonic() + CALL_LIMIT - 1
        while True:
            try:
                with self._lock:
                    self._check_files()
                    result = work(argument)
                    if self._connection:  # SQLite opens these when it first needs them
                        self._remember(self._log, self._log_index)
                    return result
            except (sqlite3.Error, OSError) as error:
                is_busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
                if not is_busy or time.monotonic() > deadline:
                    raise StoreUnavailable(f"Can't use {self._path}: {error}.") from error
            time.sleep(0.001)

    def _select(self, statements: list[Statement]) -> Rows:
        if self._connection is None and not self._path.exists():
            return []
        with self._connection or self._connect() as connection:
            connection.execute("BEGIN")
            return tables.select(connection, statements)

    def _write(self, changes: Sequence[Change]) -> list[bool]:
        with self._connection or self._connect() as connection:
            if not self._can_write:
                connection.execute("PRAGMA journal_mode = WAL")
                # A claim must be on disk before its task starts. macOS needs the second for that.
                connection.execute("PRAGMA synchronous = FULL")
                connection.execute("PRAGMA fullfsync = ON")
                self._can_write = True
            connection.execute("BEGIN IMMEDIATE")
            return tables.write(connection, changes)

    def _connect(self) -> sqlite3.Connection:
        if not self._path.exists():
            self._create()
        self._connection = sqlite3.connect(
            self._path, timeout=0.01, isolation_level=None, check_same_thread=False
        )
        self._remember(self._path)
        tables.add_functions(self._connection)
        return self._connection

    def _create(self) -> None:
        with _one_process_at_a_time(self._path.parent):
            if not self._path.exists():
                # These may be left from a deleted file that another process still has open.
                self._log.unlink(missing_ok=True)
                self._log_index.unlink(missing_ok=True)
                sqlite3.connect(self._path).close()

    def _remember(self, *paths: Path) -> None:
        for path in paths:
            if path not in self._opened and (identity := _identity(path)):
                self._opened[path] = identity

    def _has_gone(self, path: Path) -> bool:
        return path in self._opened and self._opened[path] != _identity(path)

    def _check_files(self) -> None:
        """An open file outlives its name, so this process could end up with a store of its own."""
        if self._has_gone(self._path) or self._has_gone(self._log_index):
            log.warning(
                "The store %s was deleted or replaced. Carrying on with what is there now. Claims"
                " and history in the old file are lost, so recent work may run again.",
                self._path,
            )
            self._disconnect()
        if self._connection is None and not self._path.parent.is_dir():
            raise StoreUnavailable(
                f"Can't use {self._path}: the folder {self._path.parent} doesn't exist."
                " Create it, or give another path."
            )

    def _disconnect(self) -> None:
        if self._connection is None:
            return
        if self._has_gone(self._path) and _identity(self._path):
            # SQLite would apply the old file's log to the file that replaced it.
            with _one_process_at_a_time(self._path.parent):
                for path in (self._log, self._log_index):
                    if path in self._opened and not self._has_gone(path):
                        path.unlink(missing_ok=True)
        self._connection.close()
        self._connection, self._can_write, self._opened = None, False, {}


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


@contextmanager
def _one_process_at_a_time(folder: Path) -> Iterator[None]:
    """Keep one process from deleting the log that another has just begun."""
    if sys.platform in ("win32", "emscripten", "wasi"):  # no other process can delete an open file
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


# A child that inherits an open connection believes that it holds the parent's file locks, even on
# a new connection, and can lose what it writes. So no connection is open across a fork.
def _before_fork() -> None:
    _registry.acquire()
    _paused.extend(_files)
    for file in _paused:
        file._lock.acquire()
        file._disconnect()


def _after_fork() -> None:
    while _paused:
        _paused.pop()._lock.release()
    _registry.release()


_registry = threading.Lock()
_files: weakref.WeakSet[File] = weakref.WeakSet()
_paused: list[File] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )

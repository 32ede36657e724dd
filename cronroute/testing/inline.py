"""Keeps a test's runs in memory and on the test's own thread."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from cronroute.handler import CronHandler
from cronroute.runtime.user_code import start_through, thread_stand_in
from cronroute.stores.memory import MemoryStore


@contextmanager
def inline(handler: CronHandler[Any]) -> Iterator[MemoryStore]:
    """Give the handler a fresh MemoryStore for a `with` block, and run sync tasks on this thread.

    A task then sees what the test sees, such as the rows in its open transaction. Nothing else
    runs while a sync task does, so a timeout can't stop one.

    Example:
        >>> import threading
        >>> handler = CronHandler()
        >>> @handler.task()
        ... def report():
        ...     return threading.current_thread()
        >>> with inline(handler):
        ...     handler.sync.fire("report")["report"].result is threading.current_thread()
        True
    """
    own_store, store = handler.store, MemoryStore()
    handler.store = store
    token = thread_stand_in.set(partial(start_through, _call_soon_as_sync_code))
    try:
        yield store
    finally:
        handler.store = own_store
        thread_stand_in.reset(token)


def _call_soon_as_sync_code(fn: Callable[..., object], *args: Any) -> None:
    loop = asyncio.get_running_loop()

    def call() -> None:
        # Django's ORM and asyncio.run both refuse to work where they can see a running loop.
        asyncio._set_running_loop(None)
        try:
            fn(*args)
        finally:
            asyncio._set_running_loop(loop)

    loop.call_soon(call)

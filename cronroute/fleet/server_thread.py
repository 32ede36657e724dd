"""`handler.serve_in_thread()`: serve() for an app that has no event loop."""

import asyncio
import atexit
import os
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from cronroute.runtime.failures import log
from cronroute.runtime.tasks import call_on


class ServerThread:
    """A running server. It stops at `stop()`, at the end of a `with` block, or at exit."""

    def __init__(self, serving: Coroutine[Any, Any, None]) -> None:
        self._pid = os.getpid()
        self._has_begun = threading.Event()
        self._is_stopping = False
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve(serving)], name="cronroute-serve", daemon=True
        )
        self._thread.start()
        self._has_begun.wait()
        atexit.register(self.stop)

    async def _serve(self, serving: Coroutine[Any, Any, None]) -> None:
        self._task = asyncio.create_task(serving)
        await asyncio.sleep(0)  # it has begun to keep time before the caller goes on
        self._has_begun.set()
        try:
            with suppress(asyncio.CancelledError):
                await self._task
        except Exception:
            log.exception("serving has stopped")

    def stop(self) -> None:
        """Stop serving, and wait up to `grace` for the running tasks. It may be called again."""
        if self._pid != os.getpid():  # threads don't survive a fork
            return
        atexit.unregister(self.stop)
        if not self._is_stopping:
            self._is_stopping = True
            call_on(self._task.get_loop(), self._task.cancel)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def __enter__(self) -> "ServerThread":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
